"""Downloading a file once, into a cache."""

import contextlib
import hashlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kerasish import processes
from kerasish.callbacks.progress_bar import can_redraw
from kerasish.core import arguments
from kerasish.core.files import PathLike, atomic_write

TIMEOUT_SECONDS = 60
_ALGORITHM_BY_LENGTH = {32: "md5", 64: "sha256"}


class _DamagedDownloadError(ConnectionError, ValueError):
    """What came is not the file. Keras raises a ValueError for that."""


def cache_path(name: PathLike, subfolder: PathLike, cache_dir: PathLike | None = None) -> Path:
    """Return where a file is cached: under `cache_dir`, or else $KERASISH_HOME, or else ~/.kerasish."""
    name = os.fspath(name)
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(
            f"Expected a file name without a folder, but got {name!r}. Pass one as the first argument; "
            "the folder is set by `get_file`'s `cache_dir` or the environment variable KERASISH_HOME."
        )
    return Path(cache_dir or os.environ.get("KERASISH_HOME") or "~/.kerasish", subfolder, name).expanduser()


def has_hash(path: Path, *hashes: str) -> bool:
    """Whether a file can be read and has one of these hashes, which are all MD5 or all SHA-256."""
    hasher = hashlib.new(_ALGORITHM_BY_LENGTH[len(hashes[0])], usedforsecurity=False)
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() in hashes
    except OSError:
        return False


def get_file(
    fname: PathLike | None = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: PathLike = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: str = "auto",
    cache_dir: PathLike | None = None,
    force_download: bool = False,
) -> str:
    """Download the URL `origin` to `cache_dir/cache_subdir/fname` unless it is there, and return that path.

    `fname` defaults to the URL's last part, and `cache_dir` to $KERASISH_HOME or ~/.kerasish. `file_hash`, an
    MD5 or SHA-256, is checked on every call, and a cached copy that fails is fetched again. With `extract`,
    a tar or zip archive is unpacked and its folder is returned. A failed download raises ConnectionError and
    leaves the cache as it was.
    """
    from urllib.parse import urlsplit

    if not origin or not urlsplit(origin).scheme:
        raise ValueError(f"`origin` must be a URL (https://..., or file://... on disk), but got {origin!r}.")
    arguments.one_of("archive_format", archive_format, ("auto", "tar", "zip"))
    arguments.one_of("hash_algorithm", hash_algorithm, ("auto", "md5", "sha256"))
    file_hash = _checked_hash(*((md5_hash, "md5") if file_hash is None else (file_hash, hash_algorithm)))
    path = result = cache_path(fname or urlsplit(origin).path.rpartition("/")[2], cache_subdir, cache_dir)
    if extract or untar:
        # Keras's names, which scripts spell out.
        if fname and "." in path.name:
            result = path.with_name(f"{path.name.partition('.')[0]}_extracted")
        else:
            path = path.with_name(f"{path.name}_archive")
    if force_download or not path.is_file():
        _download(origin, path, file_hash)
    elif file_hash and not has_hash(path, file_hash):
        processes.say(f"{path} does not have the expected hash, so it is fetched again.")
        _download(origin, path, file_hash)
    elif not file_hash and _doubt(path).exists():
        try:
            _download(origin, path, None)
        except ConnectionError as error:
            warnings.warn(f"{error} The copy at {path} is used, but may be cut short.", stacklevel=2)
    if extract or untar:
        _extract(path, result, "tar" if untar else archive_format)
    return str(result)


def _checked_hash(file_hash: str | None, algorithm: str) -> str | None:
    if file_hash is None:
        return None
    found = _ALGORITHM_BY_LENGTH.get(len(file_hash))
    if found is None or algorithm not in ("auto", found):
        raise ValueError(
            f"Expected a hash of 32 hexadecimal digits for md5 or 64 for sha256, but got {file_hash!r} "
            f"with the algorithm {algorithm!r}."
        )
    return file_hash.lower()


def _doubt(path: Path) -> Path:
    """This file marks a download that nothing shows to be whole. Each call fetches that again."""
    return path.with_name(f".{path.name}.unconfirmed")


def _download(origin: str, path: Path, file_hash: str | None) -> None:
    processes.say(f"Downloading {origin}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        with temporary.open("wb") as file:
            is_whole = _receive(origin, file)
        if file_hash and not has_hash(temporary, file_hash):
            raise _DamagedDownloadError(
                f"What came from {origin} does not have the hash {file_hash}, and was not kept. "
                "It was damaged on the way, or the file there has changed."
            )
        if not (is_whole := is_whole or bool(file_hash)):
            _doubt(path).write_bytes(b"")
    if is_whole:
        _doubt(path).unlink(missing_ok=True)


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Make any failure to fetch something a ConnectionError."""
    try:
        yield
    except Exception as error:  # Sockets, TLS, HTTP and the parsing of addresses each have their own kinds.
        raise ConnectionError(f"Could not download {origin}: {error}.") from error


def _receive(origin: str, file: BinaryIO) -> bool:
    """Return whether the server said where the file ends. If it just hangs up, a cut looks the same."""
    import urllib.request

    from tqdm import tqdm

    with blaming(origin):
        response = urllib.request.urlopen(origin, timeout=TIMEOUT_SECONDS)

    def read() -> bytes:
        with blaming(origin):
            return response.read(1 << 16)

    length = response.headers.get("Content-Length", "").partition(",")[0].strip()
    is_chunked = getattr(response, "chunked", False)
    size = int(length) if length.isdecimal() and not is_chunked else None
    with (
        response,
        tqdm(total=size, unit="B", unit_scale=True, file=sys.stdout, disable=not can_redraw()) as bar,
    ):
        if response.status == 206:
            raise ConnectionError(f"Could not download {origin}: the server sent only a part of it.")
        for chunk in iter(read, b""):
            bar.update(file.write(chunk))
    if size is not None and file.tell() != size:
        raise ConnectionError(f"Could not download {origin}: only {file.tell()} of {size} bytes came.")
    if size is None and not (is_chunked or file.tell()):
        raise ConnectionError(f"Could not download {origin}: the server hung up before it sent anything.")
    return size is not None or is_chunked


def _extract(path: Path, folder: Path, archive_format: str) -> None:
    """Unpack an archive, with nothing landing outside `folder`."""
    import tarfile
    import zipfile
    import zlib

    try:
        if archive_format == "tar" or (archive_format == "auto" and tarfile.is_tarfile(path)):
            with tarfile.open(path) as tar:
                tar.extractall(folder, filter="data")
        else:
            # zipfile drops ".." and a leading "/" from names, and makes no links.
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise (_DamagedDownloadError if _doubt(path).exists() else ValueError)(
            f"Could not unpack {path} with `archive_format={archive_format!r}`: {error}. "
            "If the file is damaged, pass `force_download=True`."
        ) from error
