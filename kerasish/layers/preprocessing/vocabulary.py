"""A vocabulary: how it is learned, kept and saved, and how its indices become a layer's output."""

import collections
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.tensors import Shape, to_numpy
from kerasish.data.directories import read_text
from kerasish.layers.preprocessing.adapting import Adaptable, inputs_in

NO_TOKEN = -1
COUNTING_MODES = ("multi_hot", "one_hot", "count")
# Settings in Keras's configs that have only this value here.
_FIXED = {"salt": None, "oov_method": "floormod", "vocabulary_dtype": "int64"}


def encoded_shape(shape: Shape, mode: str, width: int) -> Shape:
    """Return the shape that `encoded` gives. For "one_hot", a last axis of size 1 makes way."""
    if mode == "one_hot" and not (len(shape) > 1 and shape[-1] == 1):
        return (*shape, width)
    if tuple(shape) == (None,):
        raise ValueError(
            f"output_mode={mode!r} counts along the last axis, which here is the batch axis. Give the inputs "
            "the shape (batch, 1), or use output_mode='one_hot'."
        )
    return (*shape[:-1], width)


def encoded(
    indices: Tensor, mode: str, width: int, dtype: torch.dtype, weights: Tensor | None = None
) -> Tensor:
    """Count the indices along the last axis, or for "one_hot", each alone. `NO_TOKEN` counts for nothing."""
    shape: Any = encoded_shape(indices.shape, mode, width)
    indices = indices if len(shape) == indices.ndim else indices[..., None]
    ones = (indices + 1).clamp(0, 1).to(dtype)
    counts = ones.new_zeros(shape).scatter_add(
        -1, indices.clamp_min(0), ones if weights is None else ones * weights
    )
    return counts.clamp_max(1) if mode == "multi_hot" else counts


