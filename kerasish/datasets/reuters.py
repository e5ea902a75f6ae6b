"""Newswires from the Reuters-21578 collection, each on one of 46 topics."""

import json

from kerasish.core import arguments
from kerasish.datasets import arrays, sources, words

_TOPICS = (
    "cocoa grain veg-oil earn acq wheat copper housing money-supply coffee sugar trade reserves ship cotton "
    "carcass crude nat-gas cpi money-fx interest gnp meal-feed alum oilseed gold tin strategic-metal "
    "livestock retail ipi iron-steel rubber heat jobs lei bop zinc orange pet-chem dlr gas silver wpi hog "
    "lead"
)


def load_data(
    path: str = "reuters.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    test_split: float = 0.2,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> arrays.Splits:
    """Return 11,228 newswires as lists of word numbers, with the fraction `test_split` set aside for testing.

    The other arguments are those of `imdb.load_data`.
    """
    test_split = arguments.number("test_split", test_split, 0, 1, "[)")
    pairs = arrays.shuffled(arrays.read_pair(sources.fetch("reuters.npz", path)), seed=seed)
    [pair] = words.encode(pairs, num_words, skip_top, maxlen, start_char, oov_char, index_from)
    return arrays.split(pair, test_split)


def get_word_index(path: str = "reuters_word_index.json") -> dict[str, int]:
    """Return each word's rank by frequency, from 1. Add `index_from` to get its number in `load_data`."""
    return json.loads(sources.fetch("reuters_word_index.json", path).read_bytes())


def get_label_names() -> tuple[str, ...]:
    """Return the topic of each label."""
    return tuple(_TOPICS.split())
