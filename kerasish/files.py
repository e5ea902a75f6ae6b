"""Writing a file so that a crash or a full disk leaves the earlier one whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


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
