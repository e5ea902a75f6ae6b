"""A graph of layers as Keras's config, and back."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kerasish import ops
from kerasish.core import registry, tree
from kerasish.core.owned import is_functional
from kerasish.core.tensors import dtype_name, torch_dtype
from kerasish.core.tree import Tree
from kerasish.layers.base import symbolic
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.symbolic import KerasTensor, Node
from kerasish.layers.input import InputLayer
from kerasish.models.functional import Graph, in_keras_order
from kerasish.saving import operations

GRAPH_KEYS = ("layers", "input_layers", "output_layers")


def input_record(layer: InputLayer, model: Layer) -> dict[str, Any]:
    """Describe an Input. One of floats follows a model that has been converted, as by `double()`."""
    record = registry.serialize(layer)
    if model.kerasish_state.was_converted and "float" in layer.dtype:
        record["config"]["dtype"] = model.dtype
    return record


def describe(graph: Graph, model: Layer) -> dict[str, Any]:
    """Return the `layers`, `input_layers` and `output_layers` of a graph."""
    calls = graph.calls
    taken = {str(part.name) for part in calls if isinstance(part, nn.Module)}
    places: dict[Node | None, tuple[str, int]] = {}
    for part, nodes in calls.items():
        name = nodes[0].name if isinstance(part, nn.Module) else _fresh_name(part.name, taken)
        places.update({node: (name, index) for index, node in enumerate(nodes)})

    def history(tensor: KerasTensor) -> list[Any]:
        assert tensor.node is not None
        outputs = in_keras_order(tensor.node.outputs)
        return [*places[tensor.node], next(i for i, output in enumerate(outputs) if output is tensor)]

    def endpoint(tensor: KerasTensor) -> list[Any]:
        name, call, output = history(tensor)
        return [name, call + _calls_before(getattr(tensor.node, "operation", None)), output]

    records = []
    for part, nodes in calls.items():
        name = places[nodes[0]][0]
        if isinstance(part, InputLayer):
            record, made = input_record(part, model), []
        elif isinstance(part, nn.Module):
            record, made = registry.serialize(part), [(node.args, node.kwargs) for node in nodes]
        else:
            record, call = operations.describe(part.operation, (part.args, part.kwargs), name)
            made = [call]
        record.update(name=name, inbound_nodes=[_node_record(call, history) for call in made])
        for node, written in zip(nodes, record["inbound_nodes"], strict=False):
            written.update({"stops_gradient": True} if node.stops_gradient else {})
        records.append(record)
    endpoints = [tree.map_structure(endpoint, tensors) for tensors in (graph.inputs, graph.outputs)]
    return dict(zip(GRAPH_KEYS, (records, *endpoints), strict=True))


def _fresh_name(stem: str, taken: set[str]) -> str:
    name = stem if stem not in taken else f"{stem}_{len(taken)}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _calls_before(layer: object) -> int:
    """In `output_layers` alone, Keras counts the making of a nested graph as its first call."""
    return int(is_functional(layer))


def _node_record(call: operations.Call, history: Callable[[KerasTensor], list[Any]]) -> dict[str, Any]:
    def argument(value: Any) -> Any:
        if isinstance(value, KerasTensor):
            config = {"shape": value.shape, "dtype": value.dtype, "keras_history": history(value)}
            return {"class_name": "__keras_tensor__", "config": config}
        if isinstance(value, torch.dtype):
            return {"class_name": "__torch_dtype__", "config": dtype_name(value)}
        if isinstance(value, nn.Parameter):
            raise ValueError(
                "The graph uses a weight directly, and a config would turn it into a constant. "
                "Move that calculation into the `call` of a layer that owns the weight."
            )
        return registry.serialize(value)

    args, kwargs = tree.map_structure(argument, call)
    record = {"args": list(args), "kwargs": kwargs}
    # Keras writes `training=False` for every call that left it out, so there it means nothing.
    return record | ({"keeps_training": True} if kwargs.get("training") is False else {})


class _Pending(Exception):
    """A call needs the result of one that has not been made yet."""


class _Reader:
    """Makes the layers of a config, and then calls them."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = {record["name"]: record for record in records}
        if len(self.records) < len(records):
            raise ValueError("The config has two layers of the same name.")
        self.layers = {
            name: registry.deserialize(record)
            for name, record in self.records.items()
            if not operations.is_operation(record)
        }
        self.results: dict[str, list[list[Any]]] = {name: [] for name in self.records}
        for name, layer in self.layers.items():
            if not isinstance(layer, nn.Module):
                raise ValueError(f"The entry '{name}' of the config's `layers` is not a layer.")
            if isinstance(layer, InputLayer):
                self.results[name].append([layer.output])

    def make_calls(self) -> None:
        waiting = {name: collections.deque(record["inbound_nodes"]) for name, record in self.records.items()}
        while waiting := {name: nodes for name, nodes in waiting.items() if nodes}:
            has_advanced = False
            for name, nodes in waiting.items():
                while nodes and self._try_call(name, nodes[0]):
                    nodes.popleft()
                    has_advanced = True
            if not has_advanced:
                raise ValueError(f"The config's graph has a loop or a gap at the layers {list(waiting)[:5]}.")

    def _try_call(self, name: str, node: dict[str, Any]) -> bool:
        try:
            args, kwargs = self._argument([node["args"], node["kwargs"]])
        except _Pending:
            return False
        if kwargs.get("training") is False and not node.get("keeps_training"):
            del kwargs["training"]
        if "mask" in kwargs and all(mask is None for mask in tree.flatten(kwargs["mask"])):
            del kwargs["mask"]
        operation, call = self.layers.get(name), (tuple(args), kwargs)
        if operation is None:
            operation, call = operations.rebuild(self.records[name], call)
        if self.records[name].get("attends_across_rows") and args and all(len(x.shape) == 2 for x in args[0]):
            # Given vectors, Keras's attention takes the batch for one sequence.
            results = symbolic.trace(operation, ([ops.expand_dims(x, 0) for x in args[0]], *args[1:]), kwargs)
            results = tree.map_structure(lambda result: ops.squeeze(result, 0), results)
        else:
            results = symbolic.trace(operation, *call)
        symbolic.stop_gradient_of(results if node.get("stops_gradient") else ())
        self.results[name].append(in_keras_order(results))
        return True

    def _argument(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._argument, value))
        if not isinstance(value, dict):
            return value
        if "class_name" not in value:
            return {key: self._argument(item) for key, item in value.items()}
        if value["class_name"] == "__keras_tensor__":
            return self._tensor(*value["config"]["keras_history"])
        if value["class_name"] == "__torch_dtype__":
            return torch_dtype(value["config"])
        return registry.deserialize(value)

    def _tensor(self, name: str, call: int, output: int) -> KerasTensor:
        if name not in self.results:
            raise ValueError(f"The config's graph refers to the layer {name!r}, which it does not hold.")
        if not 0 <= call < len(self.results[name]):
            raise _Pending
        return self.results[name][call][output]

    def endpoints(self, places: Tree) -> Tree:
        if isinstance(places, dict):
            return {key: self.endpoints(place) for key, place in places.items()}
        if not isinstance(places, (list, tuple)):
            raise ValueError(f"Expected [layer, call, output] in the config, but got {places!r}.")
        if len(places) != 3 or not isinstance(places[0], str):
            return type(places)(map(self.endpoints, places))
        name, call, output = places
        try:
            return self._tensor(name, max(call - _calls_before(self.layers.get(name)), min(call, 0)), output)
        except _Pending:
            raise ValueError(f"The config refers to call {call} of '{name}', which is never made.") from None


def rebuild(config: dict[str, Any]) -> tuple[Tree, Tree]:
    """Make new layers from what `describe` or Keras wrote, and return their symbolic inputs and outputs."""
    reader = _Reader(config["layers"])
    reader.make_calls()
    return reader.endpoints(config["input_layers"]), reader.endpoints(config["output_layers"])
