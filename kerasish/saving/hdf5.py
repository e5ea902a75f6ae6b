"""Named arrays as an HDF5 file. The library handles only its structure: the numbers are never copied."""

import io
import math
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from kerasish.core.tensors import to_numpy
from kerasish.saving.limits import DamagedFileError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_PIECE = 2**22
Array: TypeAlias = np.ndarray | Tensor
# For each group, the texts under each key.
Attributes: TypeAlias = dict[str, dict[str, list[str]]]


class _View(io.RawIOBase):
    """A file whose contents are the first `size` bytes of some memory."""

    def __init__(self, memory: memoryview, size: int) -> None:
        self.memory, self.size, self.position = memory, size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, target: Any) -> int:
        piece = self.memory[self.position : self.position + len(target)]
        memoryview(target).cast("B")[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    def write(self, data: Any) -> int:
        piece = memoryview(data).cast("B")
        self.memory[self.position : self.position + len(piece)] = piece
        self.size = max(self.size, self.seek(len(piece), 1))
        return len(piece)

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size


def encode(arrays: Mapping[str, Array]) -> tuple[int, Iterator[memoryview]]:
    """Return the size of the file, and its contents piece by piece."""
    import h5py

    types = {
        path: to_numpy(array.new_empty(0, device="cpu")).dtype if isinstance(array, Tensor) else array.dtype
        for path, array in arrays.items()
    }
    # The structure is laid out in memory that costs nothing until it is touched, with holes for the numbers.
    room = sum(math.prod(a.shape) * types[p].itemsize + 4096 * (p.count("/") + 1) for p, a in arrays.items())
    sketch = _View(memoryview(mmap.mmap(-1, room + 2**20)), 0)
    settings, links = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5p.create(h5py.h5p.LINK_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    links.set_create_intermediate_group(True)
    holes = {}
    with h5py.File(sketch, "w", alignment_interval=8) as file:
        for path, array in arrays.items():
            kind, space = h5py.h5t.py_create(types[path], logical=True), h5py.h5s.create_simple(array.shape)
            dataset = h5py.h5d.create(file.id, path.encode(), kind, space, dcpl=settings, lcpl=links)
            if math.prod(array.shape):
                holes[dataset.get_offset()] = array

    def pieces() -> Iterator[memoryview]:
        position = 0
        for offset in sorted(holes):
            array = holes[offset]
            dense = to_numpy(array.detach().contiguous()) if isinstance(array, Tensor) else array
            if position < offset:
                yield sketch.memory[position:offset]
            body = np.ravel(dense).view(np.uint8).data
            yield from (body[start : start + _PIECE] for start in range(0, len(body), _PIECE))
            position = offset + dense.nbytes
        yield sketch.memory[position : sketch.size]

    return sketch.size, pieces()


def decode(data: memoryview) -> tuple[dict[str, np.ndarray], Attributes]:
    """Return every array of a file under its path, as a view of `data`, and a legacy file's attributes."""
    import h5py

    arrays, links, groups = {}, [], [""]
    attributes: Attributes = {}
    try:
        with h5py.File(_View(data, len(data)), "r") as file:
            # Links are listed without being followed.
            file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
            for name, kind in links:
                path = name.decode()
                if kind != h5py.h5l.TYPE_HARD:
                    raise _Refused(f"'{path}' is a link to another place, which is never followed.")
                if isinstance(member := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
                    arrays[path] = _array(path, member, data)
                else:
                    groups.append(path)
            if any(key in file.attrs for key in _LEGACY_KEYS):
                attributes = {path: _texts(file[path or "/"].attrs) for path in groups}
    except _Refused as error:
        raise ValueError(str(error)) from None
    except Exception as error:  # The library raises all kinds.
        raise DamagedFileError(f"Its HDF5 structure cannot be read: {error}") from error
    if sum(array.nbytes for array in arrays.values()) > 2 * len(data):
        raise DamagedFileError("Its arrays overlap.")
    return arrays, attributes


_LEGACY_KEYS = ("model_config", "layer_names", "layer_names0")
_LEGACY_TEXTS = ("backend", "keras_version", "layer_names", "model_config", "training_config", "weight_names")


def _texts(attributes: Any) -> dict[str, list[str]]:
    def as_list(value: Any) -> list[Any]:
        return [value] if isinstance(value, (str, bytes)) else np.ravel(value).tolist()

    return {
        key: [text if isinstance(text, str) else text.decode() for text in as_list(attributes[key])]
        for key in attributes
        if key.startswith(_LEGACY_TEXTS)
    }


class _Refused(Exception):
    """The file may be sound, but it is not one that is read."""


def _array(path: str, dataset: Any, data: memoryview) -> np.ndarray:
    import h5py

    settings, shape, kind = dataset.get_create_plist(), dataset.shape, dataset.dtype
    if settings.get_layout() != h5py.h5d.CONTIGUOUS or settings.get_external_count():
        raise _Refused(
            f"The array '{path}' is chunked, compressed, virtual or kept in another file. Reading that could "
            "open other files or load plug-ins, so only plain arrays are read."
        )
    is_bfloat16 = kind == np.dtype("V2")
    if kind.kind not in "biufc" and not is_bfloat16:
        raise _Refused(f"The array '{path}' does not hold numbers.")
    size = math.prod(shape) * kind.itemsize
    offset = dataset.get_offset() if size else 0
    if offset is None or offset + size > len(data):
        raise ValueError(f"the array '{path}' declares the shape {shape}, which the file cannot hold.")
    array = np.frombuffer(data[offset : offset + size], kind).reshape(shape)
    return np.asarray(array.view("<u2").astype("u4") << 16).view("f4") if is_bfloat16 else array
