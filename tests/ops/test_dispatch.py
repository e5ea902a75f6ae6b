import inspect
import pickle

import numpy as np
import torch

from kerasish import activations, ops
from kerasish.core import registry

FUNCTIONS = [
    f for family in ("ops", "activations") for f in registry.members(family) if inspect.isfunction(f)
]


class Symbol:
    shape = (None, 3)

    @classmethod
    def __torch_function__(cls, function, types, args, kwargs):
        return function, types, args, kwargs


def test_every_function_hands_symbols_over():
    symbol, real = Symbol(), torch.ones(1)
    for function in set(FUNCTIONS) - {ops.shape, ops.ndim, ops.dtype, ops.is_tensor}:
        for args, kwargs in [((symbol,), {}), ((real, [1, (symbol,)]), {}), ((real,), {"other": symbol})]:
            assert function(*args, **kwargs) == (function, (Symbol,), args, kwargs)
    assert (ops.shape(symbol), ops.ndim(symbol)) == ((None, 3), 2)


def test_every_function_is_a_documented_built_in_that_can_be_saved():
    for function in FUNCTIONS:
        assert registry.is_builtin(function) and function.__doc__
        assert pickle.loads(pickle.dumps(function)) is function
        config = registry.serialize(function)
        assert activations.get(config if isinstance(config, str) else dict(config)) is function


def test_keywords_and_lists_of_tensors_are_converted():
    x = torch.ones(2, requires_grad=True)
    assert ops.sum(x=np.ones((2, 3)), axis=1).tolist() == [3, 3]
    ops.mean([[x[0], 3.0], [x[1], 1]]).backward()
    assert x.grad.tolist() == [0.25, 0.25]


def test_a_reversed_array_of_one_row_is_converted():
    assert ops.sum(np.ones((1, 3), "float32")[::-1]).item() == 3


def test_new_operands_follow_the_tensor_beside_them(monkeypatch):
    monkeypatch.setattr("kerasish.config.default_device", lambda: torch.device("meta"))
    x = torch.arange(3.0)
    results = [
        ops.add(np.ones(3), x),
        ops.take(x, [1]),
        ops.where(x > 0, 1, 0),
        ops.ones_like(x),
        ops.size(x),
    ]
    assert {result.device.type for result in results} == {"cpu"}
    assert ops.ones(2).is_meta


def test_functions_compile_into_one_graph():
    def function(x):
        y = ops.concatenate([activations.relu(x), ops.multiply(activations.sigmoid(x), 2)], axis=-1)
        y = ops.reshape(ops.pad(ops.maximum(y, 0.5), ((0, 0), (1, 1))), (ops.shape(x)[0], 2, -1))
        return activations.softmax(ops.sum(y, axis=1))

    x = torch.randn(2, 3)
    torch.testing.assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))
