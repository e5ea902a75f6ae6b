from functools import partial

import numpy as np

from kerasish.classic import Adaline, Hebb, MPNeuron, Perceptron
from tests.classic.contract import Case


def rows(rng):
    return rng.normal(size=(40, 3))


def labelled(*names):
    return lambda rng: (rows(rng), np.resize(names, 40))


def with_targets(*shape):
    return lambda rng: (rows(rng), rng.normal(size=(40, *shape)))


CASES = [
    Case("MPNeuron", partial(MPNeuron, [[1, -1], [2, 0], [0, 1]], [0.5, 0]), rows, learns=False),
    Case("Perceptron", Perceptron, labelled(-1, 1), additive=True),
    Case("Perceptron-text", Perceptron, labelled("ant", "bee", "cat"), additive=True),
    Case("Adaline", partial(Adaline, initial_kernel=np.ones((3, 2))), with_targets(2), additive=True),
    Case("Hebb-oja", partial(Hebb, 2, rule="oja"), rows, additive=True),
    Case("Hebb-supervised", partial(Hebb, rule="supervised", saturation=0.1), with_targets(), additive=True),
]
