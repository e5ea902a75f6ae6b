"""Fit the data that a model is given to the Inputs that it declared."""

import warnings
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from kerasish.core import tags, tree
from kerasish.core.tensors import torch_dtype
from kerasish.core.tree import Tree
from kerasish.data.convert import is_instance_of, text_at_fault
from kerasish.data.frames import Columns, FrameTable
from kerasish.layers.base.context import context
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.layers.preprocessing import IntegerLookup
from kerasish.losses.checks import can_read
from kerasish.models.functional import Graph
from kerasish.training.structures import in_order_of, spread

_WIDE_INTEGERS = frozenset({torch.int32, torch.int64, torch.uint32, torch.uint64})


def input_names(graph: Graph) -> list[str]:
    """Return the key of each input in a dict of data: its own key if it has one, else its layer's name."""
    if isinstance(graph.inputs, dict) and len(graph.inputs) == len(graph.flat_inputs):
        return list(graph.inputs)
    return [tensor.name for tensor in graph.flat_inputs]


def matched(data: Tree, graph: Graph, model_name: str) -> list[Any]:
    """Return one value for each of the graph's inputs."""
    if len(graph.flat_inputs) == 1 and not isinstance(data, (dict, list, tuple)):
        return [data]
    if len(tree.flatten(data)) == len(graph.flat_inputs) and _is_nested(graph.inputs):
        what = f"members of the nested inputs of model '{model_name}'"
        return spread(graph.inputs, data, what, shares=False)
    names = input_names(graph)
    if isinstance(data, dict) and data.keys() > set(names):
        unread = [key for key in data if key not in names]
        warnings.warn(f"Model '{model_name}' has no inputs named {unread}, so it ignores them.", stacklevel=1)
        return [data[name] for name in names]
    return in_order_of(names, data, f"inputs of model '{model_name}'", isinstance(graph.inputs, dict))


def has_frames(data: Tree) -> bool:
    """Whether any leaf is a DataFrame."""
    leaves = (leaf for leaf in tree.flatten(data) if not isinstance(leaf, Tensor))
    return any(is_instance_of(leaf, "pandas", "DataFrame") for leaf in leaves)


def in_column_order(data: Tree, columns: Columns, name: str = "x") -> Tree:
    """Replace each DataFrame by an array whose columns are in the order of training, as `predict` does."""
    if is_instance_of(data, "pandas", "DataFrame"):
        return FrameTable(data, name, columns).select(slice(None))
    if not has_frames(data):
        return data
    if isinstance(data, dict):
        return {key: in_column_order(item, columns, f"{name}[{key!r}]") for key, item in data.items()}
    if len(data) == 1 and name in columns:
        return [in_column_order(data[0], columns, name)]
    return [in_column_order(item, columns, f"{name}[{place}]") for place, item in enumerate(data)]


def _is_nested(inputs: Tree) -> bool:
    members = inputs.values() if isinstance(inputs, dict) else tree.as_list(inputs)
    return any(isinstance(member, (dict, list, tuple)) for member in members)


def with_shape_of(declared: KerasTensor, value: Any, graph: Graph, model_name: str) -> Any:
    """Check a value's shape. As in Keras, a last axis of size 1 is added or dropped if that makes it fit."""
    expected, shape = declared.shape, value.shape
    if len(shape) == len(expected) - 1 and expected[-1] == 1:
        value = value[..., None]
    elif len(shape) == len(expected) + 1 and shape[-1] == 1:
        value = value[..., 0]
    if value.ndim == len(expected):
        for size, wanted in zip(value.shape[1:], expected[1:], strict=True):
            if wanted is not None and size is not None and size != wanted:
                break
        else:
            return value
    hint = "Reshape the data, or change the Input."
    if tuple(shape) == expected[1:]:
        hint = "For a single sample, add the batch axis with `x[None]`."
    first_layer = next((n.name for n in graph.nodes if any(t is declared for t in n.inputs)), declared.name)
    raise ValueError(
        f"Model '{model_name}' expects shape {expected} for input '{declared.name}', which goes to layer "
        f"'{first_layer}', but got shape {tuple(shape)}. {hint}"
    )


