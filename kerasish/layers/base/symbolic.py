"""Symbolic tensors, which record what is done to them as the nodes of a graph."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kerasish import ops
from kerasish.core import tree
from kerasish.core.owned import state_of
from kerasish.core.tree import Tree
from kerasish.layers.base import mode_reads, module_hook, shape_inference, torch_modules
from kerasish.layers.base.masking import call_function
from kerasish.layers.base.shapes import map_shapes
from kerasish.layers.base.spec import Spec


class KerasTensor(Spec):
    """A tensor's place in a graph. Layers, torch modules, `ops`, torch functions and operators accept it."""

    __array_ufunc__ = None  # Makes `array + tensor` reach `__radd__`.
    # Only on those that are handed out. See `handed_out`.
    listener: module_hook.Listener | None = None

    def __init__(self, spec: Spec, node: "Node | None" = None, index: int = 0) -> None:
        super().__init__(spec.shape, spec.dtype, spec.mask_rank)
        self.node, self.index, self.remake = node, index, spec.remake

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
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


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

    # Whether it was made under `no_grad`, until the first model that holds it settles `stops_gradient`.
    made_without_grad = False
    stops_gradient = False

    def __init__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], specs: Tree) -> None:
        self.operation, self.made_without_grad = operation, not torch.is_grad_enabled()
        # The modes in which the call has been seen to leave its inputs alone.
        self.harmless_modes: set[bool] = set()
        # A copy, since people go on to change the list that they passed.
        self.args, self.kwargs = originals((args, kwargs))
        self.inputs = [leaf for leaf in tree.flatten((self.args, self.kwargs)) if is_symbolic(leaf)]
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
    """Internal. Whether there is a symbolic tensor anywhere in `value`."""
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
        specs = shape_inference.probe(functools.partial(_call_function, operation), args, kwargs)
    return tensors_for(specs)


def _call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tree:
    return call_function(function, args, kwargs)


def trace(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Add a call to the graph that its arguments belong to, and return its symbolic outputs."""
    if (module := mode_reads.module_for(operation, args, kwargs, holds_symbolic)) is not None:
        operation, args, kwargs = module, args[:1], {}
    if torch_modules.is_plain(operation):
        torch_modules.adopt(operation)
    return _record(operation, args, kwargs, infer(operation, args, kwargs))


def _record(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], specs: Tree) -> Tree:
    if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in tree.flatten((args, kwargs))):
        raise ValueError(
            "A tensor computed from weights cannot be a constant of a graph, as it would never be "
            "computed again. Put this calculation in a layer's `call`."
        )
    node = Node(operation, args, kwargs, specs)
    if state := state_of(operation):
        state.nodes.append(node)
    return handed_out(node.outputs)


def stop_gradient_of(outputs: Tree) -> None:
    """Have the calls that gave these outputs run under `no_grad`."""
    for tensor in filter(is_symbolic, tree.flatten(outputs)):
        tensor.node.stops_gradient = True


def _record_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], specs: Tree) -> Tree:
    mode_reads.module_for(module, args, kwargs, holds_symbolic)
    return _record(module, args, kwargs, specs)


class _Object(KerasTensor):
    """What a torch module returns besides tensors and their nests. Its attributes and calls are recorded."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else trace(getattr, (self, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return trace(operator.call, (self, *args), kwargs)


_twins: weakref.WeakValueDictionary[tuple[int, int], KerasTensor] = weakref.WeakValueDictionary()


def handed_out(tensors: Tree) -> Tree:
    """Return a graph's tensors as other code gets them: as twins, which keep torch modules' calls noticed.

    Graphs hold only `originals`, so torch runs without our hook again once the last twin is gone.
    """

    def twin_of(tensor: Any) -> Any:
        if not is_symbolic(tensor) or tensor.node is None:
            return tensor
        twin = (KerasTensor if tensor.remake is None else _Object)(tensor, tensor.node, tensor.index)
        twin.listener = module_hook.listener(_record_call)
        return _twins.setdefault((id(tensor.node), tensor.index), twin)

    return tree.map_structure(twin_of, tensors)


def originals(value: Tree) -> Tree:
    """Return a copy of a nest in which each tensor that was `handed_out` is the graph's own again."""
    return tree.map_structure(
        lambda x: tree.flatten(x.node.outputs)[x.index] if is_symbolic(x) and x.listener else x, value
    )
