import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import Input, layers
from tests.layers.contract import assert_close

PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(PAIRS, PAIRS, st.sampled_from(["valid", "same"]), st.sampled_from(["channels_last", "channels_first"]))
def test_tied_weights_give_a_convolution(size, strides, padding, data_format):
    x = torch.randn(2, 4, 5, 6)
    local = layers.LocallyConnected2D(3, size, strides, padding, data_format)
    shared = layers.Conv2D(3, size, strides, padding, data_format, bias_initializer="random_normal")
    expected = shared(x)
    local.build(x.shape)
    pairs = zip(shared.get_weights(), local.weights, strict=True)
    local.set_weights([np.broadcast_to(one, every.shape) for one, every in pairs])
    assert_close(local(x), expected)


def test_each_position_has_its_own_weights():
    x, layer = torch.randn(2, 4, 5, 3), layers.LocallyConnected2D(2, 2, bias_initializer="random_normal")
    y = layer(x)
    for row, column in np.ndindex(3, 4):
        patch = x[:, row : row + 2, column : column + 2]
        expected = torch.tensordot(patch, layer.kernel[row, column], 3) + layer.bias[row, column]
        assert_close(y[:, row, column], expected)


def test_kernels_start_at_the_scale_of_a_convolution():
    layer = layers.LocallyConnected2D(8, 3, kernel_initializer="he_normal")
    layer.build((None, 10, 10, 4))
    assert layer.get_weights()[0].std() == pytest.approx((2 / 36) ** 0.5, rel=0.05)
    assert not torch.equal(layer.kernel[0, 0], layer.kernel[0, 1])


def test_the_size_of_the_images_is_fixed():
    with pytest.raises(ValueError, match="fully known shape"):
        layers.LocallyConnected2D(2, 3)(Input((None, 8, 1)))
    layer = layers.LocallyConnected2D(2, 3)
    layer(Input((8, 8, 1)))
    # One row of patches would broadcast against the six rows of kernels.
    with pytest.raises(ValueError, match=r"\(2, 3, 8, 1\)"):
        layer(torch.ones(2, 3, 8, 1))
