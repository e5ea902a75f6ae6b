"""Files cross to and from the Keras that people have, such as Colab's 3.13."""

import inspect

import h5py
import numpy as np
import pytest

import kerasish
from kerasish import initializers, layers, losses, metrics
from kerasish.core import registry
from kerasish.saving import limits
from tests.layers.contract import all_cases
from tests.saving.helpers import assert_equal, with_json_edited
from tests.saving.test_with_keras import subclassed

# The constructors' parameters that Keras 3.16 has and 3.8 lacks.
ADDED = {
    "layers.BatchNormalization": "renorm renorm_clipping renorm_momentum",
    "layers.InputLayer": "ragged",
    "layers.IntegerLookup": "oov_method salt",
    "layers.MultiHeadAttention": "sliding_window use_gate",
    "layers.Resizing": "antialias",
    "layers.StringLookup": "oov_method salt",
    "losses.SparseCategoricalCrossentropy": "axis label_smoothing",
    "metrics.SparseCategoricalCrossentropy": "ignore_class",
}
ADDED_TO_SEVERAL = "input_axes output_axes lora_alpha quantization_config"


def refused(part):
    """The settings in a description that Keras 3.8 does not know."""
    values = limits.dicts_in(registry.serialize(part))
    records = [value for value in values if "class_name" in value]
    return {
        key
        for record in records
        for key in (*ADDED_TO_SEVERAL.split(), *ADDED.get(_path(record), "").split())
        if isinstance(record["config"], dict) and key in record["config"]
    }


def _path(record):
    return f"{str(record.get('module')).removeprefix('keras.')}.{record['class_name']}"


def test_no_newer_setting_is_written_at_its_default():
    kinds = [kind for family in ("initializers", "losses", "metrics") for kind in registry.members(family)]
    parts = [
        kind()
        for kind in filter(inspect.isclass, kinds)
        if all(p.default is not p.empty for p in inspect.signature(kind).parameters.values())
    ]
    assert len(parts) > 50
    assert refused(parts) == set()
    for layer in (case.layer() for case in all_cases()):
        assert [key for key in refused(layer) if not layer.get_config().get(key)] == []


@pytest.mark.parametrize(
    "make, settings",
    [
        (initializers.HeNormal, {"input_axes": [0], "output_axes": [1]}),
        (lambda **more: layers.MultiHeadAttention(1, 2, **more), {"sliding_window": 2, "use_gate": True}),
        (lambda **more: layers.Resizing(2, 2, **more), {"antialias": True}),
        (losses.SparseCategoricalCrossentropy, {"axis": 1, "label_smoothing": 0.1}),
        (metrics.SparseCategoricalCrossentropy, {"ignore_class": 0}),
    ],
)
def test_newer_settings_come_back_whether_written_or_not(make, settings):
    assert refused(make(**settings)) == settings.keys()
    for part in (make(), make(**settings)):
        assert registry.deserialize(registry.serialize(part)).get_config() == part.get_config()


def negation(library):
    class Negation(library.layers.Layer):
        def call(self, x, training=True):
            return -x if training else x

    return Negation


@pytest.mark.parametrize("version", ["3.13.2", "3.16.0"])
def test_augmentations_in_a_graph_rest_in_predictions(version, keras, tmp_path):
    """Before 3.16, Keras writes `training=True` for a plain call of a layer that has this default."""
    x, path = keras.Input((4, 4, 1)), tmp_path / "a.keras"
    noises = [keras.layers.RandomFlip(), negation(keras)(), keras.layers.Dropout(0.5)]
    keras.Model(x, [layer(x, training=True) for layer in noises]).save(path)
    path = with_json_edited(path, lambda facts: facts.update(keras_version=version), "metadata.json")
    images = np.random.rand(16, 4, 4, 1).astype("float32")
    outputs = kerasish.models.load_model(path, {"Negation": negation(kerasish)}).predict(images, verbose=0)
    assert [(output == images).all() for output in outputs] == [version < "3.16"] * 2 + [False]


def test_augmentations_from_json_rest_if_keras_wrote_it(keras):
    images = np.random.rand(16, 4, 4, 1).astype("float32")
    for library in (keras, kerasish):
        x = library.Input((4, 4, 1))
        text = library.Model(x, library.layers.RandomFlip()(x, training=True)).to_json()
        assert (kerasish.models.model_from_json(text).predict(images) == images).all() == (library is keras)


def test_a_list_in_a_list_as_keras_kept_it_before_3_15(keras, tmp_path):
    theirs, ours, path = subclassed(keras), subclassed(kerasish), tmp_path / "a.weights.h5"
    theirs.save_weights(path)
    with h5py.File(path, "r+") as file:
        file.move("blocks/container/dense", "layers/dense_2")
    ours.load_weights(path)
    assert_equal(ours.get_weights(), theirs.get_weights())
