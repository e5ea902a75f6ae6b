"""Layers that turn categories, given as strings or integers, into indices and counts."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape, to_numpy, to_tensor
from kerasish.core.tree import Tree
from kerasish.data.convert import text_at_fault
from kerasish.layers.base import id_checks
from kerasish.layers.base.context import context, is_trial
from kerasish.layers.base.layer import Layer
from kerasish.layers.preprocessing.vocabulary import (
    COUNTING_MODES,
    NO_TOKEN,
    Lookup,
    encoded,
    encoded_shape,
)


def _require_whole(layer: Layer, inputs: Tree) -> None:
    if not isinstance(inputs, Tensor):
        raise TypeError(
            f"Layer '{layer.name}' takes integers, but got text, such as {text_at_fault(np.asarray(inputs))}. "
            "Correct the data, or use a StringLookup."
        )
    if inputs.is_floating_point():
        faulty = (inputs != inputs.round()) | (inputs.abs() >= 2 / torch.finfo(inputs.dtype).eps)
        if faulty.any():
            raise ValueError(
                f"Layer '{layer.name}' takes integers, but got {inputs[faulty][0].item()}, which is a "
                "fraction or too large for a float to be exact. Give the data and the Input an integer dtype."
            )


def _as_tensor(layer: Layer, inputs: Tensor | np.ndarray | int) -> Tensor:
    if isinstance(inputs, np.ndarray):  # Only text is still an array.
        _require_whole(layer, inputs)
    return torch.as_tensor(inputs, device=layer.device)


class TextLookup(Lookup):
    """A lookup whose tokens are strings. Their keys are UTF-8 bytes, which Python cleans fastest."""

    input_dtype: str | None = "string"
    _token_type = str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and not self.invert and isinstance(args[0], (str, bytes, list, tuple)):
            # NumPy's own string type would make every text as long as the longest.
            args = (np.array(args[0], object), *args[1:])
        return super().__call__(*args, **kwargs)

    def kerasish_convert_input(self, value: Any) -> Any:
        # Left to the base class, cells that begin with a missing one would be taken for numbers.
        is_cells = not self.invert and getattr(getattr(value, "dtype", None), "kind", None) == "O"
        return np.asarray(value) if is_cells else super().kerasish_convert_input(value)

    def _token(self, value: object) -> str:
        if not isinstance(value, (str, bytes)):
            raise TypeError(f"Layer '{self.name}' ({type(self).__name__}) takes text, but got {value!r:.40}.")
        return str(value) if isinstance(value, str) else value.decode(self.encoding)

    def _token_of_key(self, key: bytes) -> str:
        return key.decode()

    def _keys(self, texts: Any) -> list[bytes]:
        cells = to_numpy(texts).ravel().tolist()
        try:
            return list(map(str.encode, cells))
        except (TypeError, UnicodeError):
            return [self._key(cell, place, np.shape(texts)) for place, cell in enumerate(cells)]

    def _key(self, cell: object, place: int, shape: tuple[int, ...]) -> bytes:
        try:
            return self._token(cell).encode()
        except (TypeError, UnicodeError) as error:
            where = (
                f"{cell!r:.40} at index {list(map(int, np.unravel_index(place, shape or (1,))))} of a batch"
            )
            if isinstance(error, TypeError):
                raise TypeError(
                    f"Layer '{self.name}' ({type(self).__name__}) takes text, but got {where}."
                ) from None
            raise ValueError(
                f"Layer '{self.name}' got {where}, which is not {self.encoding.upper()} text. Decode the data "
                "first, or give the layer its `encoding`."
            ) from error

    def check_values(self, inputs: Tree) -> None:
        if isinstance(inputs, np.ndarray) and inputs.size and isinstance(inputs.flat[0], bytes):
            self._keys(inputs)

    def _make_table(self) -> None:
        self._table = {token.encode(): index for token, index in self._known_tokens().items()}

    def _indices(self, keys: Iterable[bytes]) -> np.ndarray:
        # Shapes are probed with empty strings.
        if self.num_oov_indices or context.probed_buffers is not None:
            found = map(self._table.get, keys, itertools.repeat(max(len(self._special_tokens()) - 1, 0)))
            return np.fromiter(found, np.int64)
        try:
            return np.fromiter(map(self._table.__getitem__, keys), np.int64)
        except KeyError as error:
            raise self._unknown(error.args[0].decode()) from None


@register("layers")
class StringLookup(TextLookup):
    """Numbers strings by a vocabulary, or with `invert`, turns indices into a NumPy array of strings.

    Args:
        max_tokens: The most indices, the special ones included.
        num_oov_indices: 1 gives unknown strings an index, and 0 refuses them.
        mask_token: A string that gets index 0 in "int" mode, and is not counted in the others.
        oov_token: What stands for the unknown index in the vocabulary.
        vocabulary: The tokens, or the path of a file with one a line. Otherwise call `adapt`.
        idf_weights: For "tf_idf", a weight for each token of `vocabulary`.
        invert: Whether to go from indices to tokens.
        output_mode: "int", "one_hot" for each token, or along the last axis "multi_hot", "count" or "tf_idf".
        pad_to_max_tokens: Whether counts have `max_tokens` columns however short the vocabulary is.
        encoding: That of bytes among the inputs, and of a vocabulary file.

    >>> StringLookup(vocabulary=["cat", "dog"])(["dog", "emu", "cat"]).tolist()
    [2, 0, 1]
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        vocabulary: Any = None,
        idf_weights: npt.ArrayLike | None = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        *,
        encoding: str = "utf-8",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_oov_indices = arguments.one_of("num_oov_indices", num_oov_indices, (0, 1))
        self.invert, self.encoding = invert, encoding
        self.mask_token = None if mask_token is None else self._token(mask_token)
        self.oov_token = self._token(oov_token)
        self.input_dtype = "int64" if invert else "string"
        self._configure(max_tokens, output_mode, pad_to_max_tokens, vocabulary, idf_weights)

    def _make_table(self) -> None:
        super()._make_table()
        self._by_index = np.array([*self.get_vocabulary(), self.oov_token] if self.invert else [], object)

    def _documents(self, piece: Tensor | np.ndarray) -> Sequence[Sequence[bytes]]:
        return np.array(self._keys(piece), object).reshape(len(piece), -1).tolist()

    def call(self, inputs: Any) -> Any:
        if not self.invert:
            indices = self._indices(self._keys(inputs)).reshape(np.shape(inputs))
            return self._output(torch.from_numpy(indices).to(self.device))
        self._require_ready()
        _require_whole(self, inputs := torch.as_tensor(inputs))
        return self._by_index[to_numpy(inputs.long().clamp(-1, self.vocabulary_size()))]

    def compute_output_dtype(self, input_dtype: str) -> str:
        return "string" if self.invert else super().compute_output_dtype(input_dtype)


