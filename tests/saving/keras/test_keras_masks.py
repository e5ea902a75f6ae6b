"""A model from a Keras file, or from an older one of ours, predicts on padded rows what it was trained to."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import kerasish
from tests.layers.contract import assert_close
from tests.saving.files import make_masks_version_1 as version_1
from tests.saving.helpers import reloaded, with_json_edited

pytestmark = [
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
    pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword"),
]
IDS = np.array([[1, 2, 0, 0, 0], [0, 3, 4, 1, 0], [1, 2, 3, 4, 2]])
STEPS = {"return_sequences": True}
FILES = Path(__file__).parents[1] / "files"


def embedding(keras):
    return keras.layers.Embedding(5, 4, keras.initializers.RandomNormal(stddev=1), mask_zero=True)


def graph(keras):
    L, ids = keras.layers, keras.Input((5,), dtype="int32")
    branches = [
        lambda x: x,
        lambda x: x * 2,
        keras.ops.tanh,
        lambda x: L.LSTM(4, return_state=True, **STEPS)(x)[0],
        lambda x: L.Bidirectional(L.GRU(4, **STEPS), merge_mode=None)(x)[0],
        L.TimeDistributed(L.Dense(4)),
        L.RMSNormalization(),
        keras.Sequential([L.SimpleRNN(4, **STEPS)]),
        lambda x: L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)]),
        lambda x: L.MultiHeadAttention(2, 2)(x * 2, x, use_causal_mask=True),
        lambda x: L.MultiHeadAttention(2, 2, dropout=0.1)(x, x),
        lambda x: L.Attention()([x * 2, x * 3, x]),
    ]
    sequences = [branch(embedding(keras)(ids)) for branch in branches]
    ends = L.GlobalAveragePooling1D(), L.GlobalMaxPooling1D()
    return keras.Model(ids, [end(sequence) for sequence in sequences for end in ends])


def stack(keras, **options):
    recurrent = keras.layers.GRU(4, **STEPS, **options), keras.layers.SimpleRNN(2)
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding(keras), *recurrent])


@pytest.mark.parametrize(("make", "suffix"), [(graph, "keras"), (stack, "keras"), (stack, "h5")])
def test_the_model_and_its_copies_predict_as_in_keras(make, suffix, keras, tmp_path):
    saved = make(keras)
    saved.save(tmp_path / f"theirs.{suffix}")
    loaded = kerasish.models.load_model(tmp_path / f"theirs.{suffix}")
    clone = kerasish.models.clone_model(loaded)
    clone.set_weights(loaded.get_weights())
    copies = reloaded(loaded, tmp_path), copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))
    expected = saved(IDS)
    for model in (loaded, clone, kerasish.Model(loaded.input, loaded.output), *copies):
        assert_close(model.predict(IDS, verbose=0), expected)
    assert_close(keras.models.load_model(tmp_path / "model.keras")(IDS), expected)


@pytest.mark.parametrize("go_backwards", [False, True])
def test_earlier_versions_hand_the_mask_on_as_it_is(go_backwards, keras, tmp_path):
    saved = stack(keras, go_backwards=go_backwards)
    saved.layers[1].supports_masking = True  # As up to 3.15.
    saved.save(tmp_path / "model.keras")
    path = with_json_edited(
        tmp_path / "model.keras", lambda data: data.update(keras_version="3.15.1"), "metadata.json"
    )
    assert_close(kerasish.models.load_model(path)(IDS), saved(IDS))


def test_training_goes_on_under_the_same_rules(keras, tmp_path):
    saved, targets = stack(keras), np.ones((3, 2))
    saved.compile(keras.optimizers.SGD(0.1), "mse")
    saved.save(tmp_path / "model.keras")
    loaded = kerasish.models.load_model(tmp_path / "model.keras")
    loaded.compile(kerasish.optimizers.SGD(0.1), "mse")
    for model in (saved, loaded):
        model.fit(np.tile(IDS, (8, 1)), np.tile(targets, (8, 1)), batch_size=3, shuffle=False, verbose=0)
    assert_close(loaded.get_weights(), saved.get_weights(), 1e-4)


def test_our_own_files_keep_our_rules(tmp_path):
    model = reloaded(stack(kerasish), tmp_path)
    assert_close(model(np.array([[1, 2, 0, 0, 0]])), model(np.array([[0, 0, 1, 0, 2]])))


def test_version_1_predicts_and_trains_as_it_did(tmp_path):
    before, after = np.load(FILES / "masks_version_1.npy")
    with kerasish.utils.custom_object_scope(version_1.custom_objects()):
        loaded = kerasish.models.load_model(FILES / "masks_version_1.keras")
        clone, again = kerasish.models.clone_model(loaded), reloaded(loaded, tmp_path)
    clone.set_weights(loaded.get_weights())
    loaded.save_weights(tmp_path / "new.weights.h5")
    built, rebuilt, fresh = (version_1.model() for _ in range(3))
    built.load_weights(FILES / "masks_version_1.weights.h5")
    rebuilt.load_weights(tmp_path / "new.weights.h5")
    cut = kerasish.Model(again.input, again.output)
    for model in (loaded, clone, again, built, rebuilt, cut, copy.deepcopy(loaded)):
        assert_close(model.predict(IDS, verbose=0), before)
    fresh.set_weights(loaded.get_weights())
    assert np.abs(fresh.predict(IDS, verbose=0) - before).max() > 0.1
    loaded.train_on_batch(IDS, np.zeros_like(before))
    assert_close(loaded.predict(IDS, verbose=0), after)


def literal(keras):
    L, ids = keras.layers, keras.Input((5,), dtype="int32")
    x, plain = embedding(keras)(ids), L.Embedding(5, 4)(ids)
    sequences = [
        *(L.Add()([x, plain]), L.Concatenate()([x, plain]), L.Dot(2)([x, x]), x * 2, x[:, 1:]),
        *(L.Conv1D(2, 3, padding="same")(x), L.MaxPooling1D()(x), L.GroupNormalization(2)(x)),
    ]
    return keras.Model(ids, [L.GlobalAveragePooling1D()(sequence) for sequence in sequences])


def test_weights_from_keras_bring_its_rules_to_a_model_built_in_code(keras, tmp_path):
    saved, built = literal(keras), literal(kerasish)
    saved.save_weights(tmp_path / "theirs.weights.h5")
    saved.save(tmp_path / "theirs.keras")
    built.load_weights(tmp_path / "theirs.weights.h5")
    for model in (built, kerasish.models.load_model(tmp_path / "theirs.keras")):
        assert_close(model.predict(IDS, verbose=0), saved(IDS))


def test_softmax_lines_a_mask_up_as_keras_did(keras, tmp_path):
    saved = keras.Sequential([keras.Input((4,), dtype="int32"), embedding(keras), keras.layers.Softmax()])
    saved.save(tmp_path / "model.keras")
    assert_close(kerasish.models.load_model(tmp_path / "model.keras")(IDS[:1, :4]), saved(IDS[:1, :4]))


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_branch_beside_attention_sees_the_mask_if_it_did_in_keras(depth, keras, tmp_path):
    L, ids = keras.layers, keras.Input((5,), dtype="int32")
    x = branch = embedding(keras)(ids)
    for _ in range(depth):
        branch = L.Dense(4)(branch)
    pooled = [L.GlobalAveragePooling1D()(y) for y in (branch, L.MultiHeadAttention(2, 2)(x, x))]
    for outputs in (pooled, pooled[::-1]):
        saved = keras.Model(ids, outputs)
        saved.save(tmp_path / "theirs.keras")
        loaded = kerasish.models.load_model(tmp_path / "theirs.keras")
        for model in (loaded, reloaded(loaded, tmp_path), kerasish.Model(loaded.input, loaded.output)):
            assert_close(model(IDS), saved(IDS))
