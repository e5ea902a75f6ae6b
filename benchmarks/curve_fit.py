"""Time to a mean squared error of 1e-5 on small curve fits: Levenberg-Marquardt beside Adam.

python benchmarks/curve_fit.py                      # every curve and peer, each run in a process of its own
python benchmarks/curve_fit.py sine --seeds 1

The clock runs from `compile` to the end of the first epoch whose loss is below the goal. All peers start from
the same weights and take all rows as one batch. Each Keras back end is credited with its best learning rate.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import time

import numpy as np

GOAL, ROWS, UNITS = 1e-5, 200, 10
CURVES = {
    "sine": lambda x: np.sin(np.pi * x + 0.5),
    "damped wave": lambda x: np.exp(-x) * np.sin(5 * x) / 2,
    "Runge": lambda x: 1 / (1 + 25 * x**2),
}
OURS = "kerasish LM"
# Peer: (module, Keras's back end).
PEERS = {
    OURS: ("kerasish", ""),
    "keras torch Adam": ("keras", "torch"),
    "keras tf Adam": ("keras", "tensorflow"),
    "keras jax Adam": ("keras", "jax"),
}
# Adam's epochs are this many steps long, so that it does not pay for an epoch's overhead at every step.
ADAM_STEPS = 100


def measure(peer, curve, seed, rate, limit):
    module, os.environ["KERAS_BACKEND"] = PEERS[peer]
    library = importlib.import_module(module)
    x = np.linspace(-1, 1, ROWS, dtype="float32")[:, None]
    y = CURVES[curve](x)
    dense = library.layers.Dense
    model = library.Sequential([library.Input((1,)), dense(UNITS, "tanh"), dense(1)])
    first, second = np.random.default_rng(seed).uniform(-1, 1, (2, 1, UNITS)) * math.sqrt(6 / (UNITS + 1))
    model.set_weights([first, np.zeros(UNITS), second.T, np.zeros(1)])
    steps, losses, start = 1 if peer == OURS else ADAM_STEPS, [], time.perf_counter()

    def end_epoch(epoch, logs):
        losses.append(float(logs["loss"]))
        model.stop_training = losses[-1] < GOAL or time.perf_counter() - start > limit

    optimizers = library.optimizers
    model.compile(optimizers.LevenbergMarquardt() if peer == OURS else optimizers.Adam(rate), "mse")
    stop = library.callbacks.LambdaCallback(on_epoch_end=end_epoch)
    x, y = np.tile(x, (steps, 1)), np.tile(y, (steps, 1))
    model.fit(x, y, batch_size=ROWS, epochs=10**6, shuffle=False, callbacks=[stop], verbose=0)
    return time.perf_counter() - start if losses[-1] < GOAL else math.inf


def in_own_process(*job):
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr[-600:]}")
    seconds = float(done.stdout.splitlines()[-1])
    print(f"{job[:4]}: {seconds:.3f} s", file=sys.stderr)
    return seconds


def best_median(peer, curve, options):
    return min(
        statistics.median(
            in_own_process(peer, curve, seed, rate, options.limit) for seed in range(options.seeds)
        )
        for rate in ([None] if peer == OURS else options.rates)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("curves", nargs="*", default=list(CURVES), help=", ".join(CURVES))
    parser.add_argument("--seeds", type=int, default=3, help="report the median of so many starts")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.001, 0.01, 0.03], help="Adam's rates")
    parser.add_argument("--limit", type=float, default=15, help="give up after so many seconds")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return print(measure(*json.loads(options.job)))
    if unknown := set(options.curves) - set(CURVES):
        parser.error(f"unknown curves: {sorted(unknown)}")
    lines = [
        f"| Seconds to {GOAL:g} | {' | '.join(PEERS)} | Best Keras / ours |",
        "|---" * (len(PEERS) + 2) + "|",
    ]
    for curve in options.curves:
        ours, *theirs = times = [best_median(peer, curve, options) for peer in PEERS]
        cells = [f"{seconds:.2f}" if seconds < math.inf else f"over {options.limit:g}" for seconds in times]
        ratio = (
            f"{min(theirs) / ours:.1f}x" if min(theirs) < math.inf else f"over {options.limit / ours:.0f}x"
        )
        lines.append(f"| {curve} | {' | '.join(cells)} | {ratio} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
