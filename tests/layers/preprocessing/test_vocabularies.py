"""The values in `FROM_KERAS`, and the layout of the files, are those of Keras 3.16 on TensorFlow."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from kerasish import Input, Model, Sequential, layers, models, ops
from kerasish.layers import CategoryEncoding, IntegerLookup, StringLookup, TextVectorization
from tests.layers.contract import assert_close

CORPUS = ["The cat sat on the mat.", "The dog; the DOG's bone!", "Élan vital", "a cat, a dog"]
TEXTS = ["the cat ate THE bone", "", "Élan zebra dog dog"]
FROM_KERAS = [
    (
        {},
        ["", "[UNK]", "the", "dog", "cat", "a", "Élan", "vital", "sat", "on", "mat", "dogs", "bone"],
        [[2, 4, 1, 2, 12], [0] * 5, [6, 1, 3, 3, 0]],
    ),
    (
        {"ngrams": 2, "max_tokens": 7, "output_mode": "count"},
        ["[UNK]", "the", "dog", "cat", "a", "Élan vital", "Élan"],
        [[6, 2, 0, 1, 0, 0, 0], [0] * 7, [4, 0, 2, 0, 0, 0, 1]],
    ),
    (
        {"max_tokens": 5, "output_mode": "tf_idf"},
        ["[UNK]", "the", "dog", "cat", "a"],
        [[1.82025, 1.6946, 0, 0.8473, 0], [0] * 5, [1.82025, 0, 1.6946, 0, 0]],
    ),
    (
        {"split": "character", "max_tokens": 6, "output_sequence_length": 4},
        ["", "[UNK]", " ", "t", "a", "o"],
        [[3, 1, 1, 2], [0] * 4, [1, 1, 4, 1]],
    ),
]


def adapted(data=CORPUS, kind=TextVectorization, **options):
    layer = kind(**options)
    layer.adapt(data)
    return layer


@pytest.mark.parametrize(("options", "vocabulary", "expected"), FROM_KERAS)
def test_the_values_of_keras_survive_every_copy(options, vocabulary, expected):
    layer, from_state, store = adapted(**options), TextVectorization(**options), {}
    assert layer.get_vocabulary() == vocabulary and layer.vocabulary_size() == len(vocabulary)
    assert layer.save_assets() == {"vocabulary.txt": "\n".join(vocabulary).encode()}
    from_state.load_state_dict(layer.state_dict())
    # A file of Keras's: the model is built from a config without tokens, and gets them afterwards.
    loaded = TextVectorization.from_config(options | {"vocabulary_size": len(vocabulary), "sparse": False})
    loaded_model = Sequential([Input((1,), dtype="string"), loaded])
    layer.save_own_variables(store)
    loaded.load_own_variables(store)
    loaded.load_assets(layer.save_assets())
    model = Sequential([Input((), dtype="string"), layer])
    for twin in (
        layer,
        from_state,
        loaded_model,
        models.clone_model(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(twin(TEXTS), np.array(expected))


@pytest.mark.parametrize(
    "wrap",
    [
        np.array,
        pd.Series,
        iter,
        lambda texts: np.array(texts, object)[:, None],
        lambda texts: [text.encode() for text in texts],
        lambda texts: ((texts[i : i + 2], np.zeros(2)) for i in (0, 2)),
    ],
)
def test_adapt_takes_every_kind_of_text(wrap):
    assert adapted(wrap(CORPUS)).get_vocabulary() == FROM_KERAS[0][1]


def test_idf_weights_are_stored_in_both_places_where_keras_looks():
    layer, outer, inner = adapted(output_mode="tf_idf", max_tokens=20, pad_to_max_tokens=True), {}, {}
    layer.save_own_variables(outer)
    layer._lookup_layer.save_own_variables(inner)
    assert outer["idf_weights"].shape == (20,)
    assert_close(inner, outer, 0)


@pytest.mark.parametrize("known", [[5, 9, 7], [3, 10**7], [2**63 - 1, 2**63 - 4], [-(2**63), 2**63 - 1]])
def test_integers_are_found_whether_they_lie_close_together_or_far_apart(known):
    asked = [*known, 0, 6, 8, 2**63 - 2, -(2**63)]
    expected = [known.index(value) + 1 if value in known else 0 for value in asked]
    assert IntegerLookup(vocabulary=known)(np.array(asked)).tolist() == expected


def test_a_text_model_learns():
    stack = [
        layers.Embedding(13, 4, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, "sigmoid"),
    ]
    model = Sequential([adapted(), *stack])
    model.compile("adam", "binary_crossentropy")
    model.optimizer.learning_rate = 0.1
    model.fit(CORPUS, [1, 0, 0, 1], epochs=20, verbose=0)
    assert model.predict(CORPUS, verbose=0).round().ravel().tolist() == [1, 0, 0, 1]


def test_shapes_and_functions():
    def make(**options):
        return TextVectorization(vocabulary=["a", "b"], **options)

    assert make()("b a").tolist() == [3, 2]
    assert make()([""]).tolist() == [[0]]
    assert make(split=None)(["b", "a b"]).tolist() == [3, 1]
    assert make(split=None, output_sequence_length=3)([["b", "a"]]).tolist() == [[3, 2, 0]]
    assert make(output_mode="one_hot")(["b", ""]).tolist() == [[[0, 0, 1]], [[0, 0, 0]]]
    padded = make(output_mode="multi_hot", max_tokens=4, pad_to_max_tokens=True)
    assert padded(["a a"]).tolist() == [[0, 1, 0, 0]]
    assert make(split=None)(Input((3,), dtype="string")).shape == (None, 3)
    assert TextVectorization(ngrams=(1, 3), vocabulary=["a", "a b c"])(["a b c"]).tolist() == [[2, 1, 1, 3]]
    assert IntegerLookup(vocabulary=[3.0], mask_token=np.int64(0)).get_vocabulary() == [0, -1, 3]
    custom = make(standardize=np.char.lower, split=lambda texts: np.char.split(texts, ","))
    assert custom(["B,a", "a b"]).tolist() == [[3, 2], [1, 0]]


def test_line_breaks_survive_the_assets_and_files_can_be_given(tmp_path):
    layer, twin = adapted(["a\n\r\x85"], split="character"), TextVectorization()
    twin.load_assets(layer.save_assets())
    assert twin.get_vocabulary() == ["", "[UNK]", "\x85", "a", "\r", "\n"]
    (tmp_path / "tokens").write_text("7\n-3\n")
    assert IntegerLookup(vocabulary=tmp_path / "tokens").get_config()["vocabulary"] == [-1, 7, -3]


def test_lookups_and_their_inverses():
    strings = adapted(list("abbc"), StringLookup, mask_token="c")
    assert strings(list("abcz")).tolist() == [3, 2, 0, 1]
    inverse = StringLookup(vocabulary=strings.get_vocabulary(), mask_token="c", invert=True)
    assert inverse(torch.tensor([[3, 0, 1, 9, -4]])).tolist() == [["a", "c", "[UNK]", "[UNK]", "[UNK]"]]
    large = 2**60 + 1
    integers = adapted([5, large, large, 0], IntegerLookup, mask_token=0, num_oov_indices=2)
    assert integers([large, large - 1, 5, 0, -3]).tolist() == [3, 1, 4, 0, 2]
    assert IntegerLookup(vocabulary=[large, 5], invert=True)([1, 2, 0, 7]).tolist() == [large, 5, -1, -1]


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
@pytest.mark.parametrize("x", [[1, 3, 1], [[1], [0]], [[1, 1, 2], [3, -1, 0]]])
def test_category_encoding_matches_keras(keras, mode, x):
    x = np.array(x)
    options = {"count_weights": np.random.rand(*x.shape).astype("float32")} if mode == "count" else {}
    assert_close(*(L.CategoryEncoding(4, mode)(x, **options) for L in (layers, keras.layers)))


def in_a_model(layer):
    Sequential([Input((1,), dtype="string"), layer])
    return layer


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Sequential([TextVectorization()]).predict(TEXTS), "no vocabulary"),
        (lambda: in_a_model(TextVectorization(output_mode="count")), "no vocabulary"),
        (lambda: in_a_model(adapted(output_mode="count")).adapt(TEXTS), "expects 12 columns"),
        (lambda: adapted(["", "!"]), "no tokens"),
        (lambda: adapted()([["a", "b"]]), "one text a row"),
        (lambda: adapted()(["a", None]), "takes text"),
        (lambda: adapted(split=lambda texts: texts), "list of tokens"),
        (lambda: TextVectorization(vocabulary=["a", "a"]), "repeats"),
        (lambda: TextVectorization(vocabulary={"a"}), "sorted"),
        (lambda: TextVectorization(vocabulary=["a", ""]), "reserved"),
        (lambda: TextVectorization(3, vocabulary=["a", "b"]), "max_tokens"),
        (lambda: TextVectorization(vocabulary=["a"], output_mode="tf_idf"), "idf_weights"),
        (lambda: TextVectorization.from_config({"vocabulary": "tokens.txt"}), "never read"),
        (lambda: TextVectorization.from_config({"ragged": True}), "ragged"),
        (lambda: StringLookup(num_oov_indices=0, vocabulary=["a"])(["b"]), "does not know the token 'b'"),
        (lambda: IntegerLookup(num_oov_indices=0, vocabulary=[1])([2]), "does not know the token 2"),
        (lambda: adapted([1.5], IntegerLookup), "fraction"),
        (lambda: Sequential([Input((1,)), CategoryEncoding(3)]).predict([[3]]), "from 0 to 2, but got 3"),
        (lambda: CategoryEncoding(3)(Input((), dtype="int64")), "batch axis"),
        (lambda: CategoryEncoding(3)(["a"]), "got text"),
        (lambda: CategoryEncoding(3)([1], count_weights=[2]), "output_mode='count'"),
        (lambda: IntegerLookup(vocabulary=[1])(["a"]), "got text"),
        (lambda: IntegerLookup(vocabulary=[1.5]), "takes integers"),
        (lambda: StringLookup(pad_to_max_tokens=True), "needs `max_tokens`"),
        (lambda: StringLookup(invert=True, output_mode="count"), "`invert` needs"),
        (lambda: StringLookup(idf_weights=[1]), "needs the `vocabulary`"),
        (lambda: StringLookup(vocabulary=["a"], idf_weights=[1, 2], output_mode="tf_idf"), "each of the 1"),
        (lambda: TextVectorization(output_mode="count", output_sequence_length=2), "output_mode='int'"),
        (lambda: adapted(standardize=str.lower), "not one string"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_a_vocabulary_file_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfthe\r\ncat\r\n\r\n")
    assert layers.StringLookup(vocabulary=path).get_vocabulary() == ["[UNK]", "the", "cat"]


def test_a_state_without_tokens_replaces_a_vocabulary():
    layer = adapted()
    layer.load_state_dict(TextVectorization().state_dict())
    assert layer.get_vocabulary() == ["", "[UNK]"]


@pytest.mark.parametrize(
    ("kind", "typed", "tokens"),
    [
        (StringLookup, "\ufeffnew york \r\n\r\nlima\t\r\n \r\n", ["new york", "lima"]),
        (StringLookup, "[UNK]\na\n \nb\n\n", ["a", " ", "b"]),
        (TextVectorization, "\n[UNK]\n the\rcat \n\n", ["the", "cat"]),
        (TextVectorization, "\n\nthe\ncat", ["the", "cat"]),
        (IntegerLookup, "\ufeff 7 \r\n\r\n100000001\r\n  ", [7, 100000001]),
    ],
)
def test_a_vocabulary_file_as_it_was_typed(tmp_path, kind, typed, tokens):
    (path := tmp_path / "words.txt").write_bytes(typed.encode())
    assert kind(vocabulary=path).get_vocabulary(include_special_tokens=False) == tokens


def test_errors_name_the_file_line_or_cell(tmp_path):
    (path := tmp_path / "words.txt").write_bytes("1\ncafé\n".encode("cp1252"))
    assert StringLookup(vocabulary=path, encoding="cp1252").get_vocabulary()[1:] == ["1", "café"]
    with pytest.raises(ValueError, match="words.txt is not UTF-8"):
        StringLookup(vocabulary=path)
    path.write_text("1\n\ntwo")
    with pytest.raises(ValueError, match="Line 3 of .*words.txt.*'two'"):
        IntegerLookup(vocabulary=path)
    with pytest.raises(TypeError, match=r"nan at index \[0\]"):
        StringLookup(vocabulary=["a"])(pd.Series([np.nan, "a"]))
    with pytest.raises(TypeError, match="'n/a' at row 1"):
        IntegerLookup().adapt(["1", "n/a"])
    model = Sequential([TextVectorization(vocabulary=["a"], output_mode="count"), layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"xe9' at index \[99\].*not UTF-8"):
        model.fit([b"a"] * 99 + [b"caf\xe9"], np.zeros(100))
    assert int(model.optimizer.iterations) == 0


def test_large_ids_are_kept_apart_or_refused():
    ids = np.array([[100000001], [100000002], [100000003]])

    def model(dtype, *before):
        return Sequential([Input((1,), dtype=dtype), *before, IntegerLookup(vocabulary=ids[:, 0])])

    for data in (ids, ids.astype("uint32"), ids.tolist(), pd.DataFrame(ids)):
        for run in (model("float32"), model("float32").predict, model("int64", layers.Flatten()).predict):
            assert run(data).ravel().tolist() == [1, 2, 3]
    for made, data in [
        (model("float32"), ids.astype(float)),
        (model("float32", layers.Flatten()), ids),
        (model("int64", layers.Flatten()), ids.astype(float)),
        (model("int32"), ids + 2**32),
    ]:
        for run in (made, made.predict):
            with pytest.raises(ValueError, match="too large|cannot hold"):
                run(data)
    table = Input((2,))
    mixed = Model(table, IntegerLookup(vocabulary=ids[:, 0])(ops.cast(table[:, 0], "int64")))
    with pytest.raises(ValueError, match="too large"):
        mixed.predict(pd.DataFrame({"id": ids[:, 0], "price": 0.5}))


def test_adapt_on_a_list_of_batches_of_texts():
    whole, batched = TextVectorization(output_mode="tf_idf"), TextVectorization(output_mode="tf_idf")
    whole.adapt(CORPUS)
    batched.adapt(np.split(np.array(CORPUS), 2))
    assert (batched.get_vocabulary(), batched.idf_weights) == (whole.get_vocabulary(), whole.idf_weights)


def test_a_file_may_start_with_the_unknown_token(tmp_path):
    (path := tmp_path / "words.txt").write_text("[UNK]\na\nb\n")
    assert layers.TextVectorization(vocabulary=path).get_vocabulary() == ["", "[UNK]", "a", "b"]


def test_a_model_that_was_trained_on_rounded_ids_still_gets_them():
    ids = np.array([[100000000], [100000001]])
    lookup = layers.IntegerLookup(vocabulary=ids[:, 0])
    model = Sequential([Input((1,)), lookup])
    assert model.predict(ids, verbose=0).tolist() == [[1], [2]]
    old = models.load_model(Path(__file__).parents[2] / "saving/files/version_1_rounded_ids.keras")
    assert old.predict(ids, verbose=0).tolist() == [[1], [1]]
