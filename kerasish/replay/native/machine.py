"""Compile kernels for this CPU, and run lists of them with one call from Python."""

import collections
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from kerasish import torch_private
from kerasish.replay.native.ir import FAULT, Function
from kerasish.replay.native.kernel import Recipe

# Threads share a kernel of at least this many multiplications, if large kernels give enough work to wake them.
WORK_TO_SHARE = 2**17
LARGE_WORK = 2**20
WORK_TO_WAKE_THREADS = 2**22
_MOST_REMEMBERED = 4096

# A job is (rows, count, bases), and a row is (kernel, arguments, shares, whether to wait for the rows before).
# After a fault the kernels are skipped, so that no weight is updated from a wrong result.
_WALK = """
define void @walk(ptr %job, i64 %me, i64 %team) {
start:
  %header = load {ptr, i64, ptr}, ptr %job
  %rows = extractvalue {ptr, i64, ptr} %header, 0
  %count = extractvalue {ptr, i64, ptr} %header, 1
  %bases = extractvalue {ptr, i64, ptr} %header, 2
  br label %read
read:
  %index = phi i64 [0, %start], [%following, %done]
  %place = getelementptr {ptr, ptr, i64, i64}, ptr %rows, i64 %index
  %row = load {ptr, ptr, i64, i64}, ptr %place
  %kernel = extractvalue {ptr, ptr, i64, i64} %row, 0
  %arguments = extractvalue {ptr, ptr, i64, i64} %row, 1
  %shares = extractvalue {ptr, ptr, i64, i64} %row, 2
  %waits = extractvalue {ptr, ptr, i64, i64} %row, 3
  %others = sub i64 %team, 1
  %awaited = mul i64 %waits, %others
  %must.wait = icmp ne i64 %awaited, 0
  br i1 %must.wait, label %wait, label %divide
wait:
  call void @GOMP_barrier()
  br label %divide
divide:
  %before = mul i64 %shares, %me
  %low = add i64 %before, %others
  %high = add i64 %low, %shares
  %first = udiv i64 %low, %team
  %last = udiv i64 %high, %team
  %has.shares = icmp ult i64 %first, %last
  %fault.place = getelementptr i64, ptr %bases, i64 FAULT
  %fault = load atomic i64, ptr %fault.place monotonic, align 8
  %is.sound = icmp eq i64 %fault, 0
  %has.work = and i1 %has.shares, %is.sound
  br i1 %has.work, label %work, label %done
work:
  %is.whole = icmp eq i64 %shares, 1
  %end = select i1 %is.whole, i64 9223372036854775807, i64 %last
  call void %kernel(ptr %arguments, ptr %bases, i64 %first, i64 %end)
  br label %done
done:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %read, label %finish
finish:
  ret void
}
define void @alone(ptr %job) {
  call void @walk(ptr %job, i64 0, i64 1)
  ret void
}
define void @member(ptr %job) {
  %me = call i32 @omp_get_thread_num()
  %team = call i32 @omp_get_num_threads()
  %wide.me = zext i32 %me to i64
  %wide.team = zext i32 %team to i64
  call void @walk(ptr %job, i64 %wide.me, i64 %wide.team)
  ret void
}
define void @together(ptr %job) {
  call void @GOMP_parallel(ptr @member, ptr %job, i32 0, i32 0)
  ret void
}
declare void @GOMP_barrier()
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
""".replace("FAULT", str(FAULT))
_OPENMP = ("GOMP_barrier", "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class Cpu(NamedTuple):
    """What code is generated for."""

    name: str
    features: str
    lanes: int


@functools.cache
def host() -> Cpu:
    """Describe this machine's CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    return Cpu(llvm.get_host_cpu_name(), features.flatten(), 16 if features.get("avx512f") else 8)


class Compiled(NamedTuple):
    """A kernel's machine code, which lives as long as its engine."""

    address: int
    shares: int
    engine: Any


_compiled: dict[tuple[Cpu, Recipe], Compiled] = {}
_lock = threading.Lock()


def compile_all(recipes: Iterable[Recipe]) -> dict[Recipe, Compiled]:
    """Return the code for each recipe, compiling those that have not been seen lately."""
    cpu, wanted = host(), dict.fromkeys(recipes)
    with _lock:
        if len(_compiled) > _MOST_REMEMBERED:
            _compiled.clear()
        functions = {recipe: Function(cpu.lanes) for recipe in wanted if (cpu, recipe) not in _compiled}
        for recipe, function in functions.items():
            recipe.write(function)
        if functions:
            declarations = sorted({line for function in functions.values() for line in function.declarations})
            bodies = [function.text(f"kernel{number}") for number, function in enumerate(functions.values())]
            attributes = (
                'attributes #0 = { nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm" }'
            )
            engine = _engine("\n".join([*declarations, *bodies, attributes]))
            for number, (recipe, function) in enumerate(functions.items()):
                _compiled[cpu, recipe] = Compiled(
                    engine.get_function_address(f"kernel{number}"), function.shares, engine
                )
        return {recipe: _compiled[cpu, recipe] for recipe in wanted}


def _machine() -> Any:
    cpu, target = host(), llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu.name, cpu.features, jit=True)


