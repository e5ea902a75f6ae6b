"""A module imports only from its own row and the rows above, without cycles."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import kerasish

PACKAGE = Path(kerasish.__file__).parent
# Modules that are not named here belong to the top row.
LOWER_ROWS = [
    "activations initializers regularizers constraints losses metrics",
    "optimizers callbacks data compiler",
    "layers",
    "training saving",
    "models",
    "gradients classic applications datasets preprocessing utils wrappers migrate backend __main__",
]
OWNERS = re.compile(r"^    from [\w.]+ import (Layer|Model|Trainer|Optimizer)$", re.M)
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def row(module):
    top = [*module.split("."), "__main__"][1]
    return next((number for number, names in enumerate(LOWER_ROWS, 1) if top in names.split()), 0)


def imports(module):
    """Without the classes that an owned object names in its annotations only."""
    found = set()
    for node in ast.walk(ast.parse(OWNERS.sub("    pass", FILES[module].read_text()))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in FILES else node.module for name in names}
    return found


def test_imports_go_upward():
    assert [(a, b) for a in FILES for b in imports(a) & FILES.keys() if row(b) > row(a)] == []


def test_there_are_no_cycles():
    order = graphlib.TopologicalSorter({module: imports(module) & FILES.keys() for module in FILES})
    assert len(list(order.static_order())) == len(FILES)


def test_private_torch_functions_stay_in_one_module():
    assert [
        name for name, path in FILES.items() if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())
    ] == ["kerasish.core.torch_private"]


def test_training_imports_nothing_slow_or_optional():
    script = """
import sys, numpy, kerasish
model = kerasish.Sequential([kerasish.layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(numpy.ones((400, 3)), numpy.ones(400), verbose=0)
model.predict(numpy.ones((400, 3)))
slow = {"torch._dynamo", "keras", "h5py", "pandas", "scipy", "sklearn", "matplotlib", "sympy"}
print(sorted(slow & set(sys.modules)))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent).strip() == "[]"
    )
