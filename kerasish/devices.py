"""All that the library asks of CUDA itself. Tests without a card stand in for these few functions."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

# How many uploads the host may be ahead of the card. Each holds its memory on both until the card gets there.
_MOST_AHEAD = 3


def is_card(device: torch.device) -> bool:
    """Whether work on this device is queued, so that reading a result makes the host wait."""
    return device.type == "cuda"


def free_bytes(device: torch.device) -> int:
    """Return how much of a card's memory this process could still take."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


@functools.cache
def _side_stream(device: torch.device) -> tuple[Any, collections.deque[Any]]:
    return torch.cuda.Stream(device), collections.deque()


def _pinned_copy(tensor: Tensor) -> Tensor:
    """Always a copy: the user's generator may refill its buffer while the card is still reading."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def upload(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Start copying tensors from the host to a card, beside the work that it has queued, and return at once."""
    (copying, marks), computing = _side_stream(device), torch.cuda.current_stream(device)
    marks.append(computing.record_event())
    if len(marks) > _MOST_AHEAD:
        marks.popleft().synchronize()
    with torch.cuda.stream(copying):
        moved = [_pinned_copy(tensor).to(device, non_blocking=True) for tensor in tensors]
    computing.wait_stream(copying)
    for tensor in moved:
        tensor.record_stream(computing)
    return moved


@contextlib.contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """Run a `with` block on the stream that `capture` uses, so that libraries set themselves up for it."""
    side, computing = _side_stream(device)[0], torch.cuda.current_stream(device)
    side.wait_stream(computing)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        computing.wait_stream(side)


def capture(
    function: Callable[[], Result], generators: Iterable[torch.Generator], device: torch.device
) -> tuple[Result, Callable[[], None]]:
    """Capture a function's kernels without running them. Each call of the second result refills the first."""
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    # Other threads, such as a DataLoader's, may go on using CUDA.
    with torch.cuda.graph(graph, stream=_side_stream(device)[0], capture_error_mode="thread_local"):
        result = function()
    return result, graph.replay


class AdviceOnMemory:
    """A context manager that adds what to change to an error about memory."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, RuntimeError):
            return
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            training = (
                " To keep the same updates, give the optimizer `gradient_accumulation_steps` as well. If it "
                "happened in validation, lower `validation_batch_size`."
            )
            error.add_note(
                f"`{self._method}` ran out of memory. Use a smaller batch (`batch_size`)."
                f"{training if self._method == 'fit' else ''} On a GPU, calling "
                '`mixed_precision.set_global_policy("mixed_bfloat16")` before making the model also saves memory.'
            )
