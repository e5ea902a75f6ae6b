"""A function's kernels as a CUDA graph: one launch a step in place of one a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish import devices, tree
from kerasish.replay.recorder import Unrecordable, record
from kerasish.torch_private import foreach_copy_

MOST_STEPS = 32
_BYTES_KEPT_BY_A_GROUP = 2**26


class GraphProgram:
    """Does what `Program` does, for a function of tensors on a card. `hand_on` runs outside the graph.

    The recorder runs the function first. That warms its kernels up, leaves no trace, and refuses whatever
    a replay would not repeat.
    """

    largest_work = math.inf

    def __init__(self, function: Callable[..., tree.Tree], inputs: Sequence[Tensor]) -> None:
        device = inputs[0].device
        self._inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        with devices.warming_up(device):
            calls = record(function, self._inputs).calls
        for call in calls:
            elsewhere = [op.memory for op in (*call.uses, *call.writes) if op.memory.device != device]
            # Attention kernels hand a few numbers of their own to their backward pass through the host.
            if any(memory.is_external or "attention" not in call.name for memory in elsewhere):
                raise Unrecordable(f"{call.op} involves the host")
        arguments = (leaf for call in calls for leaf in tree.flatten((call.args, call.kwargs)))
        generators = {leaf for leaf in arguments if isinstance(leaf, torch.Generator)}
        outputs, self._replay = devices.capture(lambda: function(*self._inputs), generators, device)
        self._handed_on, self._kept = tree.map_structure(_detached, outputs)
        self._sources = [leaf for leaf in tree.flatten(self._kept) if isinstance(leaf, Tensor)]
        kept_bytes = sum(tensor.nbytes for tensor in self._sources)
        self.group_size = max(1, min(MOST_STEPS, _BYTES_KEPT_BY_A_GROUP // kept_bytes))
        self._stacks = [tensor.new_empty(self.group_size, *tensor.shape) for tensor in self._sources]
        self._slots = list(zip(*self._stacks, strict=True))
        self.size = kept_bytes * self.group_size

    def run(
        self, inputs: Sequence[Tensor], steps: int, hand_on: Callable[[list[Tensor]], Any], copy: bool = False
    ) -> tree.Tree:
        """Run `steps` steps on consecutive equal slices of `inputs`, and return what they kept, as `Program.run`."""
        with torch.no_grad():
            batches = zip(*(tensor.unflatten(0, (steps, -1)) for tensor in inputs), strict=True)
            for batch, slots in zip(batches, self._slots[:steps], strict=True):
                foreach_copy_(self._inputs, batch)
                self._replay()
                foreach_copy_(slots, self._sources)
                hand_on(self._handed_on)
        stacks = iter([stack[:steps].clone() if copy else stack[:steps] for stack in self._stacks])
        return tree.map_structure(lambda leaf: next(stacks) if isinstance(leaf, Tensor) else leaf, self._kept)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
