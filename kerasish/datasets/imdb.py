"""The Large Movie Review Dataset, by Andrew Maas and others: IMDB reviews, negative (0) or positive (1)."""

import json

from kerasish.datasets import arrays, sources, words


def load_data(
    path: str = "imdb.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> arrays.Splits:
    """Return 25,000 training and 25,000 test reviews, shuffled by `seed`, each a list of word numbers.

    A word's number is its rank by frequency plus `index_from`, and each text opens with `start_char`. Numbers
    below `skip_top` or from `num_words` up become `oov_char`, or are left out if that is None. `num_words`
    defaults to the largest number. Texts of `maxlen` words or more are dropped, not cut. `path` is the file's
    name in the cache.
    """
    pairs = arrays.shuffled(*arrays.read_splits(sources.fetch("imdb.npz", path)), seed=seed)
    train, test = words.encode(pairs, num_words, skip_top, maxlen, start_char, oov_char, index_from)
    return train, test


def get_word_index(path: str = "imdb_word_index.json") -> dict[str, int]:
    """Return each word's rank by frequency, from 1. Add `index_from` to get its number in `load_data`."""
    return json.loads(sources.fetch("imdb_word_index.json", path).read_bytes())
