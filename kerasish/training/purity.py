"""Read a user's function, to see whether running it once and replaying its kernels could lose anything.

The answer errs on one side only: code that is not plainly harmless runs eagerly, as ordinary Python.
"""

import builtins
import dis
import functools
import inspect
import types
from typing import Any, NamedTuple

from kerasish import torch_private
from kerasish.registry import is_builtin

_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS"}
_ITEM_WRITES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_CONTAINER_METHODS = {
    "append",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "clear",
    "update",
    "setdefault",
    "sort",
    "reverse",
}
# Ways from torch or from a layer to state that a recording does not see, or to the world outside.
_BARRED_NAMES = {
    *(
        "manual_seed",
        "set_random_seed",
        "initial_seed",
        "get_rng_state",
        "set_rng_state",
        "fork_rng",
        "Generator",
    ),
    *(
        "SeedGenerator",
        "get_state",
        "set_state",
        "manual_seed_all",
        "utils",
        "checkpoint",
        "autograd",
        "distributed",
    ),
    *(
        "save",
        "load",
        "cuda",
        "compile",
        "os",
        "sys",
        "hub",
        "grad",
        "backward",
        "retain_grad",
        "register_hook",
    ),
    *(
        "optimizer",
        "history",
        "metrics",
        "stop_training",
        "train",
        "eval",
        "requires_grad_",
        "summary",
        "datasets",
    ),
    *("autocast", "amp", "backends", "profiler", "jit", "func", "vmap", "callbacks", "saving"),
}
_HARMLESS_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in (
        "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round "
        "slice sorted str sum super tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError"
    ).split()
)
_HARMLESS_PACKAGES = ("math", "torch", "kerasish")
_HARMLESS_FUNCTIONS_IN = ("math", "torch", "torch.functional", "torch.nn.functional")


class Reading(NamedTuple):
    """What a piece of code, with the functions defined inside it, may touch."""

    is_barred: bool
    changes_containers: bool
    global_names: frozenset[str]
    attribute_names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    """Look through a function's instructions."""
    instructions = [instruction for part in _with_inner(code) for instruction in dis.get_instructions(part)]
    operations = {instruction.opname for instruction in instructions}

    def names(*kinds: str) -> frozenset[str]:
        return frozenset(instruction.argval for instruction in instructions if instruction.opname in kinds)

    attributes, outer = (
        names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
        names("LOAD_GLOBAL", "LOAD_NAME"),
    )
    is_barred = (
        operations & _WRITES
        or names("STORE_DEREF", "DELETE_DEREF") & set(code.co_freevars)
        or attributes & _BARRED_NAMES
        or any(
            name.startswith(("__", "set_", "register_", "print")) and name not in ("__call__", "__class__")
            for name in attributes
        )
    )
    return Reading(
        bool(is_barred), bool(operations & _ITEM_WRITES or attributes & _CONTAINER_METHODS), outer, attributes
    )


def _with_inner(code: types.CodeType) -> list[types.CodeType]:
    return [
        code,
        *(
            inner
            for constant in code.co_consts
            if inspect.iscode(constant)
            for inner in _with_inner(constant)
        ),
    ]


def outside_values(function: types.FunctionType) -> list[Any]:
    """Return what a function takes from its module, its closure and its defaults, as they are now."""
    scope, missing = function.__globals__, object()
    named = [
        scope.get(name, getattr(builtins, name, missing))
        for name in sorted(read(function.__code__).global_names)
    ]
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A cell that is still empty.
        cells = [missing]
    return [*named, *cells, function.__defaults__, *(function.__kwdefaults__ or {}).values()]


def is_harmless(value: Any) -> bool:
    """Whether this is a module or a function of a library that we trust to only compute."""
    if isinstance(value, types.ModuleType):
        package, *path = value.__name__.split(".")
        return package in _HARMLESS_PACKAGES and not _BARRED_NAMES.intersection(path)
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return False
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if name in _BARRED_NAMES or name.startswith("set_") or _BARRED_NAMES.intersection(module.split(".")):
        return False
    is_torchs = module in _HARMLESS_FUNCTIONS_IN or module.startswith(
        (torch_private.COMPILED_MODULES, "torch.nn.modules.")
    )
    return is_torchs or is_builtin(value) or value in _HARMLESS_BUILTINS