@register("layers")
class IntegerLookup(Lookup):
    """Numbers integers by a vocabulary. The arguments are those of `StringLookup`.

    With several `num_oov_indices`, an unknown integer gets the one given by its remainder.

    >>> IntegerLookup(vocabulary=[42, 7])([7, 1000, 42]).tolist()
    [2, 0, 1]
    """

    input_dtype = "int64"
    _token_type = int
    _keys: Tensor
    _values: Tensor

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int = -1,
        vocabulary: Any = None,
        *,
        idf_weights: npt.ArrayLike | None = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_oov_indices = arguments.integer("num_oov_indices", num_oov_indices, 0)
        self.mask_token = None if mask_token is None else self._token(mask_token)
        self.oov_token, self.invert = self._token(oov_token), invert
        self._configure(max_tokens, output_mode, pad_to_max_tokens, vocabulary, idf_weights)

    def _token(self, value: Any) -> int:
        if type(value) is int:
            return value
        if not isinstance(value, numbers.Real) or value % 1:
            raise TypeError(f"Layer '{self.name}' (IntegerLookup) takes integers, but got {value!r:.40}.")
        return int(value)  # type: ignore[call-overload]

    def _make_table(self) -> None:
        pairs = enumerate(self.get_vocabulary()) if self.invert else self._known_tokens().items()
        # An empty table would have no place to look at. This entry gives what an unknown key gets.
        unknown = self.oov_token if self.invert else len(self._special_tokens()) - self.num_oov_indices
        keys, values = np.array(sorted(pairs) or [(0, unknown)], np.int64).T
        # Keys that lie close together get a place for each integer between them, which spares the search.
        span = int(keys[-1]) - int(keys[0]) + 1
        self.largest_key = max(-int(keys[0]), int(keys[-1]))
        self._is_dense = span <= max(8 * len(keys), 4096)
        places = keys.searchsorted(keys[0] + np.arange(span)) if self._is_dense else np.arange(len(keys))
        self.register_buffer("_keys", torch.tensor(keys[places], device=self.device), False)
        self.register_buffer("_values", torch.tensor(values[places], device=self.device), False)

    def _documents(self, piece: Tensor | np.ndarray) -> Sequence[Sequence[int]]:
        _require_whole(self, piece)
        return to_numpy(piece).astype(np.int64).reshape(len(piece), -1).tolist()

    def check_values(self, inputs: Tree) -> None:
        _require_whole(self, inputs)

    @property
    def keeps_ids_apart(self) -> bool:
        """Internal. False in a model from Keras or of format version 1, trained on ids that floats rounded."""
        return "literal" not in self.mask_rules

    def call(self, inputs: Tensor) -> Tensor:
        inputs = _as_tensor(self, inputs)
        # Floats that may have been rounded are harmless where they would be unknown either way.
        may_confuse = inputs.is_floating_point() and self.largest_key >= 2 / torch.finfo(inputs.dtype).eps
        if may_confuse and self.keeps_ids_apart and not is_trial():
            _require_whole(self, inputs)
        keys = inputs.long().contiguous()
        places = keys - self._keys[0] if self._is_dense else torch.searchsorted(self._keys, keys)
        places = places.clamp(0, len(self._keys) - 1)
        is_known, values = self._keys[places] == inputs, self._values[places]
        if self.invert:
            return self._output(values.where(is_known, self.oov_token))
        count = self.num_oov_indices
        if count:
            values = values.where(is_known, keys % count + (len(self._special_tokens()) - count))
        elif context.probed_buffers is None and not is_known.all():
            raise self._unknown(inputs[~is_known][0].item())
        return self._output(values)


