"""Model: a layer that can be trained, and that may be defined by a graph of other layers."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from kerasish import processes
from kerasish.core import tree
from kerasish.core.names import suggestion
from kerasish.core.registry import is_builtin, register
from kerasish.core.tree import Tree
from kerasish.layers.base import calling, direct_calls, symbolic, torch_modules
from kerasish.layers.base.attributes import NoGraphError, replaceable
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.symbolic import KerasTensor, Node
from kerasish.models import inputs as declared
from kerasish.models import summary
from kerasish.models.functional import Graph, is_input
from kerasish.models.persistence import Persistence
from kerasish.saving.operations import MaskDropping
from kerasish.training.columns import known_columns


class Model(Persistence):
    """Layers with `compile`, `fit`, `evaluate` and `predict`.

    Either pass the symbolic `inputs` and `outputs` of a graph, or subclass it and write `call`.

    >>> from kerasish.layers import Dense, Input
    >>> inputs = Input((3,))
    >>> Model(inputs, Dense(2)(inputs)).count_params()
    8
    """

    not_in_config = (*Layer.not_in_config, "inputs", "outputs")
    _knows_output_shape = False
    _hands_down_arguments = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind: Any = Functional if cls is Model and (args or "inputs" in kwargs) else cls
        return super().__new__(kind, *args, **kwargs)

    def __init__(self, inputs: Tree = None, outputs: Tree = None, **kwargs: Any) -> None:
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        self._endpoints: tuple[Tree, Tree] | None = None
        self._checks_shapes = True
        if inputs is not None or outputs is not None:
            self._hold_graph(Graph(inputs, outputs))
        if not trainable:
            self.trainable = False

    def _hold_graph(self, graph: Graph) -> None:
        if not all(map(is_input, graph.flat_inputs)):
            graph = graph.from_fresh_inputs()
        layers = [node.operation for node in graph.operations if isinstance(node.operation, nn.Module)]
        self._require_unique_names(layers)
        keys = {layer: str(position) for position, layer in enumerate(layers)}
        with direct_calls.scope.having("mode", self.training):
            self._modules.update({key: layer.train(self.training) for layer, key in keys.items()})
        constants = (leaf for node in graph.nodes for leaf in tree.flatten((node.args, node.kwargs)))
        for position, weight in enumerate(leaf for leaf in constants if isinstance(leaf, nn.Parameter)):
            setattr(self, f"constant_{position}", weight)
        self._set_endpoints(graph.inputs, graph.outputs)
        vars(self)["_graph"] = graph
        self._node_keys = {node: keys.get(node.operation) for node in graph.nodes}

    def _require_unique_names(self, layers: list[nn.Module]) -> None:
        for name, count in collections.Counter(layer.name for layer in dict.fromkeys(layers)).items():
            if count > 1:
                raise ValueError(
                    f"Model '{self.name}' has {count} layers named '{name}'. Give each its own name."
                )

    def _set_endpoints(self, inputs: Tree, outputs: Tree) -> None:
        self._endpoints = inputs, outputs
        vars(self).pop("_graph", None)
        vars(self).pop("_value_checks", None)
        if self._compiled is not None:
            self._compiled.checked.clear()
        self.built, self.autocast = True, False
        self._build_shapes = {"input_shape": calling.shapes_of(inputs)}
        # Inputs are cast to the model's type, which must lose nothing that a layer could use.
        tensors = filter(symbolic.is_symbolic, tree.flatten(self._endpoints))
        weights = (weight for layer in self.children() for weight in torch_modules.own_weights(layer))
        if not self._converted and (
            any(tensor.dtype == "float64" for tensor in tensors)
            or any(weight.dtype is torch.float64 for weight in itertools.islice(weights, 1))
        ):
            self._placement = self._placement.double()

    @functools.cached_property
    def _graph(self) -> Graph | None:
        """The calls between the Inputs and the outputs. None for a subclass that has no Inputs."""
        return None if self._endpoints is None else Graph(*self._endpoints)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_one_tensor = args and isinstance(args[0], Tensor)
        if not is_one_tensor and declared.has_frames((args, kwargs)) and (columns := known_columns(self)):
            if args:
                args = declared.in_column_order(args[0], columns), *args[1:]
            elif (first := next(iter(self._call_signature.names), None)) in kwargs:
                kwargs[first] = declared.in_column_order(kwargs[first], columns)
        if self.built:
            return super().__call__(*args, **kwargs)
        with direct_calls.scope.having("builds", True):
            return super().__call__(*args, **kwargs)

    def call(self, inputs: Tree, training: bool | None = None, mask: Tree = None) -> Tree:
        """Run the layers. A subclass defines its own computation here."""
        if training is None or bool(training) == self.training:
            return self._run_layers(inputs, mask)
        with self.in_mode(bool(training)):  # Asked for through `super().call`.
            return self._run_layers(inputs, mask)

    def _run_layers(self, inputs: Tree, mask: Tree) -> Tree:
        graph = self._graph
        if graph is None:
            raise NotImplementedError(
                f"{type(self).__name__} needs a `call` method, or `inputs` and `outputs`."
            )
        return _unwrapped(graph.run(self._conformed(graph, inputs, mask), self._apply_node))

    def _apply_node(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        key = self._node_keys[node]
        if isinstance(node.operation, MaskDropping):
            return node.operation(*args, **kwargs)
        if key is None:
            return calling.call_function(node.operation, args, kwargs)
        layer: Any = self._modules[key]  # Not `node.operation`: torch's tools replace children by key.
        if self.training in node.harmless_modes:
            return calling.call_layer(layer, *args, **kwargs)
        outputs, is_harmless = calling.call_on_copies(layer, args, kwargs)
        if is_harmless and not torch.compiler.is_compiling():
            node.harmless_modes.add(self.training)
        return outputs

    def _conformed(self, graph: Graph, inputs: Tree, mask: Tree = None) -> list[Any]:
        values = declared.matched(inputs, graph, self.name)
        if mask is not None:
            values = calling.masked(values, declared.matched(mask, graph, self.name))
        for index, tensor in enumerate(graph.flat_inputs):
            # Without a declared Input only the batch axis is checked for, which Dense would not miss.
            if self._checks_shapes or getattr(values[index], "ndim", 0) == 1 < len(tensor._shape):
                values[index] = declared.with_shape_of(tensor, values[index], graph, self.name)
            if not symbolic.is_symbolic(values[index]):
                values[index] = declared.with_dtype_of(tensor, values[index], graph, self._placement.dtype)
        return values

    def _own_narrow(self) -> None:
        """A model rounds nothing itself: its layers do."""

    def _as_input(self, value: Any) -> Any:
        value = super()._as_input(value)
        # Bytes are pixels, on which a subclass's arithmetic would wrap around. Wider integers may be ids.
        is_bytes = isinstance(value, Tensor) and value.dtype is torch.uint8
        return value.to(self.torch_dtype) if is_bytes and self.autocast else value

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not self.built:
            self.build_for(args, kwargs)
        if (
            self._graph is None
            or not is_builtin(type(self).forward)
            or len(args) > 1
            or kwargs.get("mask") is not None
        ):
            return super().symbolic_outputs(args, kwargs)
        values = self._conformed(self._graph, args[0])
        specs = [declared.as_declared(*pair) for pair in zip(self._graph.flat_inputs, values, strict=True)]
        return self._graph.run(specs, lambda node, *call: symbolic.infer(node.operation, *call))

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        if self._graph is None:
            return super().compute_output_shape(input_shape)
        return calling.shapes_of(self.symbolic_outputs((symbolic.specs_for(input_shape, self.dtype),), {}))

    @functools.cached_property
    def _value_checks(self) -> list[tuple[int, Callable[[Any], None]]]:
        """For each layer that reads an input directly and checks its values: that input's index, and the check."""
        checks: list[tuple[int, Callable[[Any], None]]] = []
        for index, tensor in enumerate(self._graph.flat_inputs if self._graph else ()):
            if "int" in tensor.dtype:
                checks.append((index, functools.partial(declared.check_fits_dtype, tensor)))
            if self._graph and (lookups := declared.lookups_behind(tensor, self._graph)):
                checks.append((index, functools.partial(declared.check_ids_survive, tensor, lookups)))
            for node in self._graph.nodes if self._graph else ():
                check = getattr(type(node.operation), "check_values", Layer.check_values)
                if node.args and node.args[0] is tensor and check is not Layer.check_values:
                    checks.append((index, node.operation.check_values))
        return checks

    def check_values(self, inputs: Tree) -> None:
        if self._value_checks and self._graph is not None:
            values = declared.matched(inputs, self._graph, self.name)
            for index, check in self._value_checks:
                check(values[index])

    @property
    def rows_are_independent(self) -> bool:  # type: ignore[override]
        """False if the graph asks for batch statistics, or has a function that may mix rows."""
        return self._graph is None or not any(
            node.kwargs.get("training")
            or not (isinstance(node.operation, nn.Module) or calling.is_elementwise(node.operation))
            for node in self._graph.nodes
        )

    @property
    def has_fixed_inputs(self) -> bool:
        graph = self._graph if self._checks_shapes else None
        return graph is not None and all(None not in tensor._shape[1:] for tensor in graph.flat_inputs)

    @property
    def layers(self) -> list[nn.Module]:
        """The model's layers. A graph's include its InputLayers."""
        self._refresh()
        layers = list(dict.fromkeys(torch_modules.layers_in(self)))
        for layer in layers:
            if not isinstance(layer, Layer):  # Those in torch's lists and dicts have no name yet.
                torch_modules.adopt(layer)
        return layers

    def get_layer(self, name: str | None = None, index: int | None = None) -> nn.Module:
        """Return the layer with this name, or at this position of `layers`."""
        layers = self.layers
        if (name is None) == (index is None):
            raise ValueError("`get_layer` takes either a name or an index.")
        if index is not None:
            if not -len(layers) <= index < len(layers):
                raise ValueError(
                    f"Model '{self.name}' has {len(layers)} layers, so there is none at index {index}."
                )
            return layers[index]
        by_name = {str(layer.name): layer for layer in layers if hasattr(layer, "name")}
        if name not in by_name:
            raise ValueError(f"Model '{self.name}' has no layer named {name!r}. {suggestion(name, by_name)}")
        return by_name[str(name)]

    def _required_graph(self) -> Graph:
        if self._graph is None:
            raise NoGraphError(
                f"Model '{self.name}' has no symbolic inputs or outputs. Start it with an Input, or use "
                "`Model(inputs, outputs)`."
            )
        return self._graph

    @replaceable
    def inputs(self) -> list[KerasTensor]:
        """The symbolic inputs, as a flat list."""
        return list(self._required_graph().flat_inputs)

    @replaceable
    def outputs(self) -> list[KerasTensor]:
        """The symbolic outputs, as a flat list."""
        return list(self._required_graph().flat_outputs)

    @replaceable
    def input(self) -> Tree:
        """The symbolic inputs, as they were declared."""
        return super().input if self._graph is None else _unwrapped(self._graph.inputs)

    @replaceable
    def output(self) -> Tree:
        """The symbolic outputs, as they were declared."""
        return super().output if self._graph is None else _unwrapped(self._graph.outputs)

    @replaceable
    def input_shape(self) -> Tree:
        return calling.shapes_of(self.input)

    @replaceable
    def output_shape(self) -> Tree:
        return calling.shapes_of(self.output)

    @replaceable
    def output_names(self) -> list[str] | None:
        """The names of the layers that make the outputs, numbered where one layer makes several."""
        if self._graph is None:
            return None
        uses: collections.Counter[str] = collections.Counter()
        names = []
        for tensor in self._graph.flat_outputs:
            names.append(f"{tensor.name}_{uses[tensor.name]}" if uses[tensor.name] else tensor.name)
            uses[tensor.name] += 1
        return names

    def _counts(self) -> tuple[int | None, int | None]:
        if self._graph is None:
            return None, None
        return len(self._graph.flat_inputs), len(self._graph.flat_outputs)

    def summary(
        self,
        line_length: int | None = None,
        print_fn: Callable[[str], object] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
    ) -> None:
        """Print a table of the layers, their output shapes and their numbers of weights."""
        for line in summary.lines(self, line_length, expand_nested, show_trainable):
            (print_fn or processes.say)(line)

    def _may_hold_layers(self, attribute: str) -> bool:
        return attribute not in ("_endpoints", "_stages", "_node_keys") and super()._may_hold_layers(
            attribute
        )

    def __getstate__(self) -> dict[str, Any]:
        # The layers and then the graph come first, so that pickle meets each node after its parents.
        state = {"_modules": self._modules, "_graph": self._graph} | super().__getstate__()
        state.pop("_value_checks", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._graph is not None:
            for node in (*(tensor.node for tensor in self._graph.flat_inputs), *self._graph.nodes):
                getattr(getattr(node, "operation", None), "_nodes", []).append(node)


@register("models")
class Functional(Model):
    """What `Model(inputs, outputs)` returns."""

    keras_module = "keras.src.models.functional"


def _unwrapped(tensors: Tree) -> Tree:
    return tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
