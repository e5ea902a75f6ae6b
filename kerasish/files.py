"""Writing a file so that a crash or a full disk leaves the earlier one whole, and nothing else."""

import contextlib
import os
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]

# A temporary file has a lock beside it, which the system frees when the process dies. The lock is a file of
# its own because Windows and SMB let no one else write to a locked file.
_LOCK, _TEMPORARY = ".kerasish.lock", ".kerasish.tmp"
# For each crowded folder, how many writes may pass before it is searched again.
_writes_until_sweep: dict[Path, int] = {}


def release_pages(descriptor: int, start: int = 0, size: int = 0) -> None:
    """Drop a file's pages from the system's cache, and start to write those that are not on disk yet."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # It is only advice.
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def _try_lock(file: BinaryIO) -> bool | None:
    """Return whether the lock was free, or None on a file system without locks."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, (BlockingIOError, PermissionError)) else None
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
        with lock.open("ab", buffering=0) as file:
            if not (is_free := _try_lock(file)) and not waits:
                yield False
                return
            # Its last holder may have removed the file since it was opened.
            if is_free is not False and _is_at(lock, file):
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


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file to write, which replaces `path` if the block ends without an error.

    A symbolic link is followed, and a file that is replaced passes on its permissions. What killed writers
    left in the folder is removed.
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
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
