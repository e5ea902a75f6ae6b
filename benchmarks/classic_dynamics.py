"""Spiking layers, the RBM and the echo state network beside snntorch, scikit-learn and reservoirpy.

python benchmarks/classic_dynamics.py [spiking] [rbm] [reservoir]     # pip install snntorch reservoirpy

CPU seconds on one thread, from a new model to the end of its training, on Fashion-MNIST and Mackey-Glass.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import runpy
import sys
import time
from pathlib import Path

import numpy as np
import torch

import kerasish
from kerasish import classic, layers

ROWS = 10_000


def timed(function, *args, repeats=1):
    runs = []
    for _ in range(repeats):
        start = time.process_time()
        result = function(*args)
        runs.append(time.process_time() - start)
    return min(runs), result


def report(job, peer, theirs, ours, target, measure):
    cells = job, peer, f"{theirs[0]:.2f}", f"{ours[0]:.2f}", f"{theirs[0] / ours[0]:.1f}x", target
    print("|", " | ".join(cells), f"| {measure} {theirs[1]:.4g} / {ours[1]:.4g} |", flush=True)


def fashion():
    splits = kerasish.datasets.fashion_mnist.load_data()
    return [
        ((x[:ROWS].reshape(ROWS, -1) / 255).astype("float32"), y[:ROWS].astype("int64")) for x, y in splits
    ]


def spiking(steps=25, batch_size=128):
    import snntorch

    (x, y), (x_test, y_test) = fashion()
    rng = np.random.default_rng(0)
    start = [rng.uniform(-1, 1, shape) / shape[0] ** 0.5 for shape in [(784, 128), (128, 10)]]
    torch.optim.Adam([torch.zeros(1)])  # Its first use imports a compiler, which is not snntorch's cost.

    # The two Adams add epsilon in different places, so it is made too small to matter.
    def ours(epochs):
        hidden = [kerasish.Input((784,)), layers.Dense(128), layers.LIF(steps=steps)]
        model = kerasish.Sequential(
            [*hidden, layers.Dense(10), layers.LIF(), layers.SpikeCount(), layers.Softmax()]
        )
        model.set_weights([start[0], np.zeros(128), start[1], np.zeros(10)])
        model.compile(kerasish.optimizers.Adam(epsilon=1e-15), "sparse_categorical_crossentropy")
        model.fit(x, y, batch_size, epochs, verbose=0, shuffle=False)
        return lambda: model.predict(x_test, verbose=0)

    def theirs(epochs, hoisted):
        first, second = torch.nn.Linear(784, 128), torch.nn.Linear(128, 10)
        for linear, kernel in zip((first, second), start, strict=True):
            linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.zeros(kernel.shape[1])})
        hidden, output = snntorch.Leaky(0.9), snntorch.Leaky(0.9)

        def counts(batch):
            hidden.reset_mem(), output.reset_mem()
            current = first(batch) if hoisted else None
            return sum(
                output(second(hidden(current if hoisted else first(batch))[0]))[0] for _ in range(steps)
            )

        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], eps=1e-15)
        for _ in range(epochs):
            for batch, labels in zip(*(torch.tensor(part).split(batch_size) for part in (x, y)), strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(counts(batch), labels).backward()
                optimizer.step()
        return torch.no_grad()(lambda: counts(torch.tensor(x_test)).numpy())

    def scored(*run):
        seconds, predict = timed(*run)
        return seconds, (predict().argmax(1) == y_test).mean()

    # The first run also pays for loading the code generator.
    for epochs in (1, 3):
        own, job = scored(ours, epochs), f"Spiking 784-128-10, {steps} steps, {epochs} epoch(s)"
        for hoisted, peer in (
            (False, "snntorch, as in its tutorial"),
            (True, "snntorch, first layer hoisted"),
        ):
            report(job, peer, scored(theirs, epochs, hoisted), own, "4x", "accuracy")


def rbm():
    from sklearn.neural_network import BernoulliRBM

    for dtype, batch_size in (("float32", 10), ("float64", 10), ("float32", 100)):
        x, x_test = ((images > 0.5).astype(dtype) for images, _ in fashion())
        peer = BernoulliRBM(256, learning_rate=0.05, batch_size=batch_size, n_iter=2, random_state=0)
        network = classic.RBM(256, 0.05, batch_size, seed=0, dtype=dtype)
        theirs = timed(peer.fit, x)[0]
        ours = (
            timed(lambda network=network, x=x: network.fit(x, epochs=2, verbose=0))[0],
            network.evaluate(x_test),
        )
        network.set_weights(
            [peer.components_.T, peer.intercept_visible_, peer.intercept_hidden_, network.chains]
        )
        results = [
            (seconds, logs["pseudo_likelihood"])
            for seconds, logs in ((theirs, network.evaluate(x_test)), ours)
        ]
        report(f"RBM 256, batch {batch_size}, {dtype}", "scikit-learn", *results, "2x", "pseudo-likelihood")


def reservoir(ahead=10):
    from reservoirpy import mat_gen, nodes

    series = runpy.run_path(str(Path(__file__).parents[1] / "examples/echo_state.py"))["mackey_glass"](12_010)
    x, y = series[:-ahead, None], series[ahead:, None]

    def ours(units):
        network = classic.EchoStateNetwork(units, 1.25, 0.3, ridge=1e-7, washout=100, seed=0)
        network.fit(x[:ROWS], y[:ROWS], verbose=0)
        return lambda: network.predict(x[ROWS - 500 :], verbose=0)[500:]

    def theirs(units):
        weights = {
            "Win": mat_gen.uniform,
            "input_connectivity": 1,
            "bias": mat_gen.uniform(low=-0.5, high=0.5),
        }
        model = nodes.Reservoir(units, 0.3, 1.25, seed=0, **weights) >> nodes.Ridge(1e-7)
        model.fit(x[:ROWS], y[:ROWS], warmup=100)
        return lambda: model.run(x[ROWS:])

    for units in (100, 500, 2000):
        runs = [timed(train, units, repeats=3 if units < 1000 else 1) for train in (theirs, ours)]
        results = [
            (seconds, np.sqrt(((predict() - y[ROWS:]) ** 2).mean()) / y.std()) for seconds, predict in runs
        ]
        report(f"Echo state network {units}, {ROWS:,} steps", "reservoirpy", *results, "1x", "NRMSE")


if __name__ == "__main__":
    print(
        "| Job | Peer | Peer s | kerasish s | Ratio | Target | Quality, peer / kerasish |\n"
        + "|---" * 7
        + "|"
    )
    for job in (spiking, rbm, reservoir):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            job()
