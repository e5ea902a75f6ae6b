"""Seconds to save and load models of 100 KB to 500 MB, beside Keras.

python benchmarks/files.py                          # every size and peer, each peer in a process of its own
python benchmarks/files.py --megabytes 0.1 5 --peers kerasish "keras torch"

A size counts the weights and Adam's two slots. Each figure is the median of the repeats. Every repeat saves a
model that has just been loaded, so no earlier check is reused. kerasish's saves include an fsync, and
its files of weights a checksum. Keras has neither.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

OURS, DEPTH = "kerasish", 8
# Peer: (module, Keras's back end).
PEERS = {
    OURS: ("kerasish", ""),
    "keras torch": ("keras", "torch"),
    "keras tf": ("keras", "tensorflow"),
    "keras jax": ("keras", "jax"),
}
ACTIONS = ("save", "load_model", "save_weights", "load_weights")


def measure(library, megabytes, repeats, folder):
    width = round(math.sqrt(megabytes * 1e6 / (DEPTH * 3 * 4)))
    stack = [library.layers.Dense(width, "relu") for _ in range(DEPTH)]
    model = library.Sequential([library.Input((width,)), *stack])
    model.compile("adam", "mse")
    model.train_on_batch(*np.ones((2, 2, width), "float32"))
    whole, weights = os.path.join(folder, "model.keras"), os.path.join(folder, "model.weights.h5")
    seconds = {action: [] for action in ACTIONS}

    def timed(function, path):
        os.sync()  # So that no one waits for what an earlier call left for the disk to do.
        start = time.perf_counter()
        result = function(path)
        seconds[function.__name__].append(time.perf_counter() - start)
        return result

    for _ in range(repeats + 1):
        timed(model.save, whole)
        model = timed(library.models.load_model, whole)
        timed(model.save_weights, weights)
        timed(model.load_weights, weights)
    return {action: statistics.median(times[1:]) for action, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[0.1, 5, 50, 500])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="Where to write. By default, the folder for temporary files.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        module, os.environ["KERAS_BACKEND"] = PEERS[options.worker]
        library = importlib.import_module(module)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print(json.dumps([measure(library, size, options.repeats, folder) for size in options.megabytes]))
        return
    results = {}
    for peer in options.peers:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", peer]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results[peer] = json.loads(output.splitlines()[-1])
    print(f"| Size | Call | {' | '.join(results)} |\n|---|---|{'---:|' * len(results)}")
    for index, size in enumerate(options.megabytes):
        for action in ACTIONS:
            cells = [f"{1000 * sizes[index][action]:.1f} ms" for sizes in results.values()]
            print(f"| {size:g} MB | {action} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
