"""Read a user's function, to see whether running it once and replaying its kernels could lose anything.

The answer errs on one side only: code that is not plainly harmless runs eagerly, as ordinary Python.
"""

import builtins
import dis
import functools
import inspect
import itertools
import re
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from kerasish.core import torch_private
from kerasish.core.registry import is_builtin

# Each Python has new instructions, so one that may reach outside the function is barred unless it is listed.
_MAY_REACH_OUTSIDE = re.compile("STORE|DELETE|IMPORT|GLOBAL|NAME|ATTR|METHOD|BUILD_CLASS|MATCH_CLASS")
_UNDERSTOOD = frozenset(
    (
        "STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_DEREF STORE_SUBSCR STORE_SLICE DELETE_FAST "
        "DELETE_DEREF DELETE_SUBSCR LOAD_GLOBAL LOAD_NAME LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR KW_NAMES "
        "SET_FUNCTION_ATTRIBUTE"
    ).split()
)
# Ways from torch or from a layer to state that a recording does not see, or to the world outside.
_BARRED_NAMES = frozenset(
    (
        "manual_seed manual_seed_all set_random_seed initial_seed get_rng_state set_rng_state fork_rng Generator "
        "SeedGenerator get_state set_state utils checkpoint autograd distributed save load cuda compile os sys hub "
        "grad backward retain_grad register_hook optimizer history metrics stop_training train eval requires_grad_ "
        "summary datasets autocast amp backends profiler jit callbacks saving"
    ).split()
)
_HARMLESS_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in (
        "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round "
        "slice sorted str sum super tuple zip callable filter hasattr iter next set type "
        "AssertionError Exception IndexError KeyError NotImplementedError RuntimeError TypeError ValueError"
    ).split()
)
_HARMLESS_PACKAGES = ("math", "torch", "kerasish")
_HARMLESS_FUNCTIONS_IN = ("math", "torch", "torch.functional", "torch.nn.functional")


class Reading(NamedTuple):
    """What a piece of code, with the functions defined inside it, may touch."""

    is_barred: bool
    # Each global name, with the attribute that is taken from it at once, or "".
    global_paths: tuple[tuple[str, str], ...]
    attribute_names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    """Look through a function's instructions."""
    instructions = [instruction for part in _with_inner(code) for instruction in dis.get_instructions(part)]
    operations = [instruction.opname for instruction in instructions]

    def names(*kinds: str) -> frozenset[str]:
        return frozenset(instruction.argval for instruction in instructions if instruction.opname in kinds)

    attributes = names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
    paths = {
        (load.argval, then.argval if then.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
        for load, then in itertools.pairwise(instructions)
        if load.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    is_barred = (
        any(map(_MAY_REACH_OUTSIDE.search, set(operations) - _UNDERSTOOD))
        # An `except` is a branch on what happened in one step.
        or operations.count("PUSH_EXC_INFO") > operations.count("WITH_EXCEPT_START")
        or names("STORE_DEREF", "DELETE_DEREF") & set(code.co_freevars)
        or attributes & _BARRED_NAMES
        or any(
            name.startswith(("__", "set_", "register_", "print")) and name not in ("__call__", "__class__")
            for name in attributes
        )
    )
    return Reading(bool(is_barred), tuple(sorted(paths)), attributes)


def _with_inner(code: types.CodeType) -> list[types.CodeType]:
    return [code, *(part for inner in filter(inspect.iscode, code.co_consts) for part in _with_inner(inner))]


def outside_values(function: types.FunctionType) -> list[Any]:
    """Return what a function takes from its module, its closure and its defaults, as they are now."""
    scope, missing = function.__globals__, object()
    reading, named = read(function.__code__), []
    for name, attribute in reading.global_paths:
        value = scope.get(name, getattr(builtins, name, missing))
        # Of any other module, only the members that are named count: `np.pi` is just a number.
        is_opened = attribute and isinstance(value, types.ModuleType) and not is_harmless(value)
        named.append(vars(value).get(attribute, missing) if is_opened else value)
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
    if isinstance(value, np.ufunc) or any(value is one for one in (np.prod, np.float32, np.float64)):
        return vars(np).get(value.__name__) is value
    if inspect.ismethod(value):  # Of these, only what `@torch.no_grad()` calls.
        return type(value.__self__) in (torch.no_grad, torch.enable_grad)
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return False
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    # `functools.wraps` gives a user's function the name of a library's.
    home = value.__globals__.get("__name__", "") if inspect.isfunction(value) else "torch"
    if home.partition(".")[0] not in _HARMLESS_PACKAGES:
        return False
    if name in _BARRED_NAMES or name.startswith("set_") or _BARRED_NAMES.intersection(module.split(".")):
        return False
    has_classes = module.startswith((torch_private.COMPILED_MODULES, "torch.nn.modules."))
    is_torchs = has_classes or module in _HARMLESS_FUNCTIONS_IN
    return is_torchs or is_builtin(value) or value in _HARMLESS_BUILTINS
