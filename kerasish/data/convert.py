"""From Python values to arrays, and from arrays to the tensors of a block."""

import collections
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from kerasish.core.tensors import dtype_name, from_array, to_tensor

TEXT_KINDS = "USTO"  # Object arrays that get past `plain_array` hold nothing but text.
SCALARS = (numbers.Number, np.generic, str, bytes)
ROW_LISTS = (list, tuple, collections.deque)
_NUMPY_FLOATS: dict[torch.dtype, np.dtype] = {
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(np.float32),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_INT64 = np.dtype(np.int64)


def is_instance_of(value: object, module: str, *names: str) -> bool:
    """Do `isinstance` for the classes of a package that may not be imported, without importing it."""
    package = sys.modules.get(module)
    return package is not None and isinstance(value, tuple(getattr(package, name) for name in names))


def is_sparse(value: object) -> bool:
    """Tell whether `value` is a SciPy sparse matrix or array."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def is_array(value: object) -> bool:
    """Tell whether `value` is an array of some library, with at least one axis."""
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__") or is_sparse(value):
        return getattr(value, "shape", None) != ()
    return is_instance_of(value, "array", "array")


def holds_arrays(items: Sequence[object]) -> bool:
    """Tell whether a list holds arrays or dicts at some depth, as opposed to nested numbers or strings."""
    if not items or isinstance(items[0], SCALARS):
        return False
    return any(
        holds_arrays(item) if isinstance(item, ROW_LISTS) else isinstance(item, dict) or is_array(item)
        for item in items
    )


def plain_array(data: Any, name: str) -> np.ndarray:
    """Return a plain NumPy array of numbers or of text, which is a view of `data` where it can be."""
    if isinstance(data, ROW_LISTS):
        return _from_list(data, name)
    if is_sparse(data):
        return data.toarray()
    if isinstance(data, np.ndarray) and hasattr(data, "mask") and np.ma.is_masked(data):
        raise ValueError(
            f"{name} is a masked array with {np.ma.count_masked(data)} masked cells, whose hidden values "
            f"would be used. Fill them with .filled(value), or drop those rows."
        )
    array = np.asarray(data)
    if array.dtype.kind == "O":
        return _from_objects(array, name)
    if array.dtype.kind not in "biufUST":
        _refuse_type(name, array.dtype)
    return array


def stack_rows(rows: Sequence[Any], name: str) -> np.ndarray | Tensor:
    """Make one array of a list of rows. Rows that are tensors stay on their device."""
    if rows and all(isinstance(row, Tensor) for row in rows):
        _require_one_shape([tuple(row.shape) for row in rows], name)
        return torch.stack(list(rows))
    return _from_list(rows, name)


def _from_list(rows: Sequence[Any], name: str) -> np.ndarray:
    if rows and isinstance(rows[0], (str, bytes)):
        # NumPy's own string type would make every row as long as the longest.
        return _from_objects(np.fromiter(rows, object, len(rows)), name)
    if rows and is_array(rows[0]) and type(rows[0]) is not np.ndarray:
        rows = [plain_array(row, name) for row in rows]
    try:
        array = np.asarray(rows)
    except ValueError:
        arrays = [plain_array(row, f"{name}[{index}]") for index, row in enumerate(rows)]
        _require_one_shape([array.shape for array in arrays], name)
        raise
    if array.dtype.kind in "US":  # NumPy spells out any numbers that stand among strings.
        array = np.asarray(rows, dtype=object)
    return plain_array(array, name)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    cells = array.ravel().tolist()
    types = set(map(type, cells))
    text_types = tuple(kind for kind in types if issubclass(kind, (str, bytes)))
    if text_types and len(text_types) == len(types):
        return array
    missing = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    if text_types:
        others = [place for place, cell in enumerate(cells) if not isinstance(cell, text_types)]
        present = [p for p in others if not (type(cells[p]) in missing or np.any(cells[p] != cells[p]))]
        if not present:
            raise ValueError(
                f"{name} holds text, such as {text_at_fault(array)}, and a missing value at "
                f"{_cell(array, others[0])}. Drop those rows, or fill them in, as .fillna('') does."
            )
        raise TypeError(
            f"{name} mixes text, such as {text_at_fault(array)}, with other values, such as "
            f"{cells[present[0]]!r:.40} at {_cell(array, present[0])}. Make every cell a number, or every cell "
            "a string."
        )
    if any(issubclass(kind, (*ROW_LISTS, np.ndarray, Tensor)) for kind in types):
        stacked = _from_list(cells, name)
        return stacked.reshape(array.shape + stacked.shape[1:])
    for kind in types - missing:
        is_complex = issubclass(kind, (complex, np.complexfloating))
        if is_complex or not issubclass(kind, (numbers.Number, np.bool_)):
            _refuse_type(name, kind.__name__)
    result = np.array([np.nan if type(cell) in missing else cell for cell in cells])
    return (result.astype(np.float64) if result.dtype.kind == "O" else result).reshape(array.shape)


def text_at_fault(array: np.ndarray) -> str:
    """Name the first text that spells no number, which is what made a column of numbers text, and its place."""
    texts = [item for item in enumerate(array.ravel().tolist()) if isinstance(item[1], (str, bytes))]
    for place, text in texts:
        try:
            float(text)
        except ValueError:
            return f"{text!r:.40} at {_cell(array, place)}"
    return f"{texts[0][1]!r:.40} at {_cell(array, texts[0][0])}"


def _cell(array: np.ndarray, place: int) -> str:
    row, *rest = np.unravel_index(place, array.shape or (1,))
    return f"row {row}, column {rest[0]}" if len(rest) == 1 and array.shape[1] > 1 else f"row {row}"


def _require_one_shape(shapes: list[tuple[int, ...]], name: str) -> None:
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{name} is ragged: row 0 has shape {shapes[0]}, but row {row} has shape {shape}. "
                f"Give all rows one shape; utils.pad_sequences does that for sequences."
            ) from None


def _refuse_type(name: str, kind: object) -> NoReturn:
    raise TypeError(
        f"{name} must hold real numbers or strings, but holds values of type {kind}. "
        f"Convert them to numbers first."
    )


def _refuse_overflow(name: str, dtype: torch.dtype) -> NoReturn:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    way_out = "use a model of dtype float64" if dtype.is_floating_point else "pass it as floats"
    raise ValueError(
        f"{name} holds a value that is too large for {dtype_name(dtype)}, whose limit is {limits.max:.3g}. "
        f"Rescale the data, or {way_out}."
    ) from None


def block_leaf(piece: np.ndarray | Tensor, float_dtype: torch.dtype, name: str) -> Tensor | np.ndarray:
    """Return rows as a contiguous tensor of `float_dtype`, int64, uint8 or bool. Text is left as it is."""
    if not isinstance(piece, np.ndarray):
        return _convert_tensor(piece, float_dtype, name)
    dtype = piece.dtype
    if dtype.kind == "f":
        dtype = _NUMPY_FLOATS[float_dtype]
    elif dtype.kind in TEXT_KINDS:
        return piece
    elif dtype.char not in "B?":
        if dtype.kind == "u" and dtype.itemsize == 8 and piece.size and piece.max() >= 2**63:
            _refuse_overflow(name, torch.int64)
        dtype = _INT64
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            tensor = from_array(piece, dtype)
    except FloatingPointError:
        _refuse_overflow(name, float_dtype)
    return _convert_tensor(tensor, float_dtype, name) if float_dtype is torch.bfloat16 else tensor


def _convert_tensor(tensor: Tensor, float_dtype: torch.dtype, name: str) -> Tensor:
    dtype = tensor.dtype
    if dtype is float_dtype or dtype in (torch.int64, torch.uint8, torch.bool):
        return tensor.contiguous()
    if dtype.is_complex:
        _refuse_type(name, dtype)
    if not dtype.is_floating_point:
        result = tensor.to(torch.int64)
        if dtype is torch.uint64 and (result < 0).any():
            _refuse_overflow(name, torch.int64)
        return result.contiguous()
    result = to_tensor(tensor, float_dtype)
    narrower = torch.finfo(dtype).max > torch.finfo(float_dtype).max
    if narrower and not result.sum().isfinite() and (result.isinf() & tensor.isfinite()).any():
        _refuse_overflow(name, float_dtype)
    return result.contiguous()
