"""The reading of parameters, which Python 3.14 changed."""

# ruff: noqa: F821

import functools
import inspect
import sys

import numpy as np
import pytest
import torch

import kerasish
from kerasish import callbacks, layers
from kerasish.core import signatures


def every_kind(a, /, b, *rest, c, d=1, **more):
    pass


@pytest.mark.parametrize("function", [every_kind, lambda: None, layers.Dense.__init__])
def test_names_are_those_that_inspect_finds(function):
    spec = inspect.getfullargspec(inspect.unwrap(function))
    decorated = functools.wraps(function)(lambda *args, **kwargs: None)
    assert signatures.names(decorated)._asdict().items() <= spec._asdict().items()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    class Gain(layers.Layer):
        def __init__(self, start: Absent, **kwargs):
            super().__init__(**kwargs)
            self.start = start

        def build(self, input_shape: Absent):
            self.gain = self.add_weight((), kerasish.initializers.Constant(self.start))

        def call(self, x: Absent, training: Absent = False) -> Absent:
            return x * self.gain

    class Net(kerasish.Model):
        def __init__(self, start: Absent):
            super().__init__()
            self.gain, self.twice = Gain(start), layers.Lambda(doubled)

        def call(self, x: Absent):
            return self.twice(self.gain(x))

    class Distance(torch.nn.Module):
        def forward(self, outputs: Absent, targets: Absent):
            return (outputs - targets).abs().mean()

    def doubled(x: Absent):
        return 2 * x

    def schedule(epoch: Absent, rate: Absent):
        return rate / 2

    model, x = Net(1.5), np.ones((4, 1), "float32")
    model.compile(kerasish.optimizers.SGD(0.5), Distance())
    watchers = [callbacks.LearningRateScheduler(schedule), callbacks.BackupAndRestore(tmp_path)]
    model.fit(x, x, verbose=0, callbacks=watchers)
    model.save(tmp_path / "a.keras", include_optimizer=False)
    loaded = kerasish.models.load_model(tmp_path / "a.keras", {"Net": Net})
    np.testing.assert_allclose(loaded.predict(x, verbose=0), 2 * x)