@register("layers")
class CategoryEncoding(Layer):
    """Turns indices below `num_tokens` into columns. An index of -1 stands for no category.

    "one_hot" encodes each index. "multi_hot" and "count" sum up the last axis; "count" adds the call's
    `count_weights` in place of ones.

    >>> CategoryEncoding(3, "count")([[0, 0, 2]]).tolist()
    [[2.0, 0.0, 1.0]]
    """

    may_mix = False
    input_dtype = "int64"

    def __init__(self, num_tokens: int | None = None, output_mode: str = "multi_hot", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_tokens = arguments.integer("num_tokens", num_tokens)
        self.output_mode = arguments.one_of("output_mode", output_mode, COUNTING_MODES)

    def check_values(self, inputs: Tree) -> None:
        _require_whole(self, inputs)
        wide = inputs.long()
        if (faulty := (wide < NO_TOKEN) | (wide >= self.num_tokens)).any():
            raise ValueError(
                f"Layer '{self.name}' takes indices from 0 to {self.num_tokens - 1}, but got "
                f"{wide[faulty][0].item()}. Raise `num_tokens`, or number the values with an IntegerLookup."
            )

    def call(self, inputs: Tensor, count_weights: npt.ArrayLike | None = None) -> Tensor:
        indices = _as_tensor(self, inputs).long()
        indices = id_checks.guarded(self, indices, indices, NO_TOKEN, self.num_tokens - 1)
        if count_weights is not None:
            count_weights = to_tensor(count_weights, self.torch_dtype, self.device)
            if self.output_mode != "count" or count_weights.shape != indices.shape:
                raise ValueError(
                    f"`count_weights` needs output_mode='count' and shape {tuple(indices.shape)}, "
                    f"but got {self.output_mode!r} and {tuple(count_weights.shape)}."
                )
        try:
            return encoded(indices, self.output_mode, self.num_tokens, self.torch_dtype, count_weights)
        except RuntimeError:
            self.check_values(indices)
            raise

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape)
        return encoded_shape(input_shape, self.output_mode, self.num_tokens)

    def compute_output_dtype(self, input_dtype: str) -> str:
        return self.dtype
