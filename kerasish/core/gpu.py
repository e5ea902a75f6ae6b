"""All that the library asks of CUDA itself. Tests without a GPU stand in for these few functions."""

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import threads

# What to queue, in which lane, and the numbers of the jobs in other lanes that must end first.
Job = tuple[Callable[[], None], int, Sequence[int]]

# How many uploads the host may be ahead of the GPU. Each holds its memory on both until the GPU gets there.
_MOST_AHEAD = 3
_marks: dict[torch.device, collections.deque[torch.cuda.Event]] = collections.defaultdict(collections.deque)
# A process makes one capture at a time, and has one sync debug mode.
_capturing = threads.Lock()


def is_gpu(device: torch.device) -> bool:
    """Whether work on this device is queued, so that reading a result makes the host wait."""
    return device.type == "cuda"


def has_free(device: torch.device, count: float) -> bool:
    """Whether this process could still take so many bytes of a GPU's memory."""
    if count > torch.cuda.mem_get_info(device)[0]:
        torch.cuda.empty_cache()
    return count <= torch.cuda.mem_get_info(device)[0]


def _pinned_copy(tensor: Tensor) -> Tensor:
    """Always a copy: the user's generator may refill its buffer while the GPU is still reading."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def upload(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Start copying tensors from the host to a GPU, beside the work that it has queued, and return at once."""
    copying, computing, marks = _stream(device, "upload"), torch.cuda.current_stream(device), _marks[device]
    marks.append(computing.record_event())
    if len(marks) > _MOST_AHEAD:
        marks.popleft().synchronize()
    with torch.cuda.stream(copying):
        moved = [_pinned_copy(tensor).to(device, non_blocking=True) for tensor in tensors]
    computing.wait_stream(copying)
    for tensor in moved:
        tensor.record_stream(computing)
    return moved


def send(values: Tensor, target: Tensor) -> None:
    """Queue the copy of a few numbers from the host, without waiting for the GPU."""
    target.copy_(_pinned_copy(values), non_blocking=True)


def repeatable_kernels() -> contextlib.AbstractContextManager[None]:
    """Let cuDNN choose only kernels that give the same bits each time, unless the user has it time them."""
    return _repeatable


@threads.SharedSetting
@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic = cudnn.deterministic, cudnn.deterministic or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.deterministic = before


def kernel_settings() -> tuple[bool | str, ...]:
    """Return torch's switches that choose kernels, which a graph would not follow."""
    cudnn = torch.backends.cudnn
    kinds: list[Any] = [torch.backends.cuda.matmul, *(getattr(cudnn, name) for name in ("conv", "rnn"))]
    precisions = [kind.fp32_precision for kind in kinds]
    is_strict = torch.are_deterministic_algorithms_enabled()
    return *precisions, cudnn.enabled, cudnn.benchmark, cudnn.deterministic, is_strict


@functools.cache
def _stream(device: torch.device, name: int | str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def run_in_lanes(jobs: Iterable[Job], device: torch.device) -> None:
    """Queue jobs on several streams, which all begin after the work so far and end before what follows."""
    # No job runs on the capturing stream, whose cuBLAS workspace is freed with any graph that it captured.
    main = torch.cuda.current_stream(device)
    start, streams, ends = main.record_event(), dict[int, torch.cuda.Stream](), list[torch.cuda.Event]()
    try:
        for job, lane, awaited in jobs:
            if lane not in streams:
                streams[lane] = _stream(device, lane)
                streams[lane].wait_event(start)
            for number in awaited:
                streams[lane].wait_event(ends[number])
            torch.cuda.set_stream(streams[lane])
            job()
            ends.append(streams[lane].record_event())
    finally:
        torch.cuda.set_stream(main)
        for stream in streams.values():
            main.wait_stream(stream)


def waits_for_gpu(function: Callable[[], object], device: torch.device) -> bool:
    """Run a function until it makes the host wait, and say whether it did."""
    with _capturing, torch.cuda.device(device), threads.ignoring_warnings("Synchronization debug mode"):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return False


def capture(
    function: Callable[[], object],
    generators: Collection[torch.Generator],
    device: torch.device,
    sibling: torch.cuda.CUDAGraph | None = None,
) -> torch.cuda.CUDAGraph | None:
    """Capture a function's kernels without running them, if CUDA allows it. They may reuse a sibling's memory."""
    with _capturing:
        collects = gc.isenabled()
        gc.disable()  # Destroying an older graph would spoil the capture.
        try:
            return _captured(function, generators, device, sibling)
        except RuntimeError:
            # Only a capture that succeeds lets the generators draw outside one again.
            _captured(lambda: torch.zeros(1, device=device), generators, device, None)
            return None
        finally:
            if collects:
                gc.enable()


def _captured(
    function: Callable[[], object],
    generators: Collection[torch.Generator],
    device: torch.device,
    sibling: torch.cuda.CUDAGraph | None,
) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _stream(device, "capture")
    pool = None if sibling is None else sibling.pool()
    if torch.__version__ < "2.14":  # Later versions find the generators themselves, and warn of this call.
        for generator in generators:
            graph.register_generator_state(generator)
    # The outer block puts the stream back after a failure. Other threads may go on using CUDA.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "thread_local"):
        function()
    return graph


class AdviceOnMemory:
    """A context manager that adds what to change to an error about memory."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, RuntimeError):
            return
        signs = "can't allocate memory", "MPS backend out of memory"
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
            training = (
                " To keep the same updates, give the optimizer `gradient_accumulation_steps` as well. If it "
                "happened in validation, lower `validation_batch_size`."
            )
            error.add_note(
                f"`{self._method}` ran out of memory. Use a smaller batch (`batch_size`)."
                f"{training if self._method == 'fit' else ''} On a GPU, calling "
                '`mixed_precision.set_global_policy("mixed_bfloat16")` before making the model also saves memory.'
            )
