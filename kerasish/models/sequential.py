"""A model that is a plain stack of layers."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import nn

from kerasish.core import registry, tree
from kerasish.core.owned import graph_of, state_of, topology_of
from kerasish.core.registry import is_builtin, register
from kerasish.core.tree import Tree
from kerasish.layers import Identity, Lambda
from kerasish.layers.attention import BaseAttention
from kerasish.layers.base import masking, symbolic, tracking
from kerasish.layers.base.shapes import map_shapes, shapes_of, without_batch
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.layers.input import Input, InputLayer
from kerasish.layers.merging import Merge
from kerasish.models import graph_config
from kerasish.models.config import model_holding, passes_arguments_on
from kerasish.models.functional import Graph, is_input
from kerasish.models.model import Model
from kerasish.models.topology import Topology, require_unique_names
from kerasish.saving.keras import mask_rules

_MAY_TAKE_SEVERAL = (BaseAttention, Identity, Lambda, Merge, Model)


@register("models")
class Sequential(Model):
    """Layers, or any torch modules, each fed by the one before.

    It is built as layers are added if the first is an `Input` or has `input_shape` or `input_dim`, and
    otherwise when it first sees data.

    >>> from kerasish.layers import Activation, Dense
    >>> model = Sequential([Dense(32, input_dim=784), Activation("sigmoid"), Dense(10)])
    >>> model.count_params()
    25450
    """

    keras_module = "keras"
    kerasish_topology: "Stack"

    def __init__(
        self,
        layers: Iterable[Any] | None = None,
        trainable: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.kerasish_topology = Stack()
        if isinstance(layers, nn.Module) and not isinstance(layers, Iterable):
            raise TypeError("Sequential takes its layers as one list: `Sequential([first, second])`.")
        for layer in layers or ():
            self.add(layer)
        if not trainable:
            self.trainable = False

    @property
    def layers(self) -> list[nn.Module]:
        """The layers in order, without the Input."""
        modules: dict[str, Any] = self._modules
        return [modules[str(position)] for position in range(self.kerasish_topology.length)]

    @torch.enable_grad()  # Also for a graph that is cut out of the stack later.
    def add(self, layer: nn.Module | KerasTensor) -> None:
        """Put a layer on top of the stack. If it does not fit, the model stays as it was."""
        stack = self.kerasish_topology
        if isinstance(layer, InputLayer):
            layer = layer.output
        if isinstance(layer, KerasTensor) and is_input(layer):
            if stack.length or stack.stages:
                raise ValueError(f"An Input must come first in Sequential '{self.name}', and only once.")
            return stack.set_stages(self, [layer])
        if not isinstance(layer, nn.Module):
            hint = f" Did you mean `{layer.__name__}()`?" if isinstance(layer, type) else ""
            raise TypeError(f"Sequential takes layers and torch modules, but got {layer!r}.{hint}")
        tracking.adopt(self, layer)
        require_unique_names(self, [*self.layers, layer])
        if stages := stack.stages or ([] if stack.length else _declared_input(layer)):
            stack.set_stages(self, [*stages, symbolic.trace(layer, (stages[-1],), {})])
        self._modules[str(stack.length)] = layer
        stack.length += 1
        mask_rules.spread_rules(self)

    def pop(self) -> nn.Module:
        """Remove the last layer and return it."""
        stack = self.kerasish_topology
        if not stack.length:
            raise IndexError(f"Sequential '{self.name}' has no layer to remove.")
        layer = self.layers[-1]
        stack.length -= 1
        del self._modules[str(stack.length)]
        if stack.stages:
            stack.set_stages(self, stack.stages[:-1])
        return layer

    @torch.enable_grad()
    def build(self, input_shape: Tree = None) -> None:
        """Make every layer's weights for inputs of this shape, which includes the batch axis."""
        stack = self.kerasish_topology
        if stack.stages:
            return
        if input_shape is None or not stack.length:
            raise ValueError(
                f"Sequential '{self.name}' needs layers and an input shape before it can be built."
            )
        dtype = _input_dtype(self.layers[0]) or self.dtype
        inputs = map_shapes(lambda shape: Input(batch_shape=shape, dtype=dtype), input_shape)
        stages = symbolic.originals([inputs])
        for tensor, rank in zip(tree.flatten(stages), stack.mask_ranks, strict=False):
            tensor.mask_rank = rank
        for layer in self.layers:
            stages.append(symbolic.trace(layer, (stages[-1],), {}))
        # Only a declared Input promises that every batch has this shape.
        stack.checks_shapes = False
        stack.set_stages(self, stages)

    def build_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kerasish_topology.mask_ranks = tuple(map(masking.mask_rank, tree.flatten(args[0])))
        self.build(without_batch(shapes_of(args[0])))

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        if "layers" not in config:
            return super().from_config(config, custom_objects)
        with registry.custom_object_scope(custom_objects), registry.session("read"):
            config = dict(config)
            shape = config.pop("build_input_shape", None)
            model = model_holding(cls, {"layers": registry.deserialize(config.pop("layers"))}, config)
            if shape is not None and not model.built:
                model.build(map_shapes(tuple, shape))
            return model


