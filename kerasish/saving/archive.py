"""The two kinds of file: a `.keras` archive, and a `.weights.h5` file that ends with a checksum."""

import concurrent.futures
import contextlib
import dataclasses
import io
import json
import math
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kerasish import processes
from kerasish.core.files import PathLike, atomic_write, contents_of, patiently, release_pages
from kerasish.saving import hdf5, limits
from kerasish.saving.checksums import crc32
from kerasish.saving.limits import DamagedFileError

FORMAT_VERSION = 2
KERAS_VERSION = "3.16.0"
_CONFIG, _METADATA, _WEIGHTS, _ASSETS = "config.json", "metadata.json", "model.weights.h5", "assets/"
# What only we store: a member of an archive, and an array of bytes in a file of weights.
_EXTRA = "kerasish.json"
_EMBEDDED = "kerasish/members/"
# HDF5 ignores what follows its end, and cuts it off when it changes the file.
_TRAILER = struct.Struct("<12sI")
_TRAILER_MARK = b"kerasish-crc"


@dataclasses.dataclass
class Contents:
    """What a file holds. A file of weights has no `config`, and one from Keras an empty `extra`."""

    arrays: dict[str, Any]
    assets: dict[str, bytes]
    extra: dict[str, Any]
    config: bytes | None = None
    keras_version: str = ""
    # Empty unless the file is in the legacy .h5 format.
    legacy: hdf5.Attributes = dataclasses.field(default_factory=dict)

    @property
    def numbers(self) -> int:
        """How many numbers the arrays hold."""
        return sum(math.prod(array.shape) for array in self.arrays.values())


class _Writer(io.BufferedWriter):
    """Writes each large piece on another thread, while the caller computes the checksum of the next."""

    def __init__(self, path: Path, worker: concurrent.futures.Executor) -> None:
        super().__init__(patiently(lambda: io.FileIO(path, "r+")))
        self._worker = worker
        self._pending: list[concurrent.futures.Future[Any]] = []

    def _wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def write(self, piece: Any) -> int:
        if len(piece) >= 2**19:
            self._wait()
            self._pending.append(self._worker.submit(self._write_through, piece))
        elif self._pending:
            self._pending.append(self._worker.submit(super().write, piece))
        else:
            super().write(piece)
        return len(piece)

    def _write_through(self, piece: Any) -> None:
        """The disk starts now, which leaves little for the final `fsync`."""
        start = super().tell()
        release_pages(self.fileno(), start, super().write(piece))

    def tell(self) -> int:
        self._wait()
        return super().tell()

    def flush(self) -> None:
        self._wait()
        super().flush()


def write(path: PathLike, contents: Contents) -> None:
    """Write an archive if there is a config, and otherwise a file of weights."""
    processes.write_once(path, lambda: _write(path, contents))


def _write(path: PathLike, contents: Contents) -> None:
    members = {_EXTRA: json.dumps({"format_version": FORMAT_VERSION, **contents.extra}).encode()}
    limits.parse_json(members[_EXTRA])
    members |= {_ASSETS + name: data for name, data in contents.assets.items()}
    with (
        atomic_write(path) as temporary,
        concurrent.futures.ThreadPoolExecutor(1) as worker,
        _Writer(temporary, worker) as file,
    ):
        if contents.config is not None:
            _write_archive(file, {_CONFIG: contents.config} | members, contents.arrays)
            return
        embedded = {_EMBEDDED + name: np.frombuffer(data, np.uint8) for name, data in members.items()}
        checksum = 0
        for piece in hdf5.encode(contents.arrays | embedded)[1]:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
        file.write(_TRAILER.pack(_TRAILER_MARK, checksum))


