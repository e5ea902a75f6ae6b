"""Turn LLVM's text into machine code in this process. Every use of llvmlite is here."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import llvmlite.binding as binding
import torch

from kerasish.compiler.cpu.ir import Function
from kerasish.compiler.cpu.kernel import Recipe
from kerasish.compiler.cpu.symbols import undefined_symbols
from kerasish.compiler.cpu.target import Target

_MOST_REMEMBERED = 4096
_USUAL_CACHE = 2**20
_IS_LLVM_15 = binding.llvm_version_info[0] <= 15  # That of llvmlite 0.44

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child would wait for ever for a thread that it does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def host() -> Target:
    """Describe this machine's CPU, or raise OSError if the system lets no generated code run."""
    with _lock:
        if _IS_LLVM_15:
            binding.initialize()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.check_jit_execution()
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # As on Apple's CPUs, whose name says it all.
            features = ""
        cache = torch.cpu.get_capabilities().get("l2_cache_size") or _USUAL_CACHE
        return Target.of(binding.get_process_triple(), binding.get_host_cpu_name(), features, cache)


class Compiled(NamedTuple):
    """A kernel's machine code, which lives as long as its engine."""

    address: int
    shares: int
    engine: Any


_compiled: dict[tuple[Target, Recipe], Compiled] = {}


def compile_all(recipes: Iterable[Recipe]) -> dict[Recipe, Compiled]:
    """Return the code for each recipe, compiling those that have not been seen lately."""
    target, wanted = host(), dict.fromkeys(recipes)
    with _lock:
        if len(_compiled) > _MOST_REMEMBERED:
            _compiled.clear()
        functions = {recipe: Function(target) for recipe in wanted if (target, recipe) not in _compiled}
        for recipe, function in functions.items():
            recipe.write(function)
        if functions:
            engine = load(module_text(list(functions.values())), {})
            for number, (recipe, function) in enumerate(functions.items()):
                address = engine.get_function_address(f"kernel{number}")
                _compiled[target, recipe] = Compiled(address, function.shares, engine)
        return {recipe: _compiled[target, recipe] for recipe in wanted}


def module_text(functions: list[Function]) -> str:
    """Return a module in which the functions are called kernel0, kernel1 and so on."""
    declarations = {line for function in functions for line in function.declarations}
    bodies = [function.text(f"kernel{number}") for number, function in enumerate(functions)]
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
    return "\n".join([*sorted(declarations), *bodies, attributes])


def object_code(source: str, target: Target) -> bytes:
    """Compile a module to an object file."""
    with (
        _lock,
        _context() as context,
        binding.parse_assembly(source, context) as module,
        _machine(target) as machine,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are written as they should run, so all that is left is to keep variables in registers.
        if _IS_LLVM_15:
            passes, builder = binding.create_module_pass_manager(), []
        else:
            passes = binding.create_new_module_pass_manager()
            builder = [binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())]
        passes.add_sroa_pass()
        passes.run(module, *builder)
        return machine.emit_object(module)


def load(source: str, imports: Mapping[str, Any]) -> Any:
    """Return an engine that holds a module's code. `imports` are the C functions that it may call."""
    target = host()
    # It is compiled apart, since an engine would hold on to a megabyte of compiler.
    code = object_code(source, target)
    if "windows" in target.triple:  # There a function with a large frame first has the stack grown for it.
        imports = {**imports, "__chkstk": ctypes.CDLL("ntdll")["__chkstk"]}
    if missing := undefined_symbols(code) - imports.keys():
        raise RuntimeError(f"The code needs {', '.join(sorted(missing))}, which cannot be linked.")
    with _lock:
        for name, function in imports.items():
            binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
    return engine


def _context() -> Any:
    if _IS_LLVM_15:  # Its public switch for untyped pointers is process-wide, and would break numba.
        return binding.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True))
    return binding.create_context()


def _machine(target: Target) -> Any:
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, jit=True
    )
