"""Time kerasish beside its peers, each in a process of its own, and print Markdown tables.

python benchmarks/run.py                 # the seven main workloads
python benchmarks/run.py seed mlp        # some of them
python benchmarks/run.py --width         # other shapes, optimizers and interfaces
python benchmarks/run.py --device cuda   # on a GPU, with a ResNet-18 and faster torch loops
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

import measure
import numpy as np
import workloads

KERAS = ["keras torch", "keras tf", "keras jax"]
PEERS = ["kerasish", *KERAS, "torch loop", "scikit-learn", "keras jax x32"]
GPU_PEERS = ["torch tuned", "torch compile"]
SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# Figure: (title, factor, format).
TABLES = {
    "step": ("Training step, warm (microseconds)", 1e6, ",.0f"),
    "loss": (f"Loss in epoch {measure.EPOCHS}", 1, ".3f"),
    "first epoch": ("Import to the end of the first epoch (seconds)", 1, ".2f"),
    "predict one": ("Predict one row (microseconds)", 1e6, ",.0f"),
    "predict": ("Predict every row (milliseconds)", 1e3, ",.1f"),
    "evaluate": ("Evaluate every row (milliseconds)", 1e3, ",.1f"),
    "memory": ("Peak memory in training (MB)", 1, ",.0f"),
}


def can_run(peer, name):
    only = dict.fromkeys(measure.TORCH_LOOPS, workloads.MAIN | workloads.GPU)
    only["scikit-learn"] = measure.SCIKIT_LEARN
    return name in only.get(peer, workloads.ALL)


def start(peer, name, folder, device):
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else SHARING_A_GPU)
    # Some images pin OpenBLAS to an old kernel, which would handicap NumPy and scikit-learn.
    environment = {key: value for key, value in environment.items() if not key.startswith("OPENBLAS_")}
    command = [sys.executable, Path(__file__).with_name("measure.py"), peer, name, folder, device]
    with open(f"{folder}/{name} {peer}.log", "w") as log:
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, env=environment)


def time_workloads(names, peers, device):
    """Time one process after another. On a GPU, they all compile and train their first epoch side by side."""
    results = {name: {} for name in names}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            for part, array in zip("xy", workloads.ALL[name].data(), strict=True):
                np.save(f"{folder}/{name} {part}.npy", array)
        pairs = [(name, peer) for name in names for peer in peers if can_run(peer, name)]
        processes = (start(peer, name, folder, device) for name, peer in pairs)
        if device == "cuda":
            for process in (processes := list(processes)):
                next((line for line in process.stdout if line.strip() == measure.WARM), None)
        for (name, peer), process in zip(pairs, processes, strict=True):
            printed, _ = process.communicate()  # The end of its input tells it to go on.
            if process.returncode:
                log = Path(folder, f"{name} {peer}.log").read_text()
                print(f"{name}, {peer}: failed\n{log[-600:]}", file=sys.stderr)
                continue
            results[name][peer] = figures = json.loads(printed.splitlines()[-1])
            print(f"{name}, {peer}: {figures['step'] * 1e6:,.0f} us a step", file=sys.stderr)
    return results


def speedup(figures, key):
    """The best Keras back end's figure at its defaults, over ours."""
    theirs = [figures[peer][key] for peer in KERAS if peer in figures]
    return (
        min(theirs) / figures["kerasish"][key] if theirs and "kerasish" in figures and key != "loss" else None
    )


def print_table(results, key):
    title, factor, style = TABLES[key]
    peers = [
        peer
        for peer in PEERS + GPU_PEERS
        if any(key in figures.get(peer, {}) for figures in results.values())
    ]
    ratios = {name: ratio for name, figures in results.items() if (ratio := speedup(figures, key))}
    print(f"\n{title}\n\n| | {' | '.join(peers)} |" + " best Keras / kerasish |" * bool(ratios))
    print("|---|" + "--:|" * (len(peers) + bool(ratios)))
    for name, figures in results.items():
        cells = [format(figures[peer][key] * factor, style) if peer in figures else "" for peer in peers]
        print(f"| {name} | {' | '.join(cells)} |" + (f" {ratios[name]:.1f}x |" if name in ratios else ""))
    if len(ratios) > 1:
        print(f"| geometric mean |{' |' * len(peers)} {statistics.geometric_mean(ratios.values()):.1f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(workloads.ALL))
    parser.add_argument("--width", action="store_true")
    parser.add_argument("--peers", nargs="+", choices=PEERS + GPU_PEERS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--together", type=int, default=1, help="how many workloads warm up at once on a GPU")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    names = options.names or (workloads.WIDTH if options.width else workloads.MAIN)
    peers = options.peers or (["kerasish", *KERAS] if options.width else PEERS)
    workloads.require(options.device)
    if options.device == "cuda" and not options.width:
        names = options.names or workloads.MAIN | workloads.GPU
        peers = options.peers or [peer for peer in PEERS + GPU_PEERS if peer != "scikit-learn"]
    names, results = list(names), {}
    for first in range(0, len(names), options.together):
        results |= time_workloads(names[first : first + options.together], peers, options.device)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    for key in ("step", "loss") if options.width or options.device == "cuda" else TABLES:
        print_table(results, key)


if __name__ == "__main__":
    main()
