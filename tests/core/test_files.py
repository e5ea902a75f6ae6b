import errno
import os
import signal
import stat
import sys
import threading
import time
from unittest import mock

import pytest

from kerasish.core import files
from kerasish.core.files import atomic_write
from tests.saving.helpers import in_child

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes, FIFOs or free links.")


def test_the_old_file_stands_until_the_block_ends(tmp_path):
    path = tmp_path / "model"
    path.write_text("old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, error):
    path = tmp_path / "model"
    path.write_text("old")
    with pytest.raises(error), atomic_write(path) as temporary:
        temporary.write_text("ne")
        raise error
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["model"]


@needs_posix
def test_permissions_are_those_of_a_plain_write(tmp_path):
    plain, path = tmp_path / "plain", tmp_path / ("long" * 62)
    plain.touch()
    with atomic_write(path):
        pass
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    with atomic_write(path):
        pass
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@needs_posix
def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with atomic_write(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


@needs_posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with atomic_write(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


def test_impossible_paths_are_named(tmp_path):
    with pytest.raises(IsADirectoryError, match="a folder has that name"), atomic_write(tmp_path):
        pass
    with (
        pytest.raises(FileNotFoundError, match="absent' does not exist"),
        atomic_write(tmp_path / "absent/x"),
    ):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork.")
def test_the_next_write_removes_what_a_kill_left(tmp_path):
    def killed():
        with atomic_write(tmp_path / "epoch_1") as temporary:
            temporary.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / ".notes.0123456789ab.tmp").touch()
    for _ in range(2):
        in_child(killed, is_killed=True)
        assert any(path.read_text() == "half" for path in tmp_path.iterdir())
        with atomic_write(tmp_path / "epoch_2"):
            pass
        assert sorted(os.listdir(tmp_path)) == [".notes.0123456789ab.tmp", "epoch_2"]


def test_a_write_that_is_alive_is_left_alone(tmp_path):
    def write():
        with atomic_write(tmp_path / "model") as temporary:
            temporary.write_text("other")

    with atomic_write(tmp_path / "model") as temporary:
        temporary.write_text("slow")
        write()
        if hasattr(os, "fork"):
            in_child(write)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_a_lock_that_no_one_holds_is_swept(tmp_path):
    for name in ".a.kerasish.lock", ".a.kerasish.tmp":
        (tmp_path / name).touch()
    with atomic_write(tmp_path / "model"):
        pass
    assert os.listdir(tmp_path) == ["model"]


def test_a_lock_admits_one_at_a_time(tmp_path):
    def count():
        for _ in range(10):
            with files.locked(path):
                number = int(path.read_text())
                time.sleep(0.001)
                path.write_text(str(number + 1))

    (path := tmp_path / "count").write_text("0")
    threads = [threading.Thread(target=count) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["30"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EPERM, errno.EACCES])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    lock = "msvcrt.locking" if sys.platform == "win32" else "fcntl.flock"
    monkeypatch.setattr(lock, mock.Mock(side_effect=OSError(code, "No locks")))
    test_a_write_that_is_alive_is_left_alone(tmp_path)


def test_a_failed_sync_is_a_failed_write(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    with pytest.raises(OSError, match="Full"), atomic_write(tmp_path / "model"):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_a_drive_that_cannot_rename(tmp_path, exists):
    path = tmp_path / "a.txt"
    if exists:
        path.write_text("old")
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSYS, "no")), atomic_write(path) as temporary:
        temporary.write_text("new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "new"}
