"""Files, folders and notebooks."""

import json
import os
import sys

import pytest

from kerasish.__main__ import main

OLD = "import keras\n# café\nif 1:\n\tkeras.optimizers.Adam(lr=1)"
NEW = "import kerasish as keras\n# café\nif 1:\n\tkeras.optimizers.Adam(learning_rate=1)"


def migrate(*arguments):
    return main(["migrate", *map(str, arguments)])


@pytest.mark.parametrize(
    ("head", "encoding", "end"),
    [("", "utf-8", "\r"), ("", "utf-8-sig", "\r\n"), ("# coding: latin-1\n", "latin-1", "\n")],
)
def test_a_script_keeps_its_encoding_line_ends_and_mode(tmp_path, head, encoding, end):
    old, new = ((head + text + "\n").replace("\n", end).encode(encoding) for text in (OLD, NEW))
    (path := tmp_path / "a.py").write_bytes(old)
    path.chmod(0o700)
    mode = path.stat().st_mode
    assert migrate(path) == migrate(tmp_path) == 0
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.py": new, "a.py.orig": old}
    assert {file.stat().st_mode for file in tmp_path.iterdir()} == {mode}


def test_diff_changes_nothing(tmp_path, capsys):
    (path := tmp_path / "a.py").write_bytes(OLD.encode())
    assert migrate("--diff", path) == 0
    assert "-import keras\n+import kerasish as keras\n" in capsys.readouterr().out
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [OLD.encode()]


def test_no_backup_is_overwritten_and_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a.py").write_bytes(OLD.encode())
    (tmp_path / "a.py.orig").write_text("earlier")
    outcomes = iter([None, OSError("disk full")])

    def fsync(descriptor):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    assert migrate(path) == 1
    assert "disk full" in capsys.readouterr().out
    found = {file.name: file.read_bytes().decode() for file in tmp_path.iterdir()}
    assert found == {"a.py": OLD, "a.py.orig": "earlier", "a.py.orig.2": OLD}


def test_a_folder_is_one_project(tmp_path, capsys):
    files = {
        "net.py": "from keras.layers import *\nm.compile(metrics=['accuracy'])\n",
        "train.py": "from net import *\nDense(1)\nm.fit_generator(g).history['acc']\n",
        "old.py": "import keras\nprint 'two'\n",
        "broken.ipynb": "{",
        "env/pyvenv.cfg": "",
        "env/a.py": "import keras\n",
        ".hidden/a.py": "import keras\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert migrate(tmp_path) == 1
    assert {name: (tmp_path / name).read_text() for name in files} == files | {
        "net.py": "from kerasish.layers import Dense\nm.compile(metrics=['acc'])\n",
        "train.py": "from net import *\nDense(1)\nm.fit(g).history['acc']\n",
    }
    report = capsys.readouterr().out
    assert "old.py:2: by hand: Not valid Python 3" in report and "broken.ipynb:1: by hand" in report


def notebook(sources, as_lines, **options):
    cells = [{"cell_type": "markdown", "metadata": {"source": "me"}, "source": ["import keras"]}]
    for source in sources:
        outputs = [{"text": ['"source": "import keras"'], "n": 1.0}]
        cells.append(
            {
                "cell_type": "code",
                "outputs": outputs,
                "source": source.splitlines(True) if as_lines else source,
            }
        )
    return json.dumps({"cells": cells, "nbformat": 4}, **options).encode()


@pytest.mark.parametrize(("as_lines", "options"), [(True, {"indent": 1, "ensure_ascii": False}), (False, {})])
def test_a_notebook_changes_only_in_its_code(tmp_path, capsys, as_lines, options):
    shared = ["%%bash\nimport keras", "", "not python at all"]
    old = [
        "!pip install \\\n  x\n%matplotlib inline\nimport tensorflow as tf",
        "%%time\nfiles = !ls\ntf.keras.Model?\n"
        "if 1:\n    %time m.fit(x, nb_epoch=7\n        % 2)  # é\ntf.keras.layers.Highway",
    ]
    new = [
        "!pip install \\\n  x\n%matplotlib inline\nimport kerasish as keras",
        "%%time\nfiles = !ls\nkeras.Model?\n"
        "if 1:\n    %time m.fit(x, epochs=7\n        % 2)  # é\nkeras.layers.Highway",
    ]
    (path := tmp_path / "a.ipynb").write_bytes(notebook(old + shared, as_lines, **options))
    assert migrate(path) == 1
    assert path.read_bytes() == notebook(new + shared, as_lines, **options)
    report = capsys.readouterr().out
    assert "a.ipynb:cell 3:7: by hand: kerasish has no `layers.Highway`" in report and "cell 6:1" in report


def test_misuse_is_explained(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libcst", None)
    for path, message in ((tmp_path / "no.py", "does not exist"), (tmp_path, "'migrate' extra")):
        with pytest.raises(SystemExit, match="2"):
            migrate(path)
        assert message in capsys.readouterr().err


def test_a_very_long_sum_does_not_stop_the_other_files(tmp_path, capsys):
    (tmp_path / "a.py").write_text(long := "import keras\nx = 1" + " + 1" * 1200)
    (tmp_path / "b.py").write_bytes(OLD.encode())
    assert migrate(tmp_path) == 1
    assert "by hand" in capsys.readouterr().out
    assert [(tmp_path / name).read_bytes().decode() for name in ("a.py", "b.py")] == [long, NEW]
