"""Files, folders and notebooks."""

import json
import os
import re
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


def cells_after(sources, tmp_path):
    (path := tmp_path / "a.ipynb").write_bytes(notebook(sources, True))
    status = migrate(path)
    return status, ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"][1:]]


BEHIND_MAGICS = [
    "o = %time CODE",
    "a.b, c[0] = %time CODE, 1  # Why?",
    "t = %timeit -n 1 -r2 -o CODE",
    "t = %timeit -o x += CODE",
    "%prun -s cumulative -l 5 CODE;",
    "%lprun -f train train(CODE)",
    "%unheard_of --fast CODE",
    "%time %memit CODE",
    "%time for i in range(3): CODE",
    "%timeit -n 1 \\\n  f(1, \\\n  CODE)",
    "for i in x:\n\tif i:\n\t\t%time CODE\n\telse:\n\t\t!echo it's (\n",
    "%time CODE\r\n!ls \\\r\n -l\r\nCODE\r\n",
    "%time !pip install tensorflow.keras\n%time\n%cd ..\n%env A=b\nCODE",
    "Adam?\n??Adam\nnp.*load*?\n%time?\nx = Adam?\n?\nCODE",
    "!ls\nx = ('%d'\n%CODE)\ny = '''\n%time Adam(lr=1)\n'''",
    "\n%%capture out --no-stderr\n%%time\nCODE",
    "%%timeit -n 1 o = CODE\nCODE",
    "%%timeit -o\nCODE",
    "#@title Train\n%%time\nCODE",
    "%%unheard_of 3\nCODE",
    "%%writefile -a 'my file.py'\nCODE",
    "%%file $path\nCODE",
    "%%script python3\nCODE",
]


def test_code_behind_magics_is_rewritten(tmp_path):
    old, new = (
        [f"from {library}.optimizers import Adam", *(cell.replace("CODE", code) for cell in BEHIND_MAGICS)]
        for library, code in (("keras", "Adam(lr=0.1)"), ("kerasish", "Adam(learning_rate=0.1)"))
    )
    assert cells_after(old, tmp_path) == (0, new)
    assert cells_after(new, tmp_path) == (0, new)


def test_a_statement_behind_a_magic_is_read_like_any_other(tmp_path):
    old = [
        "import keras, numpy as np\nm = %time keras.Sequential()",
        "%time m.add(keras.layers.LSTM(2, batch_input_shape=(1, 2, 3)))\n%time np.argmax(m(x))",
    ]
    _, (_, with_magics) = cells_after(old, tmp_path)
    _, (_, without) = cells_after([cell.replace("%time ", "") for cell in old], tmp_path)
    assert with_magics.replace("%time ", "") == without and "Input" in without and "to_numpy" in without
    assert "%time m.add(keras.layers.LSTM(2))" in with_magics


def test_a_written_file_gets_its_own_imports_and_helpers(tmp_path):
    old = [
        "import tensorflow as tf\ntf.keras.Sequential()",
        "%%writefile a.py\nimport tensorflow as tf\n",
        "%%writefile -a a.py\nm = tf.keras.Sequential([tf.keras.layers.Dense(2)])\n"
        "classes = m.predict_classes([[0.0]], verbose=0)",
    ]
    status, (_, *parts) = cells_after(old, tmp_path)
    exec("".join(part.partition("\n")[2] for part in parts), variables := {})
    assert status == 0 and variables["classes"].tolist() == [0] and "tf" not in variables


def test_code_that_stays_hidden_is_named(tmp_path, capsys):
    old = [
        "import keras\n!pip install keras\n!python -c 'import keras'",
        "%%time\n%%bash\npython - <<END\nfrom keras import layers\nEND",
        "%%cython\ncdef int x",
        "%%writefile requirements.txt\nkeras",
        "get_ipython().run_line_magic('time', 'm.fit(nb_epoch=1)')",
        "%time m.fit(x nb_epoch=1)",
    ]
    assert cells_after(old, tmp_path)[1][1:] == old[1:]
    named = re.findall(r"cell (\d:\d): by hand: The code behind `(.*?)`", capsys.readouterr().out)
    assert named == [
        ("2:3", "!python"),
        ("3:1", "%%bash"),
        ("4:1", "%%cython"),
        ("6:1", "%time"),
        ("7:1", "%time"),
    ]


def test_every_worksheet_of_an_old_notebook_is_read(tmp_path):
    text = json.dumps({"worksheets": [{"cells": [{"cell_type": "code", "input": ["import keras"]}]}] * 2})
    (path := tmp_path / "a.ipynb").write_text(text)
    assert migrate(path) == 0 and path.read_text() == text.replace("keras", "kerasish as keras")


def test_a_long_chain_of_calls_is_rewritten(tmp_path):
    chain = "\nx = m" + ".f(1)" * 170
    (path := tmp_path / "a.py").write_text("import keras" + chain)
    assert migrate(path) == 0 and path.read_text() == "import kerasish as keras" + chain


def test_misuse_is_explained(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libcst", None)
    for path, message in ((tmp_path / "no.py", "does not exist"), (tmp_path, "'migrate' extra")):
        with pytest.raises(SystemExit, match="2"):
            migrate(path)
        assert message in capsys.readouterr().err


def test_a_very_long_sum_does_not_stop_the_other_files(tmp_path, capsys, request):
    limit = sys.getrecursionlimit()
    request.addfinalizer(lambda: sys.setrecursionlimit(limit))
    sys.setrecursionlimit(1000)  # As in a new process: torch.compile raises it for good.
    (tmp_path / "a.py").write_text(long := "import keras\nx = 1" + " + 1" * 2000)
    (tmp_path / "b.py").write_bytes(OLD.encode())
    assert migrate(tmp_path) == 1
    assert "by hand" in capsys.readouterr().out
    assert [(tmp_path / name).read_bytes().decode() for name in ("a.py", "b.py")] == [long, NEW]


def test_a_command_on_a_renamed_file_is_pointed_out(tmp_path, capsys):
    status, _ = cells_after(["import keras\nkeras.Sequential().save('a.h5')", "!cp a.h5 backup/"], tmp_path)
    assert status == 1 and "cell 3:1: by hand: A command names 'a.h5'" in capsys.readouterr().out
