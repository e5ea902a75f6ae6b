import pytest
import torch

from kerasish import regularizers
from tests.ops.oracle import assert_same, floats


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("l1", ()),
        ("L1", (0.5,)),
        ("l2", ()),
        ("L2", (0.5,)),
        ("l1_l2", (0.25, 0.5)),
        ("L1L2", (0.25, None)),
        ("orthogonal_regularizer", ()),
        ("OrthogonalRegularizer", (0.5, "columns")),
    ],
)
def test_matches_keras(keras, name, args):
    theirs = getattr(keras.regularizers, name)(*args)
    config = keras.regularizers.serialize(theirs)
    for ours in (getattr(regularizers, name)(*args), regularizers.deserialize(config)):
        assert_same(ours, theirs, floats(5, 3))
        assert ours.get_config() == pytest.approx(theirs.get_config())
    assert type(regularizers.get(name)).__name__ == type(theirs).__name__


def test_nothing_to_penalise_gives_zero():
    assert regularizers.OrthogonalRegularizer()(torch.ones(1, 3)) == 0
    assert regularizers.L1L2()(torch.ones(3)) == 0


def test_get_and_bad_input():
    assert regularizers.get(None) is None and regularizers.get(torch.sum) is torch.sum
    with pytest.raises(TypeError, match="callable"):
        regularizers.get(0.01)
    with pytest.raises(ValueError, match="l2"):
        regularizers.l2(-1)
    with pytest.raises(ValueError, match="matrix"):
        regularizers.OrthogonalRegularizer()(torch.ones(3))
