"""How a model's layers are connected, and how data is sent through them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kerasish.core import tree
from kerasish.core.owned import step_of
from kerasish.core.tree import Tree
from kerasish.layers.base import forward_pass, masking, modes, symbolic, torch_modules
from kerasish.layers.base.attributes import NoGraphError
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import shapes_of
from kerasish.layers.base.symbolic import Node
from kerasish.models import config, graph_config
from kerasish.models import inputs as declared
from kerasish.models.functional import Graph, is_input
from kerasish.saving.operations import MaskDropping

if TYPE_CHECKING:
    from kerasish.models.model import Model


class Topology:
    """A model's graph, if it has one. A subclass that writes its own `call` has none."""

    # Whether the model was given its layers, in a graph or a stack, and did not make them as attributes.
    lists_layers = False

    def __init__(self) -> None:
        self.endpoints: tuple[Tree, Tree] | None = None
        # Whether the Inputs were declared, and so promise the shape of every batch.
        self.checks_shapes = True
        # For a model that was given a graph: under which key it holds each node's layer, or None for a function.
        self.node_keys: dict[Node, str | None] | None = None

    @functools.cached_property
    def graph(self) -> Graph | None:
        """The calls between the Inputs and the outputs."""
        return None if self.endpoints is None else Graph(*self.endpoints)

    @property
    def has_fixed_inputs(self) -> bool:
        graph = self.graph if self.checks_shapes else None
        return graph is not None and all(None not in tensor.shape[1:] for tensor in graph.flat_inputs)

    def required_graph(self, model: Model) -> Graph:
        if self.graph is None:
            raise NoGraphError(
                f"Model '{model.name}' has no symbolic inputs or outputs. Start it with an Input, or use "
                "`Model(inputs, outputs)`."
            )
        return self.graph

    def counts(self, model: Model) -> tuple[int | None, int | None]:
        """Return how many inputs and outputs the model has, if it knows."""
        if self.graph is None:
            return None, None
        return len(self.graph.flat_inputs), len(self.graph.flat_outputs)

    def hold(self, model: Model, graph: Graph) -> None:
        """Make a graph's layers the model's children."""
        graph.settle_gradients()
        if not all(map(is_input, graph.flat_inputs)):
            graph = graph.from_fresh_inputs()
        layers = [part for part in graph.calls if isinstance(part, nn.Module)]
        require_unique_names(model, layers)
        keys = {layer: str(position) for position, layer in enumerate(layers)}
        weights = [leaf for leaf in graph.constants if isinstance(leaf, nn.Parameter)]
        torch_modules.adopt_owners([*filter(torch_modules.is_plain, layers), *weights])
        for layer, key in keys.items():
            modes.hand_down(model, layer)
            model._modules[key] = layer
        for position, weight in enumerate(weights):
            setattr(model, f"constant_{position}", weight)
        self.connect(model, graph.inputs, graph.outputs)
        self.graph, self.lists_layers = graph, True
        self.node_keys = {node: keys.get(node.operation) for node in graph.nodes}

    def connect(self, model: Model, inputs: Tree, outputs: Tree) -> None:
        """Build the model as what lies between these symbolic tensors."""
        self.endpoints, state = (inputs, outputs), model.kerasish_state
        if not model.kerasish_class.is_builtin and symbolic.holds_symbolic(model.kerasish_arguments):
            vars(model)["kerasish_arguments"] = symbolic.originals(model.kerasish_arguments)
        vars(self).pop("graph", None)
        vars(self).pop("_value_checks", None)
        if step := step_of(model):
            step.checked.clear()
        model.built, model.autocast = True, False
        state.build_shapes = {"input_shape": shapes_of(inputs)}
        # Inputs are cast to the model's type, which must lose nothing that a layer could use.
        tensors = filter(symbolic.is_symbolic, tree.flatten(self.endpoints))
        weights = (weight for layer in model.children() for weight in torch_modules.own_weights(layer))
        has_double_data = any(tensor.dtype == "float64" for tensor in tensors)
        is_double = has_double_data or getattr(next(weights, None), "dtype", None) is torch.float64
        if is_double and not state.was_converted:
            state.placement = state.placement.double()

    def run(self, model: Model, inputs: Tree, mask: Tree) -> Tree:
        """Return the outputs for real inputs."""
        graph = self.graph
        if graph is None:
            raise NotImplementedError(
                f"{type(model).__name__} needs a `call` method, or `inputs` and `outputs`."
            )
        values = self.conformed(model, graph, inputs, mask)
        return unwrapped(graph.run(values, functools.partial(self._apply_node, model)))

    def _apply_node(self, model: Model, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if node.stops_gradient and torch.is_grad_enabled():
            with torch.no_grad():
                return self._apply_node(model, node, args, kwargs)
        key = (self.node_keys or {})[node]
        if isinstance(node.operation, MaskDropping):
            return node.operation(*args, **kwargs)
        if key is None:
            return masking.call_function(node.operation, args, kwargs)
        layer: Any = model._modules[key]  # Not `node.operation`: torch's tools replace children by key.
        if model.training in node.harmless_modes:
            return masking.call_layer(layer, *args, **kwargs)
        outputs, is_harmless = forward_pass.call_on_copies(layer, args, kwargs)
        if is_harmless and not torch.compiler.is_compiling():
            node.harmless_modes.add(model.training)
        return outputs

    def conformed(self, model: Model, graph: Graph, inputs: Tree, mask: Tree = None) -> list[Any]:
        """Return one value for each of the graph's inputs, with its declared shape and type."""
        dtype, row_shape = model.kerasish_state.placement.dtype, graph.float_row_shape
        # The usual case, which needs no work: float32 rows of just the declared shape.
        is_float32 = type(inputs) is torch.Tensor and inputs.dtype is torch.float32 is dtype
        if is_float32 and mask is None and row_shape and inputs.shape[1:] == row_shape:
            return [inputs]
        values = declared.matched(inputs, graph, model.name)
        if mask is not None:
            values = masking.masked(values, declared.matched(mask, graph, model.name))
        for index, tensor in enumerate(graph.flat_inputs):
            # Without a declared Input only the batch axis is checked for, which Dense would not miss.
            if self.checks_shapes or getattr(values[index], "ndim", 0) == 1 < len(tensor.shape):
                values[index] = declared.with_shape_of(tensor, values[index], graph, model.name)
            if not symbolic.is_symbolic(values[index]):
                values[index] = declared.with_dtype_of(tensor, values[index], graph, dtype)
        return values

    @functools.cached_property
    def _value_checks(self) -> list[tuple[int, Callable[[Any], None]]]:
        """For each layer that reads an input directly and checks its values: that input's index, and the check."""
        checks: list[tuple[int, Callable[[Any], None]]] = []
        for index, tensor in enumerate(self.graph.flat_inputs if self.graph else ()):
            if "int" in tensor.dtype:
                checks.append((index, functools.partial(declared.check_fits_dtype, tensor)))
            if self.graph and (lookups := declared.lookups_behind(tensor, self.graph)):
                checks.append((index, functools.partial(declared.check_ids_survive, tensor, lookups)))
            for node in self.graph.nodes if self.graph else ():
                check = getattr(type(node.operation), "check_values", Layer.check_values)
                if node.args and node.args[0] is tensor and check is not Layer.check_values:
                    checks.append((index, node.operation.check_values))
        return checks

    def check_values(self, model: Model, inputs: Tree) -> None:
        if self._value_checks and self.graph is not None:
            values = declared.matched(inputs, self.graph, model.name)
            for index, check in self._value_checks:
                check(values[index])

    def describe(self, model: Model, given: dict[str, Any]) -> dict[str, Any] | None:
        """Describe the layers, unless the constructor makes them. What is described leaves `given`."""
        names = [key for key, value in given.items() if symbolic.holds_symbolic(value)]
        if self.graph is None or not (names or config.passes_arguments_on(model)):
            return None
        described = graph_config.describe(self.graph, model)
        for name in names:
            del given[name]
        return described | ({} if set(names) <= {"inputs", "outputs"} else {"graph_arguments": names})

    def __getstate__(self) -> dict[str, Any]:
        # The graph comes first, so that pickle meets each node after its parents.
        state = {key: value for key, value in vars(self).items() if key != "_value_checks"}
        return {"graph": self.graph} | state


def require_unique_names(model: Model, layers: list[nn.Module]) -> None:
    """Refuse two layers of one name."""
    for name, count in collections.Counter(layer.name for layer in dict.fromkeys(layers)).items():
        if count > 1:
            raise ValueError(
                f"Model '{model.name}' has {count} layers named '{name}'. Give each its own name."
            )


def unwrapped(tensors: Tree) -> Tree:
    """Return the only member of a list, or anything else as it is."""
    return tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
