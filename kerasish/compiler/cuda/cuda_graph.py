"""A recording as a CUDA graph: one launch for many steps, in place of one for each kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.compiler.cuda.streams import LANES, assign_lanes, with_foreach_spread
from kerasish.compiler.graph import Call, Memory, Operand, Recording, operands_in
from kerasish.compiler.interpreter import run_call, tensor_of
from kerasish.compiler.program import MOST_STEPS
from kerasish.compiler.rewrite import last_uses, needed_calls, split_constants
from kerasish.compiler.trace import Unrecordable
from kerasish.core import gpu, tree
from kerasish.core.rollback import Rollback

# Capturing takes as long as running eagerly, so a launch holds only enough to hide the host's share.
MOST_STEPS_OF_A_LAUNCH, _CALLS_OF_A_LAUNCH = 16, 1024
_WORK_OF_A_GROUP, _BYTES_OF_A_GROUP = 5e11, 2**26
# Lanes keep all of a step's tensors until its end. Above this, kernels are large enough to do without.
_BYTES_IN_LANES = 2**29
# A graph's memory is its own for good. A model that needs more than this share is not held up by launches.
SHARE_OF_MEMORY = 0.125
# Libraries choose kernels by an address's alignment, so each step's batch starts as a new tensor would.
_ALIGNMENT = 512
# Their libraries may wait for the GPU without torch's noticing.
_SOLVERS = ("linalg_", "fft_", "cholesky", "lu_", "triangular_solve", "geqrf", "ormqr", "ctc_", "cudnn_ctc")


class GraphProgram:
    """Does what `Program` does, with the same kernels as the eager step, for a recording made on a GPU."""

    largest_work = math.inf

    def __init__(self, recording: Recording) -> None:
        self._inputs, self._device = recording.inputs, recording.inputs[0].memory.device
        self._handed_on, self._kept = recording.outputs
        once, calls = split_constants(needed_calls(recording), {op.memory for op in self._inputs})
        self._constants: dict[Memory, Tensor] = {}
        with torch.no_grad():
            for call in once:
                run_call(call, self._constants)
        _refuse_host(calls, self._constants, self._device)
        # What is kept is collected at the end of a launch, by when a weight would have moved on.
        self._sources = operands_in(self._kept)
        for index, source in enumerate(self._sources):
            if source.memory.is_external:
                self._sources[index] = Operand.fresh(source.shape, source.dtype, self._device)
                calls.append(Call.copy(self._sources[index], source))
        self._arrange(with_foreach_spread(calls))

        step_bytes = sum(op.numel * op.dtype.itemsize for op in (*self._inputs, *self._sources))
        affordable = _WORK_OF_A_GROUP / (1 + sum(call.work for call in calls))
        self.group_size = max(1, int(min(MOST_STEPS, affordable, _BYTES_OF_A_GROUP / (1 + step_bytes))))
        longest = min(MOST_STEPS_OF_A_LAUNCH, _CALLS_OF_A_LAUNCH // len(calls), self.group_size)
        self._longest = 1 if self._handed_on else 2 ** (max(1, longest).bit_length() - 1)
        self._batches = [self._aligned(operand) for operand in self._inputs]
        self._results, self._stacks = (
            [torch.empty(steps, *op.shape, dtype=op.dtype, device=self._device) for op in self._sources]
            for steps in (self._longest, self.group_size)
        )
        self.size = step_bytes * self.group_size
        self._gradients: list[Tensor] = []
        self._rehearse()
        if not (graph := gpu.capture(functools.partial(self._queue, 1), self._generators, self._device)):
            raise Unrecordable("CUDA cannot capture one of the kernels")
        self._of_one = graph
        self._of_many: torch.cuda.CUDAGraph | None = None

    def _arrange(self, calls: list[Call]) -> None:
        lasting = {op.memory for op in (*self._inputs, *self._sources, *self._handed_on)} | set(
            self._constants
        )
        expiring = last_uses(calls, lasting)
        total = sum(memory.size for memories in expiring.values() for memory in memories)
        in_lanes = total <= _BYTES_IN_LANES
        if not gpu.has_free(self._device, (total if in_lanes else _peak(calls, expiring)) / SHARE_OF_MEMORY):
            raise Unrecordable("a graph would take too much of the GPU's memory")
        self._calls, self._expiring = calls, {} if in_lanes else expiring
        self._lanes = assign_lanes(calls, LANES if in_lanes else 1)
        arguments = (leaf for call in calls for leaf in tree.flatten((call.args, call.kwargs)))
        self._generators = {leaf for leaf in arguments if isinstance(leaf, torch.Generator)}

    def _aligned(self, operand: Operand) -> Tensor:
        padded = -(-operand.memory.size // _ALIGNMENT) * _ALIGNMENT // operand.dtype.itemsize
        rows = torch.zeros(self._longest, padded, dtype=operand.dtype, device=self._device)
        return rows[:, : operand.numel].view(self._longest, *operand.shape)

    def _rehearse(self) -> None:
        """Run one step, so that libraries set themselves up for its streams, and undo it."""
        changed = {op.memory.storage for call in self._calls for op in call.changes if op.memory.storage}
        with Rollback() as rollback:
            for storage in changed:
                rollback.add(storage.copy_, storage.clone())
            rollback.keep_generators(self._generators)
            rollback.keep_draws(self._device)
            if gpu.waits_for_gpu(functools.partial(self._queue, 1), self._device):
                raise Unrecordable("a kernel waits for the GPU")

    def _graph_for(self, steps: int) -> tuple[torch.cuda.CUDAGraph, int]:
        """Return the graph to launch next, and how many of these steps it makes."""
        if steps >= self._longest > 1 and self._of_many is None:
            queue = functools.partial(self._queue, self._longest)
            self._of_many = gpu.capture(queue, self._generators, self._device, self._of_one)
            self._longest = self._longest if self._of_many else 1
        return (
            (self._of_many, self._longest) if self._of_many and steps >= self._longest else (self._of_one, 1)
        )

    @torch.enable_grad()  # No operand requires a gradient, but some kernels keep less for one without this.
    def _queue(self, steps: int) -> None:
        """Queue the kernels of some steps."""
        kept = []
        for step in range(steps):
            blocks = self._constants | {
                op.memory: x[step] for op, x in zip(self._inputs, self._batches, strict=True)
            }
            jobs = (
                functools.partial(run_call, call, blocks, self._expiring.get(call, ()))
                for call in self._calls
            )
            gpu.run_in_lanes(
                ((job, *place) for job, place in zip(jobs, self._lanes, strict=True)), self._device
            )
            kept.append([tensor_of(operand, blocks) for operand in self._sources])
            self._gradients[:] = [tensor_of(operand, blocks) for operand in self._handed_on]
        for result, values in zip(self._results, zip(*kept, strict=True), strict=True):
            torch.stack(values, out=result[:steps])

    @torch.no_grad()
    def run(
        self, inputs: Sequence[Tensor], steps: int, hand_on: Callable[[list[Tensor]], Any], copy: bool = False
    ) -> tree.Tree:
        """Run `steps` steps on consecutive equal slices of `inputs`, and return what they kept, as `Program.run`."""
        inputs, start = [tensor.unflatten(0, (steps, -1)) for tensor in inputs], 0
        while start < steps:
            graph, count = self._graph_for(steps - start)
            for batches, given in zip(self._batches, inputs, strict=True):
                batches[:count] = given[start : start + count]
            graph.replay()
            for stack, result in zip(self._stacks, self._results, strict=True):
                stack[start : start + count] = result[:count]
            if self._gradients:
                hand_on(self._gradients)
            start += count
        stacks = iter([stack[:steps].clone() if copy else stack[:steps] for stack in self._stacks])
        return tree.map_structure(lambda leaf: next(stacks) if type(leaf) is Operand else leaf, self._kept)


def _refuse_host(calls: list[Call], constants: dict[Memory, Tensor], device: torch.device) -> None:
    for call in calls:
        if call.name.lstrip("_").startswith(_SOLVERS) and "norm" not in call.name:
            raise Unrecordable(f"{call.op} may wait for the GPU")
        away = [op for op in (*call.uses, *call.writes) if op.memory.device != device]
        are_fixed_numbers = call.name != "copy_" and all(
            not op.shape and op.memory in constants for op in away
        )
        # Attention kernels hand a few numbers of their own to their backward pass through the host.
        are_own = "attention" in call.name and not any(op.memory.is_external for op in away)
        if away and not (are_fixed_numbers or are_own):
            raise Unrecordable(f"{call.op} involves the host")


def _peak(calls: list[Call], expiring: dict[Call, list[Memory]]) -> int:
    """The most bytes that a step's own tensors take at once."""
    seen: set[Memory] = set()
    held = peak = 0
    for call in calls:
        new = {out.memory for out in call.writes if not out.memory.is_external} - seen
        seen |= new
        peak = max(peak, held := held + sum(memory.size for memory in new))
        held -= sum(memory.size for memory in expiring[call])
    return peak
