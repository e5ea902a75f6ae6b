"""A recording turned into one Python loop of kernel calls."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.compiler import rewrite
from kerasish.compiler.cpu import fuse
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.graph import Call, Memory, Operand, Recording, operands_in
from kerasish.compiler.verification import compiling
from kerasish.compiler.writer import Writer
from kerasish.core import tree

MOST_STEPS = 256
# Steps are run in groups that are quick, so that Ctrl-C and the progress bar respond, and small.
_WORK_OF_A_GROUP = 8e9
_BYTES_KEPT_BY_A_GROUP = 2**22
HAS_COMPILER = importlib.util.find_spec("llvmlite") is not None


class Program:
    """Replays a recording whose outputs are a pair: tensors to hand on at each step, and a tree to keep.

    A plain program calls the kernels that were recorded, and gives the function's results to the bit. A
    `native` one runs generated code where it can, and gives them up to rounding.
    """

    def __init__(self, recording: Recording, native: bool = False) -> None:
        handed_on, self._kept = recording.outputs
        kept = operands_in(self._kept)
        inputs = {operand.memory for operand in recording.inputs}
        once, calls = rewrite.split_constants(rewrite.needed_calls(recording), inputs)
        self.largest_work = max((call.work for call in calls), default=0)
        kept_bytes = sum(operand.numel * operand.dtype.itemsize for operand in kept)
        affordable = _WORK_OF_A_GROUP / (1 + sum(call.work for call in calls))
        self.group_size = max(1, int(min(MOST_STEPS, affordable, _BYTES_KEPT_BY_A_GROUP / (1 + kept_bytes))))
        survivors = {out.memory for call in once for out in call.writes}
        survivors |= {operand.memory for operand in operands_in(recording.outputs)}

        # Generated code reads and writes a step's slices where they lie. torch needs them as tensors.
        slices = [Operand.fresh(op.shape, op.dtype, op.memory.device) for op in (*recording.inputs, *kept)]
        copies_in = [Call.copy(*pair) for pair in zip(recording.inputs, slices, strict=False)]
        copies_out = [Call.copy(*pair) for pair in zip(slices[len(copies_in) :], kept, strict=True)]
        self._takes_addresses = native and all(map(fuse.is_native, [*copies_in, *copies_out]))
        passed = [operand.memory for operand in slices]
        names = [f"slice_{index}" for index in range(len(slices))]
        with torch.inference_mode():
            writer = Writer(passed, sum(len(call.writes) for call in calls))
            writer.evaluate(once)
            if self._takes_addresses:
                names = list(map(writer.base, passed))
                calls = _reading_in_place(copies_in, calls, survivors) + copies_out
                _write(writer, calls, survivors | set(passed), set(), native)
            else:
                for op, name in zip(recording.inputs, names, strict=False):
                    writer.lines.append(f"{writer.expression(op)}.copy_({name})")
                _write(writer, calls, survivors | inputs, inputs, native)
                for op, name in zip(kept, names[len(copies_in) :], strict=True):
                    writer.lines.append(f"{name}.copy_({writer.expression(op)})")
            writer.lines.append(f"hand_on({writer.expression(list(handed_on))})")
            self._stacks = [
                torch.empty((self.group_size, *op.shape), dtype=op.dtype, device=op.memory.device)
                for op in kept
            ]
            self._slots = [self._slices(x.flatten(), self.group_size, x.shape[1:]) for x in self._stacks]
        self._inputs = recording.inputs
        head = f"def run(steps, hand_on):\n    for {', '.join(names)}, in steps:"
        self.source = "\n        ".join([head, *writer.lines])
        exec(compile(self.source, "<kerasish replay>", "exec"), writer.namespace)
        self._run = writer.namespace.pop("run")
        self.size = writer.allocated + kept_bytes * self.group_size

    def _slices(self, tensor: Tensor, steps: int, shape: Sequence[int]) -> Sequence[Any]:
        if self._takes_addresses:
            start, size = tensor.data_ptr(), tensor.nbytes
            return range(start, start + size, size // steps)
        return tensor.view(steps, *shape).unbind()

    def run(
        self,
        inputs: Sequence[Tensor],
        steps: int,
        hand_on: Callable[[list[Tensor]], object],
        copy: bool = False,
    ) -> tree.Tree:
        """Run `steps` steps, at most `group_size`, on consecutive equal slices of `inputs`.

        Returns the kept tree, each tensor with a new first axis for the step. Unless it is a `copy`, the next
        run overwrites it.
        """
        inputs, slices = [tensor.contiguous() for tensor in inputs], []
        for x, op in zip(inputs, self._inputs, strict=True):
            # Generated code trusts its addresses, so nothing else may get this far.
            fits = x.numel() == steps * op.numel and x.dtype is op.dtype and x.device == op.memory.device
            if not fits or steps > self.group_size:
                raise ValueError("These inputs are not of the kind that was recorded.")
            slices.append(self._slices(x, steps, op.shape))
        with torch.inference_mode():
            self._run(zip(*slices, *self._slots, strict=False), hand_on)
        stacks = iter([stack.narrow_copy(0, 0, steps) if copy else stack[:steps] for stack in self._stacks])
        return tree.map_structure(lambda leaf: next(stacks) if type(leaf) is Operand else leaf, self._kept)


def _reading_in_place(copies: list[Call], calls: list[Call], survivors: set[Memory]) -> list[Call]:
    """Copy an input only if it is changed, or if a kernel of torch's reads it."""
    needed = survivors | {out.memory for call in calls for out in call.writes}
    inputs = {copy.uses[0].memory: copy.uses[1].memory for copy in copies}
    readers = [call for call in calls if any(operand.memory in inputs for operand in call.uses)]
    needed |= {operand.memory for call in readers if not fuse.is_native(call) for operand in call.uses}

    def in_place(operand: Operand) -> Operand:
        is_moved = operand.memory in inputs and operand.memory not in needed
        return dataclasses.replace(operand, memory=inputs[operand.memory]) if is_moved else operand

    changed = {call: call.with_operands(in_place) for call in readers}
    still_made = [copy for copy in copies if copy.uses[0].memory in needed]
    return still_made + [changed.get(call, call) for call in calls]


def _write(
    writer: Writer, calls: list[Call], survivors: set[Memory], inputs: set[Memory], native: bool
) -> None:
    if not native:
        return writer.write(list(calls), survivors, {})
    calls = rewrite.without_copies(rewrite.with_addends(calls, survivors), survivors, inputs, fuse.is_native)
    with compiling():
        from kerasish.compiler.cpu import llvm, runtime

        items = fuse.schedule(calls, survivors, llvm.host())
        code = llvm.compile_all(item.recipe for item in items if isinstance(item, Kernel))
        runtime.walkers()
    return writer.write(items, survivors, code)
