"""A model like another, with new weights."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from kerasish.core import registry, tree
from kerasish.core.owned import graph_of, is_layer
from kerasish.layers.base import symbolic
from kerasish.models.model import Model
from kerasish.models.sequential import Sequential
from kerasish.saving.keras import mask_rules


def clone_model(
    model: Model,
    input_tensors: tree.Tree = None,
    clone_function: Callable[[Any], nn.Module] | None = None,
    call_function: Callable[..., Any] | None = None,
    recursive: bool = False,
) -> Model:
    """Return an uncompiled model of the same structure, with freshly initialized weights.

    `clone_function(layer)` makes each new layer, and `call_function(layer, *args, **kwargs)` connects it.
    With `recursive`, they apply inside nested models too. `input_tensors` replaces the Inputs.
    """
    clones: dict[nn.Module, nn.Module] = {}
    shared: dict[int, Any] = {}

    def clone_layer(layer: nn.Module, function: Callable[[Any], nn.Module] | None) -> nn.Module:
        if layer not in clones:
            if isinstance(layer, Model) and _has_structure(layer) and (recursive or function is None):
                clones[layer] = clone_graph(layer, None, function, call_function if recursive else None)
            else:
                clones[layer] = function(layer) if function else _fresh_but_tied(layer, shared)
                if type(clones[layer]) is type(layer):
                    _copy_all_mask_rules(layer, clones[layer])
        return clones[layer]

    def clone_graph(source: Model, inputs: tree.Tree, function: Any, connect: Any) -> Model:
        kind: Any = type(source) if registry.is_builtin(type(source).__init__) else None
        graph = graph_of(source)
        if isinstance(source, Sequential) and connect is None:
            layers: list[Any] = [clone_layer(layer, function) for layer in source.layers]
            if inputs is None and graph is not None and source.kerasish_topology.checks_shapes:
                inputs = graph.from_fresh_inputs().inputs
            declared = [] if inputs is None else tree.flatten(inputs)
            twin = (kind or Sequential)([*declared, *layers], name=source.name)
            if graph is not None:
                twin.build(source.input_shape)
        elif graph is not None:

            def apply(node: symbolic.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tree.Tree:
                is_module = isinstance(node.operation, nn.Module)
                operation = clone_layer(node.operation, function) if is_module else node.operation
                if is_module and connect is not None:
                    return connect(operation, *args, **kwargs)
                return symbolic.trace(operation, args, kwargs)

            inputs = graph.from_fresh_inputs().inputs if inputs is None else inputs
            kind = Model if kind is None or isinstance(source, Sequential) else kind
            outputs = graph.rebuild(tree.flatten(symbolic.handed_out(inputs)), apply)
            twin = kind(inputs, outputs, name=source.name)
        else:
            raise ValueError(
                f"Model '{source.name}' has no graph, so it can only be cloned without further arguments."
            )
        twin.kerasish_state.trainable = source.trainable
        _copy_mask_rules(source, twin)
        return twin

    if not (_has_structure(model) or clone_function or call_function) and input_tensors is None:
        return _fresh(model)
    return clone_graph(model, input_tensors, clone_function, call_function)


def _has_structure(model: Model) -> bool:
    return isinstance(model, Sequential) or graph_of(model) is not None


def _fresh_but_tied(layer: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """What torch modules have in common, their clones have in common too."""
    parts = registry.parts_of(layer)
    keys = {path: id(part) for path, part in parts.items() if not is_layer(parts[path.rpartition(".")[0]])}
    return registry.tied(_fresh(layer), keys, shared)


def _fresh(layer: Any) -> Any:
    if not is_layer(layer):
        return _redrawn(copy.deepcopy(layer))
    with registry.session("read") as read:
        start = len(read.objects)
        twin = type(layer).from_config(layer.get_config())
        for made, _ in read.objects[start:]:  # A config hands torch modules on as copies.
            if isinstance(made, nn.Module) and not is_layer(made):
                _redrawn(made)
    _copy_all_mask_rules(layer, twin)
    return twin


def _copy_all_mask_rules(layer: nn.Module, twin: nn.Module) -> None:
    parts = dict(twin.named_modules())
    for path, part in reversed([*layer.named_modules()]):  # A graph looks at its layers' rules.
        if path in parts:
            _copy_mask_rules(part, parts[path])


def _copy_mask_rules(layer: nn.Module, twin: nn.Module) -> None:
    if rules := getattr(layer, "mask_rules", ()):
        vars(twin)["mask_rules"] = rules
        mask_rules.spread_rules(twin)


def _redrawn(module: Any) -> Any:
    """Give a copy of a torch module new weights."""
    for key, child in module.named_children():
        if is_layer(child):
            twin = module._modules[key] = _fresh(child)
            twin.build_from_config(child.get_build_config())
        else:
            _redrawn(child)
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()
    elif any(weight is not None and weight.requires_grad for weight in module._parameters.values()):
        raise ValueError(
            f"{type(module).__name__} has no `reset_parameters` method, so its clone cannot get new weights. "
            "Give it one, or use `copy.deepcopy(model)` for a copy with the same weights."
        )
    return module
