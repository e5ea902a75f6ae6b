"""The nodes between some symbolic inputs and outputs, in an order in which they can run."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kerasish.core import tree
from kerasish.core.tree import Tree
from kerasish.layers.base.symbolic import KerasTensor, Node, is_symbolic, originals, stop_gradient_of
from kerasish.layers.input import Input, InputLayer

Apply = Callable[[Node, tuple[Any, ...], dict[str, Any]], Tree]


class Graph:
    """`nodes` run from first to last. `calls` holds the inputs' nodes too, in Keras's order."""

    def __init__(self, inputs: Tree, outputs: Tree) -> None:
        # First, so that pickle meets each node after its parents and never recurses deeply.
        self.nodes: list[Node] = []
        self.inputs, self.outputs = originals((inputs, outputs))
        self.flat_inputs: list[KerasTensor] = tree.flatten(self.inputs)
        self.flat_outputs: list[KerasTensor] = tree.flatten(self.outputs)
        for role, tensors in (("inputs", self.flat_inputs), ("outputs", self.flat_outputs)):
            if not tensors or not all(map(is_symbolic, tensors)):
                raise ValueError(
                    f"A model's {role} must be symbolic tensors that stem from `Input`, but got "
                    f"{[type(tensor).__name__ for tensor in tensors]}."
                )
        if len(set(map(id, self.flat_inputs))) < len(self.flat_inputs):
            raise ValueError(f"A model's inputs must all be different tensors, but got {self.flat_inputs}.")
        # The shape of a row, if the only input is float32 and has fixed sizes.
        first, *others = self.flat_inputs
        is_plain = not others and first.dtype == "float32" and None not in first.shape[1:]
        self.float_row_shape = first.shape[1:] if is_plain else None
        self._visits = self._collect_nodes()
        self.plan()

    def _collect_nodes(self) -> list[Node]:
        """Fill `nodes`, parents first, and return every node in the order of a walk from the outputs."""
        sources = {id(tensor) for tensor in self.flat_inputs}
        visits: dict[Node, None] = {}
        walked: set[Node] = set()
        stack: list[KerasTensor | Node] = [*reversed(in_keras_order(self.outputs))]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                self.nodes.append(item)
                continue
            node = item.node
            if node is None:
                raise ValueError(f"{item} is not part of any graph. Start from an `Input`.")
            visits[node] = None
            if id(item) not in sources and node not in walked:
                if isinstance(node.operation, InputLayer):
                    raise ValueError(
                        f"The outputs depend on the Input '{node.name}', which is not among the model's inputs. "
                        "A layer's or nested model's `output` belongs to the first graph that it was used in."
                    )
                walked.add(node)
                stack += [node, *filter(is_symbolic, reversed(in_keras_order((node.args, node.kwargs))))]
        # An input that no output reads is still the model's, as when one branch of a larger model is cut out.
        unread = [tensor.node for tensor in self.flat_inputs if tensor.node and tensor.node not in visits]
        return list(dict.fromkeys([*unread, *visits]))

    @property
    def constants(self) -> list[Any]:
        """The arguments of the calls that are not symbolic."""
        leaves = tree.flatten([(node.args, node.kwargs) for node in self.nodes])
        return [leaf for leaf in leaves if not is_symbolic(leaf)]

    def plan(self) -> None:
        """Order the calls, number the tensors, and note when each is last read so that its memory can go."""
        nodes = self.nodes
        if any(map(_needs_keras_order, nodes)):
            depths, own = self._depths()[0], set(nodes)
            nodes = sorted((node for node in depths if node in own), key=lambda node: -depths[node])
        slots = {id(tensor): index for index, tensor in enumerate(self.flat_inputs)}
        slot_count = len(slots)
        self._steps = []
        for node in nodes:
            reads = [slots[id(tensor)] for tensor in node.inputs]
            for slot, output in enumerate(outputs := tree.flatten(node.outputs), slot_count):
                slots.setdefault(id(output), slot)
            slot_count += len(outputs)
            is_simple = len(node.args) == 1 and not node.kwargs and is_symbolic(node.args[0])
            self._steps.append((node, is_simple, reads, len(outputs), list[int]()))
        self._output_slots = [slots[id(tensor)] for tensor in self.flat_outputs]
        last_reader = {slot: frees for _, _, reads, _, frees in self._steps for slot in reads}
        for slot in last_reader.keys() - set(self._output_slots):
            last_reader[slot].append(slot)

    def run(self, inputs: list[Any], apply: Apply) -> Tree:
        """Send one value for each input through the graph, with `apply` making each call."""
        values = list(inputs)
        for node, is_simple, reads, count, frees in self._steps:
            call = ((values[reads[0]],), {}) if is_simple else node.arguments([values[i] for i in reads])
            for slot in frees:
                values[slot] = None
            results = tree.flatten(apply(node, *call))
            if len(results) != count:
                raise ValueError(
                    f"Layer '{node.name}' had {count} outputs when it was built, but returned {len(results)}."
                )
            values += results
        return tree.pack_as(self.outputs, [values[slot] for slot in self._output_slots])

    def rebuild(self, inputs: list[Any], apply: Apply) -> Tree:
        """Like `run`, for an `apply` that adds new calls to a graph. Those stop gradients where ours do."""

        def apply_alike(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
            outputs = apply(node, args, kwargs)
            stop_gradient_of(outputs if node.stops_gradient else ())
            return outputs

        return self.run(inputs, apply_alike)

    def settle_gradients(self) -> None:
        """`no_grad` around some calls holds for good. Around the making of a model, or of all of it, it does not."""
        sources = [tensor.node for tensor in self.flat_inputs if tensor.node]
        is_all_without = all(node.made_without_grad for node in (*sources, *self.nodes))
        holds = torch.is_grad_enabled() and not is_all_without
        for node in self.nodes:
            node.stops_gradient |= holds and node.made_without_grad
            node.made_without_grad = False

    @torch.enable_grad()
    def from_fresh_inputs(self) -> "Graph":
        """Return a copy with the same calls that starts at new Inputs."""
        inputs = [
            Input(batch_shape=old.shape, dtype=old.dtype, name=old.name if is_input(old) else None)
            for old in self.flat_inputs
        ]
        return Graph(tree.pack_as(self.inputs, inputs), self.rebuild(inputs, Node.repeat))

    def _depths(self) -> tuple[dict[Node | None, int], dict[Any, int]]:
        """How far each node, and each layer or function's node, lies from the outputs, as Keras counts it."""
        node_depths: dict[Node | None, int] = collections.defaultdict(int)
        depths: dict[Any, int] = collections.defaultdict(int)
        for node in [*reversed(self.nodes), *(tensor.node for tensor in self.flat_inputs if tensor.node)]:
            key = _layer_or_node(node)
            depth = node_depths[node] = depths[key] = max(node_depths[node], depths[key])
            for tensor in node.inputs:
                node_depths[tensor.node] = max(node_depths[tensor.node], depth + 1)
        return node_depths, depths

    @property
    def calls(self) -> dict[Any, list[Node]]:
        """The nodes of each layer, and each function's node under itself: deepest first, then by first visit.

        Keras names the weights in its files by this order.
        """
        depths, calls = self._depths()[1], collections.defaultdict(list)
        for node in dict.fromkeys([*self.nodes, *self._visits]):
            calls[_layer_or_node(node)].append(node)
        parts = sorted(dict.fromkeys(map(_layer_or_node, self._visits)), key=lambda part: -depths[part])
        return {part: calls[part] for part in parts}


def _layer_or_node(node: Node) -> Any:
    """Return what stands for a call in a list of layers: its layer, or for a function the node itself."""
    return node.operation if isinstance(node.operation, nn.Module) else node


def _needs_keras_order(node: Node) -> bool:
    """A layer that takes its inputs' masks away changes what the layers that run after it see."""
    parts = node.operation.modules() if isinstance(node.operation, nn.Module) else ()
    return any("keras_order" in vars(part).get("mask_rules", ()) for part in parts)


def is_input(tensor: KerasTensor) -> bool:
    """Whether a tensor comes straight from `Input`."""
    return tensor.node is not None and isinstance(tensor.node.operation, InputLayer)


def in_keras_order(value: Tree) -> list[Any]:
    """Return the leaves of `value`, with dicts read in the order of their keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in in_keras_order(item)]
    return [value]
