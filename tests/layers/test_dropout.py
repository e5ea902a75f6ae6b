import pytest
import torch

from kerasish import Input, layers
from tests.layers.contract import assert_close


@pytest.mark.parametrize(
    ("layer", "shared"),
    [
        (layers.SpatialDropout1D(0.5), (1,)),
        (layers.SpatialDropout2D(0.5), (1, 2)),
        (layers.SpatialDropout3D(0.5, "channels_first"), (2, 3, 4)),
    ],
)
def test_spatial_dropout_drops_whole_channels(layer, shared):
    output = layer(torch.ones([4] * (len(shared) + 2)), training=True)
    assert torch.equal(output.amin(shared), output.amax(shared))
    assert output.unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match="axes"):
        layer(Input((4,)))


def test_alpha_dropout_has_the_values_of_keras(keras):
    x = torch.full((100, 100), 0.7)
    ours, theirs = (
        L.AlphaDropout(0.2)(x, training=True).unique(return_counts=True) for L in (layers, keras.layers)
    )
    assert_close(ours[0], theirs[0])
    assert ours[1][0] / x.numel() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("name", "setting", "stddev"), [("GaussianNoise", 2.0, 2.0), ("GaussianDropout", 0.2, 1.5)]
)
def test_gaussian_layers(name, setting, stddev):
    x = torch.full((200, 200), 3.0)
    first, second = (getattr(layers, name)(setting, seed=1)(x, training=True) for _ in range(2))
    assert torch.equal(first, second)
    assert (float(first.mean()), float(first.std())) == pytest.approx((3, stddev), abs=0.03)


def test_activity_regularization_is_per_sample():
    layer = layers.ActivityRegularization(0.1, 0.01)
    layer(torch.full((5, 3), -2.0))
    assert_close(layer.losses, [3 * (0.2 + 0.04)])
