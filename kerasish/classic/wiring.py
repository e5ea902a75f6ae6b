"""Where the units of a layer lead in an ordinary model, and models with other sets of units."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from kerasish import activations, layers
from kerasish.constraints import Pruned
from kerasish.core import registry
from kerasish.core.owned import graph_of
from kerasish.core.tree import as_list
from kerasish.layers.base.symbolic import Node
from kerasish.models import Model, clone_model
from kerasish.optimizers.torch_optimizer import TorchOptimizer

# A kernel of these has its inputs on the last axis but one, and its units on the last.
Synapses: TypeAlias = layers.Dense | layers.Conv1D | layers.Conv2D | layers.Conv3D
# Layers, or their names. None stands for all.
Chosen: TypeAlias = layers.Layer | str | Sequence[layers.Layer | str] | None

_KEEP_UNITS_APART = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.PReLU, layers.Identity),
    *(layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.ActivityRegularization),
    *(layers.BatchNormalization, layers.Flatten, layers.RepeatVector, layers.LIF, layers.SpikeCount),
    *(kind for kind in registry.members("layers") if "Pooling" in kind.__name__),
)
_MIX_UNITS = ("softmax", "log_softmax", "sparsemax", "glu")


@dataclasses.dataclass
class Wiring:
    """A layer, the layers that treat its units one by one, and those whose kernels then read them.

    After a Flatten, position p of the last axis belongs to unit p % units.
    """

    layer: Synapses
    between: list[nn.Module]
    readers: list[Synapses]

    @property
    def units(self) -> int:
        return self.layer.kernel.shape[-1]

    def outgoing(self, view: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """Return the readers' kernels, or another `view` of them, side by side with one row for each unit."""
        kernels = [view(reader.kernel).unflatten(-2, (-1, self.units)) for reader in self.readers]
        return torch.cat([kernel.movedim(-2, 0).flatten(1) for kernel in kernels], 1)

    def living(self) -> Tensor:
        """Return whether each unit has an outgoing weight that is not held at zero."""
        return self.outgoing(alive).any(1)


def alive(weight: Any) -> Tensor:
    """Return where a weight is not held at zero."""
    if isinstance(weight.constraint, Pruned):
        return weight.constraint.alive.to(weight.device)
    return torch.ones_like(weight, dtype=torch.bool)


def without_hold(constraint: Any) -> Any:
    """Return the constraint that a weight had before it was pruned."""
    return constraint.then if isinstance(constraint, Pruned) else constraint


def hold(layer: nn.Module, name: str, mask: Tensor) -> None:
    """Zero a weight where `mask` is false, and hold exactly those elements there from now on."""
    weight = getattr(layer, name)
    own = without_hold(weight.constraint)
    weight.constraint = own if mask.all() else Pruned.keeping(mask.expand(weight.shape), own)
    setattr(layer, f"{name}_constraint", weight.constraint)
    weight.assign(weight.detach().where(mask, 0))


def synapses_of(model: Model, wanted: Chosen = None) -> list[Synapses]:
    """Return a model's Dense and Conv layers: all of them, or those that are given as layers or by name."""
    found = [module for module in model.modules() if isinstance(module, Synapses)]
    if not found or not all(layer.built for layer in found):
        raise ValueError(
            f"Model '{model.name}' needs Dense or Conv layers that are built. Give it an Input, or train it first."
        )
    if wanted is None:
        return found
    chosen = []
    for one in as_list(wanted):
        matches = [layer for layer in found if one is layer or one == layer.name]
        if len(matches) != 1:
            raise ValueError(
                f"Expected one of the model's Dense or Conv layers, {[layer.name for layer in found]}, but "
                f"{getattr(one, 'name', one)!r} matches {len(matches)} of them."
            )
        chosen += matches
    if not chosen:
        raise ValueError("`layers` is empty. Name at least one, or pass None for all.")
    return list(dict.fromkeys(chosen))


def _is_by_unit(layer: nn.Module, rank: int) -> bool:
    """Whether the layer has its units on the last axis, and each output depends on one of them alone."""
    activation = getattr(layer, "activation", activations.linear)
    return (
        registry.is_builtin(layer)
        and registry.is_builtin(activation)
        and getattr(activation, "__name__", None) not in _MIX_UNITS
        and getattr(layer, "axis", -1) in (-1, rank - 1)
        and _reads_last_axis(layer)
    )


def _reads_last_axis(layer: nn.Module) -> bool:
    return getattr(layer, "data_format", None) != "channels_first" and getattr(layer, "groups", 1) == 1


