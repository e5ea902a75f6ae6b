"""What tells one run from another: its settings, and checksums of its data."""

import collections
import contextlib
import functools
import gc
import heapq
import inspect
import itertools
import json
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from kerasish.callbacks import BackupAndRestore, CallbackList
from kerasish.core import registry, signatures, tree
from kerasish.core.owned import run_of, step_of
from kerasish.core.tensors import to_numpy
from kerasish.data import BatchSource, Block, PyDataset
from kerasish.data.convert import is_instance_of
from kerasish.data.table import Table
from kerasish.saving.weight_paths import Layout
from kerasish.training.jit import purity
from kerasish.training.resume import unwrapped

Facts: TypeAlias = dict[str, Any]
Pairs: TypeAlias = Iterator[tuple[str, Any]]

# Arguments that may differ between two starts of one run.
_FREE = set(
    "self name seed verbose device inplace optimizer last_epoch foreach fused capturable differentiable "
    "use_cudnn workers num_workers max_queue_size".split()
)
_HOLDERS = (PyDataset, data.Dataset, data.DataLoader, data.Sampler, Iterator)
_SINGLE = (int, float, np.number, str, os.PathLike, slice)
_MOST_BYTES, _PIECE_BYTES, _FILES_READ = 2**30, 2**22, 64


def differences(saved: Facts, now: Facts) -> list[str]:
    """Return the keys that both have, with other values."""
    return [key for key in now if saved.get(key, now[key]) != now[key]]


# Settings


@functools.cache
def _argument_names(kind: type) -> list[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    specs = [signatures.names(made) for made in constructors if inspect.isfunction(made)]
    return sorted({name for spec in specs for name in spec.args + spec.kwonlyargs} - _FREE)


def _arguments(key: str, owner: object) -> Pairs:
    """The class of an object, and the constructor's arguments that it keeps under their own names."""
    kind: Any = type(owner)
    held = getattr(owner, "__dict__", {})
    yield key, kind.__name__
    is_known = kind.__module__.startswith(("kerasish.", "torch."))
    for name in _argument_names(kind):
        if name in held and (is_known or not isinstance(held[name], str)):  # A user's may name a log folder.
            yield from _setting(f"{key}.{name}", held[name])


def _setting(key: str, value: object) -> Pairs:
    if value is None or isinstance(value, (str, int, float)):
        yield key, value if value == value else "NaN"
    elif isinstance(value, np.generic):
        yield from _setting(key, value.item())
    elif isinstance(value, Mapping):
        for name in value.keys() - _FREE:
            yield from _setting(f"{key}.{name}", value[name])
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value[:16]):
            yield from _setting(f"{key}[{index}]", item)
    elif inspect.isroutine(value) and hasattr(value, "__name__"):  # Python 3.14 counts a `partial` as one.
        yield key, value.__name__
    elif isinstance(value, registry.Configurable) and not isinstance(value, torch.nn.Module):
        yield from _arguments(key, value)


def of_schedule(part: object) -> Facts:
    """Return the settings that decide the rates of an optimizer or a scheduler, or that its state replaces."""
    ours, theirs = unwrapped(part)
    facts = {} if ours is None else dict(_setting("schedule", ours.schedule))
    if isinstance(theirs, torch.optim.Optimizer):
        return facts | dict(_setting("torch", theirs.defaults))
    return facts if theirs is None else dict(_arguments("scheduler", theirs))


def of_settings(layout: Layout) -> Facts:
    """Return the settings of a model's layers, optimizers and losses."""
    facts: Facts = {}
    for path, module in layout.modules.items():
        facts.update(_arguments(path or "model", module))
    facts["frozen weights"] = [place for place, w in enumerate(layout.weights) if not w.requires_grad]
    for path, part in layout.optimizers.items():
        facts.update((f"{path}.{key}", value) for key, value in of_schedule(part).items())
        if (ours := unwrapped(part)[0]) is not None:
            facts.update(_arguments(path, ours.optimizer))
            facts.update(_setting(f"{path}.learning_rate", ours.chosen_rate()))
    if (compiled := step_of(layout.layers[""])) is not None:
        facts.update(_setting("loss", tree.flatten(compiled.objective.losses)))
        facts.update(_setting("loss_weights", tree.flatten(compiled.arguments["loss_weights"])))
    return facts


