import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import Input, Sequential, Variable, layers
from tests.layers.contract import Case, assert_close, assert_matches_keras

FORMATS = st.sampled_from(["channels_last", "channels_first"])
X = np.random.default_rng(0).uniform(size=(2, 5, 7, 3)).astype("float32")
FIXED = {
    "RandomRotation": {"factor": (0.11, 0.11)},
    "RandomZoom": {"height_factor": (0.37, 0.37), "width_factor": (-0.21, -0.21)},
    "RandomTranslation": {"height_factor": (0.26, 0.26), "width_factor": (-0.41, -0.41)},
}


@given(
    st.sampled_from(list(FIXED)),
    st.sampled_from(["reflect", "wrap", "constant", "nearest"]),
    st.sampled_from(["bilinear", "nearest"]),
    FORMATS,
    st.sampled_from([X, X[0]]),
)
def test_geometry_matches_keras(keras, name, fill_mode, interpolation, data_format, x):
    options = {"fill_mode": fill_mode, "interpolation": interpolation, "data_format": data_format}
    ours, theirs = (getattr(L, name)(**FIXED[name], **options, fill_value=2) for L in (layers, keras.layers))
    assert_close(ours(x, training=True), theirs(x, training=True))


def test_shear_is_keras_shear_to_either_side(keras):
    factors, batch = ((0.3, 0.3), (0.1, 0.1)), X[:1].repeat(16, 0)
    ours, theirs = (L.RandomShear(*factors, seed=0)(batch, training=True) for L in (layers, keras.layers))
    distances = (ours[:, None] - theirs).abs().amax((2, 3, 4))
    assert distances.amin(0).max() < 1e-5 and distances.amin(1).max() < 1e-5 < distances[0].max()


def test_brightness_matches_keras(keras):
    ours, theirs = (L.RandomBrightness((0.2, 0.2), (-1, 1))(X, training=True) for L in (layers, keras.layers))
    assert_close(ours, theirs)


@pytest.mark.parametrize(("factor", "low", "high"), [(0.5, 0.5, 1.5), ((0.3, 0.1), 0.7, 1.1)])
def test_contrast_follows_its_formula(factor, low, high):
    batch, mean = X[:1].repeat(300, 0), X[0].mean((0, 1))
    result = layers.RandomContrast(factor, (-9, 9))(batch, training=True).numpy()
    contrast = result.std((1, 2))[:, 0] / X[0, ..., 0].std()
    assert_close(result, mean + contrast[:, None, None, None] * (batch - mean))
    np.testing.assert_allclose([contrast.min(), contrast.max()], [low, high], atol=0.02)
    assert layers.RandomContrast(factor, (0, 1))(batch, training=True).max() == 1
    last, first = (
        layers.RandomContrast(factor, seed=1, data_format=f"channels_{end}") for end in ("last", "first")
    )
    assert_close(first(np.moveaxis(X, 3, 1), training=True).movedim(1, 3), last(X, training=True))


@pytest.mark.parametrize(
    ("mode", "axes"),
    [("horizontal", [(), 1]), ("vertical", [(), 0]), ("horizontal_and_vertical", [(), 0, 1, (0, 1)])],
)
def test_every_flip_is_exact_and_as_likely(mode, axes):
    result = layers.RandomFlip(mode)(X[:1].repeat(400, 0), training=True).numpy()
    shares = np.array([(result == np.flip(X[0], axis)).all((1, 2, 3)).mean() for axis in axes])
    assert shares.sum() == pytest.approx(1) and abs(shares - 1 / len(axes)).max() < 0.07