def wiring_of(model: Model, layer: Synapses) -> Wiring:
    """Follow a layer's units to the kernels that read them, or say why they cannot be told apart."""
    calls = [(part, node) for part in model.modules() if graph_of(part) for node in graph_of(part).nodes]
    uses = collections.Counter(node.operation for _, node in calls if isinstance(node.operation, nn.Module))

    def require(condition: bool, reason: str) -> None:
        if not condition:
            raise ValueError(
                f"The units of layer '{layer.name}' cannot be handled one by one: {reason}. They must lead to "
                "Dense or Conv layers through nothing but activations, dropout, batch normalization and pooling."
            )

    require(uses[layer] > 0, "it is not a layer of a Sequential or a functional model")
    owner, first = next(call for call in calls if call[1].operation is layer)
    wiring, pending = Wiring(layer, [], []), [first]
    for node in pending:
        operation: Any = node.operation
        reads = node is not first and isinstance(operation, Synapses)
        is_known = isinstance(operation, (Synapses, *_KEEP_UNITS_APART)) and registry.is_builtin(operation)
        fits = _reads_last_axis(operation) if reads else _is_by_unit(operation, len(node.inputs[0].shape))
        require(is_known and fits, f"'{node.name}' may mix them")
        require(uses[operation] == 1, f"'{node.name}' is used more than once")
        (wiring.readers if reads else wiring.between if node is not first else []).append(operation)
        if not reads:
            require(not any(node.outputs is out for out in graph_of(owner).flat_outputs), "they are outputs")
            pending += [later for _, later in calls if any(x is node.outputs for x in later.inputs)]
    return wiring


def hidden_wirings(model: Model, wanted: Chosen = None) -> list[Wiring]:
    """Return the wiring of the given layers, or of every Dense or Conv layer that has another after it."""
    found, hidden = synapses_of(model, wanted), set[Synapses]()

    def follow(operation: object, before: set[Synapses]) -> set[Synapses]:
        """Return the last Dense or Conv layers on the way to an operation's outputs."""
        if isinstance(operation, Synapses):
            hidden.update(before)
            return {operation}
        if not isinstance(operation, Model) or graph_of(operation) is None:
            return before
        last = collections.defaultdict[Node | None, set[Synapses]](lambda: before)
        for node in graph_of(operation).nodes:
            last[node] = follow(node.operation, set().union(*(last[tensor.node] for tensor in node.inputs)))
        return set().union(*(last[tensor.node] for tensor in graph_of(operation).flat_outputs))

    follow(model, set())
    if wanted is None and not hidden:
        raise ValueError(
            f"Model '{model.name}' has no graph of layers in which one Dense or Conv layer feeds another, so "
            "it has no hidden units to handle. Weights can be, with `of='weights'`."
        )
    return [wiring_of(model, layer) for layer in found if wanted is not None or layer in hidden]


def rewired(model: Model, wiring: Wiring, sources: Tensor, shares: Tensor) -> Model:
    """Return a copy in which unit i is the old unit `sources[i]`, with `shares[i]` of its outgoing weights."""
    changed: dict[Any, Any] = {}

    def remade(layer: Any) -> nn.Module:
        if layer is not wiring.layer and layer not in wiring.between and layer not in wiring.readers:
            return copy.deepcopy(layer)
        config = layer.get_config()
        for name in {"kernel_constraint", "bias_constraint"} & config.keys():
            config[name] = registry.serialize(without_hold(getattr(layer, name)))
        if layer is wiring.layer:
            config["units" if "units" in config else "filters"] = len(sources)
        changed[layer] = type(layer).from_config(config).to(layer.device)
        return changed[layer]

    def gathered(values: Tensor, axis: int, factors: Tensor | None = None) -> Tensor:
        by_unit = values.movedim(axis, -1).unflatten(-1, (-1, wiring.units))[..., sources]
        return (by_unit if factors is None else by_unit * factors).flatten(-2).movedim(-1, axis)

    twin = clone_model(model, clone_function=remade, recursive=True)
    for old, new in changed.items():
        is_reader = old in wiring.readers
        for before, after in zip(old.weights, new.weights, strict=True):
            values, mask = before.detach(), alive(before)
            if before.shape != after.shape or (is_reader and before is old.kernel):
                values = gathered(values, -1 - is_reader, shares if is_reader else None)
                mask = gathered(mask, -1 - is_reader)
            after.assign(values)
            if isinstance(before.constraint, Pruned):
                hold(new, before.name, mask)
    # A torch optimizer is tied to the old model's parameters.
    if not isinstance(model.optimizer, TorchOptimizer) and (compiled := model.get_compile_config()):
        twin.compile_from_config(compiled)
    return twin
