import pytest
import torch

from kerasish import constraints
from tests.ops.oracle import assert_same, floats


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("non_neg", ()),
        ("max_norm", ()),
        ("MaxNorm", (3, [0, 1])),
        ("MaxNorm", (float("inf"), None)),
        ("unit_norm", ()),
        ("UnitNorm", (-1,)),
        ("min_max_norm", ()),
        ("MinMaxNorm", (1.5, 2.0, 0.3, 1)),
    ],
)
def test_matches_keras(keras, name, args):
    theirs = getattr(keras.constraints, name)(*args)
    config = keras.constraints.serialize(theirs)
    for ours in (getattr(constraints, name)(*args), constraints.deserialize(config)):
        assert_same(ours, theirs, floats(3, 4, 5))
        assert constraints.serialize(ours) == config
        assert not ours(torch.zeros(2, 2)).any()
    assert type(constraints.get(name)).__name__ == type(theirs).__name__


def test_get_and_bad_input():
    assert constraints.get(None) is None and constraints.get(torch.abs) is torch.abs
    with pytest.raises(TypeError, match="callable"):
        constraints.get(3)
    with pytest.raises(TypeError, match="axis"):
        constraints.NonNeg(axis=0)
    with pytest.raises(ValueError, match="max_value"):
        constraints.MinMaxNorm(2, 1)
    with pytest.raises(ValueError, match="no axis 2"):
        constraints.MaxNorm(axis=2)(torch.ones(2, 2))