# Checksums. Each row has one of 64 bits, and their sum does not depend on the order of the rows.


def _mixed(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return values


def _of_item(item: Any) -> int:
    if isinstance(item, (str, os.PathLike)):
        # A job may find the same files under another folder.
        is_path = isinstance(item, os.PathLike) or os.path.isabs(item)
        return zlib.crc32(os.fsencode(os.path.basename(item) if is_path else item))
    if isinstance(item, (np.ndarray, Tensor)) and item.ndim and len(item):
        return _total([_of_rows(item)], is_ordered=True) % 2**32
    if isinstance(item, (list, tuple, Mapping)):
        parts = item.values() if isinstance(item, Mapping) else item
        return zlib.crc32(repr(list(map(_of_item, parts))).encode())
    return zlib.crc32(repr(item if isinstance(item, numbers.Number) else type(item).__name__).encode())


def _of_rows(rows: Any) -> np.ndarray:
    if isinstance(rows, (np.ndarray, Tensor)) and (array := to_numpy(rows)).dtype.kind in "biufc":
        words = np.ascontiguousarray(array).reshape(len(array), -1).view(f"u{min(array.itemsize, 4)}")
        factors = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        return np.einsum("ij,j->i", words, factors, dtype=np.uint64)
    items = rows.tolist() if isinstance(rows, np.ndarray) else rows
    found = np.array(list(map(_of_item, items)), np.uint64)
    # Files of the same names may hold other things, so a few are opened.
    for place in heapq.nsmallest(_FILES_READ, range(len(found)), key=found.tolist().__getitem__):
        for path in tree.flatten(items[place]):
            if isinstance(path, (str, os.PathLike)) and os.path.isfile(path):
                with open(path, "rb") as file:
                    found[place] += np.uint64(zlib.crc32(file.read(2**16)))
    return found


def _total(columns: Iterable[np.ndarray], is_ordered: bool = False, first: int = 0) -> int:
    rows = functools.reduce(lambda sums, column: _mixed(sums) + column, columns)
    if is_ordered:
        rows = _mixed(rows) + np.arange(first, first + len(rows), dtype=np.uint64)
    return int(_mixed(rows).sum())


def of_blocks(blocks: Iterable[tuple[int, Block]], is_ordered: bool) -> int:
    """Return the checksum of the rows in some blocks, each given with the number of its first."""
    total = 0
    for first, block in blocks:
        parts = [dict(sorted(one.items(), key=str)) if isinstance(one, dict) else one for one in block[:3]]
        leaves = [leaf for leaf in tree.flatten(parts) if leaf is not None]
        total += _total(map(_of_rows, leaves), is_ordered, first)
    return total


def _of_table(table: Any) -> np.ndarray:
    """The checksums of the rows of what a dataset holds. Of a huge array, only every so many are read."""
    if not hasattr(table, "shape"):
        return _of_rows(list(table.items() if isinstance(table, Mapping) else table))
    row_bytes = max(1, int(np.prod(table.shape[1:])) * table.dtype.itemsize)
    step = 1 + len(table) * row_bytes // _MOST_BYTES
    size = step * max(1, _PIECE_BYTES // row_bytes)
    return np.concatenate([_of_rows(table[i : i + size : step]) for i in range(0, len(table), size)])


def _is_table(value: Any) -> bool:
    if isinstance(value, (np.ndarray, Tensor)) or is_instance_of(value, "h5py", "Dataset"):
        return bool(value.shape and value.shape[0]) and not getattr(value, "is_sparse", False)
    return isinstance(value, (list, tuple, range, dict, collections.deque)) and len(value) > 2


def _is_opaque(holder: object) -> bool:
    """Whether it is such as `iter(batches)` or `zip(inputs, targets)`."""
    return isinstance(holder, Iterator) and not (hasattr(holder, "__dict__") or inspect.isgenerator(holder))


def _arguments_of(holder: Any) -> Sequence[str]:
    if not inspect.isgenerator(holder):
        return _argument_names(type(holder))  # type: ignore[arg-type]
    code = holder.gi_code
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _members(holder: Any) -> dict[str, Any]:
    """What a dataset or a generator makes its batches from: attributes, arguments, and variables around it."""
    if inspect.isgenerator(holder) and (frame := holder.gi_frame) is not None:
        code, scope, known = frame.f_code, frame.f_globals, frame.f_locals
        members = {name: known.get(name) for name in (*_arguments_of(holder), *code.co_freevars)}
    elif _is_opaque(holder):
        held = gc.get_referents(holder)
        if isinstance(holder, itertools.cycle):  # It also keeps the batches that it gave.
            held = [one for one in held if isinstance(one, Iterator)]
        return {f"{type(one).__name__}{place}": one for place, one in enumerate(held)}
    else:
        members = dict(getattr(holder, "__dict__", {}))
        read = getattr(type(holder), "__getitem__", None)
        if not inspect.isfunction(read) or read is data.Dataset.__getitem__:
            read = getattr(type(holder), "__iter__", None)
        if not inspect.isfunction(read):
            return members
        code, scope = read.__code__, read.__globals__
        with contextlib.suppress(ValueError):  # A variable has no value yet.
            members = dict(inspect.getclosurevars(read).nonlocals) | members
    return {name: scope.get(name) for name, _ in purity.read(code).global_paths} | members


def _spread(key: str, value: Any) -> Pairs:
    """Take apart what only groups arrays or datasets."""
    value = value.data if isinstance(value, Table) else value
    if is_instance_of(value, "pandas", "DataFrame"):
        yield from ((f"{key}.{name}", column.to_numpy()) for name, column in value.items())
    elif is_instance_of(value, "pandas", "Series", "Index"):
        yield key, value.to_numpy()
    elif isinstance(value, (tuple, dict, list)) and len(value) <= (2 if isinstance(value, list) else 8):
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        yield from (pair for name, item in items for pair in _spread(f"{key}[{name}]", item))
    elif isinstance(value, list) and isinstance(value[0], _HOLDERS):
        yield from ((f"{key}[{place}]", item) for place, item in enumerate(value))
    else:
        yield key, value


def _is_index(table: Any, checksums: np.ndarray) -> bool:
    """Whether it holds different whole numbers, and so may be shuffled apart from the rows that they name."""
    first = next(iter(table))
    is_whole = isinstance(first, numbers.Integral) or (isinstance(first, Tensor) and not first.ndim)
    return is_whole and len(np.unique(checksums)) == len(checksums)


def of_stream(holder: Any, key: str = "x", seen: set[int] | None = None) -> Facts:
    """Return checksums of the arrays and lists that a stream holds, since its batches may be random.

    A single value that is no argument, or names a folder, may be harmless. Its key begins with "?".
    """
    seen = {id(holder)} if seen is None else seen
    facts: Facts = {}
    aligned = collections.defaultdict(list)
    is_users = not type(holder).__module__.startswith(("kerasish.", "torch."))
    arguments = _arguments_of(holder)

    def add(name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_meta:
            return  # It has no numbers, and asking for them corrupts the heap in torch for Windows.
        # A generator may be a method of the object that has the data.
        is_owner = inspect.isgenerator(holder) and hasattr(value, "__dict__") and not callable(value)
        if _is_table(value):
            facts[name] = _total([rows := _of_table(value)])
            if not _is_index(value, rows):
                aligned[len(rows)].append(rows)
        elif isinstance(value, _SINGLE):
            member, is_name = name.rpartition(".")[2], isinstance(value, (str, os.PathLike))
            if not is_users or isinstance(value, bool) or member in _FREE:
                return
            if member not in arguments or (is_name and os.path.isdir(str(value))):
                facts[f"?{name}"] = str(value)
            else:
                facts[name] = _total([_of_rows([value])]) if is_name else str(value)
        elif inspect.ismodule(value):
            return
        elif (isinstance(value, _HOLDERS) or is_owner) and id(value) not in seen:
            seen.add(id(value))
            facts.update(of_stream(value, name, seen))
        elif is_users and not callable(value):
            # Of a helper object only the arrays count, since it may as well be a logger.
            is_archive = isinstance(value, np.lib.npyio.NpzFile)
            for member, held in (value if is_archive else getattr(value, "__dict__", {})).items():
                for inner, part in _spread(f"{name}.{member}", held):
                    if isinstance(part, (np.ndarray, Tensor)):
                        add(inner, part)

    members = {"items": holder} if isinstance(holder, (list, collections.deque)) else _members(holder)
    for member, held in members.items():
        with contextlib.suppress(Exception):  # A stream may hold anything, such as a closed file.
            for name, value in _spread(f"{key}.{member}", held):
                add(name, value)
    # Which label goes with which input.
    return facts | {f"{key}, in {n} rows": _total(group) for n, group in aligned.items() if len(group) > 1}


class Fingerprint:
    """The settings and the data with which a `fit` began."""

    def __init__(self, model: Any, source: BatchSource | None, first: Block, earlier: "Fingerprint | None"):
        """Without a `source`, `first` is all of the data. `earlier` belongs to the model's last `fit`."""
        self.settings = of_settings(Layout(model))
        self.left: Facts = {}  # The settings at its end.
        # Callbacks may have changed settings before the last `fit` was interrupted. That is not the program.
        self._alternatives = {
            key: earlier.settings.get(key)
            for key, value in self.settings.items()
            if earlier is not None and earlier.left.get(key) == value
        }
        self.stream, self._checked_in = None, set[int]()
        is_ordered = not run_of(model).data_setup["shuffle"]
        if source is None or source.at_hand:
            pieces = [(0, first)] if source is None else source.scan()
            self.data: Facts = {"x or y": of_blocks(pieces, is_ordered)}
        else:
            self.stream = source.data
            self.data = of_stream(self.stream) | {"?": of_blocks([(0, first)], is_ordered=True)}
        if source is not None:
            weights = source.class_weights
            self.settings["class_weight"] = weights and [weights.keys, list(map(float, weights.values))]

    def describe(self, epoch: int) -> str:
        """Return what a backup keeps."""
        if self.stream is not None and epoch not in self._checked_in and len(self._checked_in) < 2:
            # What changes while a stream is read, such as a cache or a resampled index, is not its data.
            self._checked_in.add(epoch)
            # `cycle` lets go of its source after one pass.
            now = (self.data if _is_opaque(self.stream) else {"?": self.data["?"]}) | of_stream(self.stream)
            self.data = {key: value for key, value in self.data.items() if now.get(key) == value}
        return json.dumps({"settings": self.settings, "data": self.data})

    def go_on_from(self, described: str, compares_data: bool) -> None:
        """Take what `describe` returned for this run's own, or refuse it."""
        saved = json.loads(described)
        settings = saved["settings"]
        for key in differences(settings, self.settings):
            if key not in self._alternatives or self._alternatives[key] != settings[key]:
                raise ValueError(
                    f"It is the backup of another run, which had {key}={settings[key]}, not {self.settings[key]}."
                )
        other = differences(saved["data"], self.data) if compares_data else []
        for key in other:
            if key != "?" and (key[0] != "?" or "?" in other):
                raise ValueError(
                    f"It is the backup of a run on other data: {key.lstrip('?')} differs. Data that is split or "
                    "made at random needs `utils.set_random_seed` before that."
                )
        self.settings = settings
        self.data = {key: value for key, value in self.data.items() if key in saved["data"]}


@contextlib.contextmanager
def taken(model: Any, callbacks: CallbackList, source: BatchSource | None, first: Block) -> Iterator[None]:
    """Give the `fit` inside a `with` block a fingerprint, if it makes backups."""
    run, paths = run_of(model), [each.path for each in callbacks if isinstance(each, BackupAndRestore)]
    run.fingerprint = made = Fingerprint(model, source, first, run.fingerprint) if paths else None
    try:
        yield
    finally:
        run.fingerprint = None
        if made is not None and any(path.exists() for path in paths):
            made.left, made.stream, run.fingerprint = of_settings(Layout(model)), None, made
