"""Using files so that a crash, a full disk, an odd drive or a program that holds one loses nothing."""

import contextlib
import errno
import functools
import mmap
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]
Result = TypeVar("Result")

# How long to wait for a virus scanner or a reader to let go of a file.
PATIENCE_SECONDS = 5.0
# Windows replaces no file that is mapped, and the traceback of a failed load would keep the mapping alive.
MAY_MAP = sys.platform != "win32"

# A temporary file has a lock beside it, which the system frees when the process dies. The lock is a file of
# its own because Windows and SMB let no one else write to a locked file.
_LOCK, _TEMPORARY = ".kerasish.lock", ".kerasish.tmp"
# For each crowded folder, how many writes may pass before it is searched again.
_writes_until_sweep: dict[Path, int] = {}
# Files that could not be replaced. They are not waited for again, or every epoch would be slow.
_held: set[Path] = set()
# How a drive says that it has no such feature.
_UNSUPPORTED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class NotReplacedError(PermissionError):
    """A file could not be replaced. It is as it was, and the new one is whole at its `spare_path`."""


def patiently(action: Callable[[], Result], waits: bool = True) -> Result:
    """Repeat an action on a file for as long as another program may be holding that briefly."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS * waits, 0.001
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EBUSY) or time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.1))


def contents_of(file: BinaryIO) -> memoryview:
    """Return a whole file's bytes, which are mapped instead of read where that does no harm."""
    if MAY_MAP:
        with contextlib.suppress(OSError):  # Some drives map nothing.
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    data = np.empty(file.seek(0, os.SEEK_END), np.uint8).data
    file.seek(0)
    return data[: file.readinto(data)]  # type: ignore[attr-defined]


def copy_mode(source: PathLike, target: PathLike) -> None:
    """Pass on a file's permissions, if there is such a file and the drive lets them be set."""
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def release_pages(descriptor: int, start: int = 0, size: int = 0) -> None:
    """Drop a file's pages from the system's cache, and start to write those that are not on disk yet."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # It is only advice.
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@functools.cache
def _has_locks(folder: Path) -> bool:
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        _lock(file.fileno())
        return True
    return False


def _try_lock(file: BinaryIO) -> bool | None:
    """Return whether the lock was free, or None on a file system without locks."""
    try:
        _lock(file.fileno())
    except BlockingIOError:
        return False
    except OSError as error:
        # Windows and SMB deny a lock that is taken, and other drives deny them all.
        return False if isinstance(error, PermissionError) and _has_locks(Path(file.name).parent) else None
    return True


def _is_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _holding(lock: Path, waits: bool = True) -> Iterator[bool]:
    """Make and lock a file, and remove it after the block. Without `waits`, yield whether that worked."""
    while True:
        with patiently(lambda: lock.open("ab", buffering=0), waits and sys.platform == "win32") as file:
            if not (is_free := _try_lock(file)) and not waits:
                yield False
                return
            # Its last holder may have removed the file since it was opened.
            if is_free is None or (is_free and _is_at(lock, file)):
                try:
                    yield True
                finally:
                    if sys.platform == "win32":  # It removes no file that anyone has open.
                        file.close()
                    with contextlib.suppress(OSError):
                        lock.unlink()
                return
        time.sleep(0.001)


def _is_special(path: PathLike) -> bool:
    return not os.path.isfile(path) and os.path.exists(path)


def locked(path: PathLike) -> contextlib.AbstractContextManager[object]:
    """Keep other threads and processes out of their `with locked(path)` blocks."""
    if _is_special(path):
        return contextlib.nullcontext()
    target = Path(os.path.realpath(path))
    return _holding(target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}{_LOCK}"))


def _sweep(folder: Path) -> None:
    """Remove what killed writers left."""
    if _writes_until_sweep.get(folder):
        _writes_until_sweep[folder] -= 1
        return
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
        _writes_until_sweep[folder] = len(names) // 256  # Or filling a folder would take quadratic time.
        for name in (name for name in names if name.endswith(_LOCK)):
            with contextlib.suppress(OSError), _holding(folder / name, waits=False) as is_dead:
                if is_dead:
                    (folder / (name.removesuffix(_LOCK) + _TEMPORARY)).unlink(missing_ok=True)


def spare_path(path: PathLike) -> Path:
    """Return where a new file goes if the one at `path` cannot be replaced."""
    target = Path(os.path.realpath(path))
    return target.with_name(f"kerasish-new.{target.name[-100:]}")


def take_spare(path: PathLike) -> None:
    """Try once more to replace a file by the one that was put at its `spare_path`."""
    target = Path(os.path.realpath(path))
    _held.discard(target)
    _replace(spare_path(target), target)


# From a drive that cannot rename, or for a file that is mounted by itself, as in a container.
_NO_RENAMING = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EBUSY)


def _replace(new: Path, target: Path) -> None:
    spare = spare_path(target)
    try:
        patiently(lambda: os.replace(new, target), waits=target not in _held)
    except OSError as error:
        kept = _moved(new, spare)
        if (
            error.errno in _NO_RENAMING and _moved(kept, target) == target
        ):  # The spare outlives a crash in this.
            return
        _held.add(target)
        raise (NotReplacedError if kept == spare else PermissionError)(
            f"Cannot replace '{target}' ({error.strerror or error}): another program may have it open, or it "
            f"is read-only. It is unchanged, and the new file is '{kept}'."
        ) from error
    if target in _held:
        _held.discard(target)
        with contextlib.suppress(OSError):
            spare.unlink()


def _moved(file: Path, target: Path) -> Path:
    """Move a file if that is possible, and return where it is."""
    with contextlib.suppress(OSError):
        return file.replace(target)
    with contextlib.suppress(OSError):  # A file that is held can still be read.
        shutil.copyfile(file, target)
        with contextlib.suppress(OSError):
            file.unlink()
        return target
    return file


def _sync(path: Path) -> None:
    try:
        with patiently(lambda: path.open("rb+")) as file:
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Network drives report a full disk only now.
            raise


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file to write, which replaces `path` if the block ends without an error.

    A symbolic link is followed, and a file that is replaced passes on its permissions. What killed writers
    left in the folder is removed. If `path` stays in another program's hands, `NotReplacedError` is raised.
    """
    given = Path(path)
    if _is_special(given):
        if given.is_dir():
            raise IsADirectoryError(f"Cannot write the file '{given}': a folder has that name.")
        yield given  # A pipe or a device is written to, never replaced.
        return
    target = Path(os.path.realpath(given))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write '{given}': the folder '{target.parent}' does not exist.")
    # The new file can then use the memory that cached the old one, which is faster than finding more.
    with contextlib.suppress(OSError), target.open("rb", buffering=0) as old:
        release_pages(old.fileno())
    _sweep(target.parent)
    stem = f".{target.name[:40]}.{os.urandom(6).hex()}"
    temporary = target.with_name(stem + _TEMPORARY)
    with _holding(target.with_name(stem + _LOCK)):
        try:
            temporary.touch(exist_ok=False)
            yield temporary
            _sync(temporary)
            copy_mode(target, temporary)
        except BaseException:
            with contextlib.suppress(OSError):
                patiently(temporary.unlink)
            raise
        _replace(temporary, target)
