"""Run lists of compiled kernels with one call from Python, on torch's threads."""

import collections
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kerasish.compiler.cpu import llvm
from kerasish.compiler.cpu.ir import FAULT
from kerasish.core.torch_private import native_function

# Threads share a kernel of at least this many multiplications, if large kernels give enough work to wake them.
WORK_TO_SHARE = 2**17
LARGE_WORK = 2**20
WORK_TO_WAKE_THREADS = 2**22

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
  call void @barrier()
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
""".replace("FAULT", str(FAULT))
_MEMBER = """
define void @member(ptr %job) {
  %me = call i32 @omp_get_thread_num()
  %team = call i32 @omp_get_num_threads()
  %wide.me = zext i32 %me to i64
  %wide.team = zext i32 %team to i64
  call void @walk(ptr %job, i64 %wide.me, i64 %wide.team)
  ret void
}
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
"""
# The two interfaces to OpenMP: GNU's, which LLVM's library has too, and Intel's, the only one on Windows.
_GNU = """
define void @together(ptr %job) {
  call void @GOMP_parallel(ptr @member, ptr %job, i32 0, i32 0)
  ret void
}
define void @barrier() {
  call void @GOMP_barrier()
  ret void
}
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare void @GOMP_barrier()
"""
_INTEL = """
@nowhere = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@location = private global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 22, ptr @nowhere}
define void @task(ptr %thread, ptr %place, ptr %job) {
  call void @member(ptr %job)
  ret void
}
define void @together(ptr %job) {
  call void (ptr, i32, ptr, ...) @__kmpc_fork_call(ptr @location, i32 1, ptr @task, ptr %job)
  ret void
}
define void @barrier() {
  %thread = call i32 @__kmpc_global_thread_num(ptr @location)
  call void @__kmpc_barrier(ptr @location, i32 %thread)
  ret void
}
declare void @__kmpc_fork_call(ptr, i32, ptr, ...)
declare i32 @__kmpc_global_thread_num(ptr)
declare void @__kmpc_barrier(ptr, i32)
"""
_NO_THREADS = """
define void @together(ptr %job) {
  call void @alone(ptr %job)
  ret void
}
define void @barrier() {
  ret void
}
"""
SOURCES = {"GNU": _WALK + _MEMBER + _GNU, "Intel": _WALK + _MEMBER + _INTEL, None: _WALK + _NO_THREADS}


class Walkers(NamedTuple):
    """The functions that run a job in this thread and on torch's threads. They live as long as their engine."""

    alone: Callable[[int], None]
    together: Callable[[int], None]
    openmp: str | None
    engine: Any


@functools.cache
def walkers() -> Walkers:
    """Compile the walk through a job for the OpenMP library that torch has loaded."""
    needs = {openmp: re.findall(r"declare \w+ @(\w+)", source) for openmp, source in SOURCES.items()}
    openmp = next(openmp for openmp, names in needs.items() if all(map(native_function, names)))
    engine = llvm.load(SOURCES[openmp], {name: native_function(name) for name in needs[openmp]})
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
    alone, together = (prototype(engine.get_function_address(name)) for name in ("alone", "together"))
    return Walkers(alone, together, openmp, engine)


class Launch(NamedTuple):
    """A kernel with its arguments, and the buffers that it reads or writes and those that it writes.

    The arguments are pairs of an index into the job's `bases` and a number of bytes to add.
    """

    code: llvm.Compiled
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
        walk = walkers()
        self._run = functools.partial(walk.together if is_threaded else walk.alone, ctypes.addressof(header))
        self._keeps_alive = arguments, table, header, bases, walk, {launch.code.engine for launch in launches}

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
