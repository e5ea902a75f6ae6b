"""What decides whether a model's steps may be recorded, and what a recording takes for granted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kerasish import compiler, processes
from kerasish.core import gpu, threads, tree
from kerasish.core.registry import is_builtin
from kerasish.core.tree import Tree
from kerasish.data import pack_x_y_sample_weight
from kerasish.layers.base.weighted import all_modules
from kerasish.losses.weighting import copied
from kerasish.training.compiling import Compilable
from kerasish.training.jit.assumptions import Assumptions
from kerasish.training.jit.cache import Recordings


class Recordable(Compilable):
    """The part of a model that knows how much of its code is ours."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.recordings = Recordings()

    def recordable_assumptions(self) -> Assumptions | None:
        """Return what a recording would take for granted, or None if the model has to run eagerly."""
        # A CUDA graph serves one process.
        is_possible = processes.count() == 1 if gpu.is_gpu(self.device) else self.device.type == "cpu"
        if self.run_eagerly or not is_possible:
            return None
        assumptions = self.assumptions()
        is_barred = assumptions.has_hooks or not (assumptions.is_pure or self.jit_compile is True)
        return None if is_barred else assumptions

    def may_generate_code(self) -> bool:
        """Whether recordings of this model may run as machine code of their own."""
        is_wanted = self.jit_compile is not False and not gpu.is_gpu(self.device)
        return is_wanted and compiler.HAS_COMPILER and self.torch_dtype is torch.float32

    def assumptions(self) -> Assumptions:
        """Return what a recording of the model and its losses would take for granted."""
        known = self.recordings.assumptions
        if known is None or not known.still_hold():
            objective = self._compiled and self._compiled.objective
            parts = tree.flatten((objective.losses, objective.weights)) if objective else []
            known = self.recordings.assumptions = Assumptions(self, parts)
        return known

    @contextlib.contextmanager
    def being_recorded(self, training: bool) -> Iterator[None]:
        """Set the mode for a recording, and refuse one that changes what it reads."""
        with threads.turn(self, alone=True):
            before = self.assumptions()
            variables = before.user_variables()
            try:
                with self.in_mode(training):
                    yield
            finally:
                self.clear_losses()
                if has_changed := self.assumptions().key != before.key:
                    variables.restore()  # The step is about to run again, eagerly.
        if has_changed:
            raise compiler.Unrecordable("the model changed something that it reads")

    def weights_to_train(self) -> list[Tensor]:
        """Return `trainable_weights`, quickly if nothing has changed since the last time."""
        return [weight for weight in self.assumptions().weights if weight.requires_grad]

    def may_read_nan(self) -> bool:
        """Whether NaN in the data could be meant: user code, Masking or `ops.isnan` may look for it."""
        graphs = (getattr(module, "_graph", None) for module in all_modules(self) if is_builtin(module))
        steps = {node.name for graph in graphs if graph is not None for node in graph.nodes}
        if not steps.isdisjoint(("isnan", "isinf", "isfinite", "nan_to_num")):
            return True
        masks = (getattr(module, "mask_value", 0) for module in all_modules(self))
        return self.assumptions().has_user_code or any(value != value for value in masks)

    @property
    def has_fixed_inputs(self) -> bool:
        """Whether the model has declared every size of its inputs, apart from the batch's."""
        return False

    def computes_with_user_code(self) -> bool:
        """Whether the model's own forward pass, apart from its layers', is not ours."""
        return self.overrides("forward", "__call__", "compute_mask", "compute_loss")

    def own_copy(self, data: Tree) -> Tree:
        """Copy a batch if any code could change it in place, since it may be a view of the user's array."""
        if all(getattr(module, "leaves_inputs_alone", False) for module in all_modules(self)):
            return data
        return tree.map_structure(copied, data)


def packed(batch: Tree) -> Tree:
    """Return a batch as a user's step expects it. Each gets its own tensors, which it may keep or change."""
    return pack_x_y_sample_weight(*tree.map_structure(copied, batch))