class Lookup(Adaptable):
    """Numbers tokens. The mask token comes first ("int" mode only), then the unknown, then the vocabulary."""

    not_in_config = (*Adaptable.not_in_config, "activity_regularizer")
    _lacks = (
        "vocabulary, so every token would be unknown. Call its `adapt(data)` or `set_vocabulary(tokens)`, "
        "or give it `vocabulary`."
    )
    _token_type: ClassVar[type]
    mask_token: Any = None
    oov_token: Any = None
    num_oov_indices = 1
    invert = False
    encoding = "utf-8"
    _idf: Tensor

    def _configure(
        self,
        max_tokens: int | None,
        output_mode: str,
        pad_to_max_tokens: bool,
        vocabulary: Any,
        idf_weights: npt.ArrayLike | None,
    ) -> None:
        """Finish a constructor that has set the special tokens."""
        self.output_mode = arguments.one_of("output_mode", output_mode, ("int", *COUNTING_MODES, "tf_idf"))
        room = max(2, len(self._special_tokens()) + 1)
        self.max_tokens = None if max_tokens is None else arguments.integer("max_tokens", max_tokens, room)
        self.pad_to_max_tokens = pad_to_max_tokens
        if pad_to_max_tokens and max_tokens is None:
            raise ValueError("`pad_to_max_tokens` needs `max_tokens`.")
        if self.invert and output_mode != "int":
            raise ValueError(f"`invert` needs output_mode='int', but got {output_mode!r}.")
        if vocabulary is None and idf_weights is not None:
            raise ValueError("`idf_weights` needs the `vocabulary` that they belong to.")
        # The width of the output, once a graph or a file's config counts on it.
        self._promised_width: int | None = None
        self._install([], None)
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)

    def _documents(self, piece: Tensor | np.ndarray) -> Sequence[Sequence[Any]]:
        """Return the keys of the tokens in each row of some data."""
        raise NotImplementedError

    def _token(self, value: Any) -> Any:
        """Return a user's token as a plain Python value."""
        raise NotImplementedError

    def _token_of_key(self, key: Any) -> Any:
        return key

    def _unknown(self, token: object) -> ValueError:
        return ValueError(
            f"Layer '{self.name}' does not know the token {token!r}, and has no index for unknown ones. Add "
            "it to the vocabulary, or set `num_oov_indices=1`."
        )

    def _make_table(self) -> None:
        """Prepare for looking up `_tokens`."""
        raise NotImplementedError

    def _special_tokens(self) -> list[Any]:
        has_mask_index = self.mask_token is not None and self.output_mode == "int"
        return [self.mask_token] * has_mask_index + [self.oov_token] * self.num_oov_indices

    def _known_tokens(self) -> dict[Any, int]:
        """The index of every token that is not unknown."""
        indices = dict(zip(self._tokens, itertools.count(len(self._special_tokens()))))
        if self.mask_token is not None:
            indices[self.mask_token] = 0 if self.output_mode == "int" else NO_TOKEN
        return indices

    def _install(self, tokens: list[Any], idf_weights: list[float] | None) -> None:
        size = len(self._special_tokens()) + len(tokens)
        if tokens and self._promised_width not in (None, size):
            raise ValueError(
                f"Layer '{self.name}' is in a model that expects {self._promised_width} columns from it, but "
                f"the new vocabulary has {size}. Make a new model, or use `pad_to_max_tokens=True`."
            )
        self._tokens = tokens
        with torch.inference_mode(False):
            self._keep_idf(idf_weights)
            self._make_table()

    def _keep_idf(self, weights: list[float] | None) -> None:
        self.idf_weights = weights
        padding = (self.max_tokens or 0) - len(weights or ()) if self.pad_to_max_tokens else 0
        padded = [] if self.output_mode != "tf_idf" else (weights or []) + [0.0] * padding
        self.register_buffer("_idf", torch.tensor(padded, dtype=self.torch_dtype, device=self.device), False)

    def kerasish_has_state(self) -> bool:
        return bool(self._tokens)

    @property
    def vocabulary(self) -> list[Any] | None:
        """What `get_vocabulary` returns, or None without one. So a config holds an adapted one too."""
        return self.get_vocabulary() if self._tokens else None

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        """Return the tokens in the order of their indices."""
        return (self._special_tokens() if include_special_tokens else []) + self._tokens

    def vocabulary_size(self) -> int:
        """Return the number of indices, the special ones included: an Embedding's `input_dim`."""
        return len(self._special_tokens()) + len(self._tokens)

    def set_vocabulary(self, vocabulary: Any, idf_weights: npt.ArrayLike | None = None) -> None:
        """Use these tokens, or those of a file with one a line. They may start with the special tokens.

        Blank lines and spaces at the ends of lines are left out, though among single characters a space is one.
        "tf_idf" needs a weight for each token. The unknown token, if it is left out, gets their mean.
        """
        if (idf_weights is None) == (self.output_mode == "tf_idf"):
            raise ValueError("`idf_weights` must be given with output_mode='tf_idf', and only then.")
        if isinstance(vocabulary, (str, os.PathLike)):
            vocabulary = self._read(vocabulary)
        if isinstance(vocabulary, (set, frozenset)):
            raise TypeError("A set has another order in every run. Pass `sorted(vocabulary)`.")
        given = list(map(self._token, vocabulary.tolist() if hasattr(vocabulary, "tolist") else vocabulary))
        special = self._special_tokens()
        tokens = given[len(special) :] if given[: len(special)] == special else given
        self._check_tokens(tokens)
        if idf_weights is not None:
            weights = to_numpy(idf_weights).astype(np.float64)
            if weights.shape != (len(given),) or not np.isfinite(weights).all():
                raise ValueError(
                    f"`idf_weights` must be a finite number for each of the {len(given)} tokens, but has "
                    f"shape {weights.shape}."
                )
            left_out = len(special) + len(tokens) - len(given)
            idf_weights = [float(weights.mean())] * left_out + weights.tolist()
        self._install(tokens, idf_weights)

    def _read(self, path: PathLike) -> list[Any]:
        lines = re.split("\r\n?|\n", read_text(path, self.encoding).removeprefix("\ufeff"))
        tidy = list(map(self._tidy, lines))
        if self._token_type is str and all(len(line) <= 1 or line == self.oov_token for line in lines):
            tidy = lines
        # The blank line of the mask token may have been trimmed from the head of the file.
        tokens = [""] if self._special_tokens()[:2] == ["", next(filter(None, tidy), None)] else []
        for number, line in enumerate(tidy, 1):
            try:
                tokens += [self._token_type(line)] if line else []
            except ValueError:
                raise ValueError(
                    f"Line {number} of {path} must hold one integer, but is {line!r:.40}."
                ) from None
        return tokens

    def _tidy(self, line: str) -> str:
        return line.rstrip(" \t")

    def _check_tokens(self, tokens: list[Any]) -> None:
        counts, special = collections.Counter(tokens), self._special_tokens()
        if not tokens:
            raise ValueError(f"The vocabulary for layer '{self.name}' has no tokens.")
        if len(counts) < len(tokens):
            repeated = [token for token, count in counts.items() if count > 1]
            raise ValueError(f"The vocabulary repeats {repeated[:10]}. Each token must stand once.")
        if reserved := counts.keys() & {self.mask_token, self.oov_token if self.invert else None}:
            raise ValueError(
                f"The vocabulary holds the reserved token {reserved.pop()!r}. Leave it out, or start the "
                f"vocabulary with exactly {special}."
            )
        if len(special) + len(tokens) > (self.max_tokens or np.inf):
            raise ValueError(
                f"The vocabulary has {len(tokens)} tokens beside the special {special}, but `max_tokens` is "
                f"{self.max_tokens}."
            )

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:
        """Learn the vocabulary from anything that `fit` takes as `x`, or from its first `steps` batches.

        Frequent tokens come first, and ties in descending order. idf = log(1 + rows / (1 + rows with it)).
        """
        counts, rows_with, rows = collections.Counter[Any](), collections.Counter[Any](), 0
        for piece in inputs_in(self, data, batch_size, steps):
            for start in range(0, len(piece), 1024):  # Tokens take far more memory than their text.
                documents = self._documents(piece[start : start + 1024])
                rows += len(documents)
                counts.update(itertools.chain.from_iterable(documents))
                if self.output_mode == "tf_idf":
                    rows_with.update(itertools.chain.from_iterable(map(set, documents)))
        ranked: Iterable[Any] = sorted(sorted(counts, reverse=True), key=counts.__getitem__, reverse=True)
        ranked = (key for key in ranked if self._token_of_key(key) not in (self.mask_token, self.oov_token))
        keys = list(
            itertools.islice(ranked, self.max_tokens and self.max_tokens - len(self._special_tokens()))
        )
        idf = None
        if self.output_mode == "tf_idf":
            idf = np.log1p(rows / (1 + np.array([rows_with[key] for key in keys])))
        self.set_vocabulary(list(map(self._token_of_key, keys)), idf)

    def _width(self) -> int:
        if self.pad_to_max_tokens and self.max_tokens:
            return self.max_tokens
        if self._promised_width is None:
            self.check_ready()
        return self._promised_width or self.vocabulary_size()

    def _output(self, indices: Tensor) -> Tensor:
        self._require_ready()
        if self.output_mode == "int":
            return indices
        counts = encoded(indices, self.output_mode, self._width(), self.torch_dtype)
        return counts * self._idf if self._idf.numel() else counts

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape)
        if self.output_mode == "int":
            return input_shape
        self._promised_width = None if self.pad_to_max_tokens else self._width()
        return encoded_shape(input_shape, self.output_mode, self._width())

    def compute_output_dtype(self, input_dtype: str) -> str:
        return "int64" if self.output_mode == "int" else self.dtype

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = {key: value for key, value in config.items() if (key, value) not in _FIXED.items()}
        size = config.pop("vocabulary_size", None)
        if isinstance(config.get("vocabulary"), str):
            raise ValueError("A config must hold the vocabulary itself: a file that it names is never read.")
        layer = super().from_config(config)
        # Keras's files bring the tokens only after the model is built.
        is_awaited = not (layer._tokens or layer.pad_to_max_tokens or layer.output_mode == "int")
        if is_awaited and size is not None and size != layer.vocabulary_size():
            layer._promised_width = arguments.integer("vocabulary_size", size)
        return layer

    def get_extra_state(self) -> Tensor:
        """Put the vocabulary into `state_dict`, as the bytes of its JSON, so that all entries are tensors."""
        text = json.dumps([self.vocabulary, self.idf_weights])
        return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        vocabulary, idf_weights = json.loads(to_numpy(state).tobytes())
        if vocabulary is None:
            self._install([], None)
        else:
            self.set_vocabulary(vocabulary, idf_weights)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Internal. Write what Keras keeps in the weights file: for "tf_idf", the dataset "idf_weights"."""
        if self.idf_weights is not None:
            store["idf_weights"] = to_numpy(self._idf)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Internal. Read what `save_own_variables` wrote. This comes before `load_assets`, as in Keras."""
        if self.output_mode == "tf_idf" and "idf_weights" in store:
            self._stored_idf = np.asarray(store["idf_weights"], np.float64).tolist()
            if len(self._stored_idf) == self._idf.numel() and self._tokens:
                self._keep_idf(self._stored_idf[: self.vocabulary_size()])

    def save_assets(self) -> dict[str, bytes]:
        """Internal. Return Keras's "vocabulary.txt", and for tokens that lines cannot hold, "vocabulary.json" too."""
        lines = list(map(str, self.get_vocabulary()))
        files = {"vocabulary.txt": "\n".join(lines).encode()}
        if any("\n" in line or "\r" in line for line in lines):
            files["vocabulary.json"] = json.dumps(lines).encode()
        return files

    def load_assets(self, files: Mapping[str, bytes]) -> None:
        """Internal. Read what `save_assets` returned. Keras writes no file for a vocabulary that is in the config."""
        if "vocabulary.json" in files:
            tokens = json.loads(files["vocabulary.json"])
        elif "vocabulary.txt" in files:
            text = files["vocabulary.txt"].decode().replace("\r\n", "\n")
            tokens = list(map(self._token_type, text.split("\n"))) if text else []
        else:
            return
        if tokens != self._special_tokens():
            idf_weights = vars(self).pop("_stored_idf", self.idf_weights)
            self.set_vocabulary(tokens, idf_weights and idf_weights[: len(tokens)])
