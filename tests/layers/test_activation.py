import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kerasish import Input, Sequential, layers, models
from kerasish.core import tags
from tests.layers.contract import Case, assert_close, assert_matches_keras


@given(st.sampled_from([None, 0.0, 0.5, 6.0]), st.sampled_from([0.0, 0.2]), st.sampled_from([0.0, 0.3]))
def test_relu_matches_keras(keras, max_value, slope, threshold):
    assert_matches_keras(Case(lambda L: L.ReLU(max_value, slope, threshold), [(4, 8)]), keras)


@pytest.mark.parametrize("shared", [None, 2, [1, 2], [1, 2, 3]])
def test_prelu_matches_keras(keras, shared):
    assert_matches_keras(Case(lambda L: L.PReLU(shared_axes=shared), [(2, 3, 4, 5)]), keras)


def test_prelu_never_broadcasts_its_input():
    layer = layers.PReLU(shared_axes=1)
    layer(Input((None, 4)))
    assert layer(torch.ones(2, 7, 4)).shape == (2, 7, 4)
    with pytest.raises(ValueError, match="size 4 on axis 2"):
        layer(torch.ones(2, 7, 1))


def test_softmax_lines_padding_up_with_the_first_axes():
    x, mask = torch.randn(2, 3, 3), torch.tensor([[True, False, True]] * 2)
    over_classes = layers.Softmax()(tags.with_mask(x, mask))
    assert_close([over_classes, tags.get_logits(over_classes).scores], [x.softmax(-1), x])
    assert tags.get_mask(over_classes) is mask
    over_steps = layers.Softmax(1)(tags.with_mask(x, mask))
    assert_close([over_steps[:, ::2], over_steps[:, 1]], [x[:, ::2].softmax(1), np.zeros((2, 3))])


@pytest.mark.parametrize("wrap", [lambda act: layers.Dense(4, act), layers.Activation])
@pytest.mark.parametrize(
    ("make", "width", "weights"),
    [(nn.GELU, 4, 0), (nn.GLU, 2, 0), (nn.PReLU, 4, 1), (layers.LeakyReLU, 4, 0), (layers.PReLU, 4, 1)],
)
def test_a_module_serves_as_an_activation(wrap, make, width, weights):
    activation, x = make(), torch.randn(16, 4)
    model = Sequential([Input((4,)), layers.Dense(4), wrap(activation)])
    assert model.outputs[0].shape == (None, width)
    before = [weight.detach().clone() for weight in activation.parameters()]
    assert len(before) == weights
    model.compile("sgd", "mse")
    model.fit(x, torch.randn(16, width), verbose=0)
    assert not any(map(torch.equal, before, activation.parameters()))
    twin = models.clone_model(model)
    twin.set_weights(model.get_weights())
    assert_close(twin.double()(x), model(x))


def test_an_activation_is_probed_in_the_type_of_its_weights():
    layer = layers.Dense(3, nn.PReLU(dtype=torch.float64), dtype="float64")
    assert layer(Input((None, 4))).shape == (None, None, 3)
