"""Time `fit` under torchrun with more and more processes, and print a Markdown table.

python benchmarks/processes.py                   # 1 and 2 processes of one thread each, on the CPU
python benchmarks/processes.py --device cuda --counts 1 2 4 8
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import numpy as np
import workloads

# Workload: (rows, the batch of all processes together).
CASES = {"seed": (16_000, 32), "mlp": (10_240, 1024), "cnn": (2560, 256), "lstm": (1280, 128)}


def work():
    """The script that torchrun runs. Nothing in it is about processes, except who reports."""
    import kerasish

    figures = {}
    for name, (rows, batch_size) in CASES.items():
        kerasish.utils.set_random_seed(0)
        workload, marks = workloads.ALL[name], []
        x, y = (array[:rows] for array in workload.data())
        inputs = kerasish.Input(x.shape[1:], dtype=str(x.dtype))
        model = kerasish.Model(inputs, workload.build(kerasish.layers, inputs))
        loss = "binary_crossentropy" if y.ndim == 2 else "sparse_categorical_crossentropy"
        model.compile(workload.optimizer, loss, metrics=["accuracy"])
        clock = kerasish.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs, marks=marks: marks.append(time.perf_counter())
        )
        history = model.fit(x, y, batch_size, epochs=4, callbacks=[clock], verbose=0).history
        figures[name] = statistics.median(np.diff(marks)) / (rows // batch_size), history["loss"][-1]
    kerasish.processes.say(json.dumps(figures))


def launch(count, device):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", __file__]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    workloads.require(options.device)
    results = {count: launch(count, options.device) for count in options.counts}
    print("| workload | batch | processes | step (microseconds) | speed-up | loss in epoch 4 |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (_, batch_size) in CASES.items():
        for count, figures in results.items():
            step, loss = figures[name]
            speedup = results[options.counts[0]][name][0] / step
            print(f"| {name} | {batch_size} | {count} | {step * 1e6:,.0f} | {speedup:.2f}x | {loss:.4f} |")


if __name__ == "__main__":
    work() if "TORCHELASTIC_RUN_ID" in os.environ else main()