class Stack(Topology):
    """The topology of a Sequential, which grows a layer at a time."""

    lists_layers = True

    def __init__(self) -> None:
        super().__init__()
        self.length = 0
        self.mask_ranks: tuple[int | None, ...] = ()  # Of the data that it is built for.
        self.entrance: Graph | None = None
        # The symbolic input, then each layer's output, once the shape is known.
        self.stages: list[Tree] = []

    def set_stages(self, model: Model, stages: list[Tree]) -> None:
        self.stages = stages = symbolic.originals(stages)
        # All that a call needs of the graph. The whole is made on demand, which torch.compile cannot follow.
        self.entrance = Graph(stages[0], list(filter(symbolic.is_symbolic, tree.flatten(stages[:2]))))
        self.connect(model, stages[0], stages[-1])

    def counts(self, model: Model) -> tuple[int | None, int | None]:
        first = model.layers[0] if self.length and not self.stages else None
        takes_one = first is not None and is_builtin(first) and not isinstance(first, _MAY_TAKE_SEVERAL)
        return (1, None) if takes_one else super().counts(model)

    def run(self, model: Model, inputs: Tree, mask: Tree) -> Tree:
        if (graph := self.entrance) is not None:
            values = self.conformed(model, graph, inputs, mask)
            is_single = isinstance(graph.inputs, KerasTensor)
            inputs = values[0] if is_single else tree.pack_as(graph.inputs, values)
        for layer in model.layers:
            inputs = masking.call_layer(layer, inputs)
        return inputs

    def describe(self, model: Model, given: dict[str, Any]) -> dict[str, Any] | None:
        if given.pop("layers", None) is None and not passes_arguments_on(model):
            return None
        config = {"dtype": model.dtype_policy.name, "layers": registry.serialize(model.layers)}
        if self.stages and self.checks_shapes:
            config["layers"].insert(0, graph_config.input_record(self.stages[0].node.operation, model))
        elif self.stages:
            config["build_input_shape"] = model.input_shape
        return config


def _declared_input(layer: nn.Module) -> list[KerasTensor]:
    """The Input that a first layer implies, in a list, or an empty list."""
    if (graph := graph_of(layer)) and topology_of(layer).checks_shapes and len(graph.flat_inputs) == 1:
        return [Input(batch_shape=graph.flat_inputs[0].shape, dtype=graph.flat_inputs[0].dtype)]
    shape = (state := state_of(layer)) and state.declared_shape
    return [] if shape is None else [Input(shape, dtype=_input_dtype(layer))]


def _input_dtype(layer: nn.Module) -> str | None:
    """The type that a first layer reads, taken from the first of its parts that computes anything."""
    for module in layer.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            return "int64"
        if getattr(module, "input_dtype", None) is not None:
            return str(module.input_dtype)
        if not any(module.children()):
            return getattr(module, "dtype", None) if getattr(module, "dtype", None) == "float64" else None
    return None
