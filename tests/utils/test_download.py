import hashlib
import io
import os
import ssl
import sys
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from kerasish.utils import get_file
from tests.utils import loopback

server = loopback.server
CONTENT = b"0123456789" * 10_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def url(server):
    server.files["data.bin"] = CONTENT
    return server.url + "data.bin?version=2"


def tar_of(name, link_to=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = 0 if link_to else 2
        if link_to:
            member.type, member.linkname = tarfile.SYMTYPE, link_to
        archive.addfile(member, io.BytesIO(b"hi"))
    return buffer.getvalue()


def zip_of(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "hi")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "check", [{}, {"file_hash": SHA256.upper()}, {"md5_hash": hashlib.md5(CONTENT).hexdigest()}]
)
def test_a_file_is_downloaded_once(server, url, tmp_path, check):
    assert get_file(origin=url, **check) == get_file(origin=url, **check)
    assert (tmp_path / "cache/datasets/data.bin").read_bytes() == CONTENT
    assert len(server.requests) == 1
    get_file(origin=url, force_download=True, **check)
    assert len(server.requests) == 2


def test_where_the_cache_is(url, tmp_path, monkeypatch):
    assert get_file("a", url, cache_dir=tmp_path, cache_subdir="b") == str(tmp_path / "b/a")
    monkeypatch.delenv("KERASISH_HOME")
    assert get_file("a", url) == str(tmp_path / "home/.kerasish/datasets/a")


def test_a_damaged_copy_is_fetched_again(url):
    path = Path(get_file(origin=url))
    path.write_bytes(CONTENT[:-1])
    get_file(origin=url, file_hash=SHA256)
    assert path.read_bytes() == CONTENT


def test_a_failed_download_leaves_the_cache_as_it_was(server, url):
    path = Path(get_file(origin=url))
    server.files["data.bin"] = b"other"
    with pytest.raises(ValueError, match="does not have the hash"):
        get_file(origin=url, file_hash=SHA256, force_download=True)
    server.withheld_bytes = 5
    with pytest.raises(ConnectionError, match="only 5 of 10 bytes"):
        get_file(origin=url, force_download=True)
    with pytest.raises(ConnectionError, match="404"):
        get_file(origin=server.url + "absent")
    assert path.read_bytes() == CONTENT
    assert os.listdir(path.parent) == ["data.bin"]


def raw_url(server, head, body):
    server.files["raw"], server.raw = b"HTTP/1.1 " + head + b"\r\n\r\n" + body, {"raw"}
    return server.url + "raw"


@pytest.mark.parametrize(
    "head, body, check",
    [
        (b"200 OK\r\nTransfer-Encoding: chunked", b"5\r\n01234\r\n", {}),
        (b"200 OK\r\nContent-Length: 10 ", b"01234", {}),
        (b"200 OK\r\nContent-Length: 10, 10", b"01234", {}),
        (b"206 Partial Content\r\nContent-Length: 5", b"01234", {}),
        (b"200 OK", b"01234", {"file_hash": SHA256}),
        (b"nonsense", b"", {}),
    ],
)
def test_a_cut_download_is_not_kept(server, tmp_path, head, body, check):
    with pytest.raises(ConnectionError):
        get_file(origin=raw_url(server, head, body), **check)
    assert not os.listdir(tmp_path / "cache/datasets")


def test_a_download_of_unknown_length_is_never_taken_as_whole(server):
    whole = tar_of("a.txt")
    with pytest.raises(ConnectionError, match="Could not unpack"):
        get_file(origin=raw_url(server, b"200 OK", whole[:40]), extract=True)
    with pytest.warns(UserWarning, match="may be cut short"), pytest.raises(ConnectionError):
        get_file(origin=raw_url(server, b"503 Busy", b""), extract=True)
    for _ in range(4):
        assert Path(get_file(origin=raw_url(server, b"200 OK", whole), extract=True), "a.txt").exists()
    assert len(server.requests) == 6
    with pytest.raises(ConnectionError, match="before it sent anything"):
        get_file("empty", raw_url(server, b"200 OK", b""))


def test_every_failure_on_the_way_is_a_connection_error(server, url):
    with pytest.raises(ConnectionError, match="Could not download"):
        get_file("a", server.url + "\N{SNOWMAN}")
    failure = ssl.SSLError("bad record mac")
    with mock.patch("http.client.HTTPResponse.read", side_effect=failure), pytest.raises(ConnectionError):
        get_file(origin=url)


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_bar(url, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    get_file(origin=url)
    output = capsys.readouterr().out
    assert ("100k/100k" in output) == ("\r" in output) == terminal


@pytest.mark.parametrize("fname", [None, "things", "things.tar.gz"])
@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_archives_land_where_keras_puts_them(keras, server, tmp_path, fname, pack):
    server.files["pack.bin"] = pack("inner/a.txt")
    results = []
    for name, function in ("ours", get_file), ("theirs", keras.utils.get_file):
        (root := tmp_path / name).mkdir()
        folder = Path(function(fname, server.url + "pack.bin", extract=True, cache_dir=str(root)))
        assert (folder / "inner/a.txt").read_text() == "hi"
        results.append((folder.relative_to(root), {path.relative_to(root) for path in root.rglob("*")}))
    assert results[0] == results[1]


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path):
    server.files.update(up=tar_of("../escaped"), link=tar_of("link", str(tmp_path)), zip=zip_of("../escaped"))
    for name in "up", "link":
        with pytest.raises(ValueError, match="Could not unpack"):
            get_file(origin=server.url + name, extract=True)
    folder = get_file(origin=server.url + "zip", extract=True)
    assert list(tmp_path.rglob("escaped")) == [Path(folder, "escaped")]


@pytest.mark.parametrize(
    "given, message",
    [
        ({"origin": None}, "must be a URL"),
        ({"fname": "../data.bin"}, "without a folder"),
        ({"file_hash": "abc"}, "32 hexadecimal"),
        ({"file_hash": SHA256, "hash_algorithm": "md5"}, "32 hexadecimal"),
        ({"archive_format": "rar"}, "archive_format"),
        ({"extract": True}, "Could not unpack"),
    ],
)
def test_bad_arguments(url, given, message):
    with pytest.raises(ValueError, match=message):
        get_file(**{"origin": url} | given)
