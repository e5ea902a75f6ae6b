"""What a file may ask of the program that loads it."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasish.core import tree
from kerasish.layers.base import load_limits

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_CONTAINERS = 2**21
MAX_NESTING = 100
MAX_LISTED = 2**22
# How many times larger than itself a compressed archive may unpack, beyond the first 16 MiB.
MAX_EXPANSION = 32
# The numbers in one tensor that is made while a model is rebuilt, unless the file itself holds more.
MAX_ELEMENTS = 2**27


class DamagedFileError(ValueError):
    """A file is cut short, has changed since it was written, or is not in the format that it claims."""


def dicts_in(value: Any) -> list[dict[Any, Any]]:
    """Return the dicts in plain data, the outermost first, and refuse data that is nested too deeply."""
    found: list[dict[Any, Any]] = []
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        members = (member for one in level for member in (one.values() if isinstance(one, dict) else one))
        if not (level := [member for member in members if isinstance(member, (dict, list, tuple))]):
            return found
        found += [member for member in level if isinstance(member, dict)]
    raise ValueError(f"The config is nested more than {MAX_NESTING} levels deep, which is the limit.")


def parse_json(data: bytes | memoryview) -> Any:
    """Parse JSON that is within the limits."""
    if len(data) > MAX_JSON_BYTES:
        raise ValueError(f"The config has too many bytes: the limit is {MAX_JSON_BYTES:,}.")
    text = bytes(data)
    if text.count(b"[") + text.count(b"{") > MAX_JSON_CONTAINERS:
        raise ValueError(f"The config has more than {MAX_JSON_CONTAINERS:,} lists and dicts, the limit.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"The config is nested more than {MAX_NESTING} levels deep, the limit.") from None
    except ValueError as error:
        raise DamagedFileError(f"Its JSON does not parse: {error}.") from None
    listed = sum(_list_lengths(one) for one in dicts_in(value) if isinstance(one.get("config"), dict))
    if listed > MAX_LISTED:
        raise ValueError(
            f"It declares {listed:,} thresholds, classes and tokens, and the limit is {MAX_LISTED:,}."
        )
    return value


def _list_lengths(record: dict[str, Any]) -> int:
    """The settings from which a built-in's constructor makes Python lists."""
    config = record["config"]
    keys = ["ngrams", "num_oov_indices", "num_thresholds"]
    keys += ["max_tokens"] * bool(config.get("pad_to_max_tokens"))
    keys += ["num_classes"] * ("iou" in str(record.get("class_name")).lower())
    return sum(abs(config[key]) for key in keys if isinstance(config.get(key), int))


def _product(sizes: tree.Tree) -> int:
    return math.prod(max(abs(size), 1) for size in tree.flatten(sizes) if isinstance(size, int))


def _padded(tensor: Tensor, pad: Sequence[int], *_: Any, **__: Any) -> int:
    extra = [abs(pad[index]) + abs(pad[index + 1]) for index in range(0, len(pad) - 1, 2)]
    return _product([size + more for size, more in zip(tensor.shape[::-1], extra + [0] * 64, strict=False)])


def _interpolated(tensor: Tensor, size: Any = None, scale_factor: Any = None, **_: Any) -> float:
    factors = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor] * (tensor.ndim - 2)
    return _product((tensor.shape[:2], size)) if size else tensor.numel() * math.prod(factors)


def _broadcast(*args: Any, **_: Any) -> int:
    shapes = [arg.shape[::-1] for arg in args if isinstance(arg, Tensor)]
    return _product([max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)])


def _sized(*args: Any, size: Any = None, **_: Any) -> int:
    sizes = [arg for arg in args if not isinstance(arg, Tensor)]
    return _product(size or (sizes[0] if sizes and isinstance(sizes[0], (list, tuple)) else sizes))


# For torch's functions whose result can be far larger than their arguments: how large, at most.
_RESULT_SIZES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(["empty", "empty_permuted", "zeros", "ones", "full", "rand", "randn"], _sized),
    **dict.fromkeys(["new_empty", "new_zeros", "new_ones", "new_full", "expand", "broadcast_to"], _sized),
    **dict.fromkeys(
        ["add", "sub", "mul", "div", "pow", "where", "eq", "lt", "maximum", "minimum"], _broadcast
    ),
    **dict.fromkeys(["repeat", "tile"], lambda tensor, *rest, **_: tensor.numel() * _product(rest)),
    **dict.fromkeys(
        ["repeat_interleave", "one_hot"], lambda tensor, *r, **_: tensor.numel() * _product(r[:1])
    ),
    "arange": lambda *bounds, **_: max((abs(bound) for bound in bounds[:2]), default=0),
    "eye": lambda *sizes, **_: _product((sizes * 2)[:2]),
    "linspace": lambda *args, steps=1, **_: _product((args[2:], steps)),
    "interpolate": _interpolated,
    "pad": _padded,
}


class _SizeGuard(TorchFunctionMode):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        measure = _RESULT_SIZES.get(getattr(function, "__name__", ""))
        if measure is not None and all(issubclass(kind, Tensor) for kind in types):
            size = 0.0
            with contextlib.suppress(TypeError):  # Wrong arguments are for torch to explain.
                size = measure(*args, **(kwargs or {}))
            if size > self.most:
                raise ValueError(
                    f"The sizes that it declares need a tensor of {size:,} numbers, and the limit is "
                    f"{self.most:,}. If they are right, build the model in code and call `load_weights`."
                )
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def allowing(stored_numbers: int, defers: bool) -> Iterator[load_limits.Allowance]:
    """Refuse, before they are made, weights that a file of this size cannot hold and huge tensors."""
    with (
        load_limits.limited_to(stored_numbers, defers) as allowance,
        _SizeGuard(max(MAX_ELEMENTS, stored_numbers)),
        torch.inference_mode(False),
    ):
        yield allowance
