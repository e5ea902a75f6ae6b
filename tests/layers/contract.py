"""One way to describe a layer under test, and the comparisons that every layer must pass."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

import numpy as np
import torch

import kerasish
from kerasish.core import tree
from kerasish.core.tensors import to_numpy
from tests.layers import cases


@dataclasses.dataclass
class Case:
    """`make(layers)` builds the layer from `kerasish.layers` or `keras.layers`.

    Each of `inputs` is a shape with its batch axis, or a function from a NumPy generator to an array.
    `call(layer, *inputs)` applies the layer; by default several inputs go in one list.
    """

    make: Callable
    inputs: list
    call: Callable = lambda layer, *inputs: layer(inputs[0] if len(inputs) == 1 else list(inputs))
    label: str = ""
    # Why Keras cannot be the oracle. The family's own tests must then hold the layer to a formula.
    unlike_keras: str | None = None
    # Whether training mode draws random numbers, which no two libraries draw alike.
    is_random: bool = False
    # Why a step through this layer is not recorded.
    runs_eagerly: str | None = None

    def layer(self):
        return self.make(kerasish.layers)

    def data(self, seed=0):
        rng = np.random.default_rng(seed)
        return [
            given(rng) if callable(given) else rng.normal(size=given).astype("float32")
            for given in self.inputs
        ]

    def model(self, library=kerasish):
        """The layer alone in a graph, with weights that are far from their symmetric initial values."""
        inputs = [
            library.Input(x.shape[1:], dtype=_dtype(x), batch_size=self._fixed_batch(x)) for x in self.data()
        ]
        outputs = self.call(self.make(library.layers), *inputs)
        model = library.Model(inputs, list(outputs) if isinstance(outputs, tuple) else outputs)
        rng = np.random.default_rng(1)
        model.set_weights([_disturbed(weight, rng) for weight in model.get_weights()])
        return model

    def _fixed_batch(self, x):
        return len(x) if "stateful" in self.label else None

    @property
    def id(self):
        return "-".join(filter(None, [type(self.layer()).__name__, self.label]))


def _dtype(x):
    return "string" if x.dtype.kind in "USO" else str(x.dtype)


def _disturbed(weight, rng):
    return (
        weight + rng.uniform(0.05, 0.3, weight.shape).astype(weight.dtype)
        if weight.dtype.kind == "f"
        else weight
    )


def all_cases():
    modules = pkgutil.iter_modules(cases.__path__, f"{cases.__name__}.")
    return [case for module in modules for case in importlib.import_module(module.name).CASES]


def assert_close(actual, expected, tolerance=1e-5):
    """Compare trees of arrays, within `tolerance` of the larger of 1 and the expected magnitude."""
    actual, expected = tree.flatten(actual), tree.flatten(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(map(to_numpy, actual), map(to_numpy, expected), strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind in "USO":
            assert (ours == theirs).all()
        else:
            scale = max(1.0, float(np.abs(theirs.astype("float64")).max(initial=0)))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False)


def as_tensors(data, requires_grad=False):
    return [
        x if x.dtype.kind in "USO" else torch.tensor(x, requires_grad=requires_grad and x.dtype.kind == "f")
        for x in data
    ]


def outputs_and_gradients(model, data, training):
    """The outputs, and the gradients of a fixed random projection of them for inputs and weights."""
    inputs = as_tensors(data, requires_grad=True)
    outputs = tree.flatten(model(inputs if len(inputs) > 1 else inputs[0], training=training))
    sources = [x for x in inputs if getattr(x, "requires_grad", False)] + [
        getattr(w, "value", w) for w in model.trainable_weights
    ]
    rng = np.random.default_rng(2)
    total = sum(
        (out * out.new_tensor(rng.normal(size=tuple(out.shape)))).sum()
        for out in outputs
        if getattr(out, "requires_grad", False)
    )
    gradients = torch.autograd.grad(total, sources, materialize_grads=True) if torch.is_tensor(total) else []
    return outputs, list(gradients)


def assert_matches_keras(case, keras):
    """Outputs, gradients and updated state agree with real Keras, given the same weights."""
    ours, theirs = case.model(), case.model(keras)
    assert [w.shape for w in ours.get_weights()] == [w.shape for w in theirs.get_weights()]
    theirs.set_weights(ours.get_weights())
    for training in (False,) if case.is_random else (False, True):
        data = case.data()
        assert_close(
            outputs_and_gradients(ours, data, training), outputs_and_gradients(theirs, data, training)
        )
        assert_close(ours.get_weights(), theirs.get_weights())