def with_dtype_of(declared: KerasTensor, value: Any, graph: Graph, float_dtype: torch.dtype) -> Any:
    """Cast a value to an Input's type. Floats follow the model, so that `model.double()` holds."""
    if not isinstance(value, Tensor):
        if declared.dtype != "string" and hasattr(value, "dtype"):
            raise ValueError(
                f"Input '{declared.name}' takes {declared.dtype}, but got text, such as "
                f"{text_at_fault(value) if value.size else 'none'}. Encode it as numbers, or use "
                'Input(dtype="string") and a TextVectorization layer.'
            )
        return value
    if declared.dtype == "string":
        raise ValueError(f"Input '{declared.name}' takes text, but got numbers of type {value.dtype}.")
    dtype = float_dtype if "float" in declared.dtype else torch_dtype(declared.dtype)
    if value.dtype in _WIDE_INTEGERS and "float" in declared.dtype and _takes_ids(declared, graph):
        dtype = torch.int64
    if value.dtype is dtype:
        return value
    if context.block_mode is None and can_read(value):  # `fit` and the like have checked their data.
        check_fits_dtype(declared, value)
    return tags.with_mask(tags.converted(value, value.device, dtype), tags.get_mask(value))


def _takes_ids(declared: KerasTensor, graph: Graph) -> bool:
    """Whether only lookups read an Input, whose default type would round large integers."""
    readers = (node.operation for node in graph.nodes if any(tensor is declared for tensor in node.inputs))
    first = next(readers, None)
    return _is_exact_lookup(first) and all(map(_is_exact_lookup, readers))


def _is_exact_lookup(layer: object) -> TypeGuard[IntegerLookup]:
    return isinstance(layer, IntegerLookup) and layer.keeps_ids_apart


def lookups_behind(declared: KerasTensor, graph: Graph) -> list[IntegerLookup]:
    """Return the lookups of integers that get what has been through a float Input."""
    if "float" not in declared.dtype or _takes_ids(declared, graph):
        return []
    reached, found = {id(declared)}, []
    for node in graph.nodes:
        if not reached.isdisjoint(map(id, node.inputs)):
            parts = node.operation.modules() if isinstance(node.operation, nn.Module) else ()
            found += (lookups := [part for part in parts if _is_exact_lookup(part)])
            reached.update(() if lookups else map(id, tree.flatten(node.outputs)))
    return found


def check_ids_survive(declared: KerasTensor, lookups: list[IntegerLookup], value: Any) -> None:
    """Refuse data that a float Input rounds on its way to a vocabulary of large ids, as before `ops.cast`."""
    for lookup in lookups if isinstance(value, Tensor) and declared.dtype != "float64" else ():
        if lookup.largest_key >= 2**24 and (value.abs() >= 2**24).any():
            raise ValueError(
                f"Input '{declared.name}' is {declared.dtype}, and the ids for layer '{lookup.name}' are too "
                "large for that to keep apart. Give them an Input of their own with dtype='int64'."
            )


def check_fits_dtype(declared: KerasTensor, value: Any) -> None:
    """Refuse numbers that the cast to an integer Input would change."""
    is_cast = "int" in declared.dtype and isinstance(value, Tensor)
    if is_cast and value.dtype is not (dtype := torch_dtype(declared.dtype)):
        changed = value.to(dtype) != value
        if changed.any():
            raise ValueError(
                f"Input '{declared.name}' has dtype {declared.dtype}, which cannot hold the value "
                f"{value[changed][0].item()}. Fix the data, or give the Input another dtype."
            )
        if value.is_floating_point() and (large := value.abs() >= 2 / torch.finfo(value.dtype).eps).any():
            raise ValueError(
                f"Input '{declared.name}' takes integers, but got the float {value[large][0].item()}, which is too "
                "large to be exact. Give the data an integer dtype, in an array or a column of its own."
            )
