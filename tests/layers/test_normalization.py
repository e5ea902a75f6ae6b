import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import Input, layers
from kerasish.core import tags
from tests.layers.contract import Case, assert_close, assert_matches_keras

shapes = st.lists(st.integers(1, 3), min_size=2, max_size=6).map(tuple)


@given(st.data(), shapes, st.booleans(), st.booleans(), st.sampled_from([0.0, 0.8, 1.0]))
def test_batch_normalization_matches_keras(keras, data, shape, center, scale, momentum):
    axis = data.draw(st.sampled_from([*range(1, len(shape)), *range(1 - len(shape), 0)]))
    case = Case(lambda L: L.BatchNormalization(axis, momentum, 0.1, center, scale), [shape])
    assert_matches_keras(case, keras)


@given(st.data(), shapes, st.booleans(), st.booleans())
def test_layer_and_rms_normalization_match_keras(keras, data, shape, center, scale):
    axes = data.draw(st.lists(st.integers(1, len(shape) - 1), min_size=1, unique=True))
    assert_matches_keras(Case(lambda L: L.LayerNormalization(axes, 0.1, center, scale), [shape]), keras)
    last = list(range(-len(axes), 0))
    assert_matches_keras(Case(lambda L: L.RMSNormalization(last, 0.1), [shape]), keras)


def test_rms_normalization_over_an_inner_axis():
    x, layer = torch.randn(2, 3, 3), layers.RMSNormalization(axis=1)
    layer.build(x.shape)
    layer.scale.assign([1.0, 2.0, 3.0])
    assert_close(layer(x), x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * layer.scale[:, None])


@given(shapes, st.sampled_from([-1, 1, 2, 4]), st.sampled_from([1, -1]), st.booleans(), st.booleans())
def test_group_normalization_matches_keras(keras, shape, groups, axis, center, scale):
    shape = list(shape)
    shape[axis] = 4
    assert_matches_keras(
        Case(lambda L: L.GroupNormalization(groups, axis, 0.1, center, scale), [shape]), keras
    )


def test_group_normalization_survives_a_large_mean():
    x = torch.randn(2, 8, 8, 4)
    assert_close(layers.GroupNormalization(2)(x + 1000), layers.GroupNormalization(2)(x), 1e-3)


def test_frozen_batch_normalization_uses_and_keeps_its_moving_statistics():
    x, layer = torch.randn(8, 3) + 5, layers.BatchNormalization(trainable=False)
    assert_close(layer(x, training=True), x / np.sqrt(1.001))
    assert_close(layer.get_weights()[2:], [np.zeros(3), np.ones(3)], 0)


@pytest.mark.parametrize("shape", [(3, 4, 2), (3, 4, 5, 2)])
def test_padding_takes_no_part_in_the_moments(shape):
    x, mask = torch.randn(shape), torch.rand(3, 4) < 0.6
    x[~mask] = torch.nan
    padded, packed = layers.BatchNormalization(momentum=0.5), layers.BatchNormalization(momentum=0.5)
    assert_close(padded(tags.with_mask(x, mask), training=True)[mask], packed(x[mask], training=True))
    padded(x, training=True, mask=torch.zeros_like(mask))
    assert_close(padded.get_weights(), packed.get_weights())


def test_calls_in_any_mode_can_share_one_backward_pass():
    x, layer = torch.randn(4, 3, 2, requires_grad=True), layers.BatchNormalization(momentum=0.5)
    first = layer(x).sum()
    later = layer(x * 9, training=True) + layer(x, training=True, mask=torch.ones(4, 3))
    (first + 0 * later.sum()).backward()
    assert_close(x.grad, np.full(x.shape, 1 / np.sqrt(1.001)))


@pytest.mark.parametrize("training", [False, True])
def test_channels_last_images_stay_channels_last(training):
    assert layers.BatchNormalization()(torch.randn(2, 4, 4, 3), training=training).is_contiguous()


@pytest.mark.parametrize("name", ["Batch", "Layer", "Group", "RMS"])
def test_other_channels_are_refused(name):
    layer = getattr(layers, f"{name}Normalization")(**{"groups": 1} if name == "Group" else {})
    layer(torch.ones(2, 3, 4))
    for other in (
        torch.ones(2, 3, 1),
        tags.with_mask(torch.ones(2, 3, 1), torch.ones(2, 3) > 0),
        Input((3, 1)),
    ):
        with pytest.raises(ValueError, match=layer.name):
            layer(other, training=True)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (layers.GroupNormalization(3), "multiple of groups=3"),
        (layers.LayerNormalization([2, -1]), "none twice"),
        (layers.BatchNormalization(1), "fully known"),
        (layers.UnitNormalization(3), "no axis 3"),
    ],
)
def test_axes_that_do_not_fit_are_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        layer(Input((None, 4)))


def test_group_normalization_of_grey_images_has_a_gradient():
    layer, images = layers.GroupNormalization(1), torch.randn(8, 8, 9, 1)
    outputs = layer(images)
    (gradient,) = torch.autograd.grad(outputs, layer.gamma, images)
    torch.testing.assert_close(gradient, (outputs * images).sum().view(1))
