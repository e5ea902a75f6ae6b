"""Symbolic tensors, which record what is done to them as the nodes of a graph."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kerasish import config, ops
from kerasish.core import torch_private, tree
from kerasish.core.owned import state_of
from kerasish.core.tensors import dtype_name, torch_dtype
from kerasish.core.tree import Tree
from kerasish.layers.base import shape_inference, torch_modules
from kerasish.layers.base.masking import call_function
from kerasish.layers.base.shapes import map_shapes
from kerasish.layers.base.spec import Spec

# The sizes that a torch module sees in place of None when it is handed a symbolic tensor.
_STAND_INS = shape_inference.BATCHES[0], shape_inference.LENGTHS[0][0]


class KerasTensor(Spec):
    """A tensor's place in a graph. Layers, torch modules, `ops`, torch functions and operators accept it."""

    __array_ufunc__ = None  # Makes `array + tensor` reach `__radd__`.

    def __init__(self, spec: Spec, node: "Node | None" = None, index: int = 0) -> None:
        super().__init__(spec._shape, spec._dtype, spec.mask_rank)
        self.node, self.index = node, index

    @property
    def shape(self) -> Any:
        """The sizes, with None for those that the data decides."""
        return self._shape if _enclosing_module_call() is None else torch.Size(self.sized(*_STAND_INS))

    @property
    def dtype(self) -> Any:
        """The name of the type."""
        return self._dtype if _enclosing_module_call() is None else torch_dtype(self._dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def name(self) -> str:
        """The name of the layer or function that made it."""
        return "unknown" if self.node is None else self.node.name

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return trace(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(Tensor, name, None)
        if callable(member) and name not in ("numpy", "item", "tolist"):
            return lambda *args, **kwargs: trace(member, (self, *args), kwargs)
        if member is not None and _enclosing_module_call() is not None:
            return trace(getattr, (self, name), {})
        raise AttributeError(f"A symbolic tensor has no `{name}`. Use it inside a layer's `call`.")

    def __getitem__(self, key: object) -> "KerasTensor":
        return trace(ops.get_item, (self, key), {})

    def __neg__(self) -> "KerasTensor":
        return trace(ops.negative, (self,), {})

    def __abs__(self) -> "KerasTensor":
        return trace(ops.absolute, (self,), {})

    def __invert__(self) -> "KerasTensor":
        return trace(ops.logical_not, (self,), {})

    def _refuse(self, *args: object, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"The symbolic tensor from '{self.name}' has no values, so it cannot be tested, iterated or given "
            "to NumPy. Use `kerasish.ops`, or put this code in a layer's `call`."
        )

    __bool__ = __iter__ = __array__ = __float__ = __int__ = _refuse

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self._shape}, dtype={self._dtype}, name={self.name}>"


def _operator(function: Callable[..., Any], reflected: bool) -> Callable[[KerasTensor, Any], KerasTensor]:
    return lambda self, other: trace(function, (other, self) if reflected else (self, other), {})


for _symbol, _function in {
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "truediv": ops.divide,
    "floordiv": ops.floor_divide,
    "mod": ops.mod,
    "pow": ops.power,
    "matmul": ops.matmul,
    "and": ops.logical_and,
    "or": ops.logical_or,
}.items():
    setattr(KerasTensor, f"__{_symbol}__", _operator(_function, False))
    setattr(KerasTensor, f"__r{_symbol}__", _operator(_function, True))
for _symbol, _function in {
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}.items():
    setattr(KerasTensor, f"__{_symbol}__", _operator(_function, False))


def _comparison(function: Callable[..., Any]) -> Callable[[KerasTensor, Any], Any]:
    """`==` builds a node, as on real tensors, so that `tokens != 0` is a mask and not just True."""
    return lambda self, other: NotImplemented if other is None else trace(function, (self, other), {})


KerasTensor.__eq__ = _comparison(ops.equal)  # type: ignore[method-assign, assignment]
KerasTensor.__ne__ = _comparison(ops.not_equal)  # type: ignore[method-assign, assignment]


class Node:
    """One use of a layer, a torch module or a function in a graph."""

    def __init__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], specs: Tree) -> None:
        self.operation = operation
        # The modes in which the call has been seen to leave its inputs alone.
        self.harmless_modes: set[bool] = set()
        # A copy, since people go on to change the list that they passed.
        self.args, self.kwargs = tree.map_structure(lambda leaf: leaf, (args, kwargs))
        self.inputs = [leaf for leaf in tree.flatten((args, kwargs)) if is_symbolic(leaf)]
        leaves = enumerate(tree.flatten(specs))
        self.outputs = tree.pack_as(
            specs,
            (KerasTensor(leaf, self, index) if isinstance(leaf, Spec) else leaf for index, leaf in leaves),
        )

    @property
    def name(self) -> str:
        return str(self.operation.name) if isinstance(self.operation, nn.Module) else self.operation.__name__

    def arguments(self, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call's arguments with `values` in place of its symbolic inputs."""
        remaining = iter(values)
        return tree.map_structure(
            lambda leaf: next(remaining) if is_symbolic(leaf) else leaf, (self.args, self.kwargs)
        )


def is_symbolic(value: object) -> bool:
    """Whether `value` is a symbolic tensor."""
    return isinstance(value, KerasTensor)


def holds_symbolic(value: Tree) -> bool:
    """Whether there is a symbolic tensor anywhere in `value`."""
    return any(isinstance(leaf, KerasTensor) for leaf in tree.flatten(value))


def specs_for(shapes: Tree, dtype: str) -> Tree:
    """Return a symbolic tensor, outside any graph, for each shape in a nest of shapes."""
    return map_shapes(lambda shape: KerasTensor(Spec(shape, dtype)), shapes)


def tensors_for(specs: Tree) -> Tree:
    """Return a symbolic tensor, outside any graph, in place of each Spec."""
    return tree.map_structure(lambda leaf: KerasTensor(leaf) if isinstance(leaf, Spec) else leaf, specs)


def infer(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Return the symbolic outputs of a call, outside any graph."""
    if state_of(operation):
        specs = operation.symbolic_outputs(args, kwargs)
    elif isinstance(operation, nn.Module):
        specs = shape_inference.probe(operation, args, kwargs)
    else:
        specs = shape_inference.probe(
            lambda *args, **kwargs: call_function(operation, args, kwargs), args, kwargs
        )
    return tensors_for(specs)


def trace(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Add a call to the graph that its arguments belong to, and return its symbolic outputs."""
    enclosing = _enclosing_module_call()
    if enclosing is not None:
        return _within(enclosing, operation, args, kwargs)
    return _add_node(operation, args, kwargs).outputs


def _add_node(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    for leaf in tree.flatten((args, kwargs)):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            raise ValueError(
                "A tensor computed from weights cannot be a constant of a graph, as it would never be "
                "computed again. Put this calculation in a layer's `call`."
            )
    if isinstance(operation, nn.Module) and not state_of(operation):
        torch_modules.adopt(operation)
    node = Node(operation, args, kwargs, infer(operation, args, kwargs))
    if state := state_of(operation):
        state.nodes.append(node)
    return node


# Nothing tells us when a plain torch module is called on a symbolic tensor: its `forward` just starts to use
# it. So each use looks up the stack for such a call. The whole call becomes one node; `forward` runs on
# stand-ins, and a result that looks like one of the node's outputs is that output.


def _enclosing_module_call() -> Node | None:
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame is not None and frame.f_code is not shape_inference.run_on_zeros.__code__:
        if frame.f_code is infer.__code__:
            return None
        if frame.f_code is torch_private.MODULE_CALL_CODE:
            outermost = frame
        frame = frame.f_back
    if outermost is None or not holds_symbolic((outermost.f_locals["args"], outermost.f_locals["kwargs"])):
        return None
    return _node_of(outermost)


@functools.lru_cache(maxsize=1)
def _node_of(call: FrameType) -> Node:
    module = call.f_locals["self"].eval()  # The stand-ins must not reach its batch statistics.
    if config.default_device().type != "cpu":
        module.to(config.default_device())
    return _add_node(module, call.f_locals["args"], call.f_locals["kwargs"])


def _within(node: Node, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    outputs = [output for output in tree.flatten(node.outputs) if is_symbolic(output)]

    def as_symbolic(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = dtype_name(value.dtype)
        alike = [out for out in outputs if out.sized(*_STAND_INS) == value.shape and out._dtype == dtype]
        return alike[0] if len(alike) == 1 else KerasTensor(Spec(tuple(value.shape), dtype))

    with torch.no_grad():
        return tree.map_structure(
            as_symbolic, shape_inference.run_on_zeros(operation, args, kwargs, *_STAND_INS)
        )
