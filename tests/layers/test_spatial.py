"""Layers that repeat, pad, crop and rearrange."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerasish
from kerasish import activations, config, layers
from kerasish.core import tags
from tests.layers.cases.spatial import CASES
from tests.layers.contract import Case, assert_close, assert_matches_keras
from tests.layers.test_windows import FORMATS, batch_shape, each_axis


@pytest.mark.parametrize("kind", ["UpSampling", "ZeroPadding", "Cropping"])
@given(data=st.data(), rank=st.integers(1, 3), form=FORMATS)
def test_odd_settings_match_keras(keras, kind, data, rank, form):
    options = {} if rank == 1 and kind != "ZeroPadding" else {"data_format": form}
    if kind == "UpSampling":
        amounts = st.integers(1, 3) | each_axis(rank, 1, 3) if rank > 1 else st.integers(1, 3)
        if rank == 2:
            options["interpolation"] = data.draw(st.sampled_from(["nearest", "bilinear", "bicubic"]))
    else:
        amounts = st.integers(0, 2) | each_axis(max(rank, 2), 0, 2)
        if rank > 1:
            amounts |= st.tuples(*[each_axis(2, 0, 2)] * rank)
    amount = data.draw(amounts)
    shape = batch_shape((6, 5, 7)[:rank], 2, options.get("data_format", "channels_last"))
    case = Case(lambda L: getattr(L, f"{kind}{rank}D")(amount, **options), [shape])
    assert_matches_keras(case, keras)
    assert case.model().output.shape == case.model(keras).output.shape


@pytest.mark.parametrize("case", [c for c in CASES if len(c.inputs) == 1], ids=lambda case: case.id)
def test_unknown_lengths(case):
    layer, (x,) = case.layer(), case.data()
    free = getattr(layer, "spatial_axes", (1,))
    inputs = kerasish.Input([None if axis in free else x.shape[axis] for axis in range(1, x.ndim)])
    model = kerasish.Model(inputs, layer(inputs))
    shapes = [model(data).shape for data in (x, x.repeat(3, free[0]))]
    for inferred, *real in zip(model.output.shape, *shapes, strict=True):
        assert inferred is None or real == [inferred] * 2


@pytest.mark.parametrize(
    "layer",
    [layers.UpSampling2D(), layers.Cropping2D(1), layers.Reshape((-1,)), layers.Permute((2, 1, 3))],
)
def test_integers_and_logits_pass_through(layer):
    x = torch.arange(48).reshape(1, 4, 4, 3)
    assert layer(x).dtype is x.dtype
    assert_close(layer(x), layer(x.float()), 0)
    assert_close(tags.get_logits(layer(activations.sigmoid(x.float()))).scores, layer(x), 0)


def test_layers_without_a_data_format_ignore_the_default(monkeypatch):
    monkeypatch.setattr(config, "_image_data_format", "channels_first")
    x = torch.ones(1, 4, 3)
    assert layers.UpSampling1D()(x).shape == (1, 8, 3)
    assert layers.Cropping1D()(x).shape == (1, 2, 3)
    assert layers.ZeroPadding1D()(x).shape == (1, 4, 5)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: layers.Cropping1D((1, 2)), (3, 1), "less `cropping`"),
        (lambda: layers.Cropping2D((1, 2, 3)), (9, 9, 1), "2 integers or pairs"),
        (lambda: layers.ZeroPadding2D(-1), (9, 9, 1), "at least 0"),
        (lambda: layers.UpSampling2D(interpolation="lanczos3"), (9, 9, 1), "`interpolation`"),
        (lambda: layers.Reshape((2, 4)), (4,), "4 values"),
        (lambda: layers.Reshape((-1, 3)), (4,), "4 values"),
        (lambda: layers.Reshape((-1, -1)), (4,), "at most one -1"),
        (lambda: layers.Reshape(4), (4,), "tuple of integers"),
        (lambda: layers.Permute((0, 1)), (2, 2), "1 to 2"),
        (lambda: layers.Permute((2, 1)), (2,), "3 axes"),
        (lambda: layers.RepeatVector(2), (2, 2), "2 axes"),
    ],
)
def test_refusals(make, shape, message):
    for inputs in (kerasish.Input(shape), torch.ones(2, *shape)):
        with pytest.raises(ValueError, match=message):
            make()(inputs)


def test_cropping_refuses_a_short_input_after_the_build():
    layer = layers.Cropping1D(2)
    layer(torch.ones(1, 5, 1))
    with pytest.raises(ValueError, match="too small"):
        layer(torch.ones(1, 4, 1))
