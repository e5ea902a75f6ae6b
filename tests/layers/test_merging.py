import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import Input, layers
from kerasish.core import tags
from tests.layers.contract import Case, assert_close, assert_matches_keras

ELEMENTWISE = ["add", "subtract", "multiply", "average", "maximum", "minimum"]


@pytest.mark.parametrize("has_masks", [(1, 1, 1), (0, 1, 1), (1, 0, 1)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in [*ELEMENTWISE, "concatenate"]), ("concatenate", {"axis": 1})],
)
def test_masks_merge_as_in_keras_but_an_input_without_one_has_no_say(keras, name, settings, has_masks):
    ours, theirs = [], []
    for has_mask in has_masks[: 2 if name == "subtract" else 3]:
        x, mask = torch.randn(4, 6, 3), torch.rand(4, 6) < 0.5 if has_mask else None
        ours.append(tags.with_mask(x, mask))
        theirs.append(tags.with_mask(x.clone(), mask))
    actual, expected = (
        getattr(L, name)(xs, **settings) for L, xs in ((layers, ours), (keras.layers, theirs))
    )
    assert_close(actual, expected)
    if not (all(has_masks) or settings):
        masked = [x for x in theirs if tags.get_mask(x) is not None]
        expected = keras.layers.add(masked * 2)
    assert torch.equal(tags.get_mask(actual), tags.get_mask(expected))


@given(st.integers(2, 4), st.integers(2, 4), st.booleans(), st.data())
def test_dot_matches_keras(keras, first_rank, second_rank, normalize, data):
    shapes, axes = [[2, 3, 4, 2][:first_rank], [2, 2, 3, 4][:second_rank]], []
    for shape in shapes:
        axes.append(data.draw(st.sampled_from([-1, *range(1, len(shape))])))
        shape[axes[-1]] = 5
    case = Case(lambda L: L.Dot(axes, normalize), shapes)
    assert_matches_keras(case, keras)
    assert case.model().outputs[0].shape[1:] == case.model()(case.data()).shape[1:]


def test_symbolic_shapes_and_types():
    tokens, floats = Input((None, 3), dtype="int32"), Input((5, 3))
    assert layers.add([tokens, floats]).shape == (None, 5, 3)
    assert layers.concatenate([tokens, floats], axis=1).shape == (None, None, 3)
    assert layers.concatenate([tokens, floats]).dtype == "float32"
    assert layers.concatenate([tokens, tokens]).dtype == "int32"
    assert layers.add([floats, torch.ones(1, 5, 3)]).shape == (None, 5, 3)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (layers.Add(), [(3,), (4,)], "broadcast"),
        (layers.Subtract(), [(3,)] * 3, "list of two"),
        (layers.Concatenate(), [(2, 3), (1, 3)], "differ only on axis -1"),
        (layers.Concatenate(), [(2, 3), (2,)], "differ only on axis -1"),
        (layers.Dot(1), [(3,), (1,)], "equal sizes"),
        (layers.Dot(0), [(3,), (3,)], "cannot be the batch's"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, shapes, message):
    for inputs in ([Input(shape) for shape in shapes], [torch.ones(2, *shape) for shape in shapes]):
        with pytest.raises(ValueError, match=message):
            layer(inputs)


def test_one_tensor_is_never_read_as_a_list():
    x, layer = torch.ones(2, 3), layers.Add()
    with pytest.raises(ValueError, match=r"layer\(\[a, b\]\)"):
        layer(x, x)
    layer([x, x])
    with pytest.raises(ValueError, match=r"layer\(\[a, b\]\)"):
        layer(x)


def test_dot_keeps_the_mask_of_the_steps_that_remain():
    mask = torch.tensor([[True, True, False], [True, False, False]])
    x = tags.with_mask(torch.randn(2, 3, 4), mask)
    product = layers.dot([x, x], 2)
    assert_close(product, x @ x.mT)
    assert tags.get_mask(product).equal(mask)
    assert tags.get_mask(layers.dot([x, x], 1)) is None
