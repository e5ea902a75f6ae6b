import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerasish.preprocessing import text

TEXTS = st.lists(st.text("abcAB ,.'é\n", max_size=20), min_size=1, max_size=6)
SETTINGS = st.fixed_dictionaries(
    {
        "num_words": st.sampled_from([None, 3, 50]),
        "lower": st.booleans(),
        "char_level": st.booleans(),
        "oov_token": st.sampled_from([None, "<?>"]),
        "split": st.sampled_from([" ", "b"]),
    }
)


@given(TEXTS, TEXTS, SETTINGS)
def test_the_tokenizer_is_keras_s(theirs, known, new, settings):
    pair = text.Tokenizer(**settings), theirs("text").Tokenizer(**settings)
    for tokenizer in pair:
        tokenizer.fit_on_texts([*known, ["Already", "split"]])
    ours, keras = pair
    for name in ("word_index", "index_word", "word_counts", "word_docs", "index_docs", "document_count"):
        assert getattr(ours, name) == getattr(keras, name)
    assert ours.sequences_to_texts([[0, 1, 2, 3, 99]]) == keras.sequences_to_texts([[0, 1, 2, 3, 99]])
    copies = text.tokenizer_from_json(keras.to_json()), theirs("text").tokenizer_from_json(ours.to_json())
    for tokenizer in (ours, *copies, pickle.loads(pickle.dumps(ours))):
        assert tokenizer.texts_to_sequences(new) == keras.texts_to_sequences(new)
        for mode in ("binary", "count", "freq", "tfidf"):
            np.testing.assert_allclose(tokenizer.texts_to_matrix(new, mode), keras.texts_to_matrix(new, mode))


def test_numbers_that_are_already_there():
    tokenizer = text.Tokenizer(num_words=3)
    sequences = np.array([[1, 1, 7], [2, 0, 1]])
    assert tokenizer.sequences_to_matrix(sequences, "count").tolist() == [[0, 2, 0], [1, 1, 1]]
    tokenizer.fit_on_sequences(sequences)
    assert json.loads(tokenizer.get_config()["index_docs"]) == {"0": 1, "1": 2, "2": 1, "7": 1}


def test_an_oov_token_in_the_texts_stays_number_one():
    tokenizer = text.Tokenizer(num_words=3, oov_token="unk")
    tokenizer.fit_on_texts(["a a a b b unk"])
    assert tokenizer.texts_to_sequences(["a b unk c"]) == [[2, 1, 1, 1]]


def test_hashes_are_the_same_in_every_process(theirs):
    assert text.one_hot("The cat, the dog", 50) == theirs("text").hashing_trick("The cat, the dog", 50, "md5")
    assert text.hashing_trick("a bb", 9, len) == [2, 3]


def test_mistakes():
    tokenizer = text.Tokenizer()
    with pytest.raises(ValueError, match="fit_on_texts"):
        tokenizer.texts_to_sequences(["a"])
    with pytest.raises(TypeError, match="text 1 is nan"):
        tokenizer.fit_on_texts(["a", float("nan")])
    with pytest.raises(TypeError, match="one string"):
        tokenizer.fit_on_texts("a b")
    with pytest.raises(TypeError, match="column names"):
        tokenizer.fit_on_texts(pd.DataFrame({"review": ["a b"]}))
    tokenizer.fit_on_texts(["a b"])
    with pytest.raises(ValueError, match="negative"):
        tokenizer.sequences_to_matrix([[-1]])


def test_an_analyzer_splits_but_is_not_saved():
    tokenizer = text.Tokenizer(analyzer=lambda line: line.split("|"))
    tokenizer.fit_on_texts(["A b|c|c"])
    assert tokenizer.word_index == {"c": 1, "A b": 2}
    loaded = text.tokenizer_from_json(tokenizer.to_json())
    with pytest.raises(ValueError, match="Set `tokenizer.analyzer` again"):
        loaded.texts_to_sequences(["A b|c"])
    loaded.analyzer = tokenizer.analyzer
    assert loaded.texts_to_sequences(["A b|c"]) == [[2, 1]]


@pytest.mark.parametrize(("num_words", "message"), [(None, "number of columns"), (3, "'tfidf' needs")])
def test_a_matrix_before_fitting(num_words, message):
    with pytest.raises(ValueError, match=message):
        text.Tokenizer(num_words).sequences_to_matrix([[1]], "tfidf")
