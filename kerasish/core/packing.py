"""Nested Python values as JSON, with their arrays set apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.core.tags import copied
from kerasish.core.tensors import dtype_name, to_tensor

_FOLDER = "kerasish/arrays/"
_CPU = torch.device("cpu")


def pack(value: object, arrays: dict[str, Any], folder: str = _FOLDER) -> Any:
    """Describe a value as JSON, and add its arrays and tensors to `arrays`, under keys that start with `folder`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        arrays[path := f"{folder}{len(arrays)}"] = value
        is_tensor = isinstance(value, Tensor)
        return {"tensor": path, "dtype": dtype_name(value.dtype)} if is_tensor else {"array": path}
    if isinstance(value, Mapping):
        return {"dict": pack([list(pair) for pair in value.items()], arrays, folder)}
    if isinstance(value, (list, tuple)):
        items = [pack(item, arrays, folder) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"Only numbers, strings, arrays, lists and dicts can be saved as state, but got {value!r}."
    )


def unpack(value: Any, arrays: Mapping[str, Any], folder: str = _FOLDER) -> Any:
    """Rebuild what `pack` described, with copies of the arrays. Tensors are on the CPU."""
    unused = {path: array for path, array in arrays.items() if path.startswith(folder)}

    def rebuilt(value: Any) -> Any:
        match value:
            # Each array is taken once, so that the result is no larger than the file.
            case {"tensor": path}:
                return to_tensor(copied(unused.pop(path)), value.get("dtype"), _CPU).detach()
            case {"array": path}:
                return unused.pop(path).copy()
            case {"dict": pairs}:
                return {rebuilt(key): rebuilt(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(rebuilt, items))
            case list():
                return list(map(rebuilt, value))
        return value

    try:
        return rebuilt(value)
    finally:
        unused.clear()  # `rebuilt` refers to itself, so they would keep their file mapped until a collection.