def _engine(source: str) -> Any:
    """Return the loaded code. It is compiled apart, since an engine would hold on to a megabyte of compiler."""
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
        _machine() as machine,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are written as they should run, so all that is left is to keep variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        code = machine.emit_object(module)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@functools.cache
def _walkers() -> tuple[Callable[[int], None], Callable[[int], None], Any]:
    """Return the functions that run a job in this thread and on torch's threads, and their engine."""
    library = torch_private.native_library()
    has_threads = all(hasattr(library, name) for name in _OPENMP)
    for name in _OPENMP:  # Without GNU's interface to OpenMP, as on Windows, `together` is never called.
        llvm.add_symbol(
            name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value if has_threads else 1
        )
    engine, prototype = _engine(_WALK), ctypes.CFUNCTYPE(None, ctypes.c_size_t)
    alone, together = (prototype(engine.get_function_address(name)) for name in ("alone", "together"))
    return alone, together if has_threads else alone, engine


class Launch(NamedTuple):
    """A kernel with its arguments, and the buffers that it reads or writes and those that it writes.

    The arguments are pairs of an index into the job's `bases` and a number of bytes to add.
    """

    code: Compiled
    work: int
    arguments: list[int]
    touched: set[int]
    written: set[int]

    @property
    def is_shared(self) -> bool:
        return self.work >= WORK_TO_SHARE and self.code.shares > 1


class Job:
    """Kernels that `run` does in order. No result depends on the number of threads."""

    def __init__(self, launches: Sequence[Launch], bases: Any) -> None:
        shared = sum(launch.work for launch in launches if launch.is_shared and launch.work >= LARGE_WORK)
        # Where much is left to one thread, moving data between the cores' caches costs what sharing gains.
        is_threaded = shared >= max(WORK_TO_WAKE_THREADS, 0.6 * sum(launch.work for launch in launches))
        arguments = _array([number for launch in launches for number in launch.arguments])
        rows, address = [], ctypes.addressof(arguments)
        for launch, waits in zip(launches, _barriers(launches), strict=True):
            rows += [launch.code.address, address, launch.code.shares if launch.is_shared else 1, waits]
            address += 8 * len(launch.arguments)
        table = _array(rows)
        header = _array([ctypes.addressof(table), len(launches), ctypes.addressof(bases)])
        self._run = functools.partial(_walkers()[is_threaded], ctypes.addressof(header))
        self._keeps_alive = arguments, table, header, bases, {launch.code.engine for launch in launches}

    def __call__(self) -> None:
        self._run()


def _barriers(launches: Sequence[Launch]) -> Iterator[bool]:
    """Yield whether each kernel has to wait for those before it."""
    # What the shared kernels and the others have touched and written since the last wait.
    touched: dict[bool, set[int]] = collections.defaultdict(set)
    written: dict[bool, set[int]] = collections.defaultdict(set)
    for launch in launches:
        # The first thread does all that is not shared, so such kernels need not wait for one another.
        rivals = (True, False) if launch.is_shared else (True,)
        waits = any(launch.written & touched[kind] or launch.touched & written[kind] for kind in rivals)
        if waits:
            touched.clear()
            written.clear()
        touched[launch.is_shared] |= launch.touched
        written[launch.is_shared] |= launch.written
        yield waits


def _array(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)
