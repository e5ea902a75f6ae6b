"""Writing a file so that a crash or a full disk leaves the earlier one whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def release_pages(descriptor: int, start: int = 0, size: int = 0) -> None:
    """Drop a file's pages from the system's cache, and start to write those that are not on disk yet."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # It is only advice.
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file to write, which replaces `path` if the block ends without an error.

    A symbolic link is followed, and a file that is replaced passes on its permissions.
    """
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(f"Cannot write the file '{given}': a folder has that name.")
    if given.exists() and not given.is_file():
        yield given  # A pipe or a device is written to, never replaced.
        return
    target = Path(os.path.realpath(given))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write '{given}': the folder '{target.parent}' does not exist.")
    # The new file can then use the memory that cached the old one, which is faster than finding more.
    with contextlib.suppress(OSError), target.open("rb", buffering=0) as old:
        release_pages(old.fileno())
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    temporary.touch(exist_ok=False)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
