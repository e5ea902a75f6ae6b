"""From sentences to token indices or counts."""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Layer
from kerasish.layers.preprocessing.categories import TextLookup
from kerasish.layers.preprocessing.vocabulary import NO_TOKEN

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_PUNCTUATION = string.punctuation.encode()
# The arguments of `bytes.translate`.
_STANDARDIZATIONS = {
    "lower_and_strip_punctuation": (_LOWER, _PUNCTUATION),
    "lower": (_LOWER, b""),
    "strip_punctuation": (None, _PUNCTUATION),
}


class _SecondCopy(Layer):
    """Keras's layer holds a StringLookup, and so wants to find the idf weights in a file twice."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.built, self.stored = True, dict[str, Any]()

    def save_own_variables(self, store: dict[str, Any]) -> None:
        store.update(self.stored)


@register("layers")
class TextVectorization(TextLookup):
    """Cleans texts, splits them into tokens, and looks those up. Index 0 is padding, and 1 is unknown.

    The inputs are strings of shape (batch,) or (batch, 1). As in Keras, the built-in rules know only ASCII's
    capitals, punctuation and whitespace.

    Args:
        max_tokens: The most indices, the special ones included.
        standardize: "lower_and_strip_punctuation", "lower", "strip_punctuation", None, or a function from a
            NumPy array of strings to as many strings.
        split: "whitespace", "character", a function from such an array to a list of tokens for each string,
            or None if the inputs are tokens already.
        ngrams: Use runs of up to so many tokens, or of the lengths in a tuple.
        output_mode: "int" or "one_hot" for each token; "multi_hot", "count" or "tf_idf" for each text.
        output_sequence_length: For "int", the length to cut or pad to. By default the batch's longest.
        pad_to_max_tokens: Whether counts have `max_tokens` columns however short the vocabulary is.
        vocabulary: The tokens, or the path of a file with one a line. Otherwise call `adapt`.
        idf_weights: For "tf_idf", a weight for each token of `vocabulary`.
        encoding: That of bytes among the inputs, and of a vocabulary file.

    >>> layer = TextVectorization()
    >>> layer.adapt(["The cat sat.", "The end"])
    >>> layer(["the cat ran", "The"]).tolist()
    [[2, 5, 1], [2, 0, 0]]
    """

    mask_token = ""
    oov_token = "[UNK]"

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: str | Callable[[np.ndarray], Any] | None = "lower_and_strip_punctuation",
        split: str | Callable[[np.ndarray], Any] | None = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Any = None,
        idf_weights: npt.ArrayLike | None = None,
        *,
        encoding: str = "utf-8",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(standardize):
            arguments.one_of("standardize", standardize, (*_STANDARDIZATIONS, None))
        if not callable(split):
            arguments.one_of("split", split, ("whitespace", "character", None))
        if isinstance(ngrams, Sequence):
            ngrams = arguments.integers("ngrams", ngrams, max(len(ngrams), 1))
        elif ngrams is not None:
            ngrams = arguments.integer("ngrams", ngrams)
        if output_sequence_length is not None:
            output_sequence_length = arguments.integer("output_sequence_length", output_sequence_length)
            if output_mode != "int":
                raise ValueError(
                    f"`output_sequence_length` needs output_mode='int', but got {output_mode!r}."
                )
        self.standardize, self.split, self.ngrams, self.encoding = standardize, split, ngrams, encoding
        self.output_sequence_length = output_sequence_length
        self._lookup_layer = _SecondCopy(name=f"{self.name}_lookup") if output_mode == "tf_idf" else None
        self._configure(max_tokens, output_mode, pad_to_max_tokens, vocabulary, idf_weights)

    def _keep_idf(self, weights: list[float] | None) -> None:
        super()._keep_idf(weights)
        if self._lookup_layer is not None:
            self._lookup_layer.stored = {}
            self.save_own_variables(self._lookup_layer.stored)

    def lists_batches(self, shapes: list[tuple[int, ...]]) -> bool:
        return self.split is not None or super().lists_batches(shapes)

    def _tidy(self, line: str) -> str:
        return line.strip(" \t") if self.split == "whitespace" else super()._tidy(line)

    def _rows(self, shape: Shape) -> Shape:
        """The axes of the inputs that remain, with a list of tokens at each place."""
        if self.split is not None and len(shape) > 1 and shape[-1] not in (1, None):
            raise ValueError(
                f"Layer '{self.name}' (TextVectorization) expects one text a row, in shape (batch,) or "
                f"(batch, 1), but got shape {shape}. For inputs that are tokens already, pass `split=None`."
            )
        return shape[:-1] if len(shape) > 1 else shape

    def _by_user(self, function: Callable[[np.ndarray], Any], keys: list[bytes], name: str) -> Any:
        try:
            results = function(np.array([key.decode() for key in keys], str))
        except (TypeError, AttributeError) as error:
            error.add_note(f"Layer '{self.name}' gives `{name}` a NumPy array of strings, not one string.")
            raise
        if len(results) != len(keys) or (
            name == "split" and any(isinstance(r, (str, bytes)) for r in results)
        ):
            each = "a list of tokens" if name == "split" else "a string"
            raise ValueError(
                f"`{name}` gets an array of {len(keys)} strings, and must return {each} for each."
            )
        return results

    def _documents(self, piece: Tensor | np.ndarray) -> list[list[bytes]]:
        self._rows(np.shape(piece))
        texts = self._keys(piece)
        if callable(self.standardize):
            texts = self._keys(np.array(self._by_user(self.standardize, texts, "standardize"), object))
        elif self.standardize is not None:
            table, dropped = _STANDARDIZATIONS[self.standardize]
            texts = [text.translate(table, dropped) for text in texts]
        if self.split == "whitespace":
            documents = [text.split() for text in texts]
        elif self.split == "character":
            documents = [list(map(str.encode, text.decode())) for text in texts]
        elif callable(self.split):
            documents = [
                self._keys(np.array(row, object)) for row in self._by_user(self.split, texts, "split")
            ]
        else:
            size = piece.shape[-1] if piece.ndim > 1 else 1
            documents = [texts[start : start + size] for start in range(0, len(texts), size)]
        return documents if self.ngrams is None else list(map(self._runs, documents))

    def _runs(self, tokens: list[bytes]) -> list[bytes]:
        runs: list[bytes] = []
        for length in self.ngrams if isinstance(self.ngrams, Sequence) else range(1, (self.ngrams or 1) + 1):
            shifted = (tokens[start:] for start in range(length))
            runs += tokens if length == 1 else map(b" ".join, zip(*shifted, strict=False))
        return runs

    def _token_shape(self, shape: Shape, length: int | None) -> Shape:
        """The shape of the indices, given the length of the longest row."""
        is_one_token = self.split is None and self.ngrams is None and len(shape) <= 1
        if is_one_token and self.output_mode == "int" and self.output_sequence_length is None:
            return shape
        return (*self._rows(shape), self.output_sequence_length or length)

    def call(self, inputs: np.ndarray) -> Tensor:
        documents, limit = self._documents(inputs), self.output_sequence_length
        if limit is not None:
            documents = [tokens[:limit] for tokens in documents]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents))
        # A batch of empty texts still has a step, since most layers cannot take none.
        length = limit or int(lengths.max(initial=1))
        indices = np.full((len(documents), length), 0 if self.output_mode == "int" else NO_TOKEN, np.int64)
        indices[np.arange(length) < lengths[:, None]] = self._indices(
            itertools.chain.from_iterable(documents)
        )
        shape: Any = self._token_shape(inputs.shape, length)
        if self.output_mode == "one_hot" and self.split is not None:
            shape = (*shape, 1)  # Keeps the axis of the tokens even where the longest text has one.
        return self._output(torch.from_numpy(indices.reshape(shape)).to(self.device))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape)
        length = None
        if self.split is None and self.ngrams is None:
            length = input_shape[-1] if len(input_shape) > 1 else 1
        return super().compute_output_shape(self._token_shape(tuple(input_shape), length))
