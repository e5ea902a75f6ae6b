"""Time kerasish beside its peers, each in a process of its own, and print Markdown tables.

python benchmarks/run.py                 # the seven main workloads
python benchmarks/run.py seed mlp        # some of them
python benchmarks/run.py --width         # other shapes, optimizers and interfaces
python benchmarks/run.py --device cuda   # on a card, with a ResNet-18 and faster torch loops
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import numpy as np
import workloads

KERAS = ["keras torch", "keras tf", "keras jax"]
PEERS = ["kerasish", *KERAS, "torch loop", "scikit-learn", "keras jax x32"]
CARD_PEERS = ["kerasish jit", "torch tuned", "torch compile"]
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
    only = dict.fromkeys(measure.TORCH_LOOPS, workloads.MAIN | workloads.CARD)
    only["scikit-learn"] = measure.SCIKIT_LEARN
    return name in only.get(peer, workloads.ALL)


def time_workload(name, peers, device):
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    # Some images pin OpenBLAS to an old kernel, which would handicap NumPy and scikit-learn.
    environment = {key: value for key, value in environment.items() if not key.startswith("OPENBLAS_")}
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for part, array in zip("xy", workloads.ALL[name].data(), strict=True):
            np.save(f"{folder}/{part}.npy", array)
        for peer in (peer for peer in peers if can_run(peer, name)):
            command = [sys.executable, Path(__file__).with_name("measure.py"), peer, name, folder, device]
            done = subprocess.run(command, capture_output=True, text=True, env=environment)
            if done.returncode:
                print(f"{name}, {peer}: failed\n{done.stderr[-600:]}", file=sys.stderr)
                continue
            figures[peer] = json.loads(done.stdout.splitlines()[-1])
            print(f"{name}, {peer}: {figures[peer]['step'] * 1e6:,.0f} us a step", file=sys.stderr)
    return figures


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
        for peer in PEERS + CARD_PEERS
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
    parser.add_argument("--peers", nargs="+", choices=PEERS + CARD_PEERS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    names = options.names or (workloads.WIDTH if options.width else workloads.MAIN)
    peers = options.peers or (["kerasish", *KERAS] if options.width else PEERS)
    workloads.require(options.device)
    if options.device == "cuda" and not options.width:
        names = options.names or workloads.MAIN | workloads.CARD
        peers = options.peers or [peer for peer in PEERS + CARD_PEERS if peer != "scikit-learn"]
    results = {name: time_workload(name, peers, options.device) for name in names}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    for key in ("step", "loss") if options.width else TABLES:
        print_table(results, key)


if __name__ == "__main__":
    main()
