import numpy as np
import pytest

from kerasish import Input, Sequential, classic
from kerasish.layers import Dense

X = np.ones((6, 4), "float32")


def stack():
    return Sequential([Input((4,)), Dense(2, name="hidden"), Dense(2)])


def widen_the_dead():
    classic.kill_units(model := stack(), "hidden", [0, 1])
    classic.widen(model, "hidden", 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: classic.Adaline(initial_kernel=[1, 2]).fit(X, X[:, 0]), r"shape \(4, 1\)"),
        (lambda: classic.Adaline(initial_bias=1, use_bias=False), "use_bias=True"),
        (lambda: classic.Adaline().fit(iter([(X, X), (X,)])), "others do not"),
        (lambda: classic.Adaline().fit(X, X, validation_data=(X, X, X)), "3 parts"),
        (lambda: classic.Hebb(units=2, rule="supervised").fit(X, X), "`units` is 2"),
        (lambda: classic.EchoStateNetwork(8).fit(X[None, None], X[None, None]), "series, steps"),
        (lambda: classic.Neocognitron(8), "each stage's size"),
        (lambda: classic.Neocognitron((8,), thresholds=(0.5, 0.5)), "one number or 1"),
        (lambda: classic.Neocognitron(kernel_size=4), "odd"),
        (lambda: classic.SOM((2, 2), decay=False, decay_steps=3), "decay=True"),
        (lambda: classic.prune(Sequential([Dense(2)]), 0.5), "that are built"),
        (lambda: classic.prune(stack(), 0.5, layers=[]), "is empty"),
        (lambda: classic.prune(stack(), 0.5, of="units", pooled=True), "only to weights"),
        (lambda: classic.prune(Sequential([Input((4,)), Dense(2)]), 0.5, of="units"), "no hidden units"),
        (widen_the_dead, "none to copy"),
        (lambda: classic.fault_tolerance(stack(), iter([(X, X)])), "read many times"),
        (lambda: classic.fault_tolerance(stack(), X, X, shares=[]), "`shares` is empty"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
