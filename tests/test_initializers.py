import inspect
import json

import numpy as np
import pytest
import torch
from scipy import stats

from kerasish import initializers, random
from kerasish.core import registry

CLASSES = registry.members("initializers")
RANDOM = [kind for kind in CLASSES if "seed" in inspect.signature(kind).parameters]


def assert_same_distribution(keras, name, shape, **settings):
    ours = getattr(initializers, name)(seed=1, **settings)(shape).numpy().ravel()
    theirs = getattr(keras.initializers, name)(seed=2, **settings)(shape).numpy().ravel()
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3
    assert ours.std() == pytest.approx(theirs.std(), rel=0.025)
    if name not in ("RandomNormal", "Orthogonal") and settings.get("distribution") != "untruncated_normal":
        np.testing.assert_allclose([ours.min(), ours.max()], [theirs.min(), theirs.max()], rtol=0.01)


@pytest.mark.parametrize("kind", RANDOM)
@pytest.mark.parametrize("shape", [(300, 80), (3, 3, 30, 90)])
def test_defaults_draw_as_in_keras(keras, kind, shape):
    assert_same_distribution(keras, kind.__name__, shape)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RandomNormal", {"mean": 1, "stddev": 2}),
        ("TruncatedNormal", {"mean": 1, "stddev": 2}),
        ("RandomUniform", {"minval": 1, "maxval": 3}),
        ("VarianceScaling", {"scale": 3, "mode": "fan_out", "distribution": "untruncated_normal"}),
        ("VarianceScaling", {"mode": "fan_avg", "distribution": "normal"}),
        ("GlorotUniform", {"input_axes": [0], "output_axes": [1, 2]}),
        ("HeNormal", {"input_axes": [0, 1], "output_axes": [-1]}),
    ],
)
def test_settings_draw_as_in_keras(keras, name, settings):
    assert_same_distribution(keras, name, (128, 8, 24), **settings)


def test_a_vector_has_its_length_as_both_fans(keras):
    assert_same_distribution(keras, "GlorotUniform", (20000,))
    assert initializers.HeNormal()(()).shape == ()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (2, 2, 3, 4)])
def test_orthogonal(shape):
    matrix = initializers.Orthogonal(2)(shape).reshape(-1, shape[-1])
    torch.testing.assert_close(torch.linalg.svdvals(matrix), torch.full((min(matrix.shape),), 2.0))


def test_orthogonal_favours_no_sign():
    assert abs(np.mean([initializers.Orthogonal()((2, 2))[0, 0] for _ in range(200)])) < 0.2


def test_constants():
    assert initializers.Zeros()((2,), "int32").tolist() == [0, 0]
    assert initializers.get("one")((1, 2)).tolist() == [[1, 1]]
    assert initializers.Identity(2)((3, 2)).tolist() == [[2, 0], [0, 2], [0, 0]]
    assert initializers.Constant(0.1)((), "float64").item() == 0.1
    value = np.array([1, 2], "float32")
    initializers.Constant(value)((2,)).zero_()
    assert initializers.Constant(value)((2, 2)).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("kind", RANDOM)
def test_seeds(kind):
    def repeats(initializer):
        return torch.equal(initializer((3, 3)), initializer((3, 3)))

    assert repeats(kind(seed=0)) and not repeats(kind()) and not repeats(kind(seed=random.SeedGenerator(0)))


@pytest.mark.parametrize("kind", CLASSES)
def test_types_and_configs(keras, kind):
    for dtype in ("float16", "bfloat16", "float64"):
        assert kind()((2, 3), dtype).dtype is getattr(torch, dtype)
    theirs = keras.initializers.serialize(getattr(keras.initializers, kind.__name__)())
    ours = initializers.serialize(initializers.deserialize(theirs))
    for newer in (
        "input_axes",
        "output_axes",
    ):  # Keras 3.13 refuses them, so they are left out at their default.
        assert theirs["config"].pop(newer, None) is None
    assert ours == theirs


def test_every_keras_name(keras):
    names = [name for name, kind in vars(keras.initializers).items() if inspect.isclass(kind)]
    for name in names:
        if "stft" not in name.lower() and name != "Initializer":
            kind = getattr(initializers, name)
            assert kind.__name__ == getattr(keras.initializers, name).__name__
            assert type(initializers.get(name)) is kind
    assert type(initializers.get("uniform")) is initializers.RandomUniform


def test_subclasses_functions_and_seed_generators_are_saved():
    class Ramp(initializers.Initializer):
        def __init__(self, step):
            self.step = step

    def reloaded(initializer):
        return initializers.deserialize(
            json.loads(json.dumps(initializers.serialize(initializer))), {"Ramp": Ramp}
        )

    assert reloaded(Ramp(3)).step == 3
    assert reloaded(initializers.HeNormal(random.SeedGenerator(4))).seed.seed == 4
    assert initializers.get(np.ones) is np.ones and initializers.get(None) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: initializers.get("he_norml"), "he_normal"),
        (lambda: initializers.VarianceScaling(mode="fanin"), "fan_in"),
        (lambda: initializers.HeNormal(input_axes=[0]), "both"),
        (lambda: initializers.HeNormal(seed=0.5), "seed"),
        (lambda: initializers.HeNormal()((2,), "int32"), "floats"),
        (lambda: initializers.RandomUniform(1, 0), "maxval"),
        (lambda: initializers.Orthogonal()((3,)), "two axes"),
        (lambda: initializers.Identity()((3,)), "matrix"),
        (lambda: initializers.Constant([1, 2])((3,)), "cannot fill"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
