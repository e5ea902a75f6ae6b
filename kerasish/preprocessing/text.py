"""Words to numbers, through a fitted vocabulary or a hash."""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from kerasish.core import arguments
from kerasish.data.convert import is_instance_of

PUNCTUATION = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
# A string, or a list of tokens that are already split.
Text: TypeAlias = str | Sequence[str]
Analyzer: TypeAlias = Callable[[str], Iterable[str]]

_SETTINGS = ("num_words", "filters", "lower", "split", "char_level", "oov_token")
_TABLES = ("word_counts", "word_docs", "index_docs", "index_word", "word_index")


def text_to_word_sequence(
    input_text: str, filters: str = PUNCTUATION, lower: bool = True, split: str = " "
) -> list[str]:
    """Cut a text into words at `split` and at each character of `filters`.

    >>> text_to_word_sequence("Well, it's here.")
    ['well', "it's", 'here']
    """
    text = input_text.lower() if lower else input_text
    return list(filter(None, text.translate(dict.fromkeys(map(ord, filters), split)).split(split)))


def _md5(word: str) -> int:
    return int(hashlib.md5(word.encode(), usedforsecurity=False).hexdigest(), 16)


def hashing_trick(
    text: str,
    n: int,
    hash_function: Callable[[str], int] | str | None = None,
    filters: str = PUNCTUATION,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """Give each word a number from 1 to n - 1 by its hash. Different words may get the same one.

    The default hash is "md5", which unlike Python's `hash` is the same in every process.
    """
    buckets = arguments.integer("n", n, minimum=2) - 1
    if not callable(hash_function):
        arguments.one_of("hash_function", hash_function, ("md5", None))
        hash_function = _md5
    words = text_to_word_sequence(text, filters, lower, split) if analyzer is None else analyzer(text)
    return [1 + hash_function(word) % buckets for word in words]


def one_hot(
    input_text: str,
    n: int,
    filters: str = PUNCTUATION,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """Return `hashing_trick` with its default hash: despite the name, a number for each word."""
    return hashing_trick(input_text, n, None, filters, lower, split, analyzer)


class Tokenizer:
    """Numbers words from 1, the most frequent first. 0 is left for padding.

    Args:
        num_words: Only numbers below this are given out. `word_index` still holds every word.
        filters: Characters that separate words and are dropped.
        lower: Whether texts are turned to lower case.
        split: What else separates words.
        char_level: Whether each character is a token. `filters` then plays no part.
        oov_token: If given, it is number 1 and stands for unknown and rare words. Else they are dropped.
        analyzer: A function from a text to its words, in place of `filters`, `lower` and `split`.

    >>> tokenizer = Tokenizer(oov_token="?")
    >>> tokenizer.fit_on_texts(["the cat", "the dog"])
    >>> tokenizer.texts_to_sequences(["The dog sat."])
    [[2, 4, 1]]
    """

    def __init__(
        self,
        num_words: int | None = None,
        filters: str = PUNCTUATION,
        lower: bool = True,
        split: str = " ",
        char_level: bool = False,
        oov_token: str | None = None,
        analyzer: Analyzer | None = None,
    ) -> None:
        self.num_words = None if num_words is None else arguments.integer("num_words", num_words)
        self.filters, self.lower, self.split = filters, lower, split
        self.char_level, self.oov_token, self.analyzer = char_level, oov_token, analyzer
        self.document_count = 0
        self.word_counts: collections.Counter[str] = collections.Counter()
        self.word_docs: collections.Counter[str] = collections.Counter()
        self.index_docs: collections.Counter[int] = collections.Counter()
        self.word_index: dict[str, int] = {}
        self.index_word: dict[int, str] = {}

    def _tokenized(self, texts: Iterable[Text]) -> Iterator[list[str]]:
        if isinstance(texts, str) and not self.char_level:
            raise TypeError(
                "`texts` is one string, so each of its characters would count as a text. Pass [text], or "
                "list(text) if that is meant."
            )
        if is_instance_of(texts, "pandas", "DataFrame"):
            raise TypeError("`texts` is a DataFrame, so its column names would be read. Pass one column.")
        for place, text in enumerate(texts):
            if not isinstance(text, (str, list, tuple, np.ndarray)):
                raise TypeError(
                    f"Each text must be a string or a list of words, but text {place} is {text!r:.40}. "
                    "Decode bytes, and drop or fill missing values."
                )
            if not isinstance(text, str):
                yield [word.lower() for word in text] if self.lower else list(text)
            elif self.char_level:
                yield list(text.lower() if self.lower else text)
            elif self.analyzer is not None:
                yield list(self.analyzer(text))
            else:
                yield text_to_word_sequence(text, self.filters, self.lower, self.split)

    def fit_on_texts(self, texts: Iterable[Text]) -> None:
        """Add these texts to the counts, and number all words afresh."""
        for words in self._tokenized(texts):
            self.document_count += 1
            self.word_counts.update(words)
            self.word_docs.update(dict.fromkeys(words).keys())
        ranked = [word for word, _ in self.word_counts.most_common()]
        if self.oov_token is not None:
            ranked = list(dict.fromkeys([self.oov_token, *ranked]))
        self.index_word = dict(enumerate(ranked, 1))
        self.word_index = {word: index for index, word in self.index_word.items()}
        self.index_docs = collections.Counter({self.word_index[w]: n for w, n in self.word_docs.items()})

    def fit_on_sequences(self, sequences: Iterable[Iterable[int]]) -> None:
        """Count the documents that each number occurs in, for the mode "tfidf"."""
        for sequence in sequences:
            self.document_count += 1
            self.index_docs.update(set(map(int, sequence)))

    def _is_given_out(self, index: int | None) -> bool:
        return index is not None and (not self.num_words or index < self.num_words)

    def texts_to_sequences_generator(self, texts: Iterable[Text]) -> Iterator[list[int]]:
        """Yield the numbers of each text's words."""
        if not self.word_index:
            raise ValueError("The Tokenizer knows no words yet. Call `fit_on_texts` first.")
        unknown = None if self.oov_token is None else self.word_index.get(self.oov_token)
        for words in self._tokenized(texts):
            found = (i if self._is_given_out(i) else unknown for i in map(self.word_index.get, words))
            yield [index for index in found if index is not None]

    def texts_to_sequences(self, texts: Iterable[Text]) -> list[list[int]]:
        """Return the numbers of each text's words."""
        return list(self.texts_to_sequences_generator(texts))

    def sequences_to_texts_generator(self, sequences: Iterable[Iterable[int]]) -> Iterator[str]:
        """Yield the words of each sequence, joined by spaces."""
        for sequence in sequences:
            words = (
                self.index_word.get(index, self.oov_token) if self._is_given_out(index) else self.oov_token
                for index in map(int, sequence)
            )
            yield " ".join(word for word in words if word is not None)

    def sequences_to_texts(self, sequences: Iterable[Iterable[int]]) -> list[str]:
        """Return the words of each sequence, joined by spaces."""
        return list(self.sequences_to_texts_generator(sequences))

    def texts_to_matrix(self, texts: Iterable[Text], mode: str = "binary") -> np.ndarray:
        """Return `sequences_to_matrix` of the texts' numbers."""
        return self.sequences_to_matrix(self.texts_to_sequences(texts), mode)

    def sequences_to_matrix(self, sequences: Sequence[Sequence[int]], mode: str = "binary") -> np.ndarray:
        """Return a row for each sequence and a column for each number.

        For a number that occurs c > 0 times, `mode` gives 1 ("binary"), c ("count"), c / length ("freq") or
        (1 + log c) log(1 + documents / (1 + documents with it)) ("tfidf").
        """
        arguments.one_of("mode", mode, ("binary", "count", "freq", "tfidf"))
        if not (self.num_words or self.word_index):
            raise ValueError("The number of columns is unknown. Give `num_words`, or call `fit_on_texts`.")
        if mode == "tfidf" and not self.document_count:
            raise ValueError("The mode 'tfidf' needs `fit_on_texts` or `fit_on_sequences` first.")
        width = self.num_words or len(self.word_index) + 1
        if mode == "tfidf":
            documents_with = np.array([self.index_docs[i] for i in range(width)])
            rarity = np.log1p(self.document_count / (1 + documents_with))
        matrix = np.zeros((len(sequences), width))
        for row, sequence in zip(matrix, sequences, strict=True):
            numbers = np.asarray(sequence, np.int64)
            if (numbers < 0).any():
                raise ValueError(f"Word numbers must not be negative, but got {numbers.min()}.")
            columns, counts = np.unique(numbers[numbers < width], return_counts=True)
            if mode == "tfidf":
                row[columns] = (1 + np.log(counts)) * rarity[columns]
            else:
                row[columns] = 1 if mode == "binary" else counts / (len(numbers) if mode == "freq" else 1)
        return matrix

    def get_config(self) -> dict[str, Any]:
        """Return the settings and the vocabulary, in Keras's layout."""
        plain = {name: getattr(self, name) for name in (*_SETTINGS, "document_count")}
        return plain | {name: json.dumps(getattr(self, name)) for name in _TABLES}

    def to_json(self, **kwargs: Any) -> str:
        """Return a text for `tokenizer_from_json`. The keywords go to `json.dumps`.

        An `analyzer` is code and is not saved: set it again after loading.
        """
        record = {"class_name": type(self).__name__, "config": self.get_config()}
        return json.dumps(record | ({} if self.analyzer is None else {"has_analyzer": True}), **kwargs)


def _lost_analyzer(text: str) -> NoReturn:
    raise ValueError(
        "This Tokenizer was saved with an `analyzer`, which is code. Set `tokenizer.analyzer` again."
    )


def tokenizer_from_json(json_string: str) -> Tokenizer:
    """Rebuild a Tokenizer from its `to_json()`, ours or Keras's."""
    record = json.loads(json_string)
    config, analyzer = record["config"], _lost_analyzer if record.get("has_analyzer") else None
    tokenizer = Tokenizer(**{name: config[name] for name in _SETTINGS}, analyzer=analyzer)
    tokenizer.document_count = config["document_count"]
    for name in _TABLES:
        table = json.loads(config[name])
        by_number = name.startswith("index")  # JSON's keys are always text.
        getattr(tokenizer, name).update({int(k): v for k, v in table.items()} if by_number else table)
    return tokenizer