def _write_archive(file: BinaryIO, members: dict[str, bytes], arrays: dict[str, Any]) -> None:
    now = time.localtime()
    metadata = {"keras_version": KERAS_VERSION, "date_saved": time.strftime("%Y-%m-%d@%H:%M:%S", now)}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in ({_METADATA: json.dumps(metadata).encode()} | members).items():
            archive.writestr(name, data)
        # Last, so that a directory which has lost its end is noticed.
        entry = zipfile.ZipInfo(_WEIGHTS, now[:6])
        entry.file_size, pieces = hdf5.encode(arrays)
        # A padding field aligns the numbers, so that a loader can use them where they lie.
        padding = -(archive.start_dir + 30 + len(_WEIGHTS) + 4 + 20) % 8
        entry.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
        with archive.open(entry, "w", force_zip64=True) as member:
            for piece in pieces:
                member.write(piece)


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Name the file in any error that its contents cause, and make that a ValueError."""
    try:
        yield
    except DamagedFileError as error:
        raise DamagedFileError(f"The file '{path}' is damaged. {error}") from error.__cause__
    except (OSError, Warning):
        raise
    except Exception as error:
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"Cannot load '{path}'. {cause}") from error


def read(path: PathLike) -> Contents:
    """Check a file of either kind. Its arrays are views of the file's pages: copy what is kept."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"'{path}' is a folder. Only .keras and .weights.h5 files can be loaded.")
    if str(path).endswith(".weights.json"):
        raise ValueError("Sharded weights are not supported. Save them from Keras without `max_shard_size`.")
    with patiently(lambda: Path(path).open("rb")) as file:
        start = file.read(len(hdf5.SIGNATURE))
        if start != hdf5.SIGNATURE and not start.startswith(b"PK"):
            raise DamagedFileError("It begins like neither a .keras archive nor an HDF5 file.")
        data = contents_of(file)
        members = _read_archive(file, data) if start != hdf5.SIGNATURE else {_WEIGHTS: _checked(data)}
    arrays, legacy = hdf5.decode(members[_WEIGHTS])
    if legacy:
        version = "".join(legacy[""].get("keras_version", ["1."]))
        return Contents(arrays, {}, {}, keras_version=version, legacy=legacy)
    for name in [name for name in arrays if name.startswith(_EMBEDDED)]:
        members.setdefault(name.removeprefix(_EMBEDDED), arrays.pop(name).data)
    extra = limits.parse_json(members[_EXTRA]) if _EXTRA in members else {}
    if _EXTRA in members and extra["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"It has format version {extra['format_version']!r}, and this kerasish reads up to "
            f"{FORMAT_VERSION}. Upgrade kerasish."
        )
    return Contents(
        arrays,
        {name.removeprefix(_ASSETS): bytes(members[name]) for name in members if name.startswith(_ASSETS)},
        extra,
        bytes(members[_CONFIG][: limits.MAX_JSON_BYTES + 1]) if _CONFIG in members else None,
        str(limits.parse_json(members.get(_METADATA, b"{}")).get("keras_version", "")),
    )


def _checked(data: memoryview) -> memoryview:
    body, trailer = data[: -_TRAILER.size], data[-_TRAILER.size :]
    if trailer[: len(_TRAILER_MARK)] != _TRAILER_MARK:
        return data
    if crc32(body) != _TRAILER.unpack(trailer)[1]:
        raise DamagedFileError("Its checksum does not match its contents.")
    return body


def _read_archive(file: BinaryIO, data: memoryview) -> dict[str, Any]:
    members = {}
    try:
        archive = zipfile.ZipFile(file)
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        unpacked = sum(entry.file_size for entry in entries)
        is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
        if unpacked > (limits.MAX_EXPANSION * len(data) + 2**24 if is_compressed else len(data)):
            raise DamagedFileError(
                f"It has {len(data):,} bytes, too few for the {unpacked:,} that it declares."
            )
        for entry in entries:
            if entry.filename in members:
                raise zipfile.BadZipFile(f"there are two members named {entry.filename!r}")
            members[entry.filename] = _member(archive, entry, data)
    except DamagedFileError:
        raise
    except Exception as error:  # The library raises all kinds.
        raise DamagedFileError(f"It is not a whole zip archive: {error}.") from error
    for name in (_CONFIG, _WEIGHTS):
        if name not in members:
            raise DamagedFileError(f"The archive has no member '{name}'.")
    return members


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, data: memoryview) -> memoryview:
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{entry.filename!r} is packed by an unsupported method")
    with archive.open(entry) as member:  # This compares the member's own header with the directory.
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            body = memoryview(member.read(entry.file_size))
        else:
            start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
            body = data[start : start + entry.file_size]
    if crc32(body) != entry.CRC:
        raise zipfile.BadZipFile(f"the checksum of {entry.filename!r} does not match its contents")
    return body
