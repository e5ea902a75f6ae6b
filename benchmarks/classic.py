"""The perceptron, Adaline, the SOM and ART beside their peers, on Fashion-MNIST and one thread.

pip install minisom artlib torchsom scikit-learn
python benchmarks/classic.py                        # every job
python benchmarks/classic.py som art --rows 2000

Times are CPU seconds for a whole `fit`, checks included: the best of a few for runs under a second. Both sides
use float64 unless the row says otherwise, and the last column compares what they learnt.
"""

import argparse
import time
import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from kerasish import classic
from kerasish.datasets import fashion_mnist

EPOCHS, SIDE, SIGMA = 5, 20, 3.0


def timed(job):
    times = []
    while len(times) < 5 and sum(times) < 1:
        start = time.process_time()
        result = job()
        times.append(time.process_time() - start)
    return min(times), result


def fitted(network, *data, **options):
    network.fit(*data, verbose=0, **options)
    return network


def report(job, peer, peer_time, our_time, target, result):
    print(
        f"| {job} | {peer} | {peer_time:.3f} | {our_time:.3f} | {peer_time / our_time:.2f}x | {target} | {result} |"
    )


def gap(ours, theirs):
    same_shape = np.shape(ours) == np.shape(theirs)
    return f"weights within {np.abs(ours - theirs).max():.0e}" if same_shape else "DIFFERENT SIZES"


def perceptron(x, labels):
    from sklearn.linear_model import Perceptron

    for job, y in [("10 classes", labels), ("2 classes", labels == 0)]:
        theirs, peer = timed(lambda y=y: Perceptron(shuffle=False, tol=None, max_iter=EPOCHS).fit(x, y))
        ours, network = timed(lambda y=y: fitted(classic.Perceptron(dtype="float64"), x, y, epochs=EPOCHS))
        result = (
            f"{gap(network.kernel.numpy().T, peer.coef_)}, accuracy {network.evaluate(x, y)['accuracy']:.3f}"
        )
        report(f"Perceptron, {job}", "scikit-learn", theirs, ours, "near 1x", result)


def adaline(x, labels):
    from sklearn.linear_model import SGDRegressor

    settings = {
        "penalty": None,
        "learning_rate": "constant",
        "shuffle": False,
        "tol": None,
        "max_iter": EPOCHS,
    }
    for job, y, target in [
        ("10 outputs", np.eye(10)[labels], "2x"),
        ("1 output", np.eye(10)[labels, :1], "none"),
    ]:
        theirs, weights = timed(
            lambda y=y: [SGDRegressor(eta0=0.001, **settings).fit(x, one).coef_ for one in y.T]
        )
        ours, network = timed(
            lambda y=y: fitted(classic.Adaline(0.001, dtype="float64"), x, y, epochs=EPOCHS)
        )
        result = f"{gap(network.kernel.numpy().T, weights)}, loss {network.evaluate(x, y)['loss']:.4f}"
        report(f"Adaline, {job}", "scikit-learn", theirs, ours, target, result)


def som(x, labels):
    import minisom
    import torchsom

    start = x[np.random.default_rng(0).permutation(len(x))[: SIDE**2]].reshape(SIDE, SIDE, -1)

    def our_map(weights=start, **settings):
        network = classic.SOM((SIDE, SIDE), SIGMA, **settings)
        network.build_for(x.shape[1:])
        network.set_weights([weights])
        return network

    def quality(network):
        return "quantization error {:.3f}, topographic {:.3f}".format(*network.evaluate(x).values())

    def train_minisom(mode):
        peer = minisom.MiniSom(SIDE, SIDE, x.shape[1], SIGMA)
        peer.get_weights()[:] = start
        peer.train(x, len(x)) if mode == "online" else peer.train_batch_offline(x, 1)
        return peer.get_weights()

    def train_torchsom():
        peer = torchsom.SOM(SIDE, SIDE, x.shape[1], epochs=1, batch_size=64, sigma=SIGMA, device="cpu")
        peer.weights.data.copy_(torch.from_numpy(start))
        peer.fit(torch.from_numpy(x).float(), verbose=False)
        return peer.weights.detach()

    for mode, target in [("online", "8x"), ("batch", "15x")]:
        theirs, weights = timed(lambda mode=mode: train_minisom(mode))
        ours, network = timed(lambda mode=mode: fitted(our_map(mode=mode, dtype="float64"), x, shuffle=False))
        report(
            f"SOM, {mode}",
            "MiniSom",
            theirs,
            ours,
            target,
            f"{gap(network.kernel.numpy(), weights)}, {quality(network)}",
        )
    # torchsom averages the updates of a mini-batch, which is another rule, so only the quality compares.
    (theirs, weights), (ours, network) = timed(train_torchsom), timed(lambda: fitted(our_map(), x))
    result = f"ours: {quality(network)}; theirs: {quality(our_map(weights))}"
    report("SOM, online, float32", "torchsom, batches of 64", theirs, ours, "none", result)


def art(x, labels):
    from artlib.optimized.backends.cpp.ART1 import ART1
    from artlib.optimized.backends.cpp.FuzzyART import FuzzyART

    x = x[: len(x) // 5]
    bits = (x > 0.5) * 1.0
    # artlib's ART1 counts a row's length where the rule counts its ones. So its vigilance is half of ours,
    # and its new categories rank as ours only at a large `choice`.
    for job, data, make_peer, make in [
        ("ART1", bits, lambda: ART1(0.3, 1e7), lambda **kwargs: classic.ART1(0.6, 1e7, True, **kwargs)),
        ("FuzzyART", x, lambda: FuzzyART(0.6, 1e-3, 1.0), lambda **kwargs: classic.FuzzyART(0.6, **kwargs)),
    ]:
        coded = np.hstack([data, 1 - data])
        theirs, peer = timed(lambda make_peer=make_peer, coded=coded: make_peer().fit(coded))
        ours, network = timed(lambda make=make, data=data: fitted(make(dtype="float64"), data))
        templates = np.array(peer.W)[:, -coded.shape[1] :]
        result = f"{gap(network.templates.numpy(), templates)}, {network.categories} categories"
        report(f"{job}, {len(x):,} rows", "artlib (C++)", theirs, ours, "3x", result)


JOBS = {job.__name__: job for job in (perceptron, adaline, som, art)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    (images, labels), _ = fashion_mnist.load_data()
    # Multiples of 1/256 add up exactly, so rounding cannot break a tie differently on the two sides.
    x, labels = images[: options.rows].reshape(-1, 784) / 256, labels[: options.rows]
    # Freeing one large block makes glibc keep its memory. MiniSom can otherwise spend most of its time on
    # page faults, which would flatter the ratio.
    np.empty(30_000_000, "uint8")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*did not converge")
    print("| Job | Peer | Peer s | kerasish s | Ratio | Target | Result |\n|---|---|---|---|---|---|---|")
    for name in options.jobs:
        with threadpool_limits(1):
            JOBS[name](x, labels)


if __name__ == "__main__":
    main()
