"""Run one call through kerasish and through Keras, and compare values, types and gradients."""

import numpy as np
import torch

from kerasish.core import tree


def floats(*shape, low=-2.0, high=2.0):
    seed = [*shape, int(abs(low) * 100), int(abs(high) * 100)]
    return np.random.default_rng(seed).uniform(low, high, shape).astype("float32")


def _as_tensor(leaf):
    return torch.tensor(leaf, requires_grad=leaf.dtype.kind == "f") if isinstance(leaf, np.ndarray) else leaf


def _run(function, args, kwargs):
    args, kwargs = tree.map_structure(_as_tensor, (args, kwargs))
    outputs = tree.flatten(function(*args, **kwargs))
    inputs = [leaf for leaf in tree.flatten((args, kwargs)) if getattr(leaf, "requires_grad", False)]
    terms = [(out * torch.tensor(floats(*out.shape))).sum() for out in outputs if out.requires_grad]
    return outputs, torch.autograd.grad(sum(terms), inputs, materialize_grads=True) if terms else ()


def assert_same(ours, theirs, *args, **kwargs):
    actual, expected = _run(ours, args, kwargs), _run(theirs, args, kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    from_arrays = tree.flatten(ours(*args, **kwargs))
    torch.testing.assert_close(from_arrays, actual[0], equal_nan=True)
