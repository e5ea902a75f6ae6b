import errno
import os
import signal
import stat
from unittest import mock

import pytest

from kerasish.files import atomic_write
from tests.saving.helpers import in_child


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


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with atomic_write(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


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


def test_the_next_write_removes_what_a_kill_left(tmp_path):
    def killed():
        with atomic_write(tmp_path / "epoch_1") as temporary:
            temporary.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / ".notes.0123456789ab.tmp").touch()
    for _ in range(2):
        in_child(killed, killed_by=signal.SIGKILL)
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
        in_child(write)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    test_a_write_that_is_alive_is_left_alone(tmp_path)
