"""The delta rule for stacks of Dense and Activation, without autograd."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import activations, regularizers
from kerasish.core import tags, tree
from kerasish.core.owned import graph_of
from kerasish.core.registry import is_builtin
from kerasish.core.torch_private import has_call_hooks
from kerasish.core.tree import Tree
from kerasish.gradients.batch import Batch, as_arrays
from kerasish.gradients.derivatives import backward_of, knows_loss, loss_gradient
from kerasish.layers import Activation, Dense
from kerasish.losses.wrappers import name_of
from kerasish.models import Model


class NoDerivation(ValueError):
    """A part of the model has no derivative written by hand."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"`backpropagate` handles plain stacks of Dense and Activation, and has no rule for {part}. "
            "`weight_gradients` takes any model."
        )


@dataclasses.dataclass
class LayerPass:
    """One layer of the textbook: a Dense, whose name it has, with the Activations that follow it.

    z = inputs @ kernel + bias, a = f(z), and delta is the gradient of the batch's loss for z. Each has a row
    for each sample.
    """

    name: str
    z: np.ndarray
    a: np.ndarray
    delta: np.ndarray
    kernel_gradient: np.ndarray | None = None
    bias_gradient: np.ndarray | None = None


@dataclasses.dataclass
class Backpropagation:
    """The outcome of `backpropagate`. `gradients` is in the order of the model's `trainable_weights`."""

    loss: float
    layers: list[LayerPass]
    gradients: list[np.ndarray]
    input_gradient: np.ndarray


def backpropagate(model: Model, x: Any, y: Any, *, loss: Tree = None) -> Backpropagation:
    """Run the rows forward, and their errors backward, by the delta rule. The model is not changed.

    delta[last] = dJ/da * f'(z),  delta[l] = (delta[l + 1] @ kernel[l + 1].T) * f'(z[l])
    dJ/dkernel[l] = a[l - 1].T @ delta[l],  dJ/dbias[l] = the sum of delta[l] over the rows

    J is `loss`, else the compiled loss, else half the squared error, or for class labels the cross-entropy.
    """
    batch = Batch.read(model, x, y).with_loss(loss)
    passes, gradients = _backpropagate(batch)
    with batch.differentiating(False), torch.no_grad():
        total = float(batch.loss())
    *for_weights, for_input = as_arrays([gradients[t] for t in (*model.trainable_weights, *batch.inputs)])
    return Backpropagation(total, passes, for_weights, for_input)


def gradients_if_possible(batch: Batch) -> dict[Tensor, Tensor]:
    """Return the gradient of each weight and of the input, or none if the delta rule does not apply."""
    try:
        return _backpropagate(batch)[1]
    except NoDerivation:
        return {}


@dataclasses.dataclass
class _Stage:
    """A Dense, or None at the very start, and each activation after it with that activation's input."""

    name: str
    dense: Dense | None
    inputs: Tensor
    z: Tensor
    steps: list[tuple[Callable[[Tensor], Tensor], Tensor, Tensor]] = dataclasses.field(default_factory=list)

    @property
    def a(self) -> Tensor:
        return self.steps[-1][2] if self.steps else self.z


@torch.no_grad()
def _backpropagate(batch: Batch) -> tuple[list[LayerPass], dict[Tensor, Tensor]]:
    layers = list(_stack(batch.model))
    if not layers or len(batch.inputs) != 1:
        raise NoDerivation("a model without layers or without one float input")
    x = batch.inputs[0]
    topology = batch.model.kerasish_topology
    stages = _forward(
        layers, topology.conformed(batch.model, topology.required_graph(batch.model), x.detach())[0]
    )
    above, is_folded = _output_gradient(batch, stages[-1])
    passes: list[LayerPass] = []
    gradients: dict[Tensor, Tensor] = {}
    for stage in reversed(stages):
        steps = stage.steps[:-1] if is_folded and stage is stages[-1] else stage.steps
        for activation, z, a in reversed(steps):
            backward = backward_of(activation)
            assert backward is not None
            above = backward(z, a, above)
        delta, dense, own = above, stage.dense, {}
        if dense is not None:
            rows = delta.flatten(end_dim=-2)
            own[dense.kernel] = stage.inputs.flatten(end_dim=-2).T @ rows
            if dense.bias is not None:
                own[dense.bias] = rows.sum(0)
            above = delta @ dense.kernel.T
        for weight in own:
            # A shared layer's penalty counts once, and its gradients add up.
            own[weight] += 0 if weight in gradients else _penalty_gradient(weight)
            gradients[weight] = gradients.get(weight, 0) + own[weight]
        passes.insert(0, LayerPass(stage.name, *as_arrays([stage.z, stage.a, delta, *own.values()])))
    return passes, gradients | {x: above.reshape(x.shape)}


