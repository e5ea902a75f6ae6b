"""Code for systems and CPUs other than this one: it is compiled and read here, and run by `.ci/platforms`."""

import functools
import re
from unittest import mock

import numpy as np
import pytest

import kerasish
from kerasish import layers
from kerasish.compiler.cpu import llvm, runtime
from kerasish.compiler.cpu.ir import Function
from kerasish.compiler.cpu.matmul import _Product
from kerasish.compiler.cpu.symbols import undefined_symbols
from kerasish.compiler.cpu.target import Target

WINDOWS = Target.of("x86_64-pc-windows-msvc-elf", "haswell", "+avx,+avx2,+fma,-avx512f", 2**18)
APPLE = Target.of("arm64-apple-darwin24.0.0", "apple-m1", "", 2**23)
OLD_PC = Target.of("x86_64-unknown-linux-gnu", "nehalem", "+sse4.2,-avx", 2**18)
SERVER = Target.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", 2**20)


@pytest.fixture(autouse=True)
def every_back_end():
    llvm.host()
    llvm.binding.initialize_all_targets()
    llvm.binding.initialize_all_asmprinters()
    for target in (WINDOWS, APPLE):
        try:
            llvm.binding.Target.from_triple(target.triple)
        except RuntimeError:
            pytest.skip("this llvmlite compiles for its own CPU only")


@functools.cache
def recipes():
    """The kernels of a model's step, with a product whose frame is larger than a page."""
    model = kerasish.Sequential(
        [
            kerasish.Input((36,), dtype="int32"),
            layers.Embedding(9, 3),
            layers.Reshape((6, 6, 3)),
            layers.Conv2D(8, 3, activation="tanh"),
            layers.Flatten(),
            layers.Dense(128, "relu"),
            layers.LayerNormalization(),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile("rmsprop", "sparse_categorical_crossentropy")
    found, compile_all = {}, llvm.compile_all
    with mock.patch.object(llvm, "compile_all", lambda some: found.update(compile_all(some)) or found):
        model.fit(np.arange(64 * 36).reshape(64, 36) % 9, np.arange(64) % 10, 64, verbose=0)
    return list(found)


def text_of(some, target):
    functions = [Function(target) for _ in some]
    for recipe, function in zip(some, functions, strict=True):
        recipe.write(function)
    return llvm.module_text(functions)


def test_cpus_are_described_by_their_vector_units():
    units = [(target.lanes, target.registers) for target in (SERVER, WINDOWS, OLD_PC, APPLE)]
    assert units == [(16, 32), (8, 16), (4, 16), (4, 32)]


@pytest.mark.parametrize(
    ("target", "linked"), [(WINDOWS, {"__chkstk"}), (APPLE, set())], ids=["windows", "macos"]
)
def test_kernels_need_no_symbol_that_is_not_linked(target, linked):
    assert len(recipes()) > 15
    assert undefined_symbols(llvm.object_code(text_of(recipes(), target), target)) == linked


@pytest.mark.parametrize(
    ("target", "openmp", "names"),
    [
        (WINDOWS, "Intel", "__kmpc_fork_call __kmpc_barrier __kmpc_global_thread_num"),
        (APPLE, "GNU", "GOMP_parallel GOMP_barrier"),
    ],
)
def test_the_runtime_needs_only_openmp(target, openmp, names):
    needed = undefined_symbols(llvm.object_code(runtime.SOURCES[openmp], target))
    assert needed == {*names.split(), "omp_get_thread_num", "omp_get_num_threads"}
    assert not undefined_symbols(llvm.object_code(runtime.SOURCES[None], target))


def test_code_that_cannot_be_linked_is_not_loaded():
    with pytest.raises(RuntimeError, match="needs missing, which"):
        llvm.load("declare void @missing()\ndefine void @f() {\ncall void @missing()\nret void\n}", {})


def test_torchs_threads_are_found():
    assert runtime.walkers().openmp is not None


@pytest.mark.parametrize("target", [APPLE, WINDOWS, OLD_PC, SERVER], ids=["neon", "avx2", "sse", "avx512"])
def test_a_products_tile_stays_in_registers(target):
    with mock.patch.object(
        llvm.binding.TargetMachine, "emit_object", llvm.binding.TargetMachine.emit_assembly
    ):
        product = _Product((), (), 48, 256, 128, (256, 1), (128, 1), (128, 1))
        assembly = llvm.object_code(text_of([product], target), target)
    inner_loop = max(
        re.split(r"^\.?LBB\w+:", assembly, flags=re.M),
        key=lambda block: len(re.findall("fmla|fmadd|mulps", block)),
    )
    assert len(re.findall("fmla|fmadd|mulps", inner_loop)) == target.registers * 3 // 4
    assert not re.search(r"\[sp|%rsp", inner_loop)
