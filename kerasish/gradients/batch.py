"""What all of this package starts from: a model, one batch of data, and a loss."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import losses
from kerasish.core import tags, tree
from kerasish.core.owned import graph_of, step_of
from kerasish.core.tags import copied
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.data import Block
from kerasish.layers.base.shape_inference import leaving_no_trace
from kerasish.models import Model
from kerasish.models.inputs import matched
from kerasish.training.checks import cut, on_device
from kerasish.training.objective import Objective
from kerasish.training.snapshot import Snapshot
from kerasish.training.user_code import overrides, own_copy


class Batch:
    """Data as `fit` would hand it to the model. Its float inputs are autograd's leaves."""

    def __init__(self, model: Model, x: Tree, y: Tree = None, sample_weight: Tree = None) -> None:
        self.model, self.y, self.sample_weight = model, y, sample_weight
        self.x = tree.map_structure(as_leaf, x)
        self.inputs: list[Tensor] = [leaf for leaf in tree.flatten(self.x) if is_float(leaf)]
        self.rows = len(tree.flatten(x)[0])
        # None where the model's own `compute_loss` decides.
        self.objective: Objective | None = None

    @classmethod
    @torch.inference_mode(False)
    def read(
        cls, model: Model, x: Any, y: Any = None, sample_weight: Any = None, most_rows: int | None = None
    ) -> Self:
        """Take all rows of arrays, or with `most_rows`, the first rows of anything that `fit` takes."""
        if not isinstance(model, Model):
            raise TypeError(f"Expected a Model, but got {model!r}. Put layers and modules in a `Sequential`.")
        opener = model.kerasish_trainer.open_batch if most_rows is None else model.kerasish_trainer.open
        if most_rows is not None and graph_of(model) is not None:
            most_rows = model.inputs[0].shape[0] or most_rows
        with Snapshot(model), contextlib.closing(opener(x, y, sample_weight)) as source:
            if source.batch_size is not None:
                source.batch_size = most_rows or source.batch_size
            block = source.peek()
            x, y, sample_weight = cut(block[:3], slice(most_rows))
        block = Block(x, y, sample_weight, 1)
        x, y, sample_weight, _ = on_device(model, block)
        if not all(getattr(module, "built", True) for module in model.modules()):
            with leaving_no_trace(model):
                model(own_copy(model, x))
        model.check_values(block.x)
        return cls(model, _with_floats(model, x), y, sample_weight)

    def data(self, rows: slice | Tensor) -> tuple[Tree, Tree, Tree]:
        """Return these rows of the inputs, the targets and the sample weights."""
        return cut((self.x, self.y, self.sample_weight), rows)

    def parts(self, size: int) -> Iterator[Self]:
        """Yield so many rows at a time, with the same loss."""
        for start in range(0, self.rows, size):
            part = type(self)(self.model, *self.data(slice(start, start + size)))
            part.objective = self.objective
            yield part

    def required_inputs(self) -> list[Tensor]:
        if not self.inputs:
            raise ValueError(
                f"Model '{self.model.name}' has no float input, and integers and text have no gradient. "
                "`saliency` and `integrated_gradients` can start from an Embedding: pass its name as `layer`."
            )
        return self.inputs

    def with_loss(self, loss: Tree = None) -> Self:
        """Settle on `loss`, else the compiled one, else one that suits the targets."""
        model, compiled = self.model, step_of(self.model)
        if loss is None and compiled is not None and overrides(model, "compute_loss"):
            return self
        with leaving_no_trace(model), Snapshot(model):
            y_pred = self.outputs()
        outputs = tree.flatten(y_pred)
        objective = Objective(loss, None)
        if loss is None and compiled is not None:
            objective = Objective(compiled.objective.losses, compiled.objective.weights)
        objective.match(y_pred, model.output_names)
        if objective.is_empty and self.y is not None:
            suitable = list(map(_suitable_loss, objective.targets(self.y), outputs))
            objective.losses = dict(zip(y_pred, suitable, strict=True)) if type(y_pred) is dict else suitable
            objective.match(y_pred, model.output_names)
        targets = objective.targets(self.y)
        for term in objective.terms:
            target, output = targets[term.position], outputs[term.position]
            if isinstance(target, Tensor):
                term.loss.check_targets(target, tuple(output.shape), tags.get_mask(output))
        self.objective = objective
        return self

    @property
    def loss_name(self) -> str:
        if self.objective is None:
            return "compute_loss"
        return " + ".join(term.loss.name for term in self.objective.terms) or "the added losses"

    def outputs(self) -> Tree:
        """Run the model on a copy of the inputs, which its code may change in place."""
        return self.model(tree.map_structure(copied, self.x))

    def loss(self) -> Tensor:
        """Return what training would minimise on these rows, penalties included."""
        if self.objective is None:
            x = tree.map_structure(copied, self.x)
            return step_of(self.model).measure(x, self.y, self.sample_weight)[0].total
        return self.objective.measure(self.y, self.outputs(), self.sample_weight, self.model.losses).total

    @contextlib.contextmanager
    def differentiating(self, training: bool) -> Iterator[None]:
        """Turn autograd on in the given mode, and leave modes, state and random generators as they were."""
        model = self.model
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                Snapshot(model),
                model.kerasish_trainer.metrics_kept_for_fit(),
                model.in_mode(training),
            ):
                yield
        finally:
            model.clear_losses()

    def like_x(self, gradients: list[Tensor]) -> Tree:
        """Arrange one tensor for each float input like `x`, as arrays, with None for the other inputs."""
        arrays = iter(as_arrays(gradients))
        return tree.map_structure(lambda leaf: next(arrays) if is_float(leaf) else None, self.x)


def is_float(leaf: object) -> bool:
    """Whether a leaf can have a gradient."""
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def as_leaf(value: Any) -> Any:
    """Copy a float tensor, with its mask, as a new start for autograd."""
    if not is_float(value):
        return copied(value)
    with torch.inference_mode(False):
        return tags.with_mask(value.detach().clone(), tags.get_mask(value)).requires_grad_()


def as_arrays(tensors: list[Tensor]) -> list[np.ndarray]:
    """Return copies that are the caller's to change: autograd's results can share memory."""
    return [to_numpy(tensor).copy() for tensor in tensors]


def layer_names(model: nn.Module) -> dict[nn.Module, str]:
    """Name each module inside a model by the path of layers that leads to it."""
    names = {model: ""}
    for parent in model.modules():
        for key, child in parent.named_children():
            name = f"{names[parent]}/{vars(child).get('name', key)}".lstrip("/")
            if child not in names:
                names[child] = f"{name} ({key})" if name in names.values() else name
    del names[model]
    return names


def _with_floats(model: Model, x: Tree) -> Tree:
    """Cast the integers that the model would cast itself, such as pixels, so that they have a gradient."""
    if graph_of(model) is None:
        casts = {id(leaf) for leaf in tree.flatten(x) if leaf.dtype is torch.uint8}
    else:
        pairs = zip(model.inputs, matched(x, graph_of(model), model.name), strict=True)
        casts = {id(leaf) for declared, leaf in pairs if "float" in declared.dtype and torch.is_tensor(leaf)}
    return tree.map_structure(lambda leaf: leaf.to(model.torch_dtype) if id(leaf) in casts else leaf, x)


def _suitable_loss(target: Tensor | None, output: Tensor) -> losses.Loss | None:
    if target is None:
        return None
    if target.numel() * output.shape[-1] != output.numel() or target.numel() == output.numel():
        return losses.HalfSquaredError()
    return losses.SparseCategoricalCrossentropy(from_logits=tags.get_logits(output) is None)