def _stack(layer: Any) -> Iterator[Dense | Activation]:
    """Yield the layers in order, through nested models, or refuse the first thing that has no rule."""
    label = f"'{getattr(layer, 'name', name_of(layer))}' ({type(layer).__name__})"
    if getattr(layer, "activity_regularizer", None) is not None:
        raise NoDerivation(f"the activity regularizer of {label}")
    if isinstance(layer, nn.Module) and has_call_hooks(layer):
        raise NoDerivation(f"the hooks on {label}")
    if type(layer) in (Dense, Activation):
        if backward_of(layer.activation) is None:
            raise NoDerivation(f"the activation '{name_of(layer.activation)}' of {label}")
        yield layer
    elif isinstance(layer, Model) and is_builtin(layer) and graph_of(layer) is not None:
        last = graph_of(layer).flat_inputs
        for node in graph_of(layer).nodes:
            yield from _stack(node.operation)
            if list(map(id, node.inputs)) != list(map(id, last)):
                raise NoDerivation(f"the branch at '{node.name}'")
            last = tree.flatten(node.outputs)
        if list(map(id, graph_of(layer).flat_outputs)) != list(map(id, last)):
            raise NoDerivation(f"the several outputs of {label}")
    else:
        raise NoDerivation(label)


def _forward(layers: list[Dense | Activation], a: Tensor) -> list[_Stage]:
    stages: list[_Stage] = []
    for layer in layers:
        if isinstance(layer, Dense):
            a = a.to(layer.kernel.dtype)
            z = torch.nn.functional.linear(a, layer.kernel.T, layer.bias)
            stages.append(_Stage(layer.name, layer, a, z))
        elif not stages:
            stages.append(_Stage(layer.name, None, a, a))
        stage = stages[-1]
        if layer.activation is not activations.linear:
            stage.steps.append((layer.activation, stage.a, layer.activation(stage.a)))
        a = stage.a
    return stages


def _output_gradient(batch: Batch, last: _Stage) -> tuple[Tensor, bool]:
    """Return the loss's gradient, and whether it is already that for the last activation's input."""
    objective = batch.objective
    if objective is None or len(objective.terms) != 1 or not knows_loss(objective.terms[0].loss):
        raise NoDerivation(f"the loss '{batch.loss_name}'")
    if batch.sample_weight is not None:
        raise NoDerivation("sample weights")
    term, y, logits = objective.terms[0], objective.targets(batch.y)[0], tags.get_logits(last.a)
    folds = {"binary": "sigmoid", "categorical": "softmax", "sparse": "softmax"}.get(
        term.loss.target_kind or ""
    )
    if logits is None or logits.activation != folds or term.loss.from_logits:
        return term.weight * loss_gradient(term.loss, y, last.a, term.loss.from_logits), False
    beta = getattr(last.steps[-1][0], "beta", 1)
    return term.weight * beta * loss_gradient(term.loss, y, logits.scores, True), True


def _penalty_gradient(weight: Any) -> Tensor | float:
    penalty = weight.regularizer
    if penalty is None or not weight.requires_grad:
        return 0.0
    if type(penalty) not in (regularizers.L1, regularizers.L2, regularizers.L1L2):
        raise NoDerivation(f"the regularizer of '{weight.path}'")
    return getattr(penalty, "l1", 0) * weight.sign() + 2 * getattr(penalty, "l2", 0) * weight