def test_zoom_keeps_proportions_and_a_seed_repeats():
    ramp = np.add.outer(np.arange(9.0), np.arange(9.0))[None, ..., None].repeat(4, 0)
    first, twin = (layers.RandomZoom(0.5, seed=1) for _ in range(2))
    result = first(ramp, training=True)
    assert_close(result, result.transpose(1, 2))
    assert torch.equal(result, twin(ramp, training=True)) and not torch.equal(result[0], result[1])
    assert not torch.equal(result, first(ramp, training=True))


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_random_crop_reaches_every_place_and_resizes_otherwise(keras, data_format):
    image = np.arange(12.0).reshape((3, 4, 1) if data_format == "channels_last" else (1, 3, 4))
    layer = layers.RandomCrop(3, 2, data_format=data_format)
    crops = {tuple(layer(image, training=True).flatten().tolist()) for _ in range(30)}
    assert crops == {tuple(left + np.array([0, 1, 4, 5, 8, 9])) for left in range(3)}
    expected = keras.layers.Resizing(2, 2, crop_to_aspect_ratio=True, data_format=data_format)(X)
    assert_close(layers.RandomCrop(2, 2, data_format=data_format)(X, training=False), expected)


@given(st.integers(1, 9), st.integers(1, 9), FORMATS, st.sampled_from(["Resizing", "CenterCrop"]))
def test_sizes_match_keras(keras, height, width, data_format, name):
    case = Case(lambda L: getattr(L, name)(height, width, data_format=data_format), [(2, 5, 6, 4)])
    assert_matches_keras(case, keras)


def test_unknown_sizes_and_single_images():
    stack = [layers.RandomRotation(0.1), layers.RandomFlip(), layers.Resizing(4, 3)]
    assert Sequential([Input((None, None, 3)), *stack]).output_shape == (None, 4, 3, 3)
    assert Sequential(stack)((X[0] * 255).astype("uint8"), training=True).shape == (4, 3, 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: layers.RandomFlip()(Input((28, 28))), "Add a channel axis"),
        (lambda: layers.RandomFlip()(X[0, 0]), "3 axes"),
        (lambda: layers.RandomFlip()({"images": X}), "a dict"),
        (lambda: layers.RandomFlip("horizontally"), "mode"),
        (lambda: layers.RandomRotation(20), r"\[-1, 1\]"),
        (lambda: layers.RandomZoom((-1, 0)), "height_factor"),
        (lambda: layers.RandomShear((0, 0.1, 0.2)), "two numbers"),
        (lambda: layers.Resizing(2, 2, "cubic"), "interpolation"),
        (lambda: layers.Resizing(2, 2, crop_to_aspect_ratio=True, pad_to_aspect_ratio=True), "not both"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(
    ("name", "value_range", "scale", "offset", "fits"),
    [
        ("RandomBrightness", (0, 255), 1, 0, False),
        ("RandomBrightness", (0, 255), 2, -1, False),
        ("RandomBrightness", (0, 1), 255, 0, False),
        ("RandomContrast", (0, 255), 2, -1, False),
        ("RandomContrast", (0, 255), 1, 0, True),
        ("RandomBrightness", (0, 255), 265, -5, True),
        ("RandomBrightness", (-1, 1), 2, -1, True),
    ],
)
def test_a_value_range_must_fit_the_images(name, value_range, scale, offset, fits, run_eagerly):
    def pipeline():
        return Sequential([layers.Rescaling(scale, offset), getattr(layers, name)(0.2, value_range)])

    images = np.random.default_rng(0).uniform(size=(400, 2, 2, 3))
    model = Sequential([Input((2, 2, 3)), pipeline(), layers.Flatten(), layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=run_eagerly, jit_compile=False)
    model.evaluate(images, np.zeros(400), verbose=0)
    for run in (
        lambda: model.fit(images, np.zeros(400), verbose=0),
        lambda: pipeline()(images, training=True),
    ):
        with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="would spoil them"):
            run()


def test_a_factor_follows_a_variable():
    factor = Variable(0.0, trainable=False)
    layer = layers.RandomBrightness((factor, factor), (0, 1))
    factor.assign(0.25)
    assert_close(layer(X, training=True), (X + 0.25).clip(max=1))


def test_noise_may_take_images_beyond_their_range():
    pipeline = Sequential([layers.GaussianNoise(0.3), layers.RandomBrightness(0.2, (0, 1))])
    outputs = pipeline(np.random.default_rng(0).uniform(size=(8, 8, 8, 3)), training=True)
    assert (outputs.min(), outputs.max()) == (0, 1)
