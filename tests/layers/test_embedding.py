import numpy as np
import pytest
import torch

import kerasish
from kerasish.core import tags
from kerasish.layers import Dense, Embedding, Flatten, Masking
from tests.layers.contract import assert_close

TABLE = np.arange(10.0).reshape(5, 2)


@pytest.mark.parametrize("weights", [TABLE, [TABLE], TABLE.tolist()])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32", "float64"])
def test_rows_are_looked_up(weights, dtype):
    layer = Embedding(5, 2, mask_zero=True, weights=weights, trainable=False)
    assert layer.count_params() == 10 and not layer.trainable_weights
    outputs = layer(np.array([[4, 0]], dtype))
    assert_close(outputs, TABLE[None, [4, 0]], 0)
    assert tags.get_mask(outputs).tolist() == [[True, False]]


@pytest.mark.parametrize("bad", [5, -1, 1.5, float("nan"), float("inf")])
def test_other_values_are_refused(bad):
    with pytest.raises(ValueError, match=f"input_dim=5.* the id {bad}\\."):
        Embedding(5, 2)(torch.tensor([[1, bad]]))


@pytest.mark.parametrize("bad", [5, 1.5])
@pytest.mark.parametrize("is_first", [True, False])
def test_fit_refuses_a_bad_id_in_a_late_batch(bad, is_first):
    stack = [Flatten()] * (not is_first) + [Embedding(5, 2), Flatten(), Dense(1)]
    model, x = kerasish.Sequential([kerasish.Input((2,)), *stack]), np.ones((40, 2))
    model.compile("sgd", "mse")
    x[-1, 0], before = bad, model.get_weights()
    with pytest.raises(ValueError, match=f"input_dim=5.* the id {bad}\\."):
        model.fit(x, np.ones(40), batch_size=4, shuffle=False, verbose=0)
    assert np.array_equal(model.get_weights()[0], before[0]) == is_first


def test_floats_that_may_have_been_rounded_are_refused():
    layer = Embedding(2**24 + 1, 1, "zeros")
    assert layer(torch.tensor([2**24], dtype=torch.float64)).shape == (1, 1)
    with pytest.raises(ValueError, match="float32, which rounds"):
        layer(torch.ones(1))


def test_input_length_declares_integer_inputs():
    model = kerasish.Sequential([Embedding(5, 2, input_length=3), Flatten()])
    assert (model.output_shape, model.input.dtype) == ((None, 6), "int64")


@pytest.mark.parametrize("value", [-1, float("nan"), [7, 8]])
def test_masking_needs_every_feature(value):
    x = torch.ones(1, 3, 2)
    x[0, 0] = torch.tensor(value)
    x[0, 1, 0] = x[0, 0, 0]
    outputs = Masking(value)(x)
    assert tags.get_mask(outputs).tolist() == [[False, True, True]]
    assert outputs[0, ::2].tolist() == [[0, 0], [1, 1]]
