"""Symbolic tensors, which record what is done to them as the nodes of a graph."""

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
from kerasish.layers.base.shapes import map_shapes
from kerasish.layers.base.spec import Spec


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: trace(function, operands, {})


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: trace(function, (other, self), {})


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    """`==` builds a node, as on real tensors, so that `tokens != 0` is a mask and not just True."""
    return lambda self, other: NotImplemented if other is None else trace(function, (self, other), {})


class KerasTensor(Spec):
    """A tensor's place in a graph. Layers, torch modules, `ops`, torch functions and operators accept it."""

    __array_ufunc__ = None  # Makes `array + tensor` reach `__radd__`.
    # Only on those that are handed out. See `handed_out`.
    listener: module_hook.Listener | None = None

    def __init__(self, spec: Spec, node: "Node | None" = None, index: int = 0) -> None:
        super().__init__(spec.shape, spec.dtype, spec.mask_rank, spec.remake)
        self.node, self.index = node, index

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

    __add__, __radd__ = _operator(ops.add), _reflected(ops.add)
    __sub__, __rsub__ = _operator(ops.subtract), _reflected(ops.subtract)
    __mul__, __rmul__ = _operator(ops.multiply), _reflected(ops.multiply)
    __truediv__, __rtruediv__ = _operator(ops.divide), _reflected(ops.divide)
    __floordiv__, __rfloordiv__ = _operator(ops.floor_divide), _reflected(ops.floor_divide)
    __mod__, __rmod__ = _operator(ops.mod), _reflected(ops.mod)
    __pow__, __rpow__ = _operator(ops.power), _reflected(ops.power)
    __matmul__, __rmatmul__ = _operator(ops.matmul), _reflected(ops.matmul)
    __and__, __rand__ = _operator(ops.logical_and), _reflected(ops.logical_and)
    __or__, __ror__ = _operator(ops.logical_or), _reflected(ops.logical_or)
    __neg__, __abs__, __invert__ = (
        _operator(ops.negative),
        _operator(ops.absolute),
        _operator(ops.logical_not),
    )
    __lt__, __le__ = _operator(ops.less), _operator(ops.less_equal)
    __gt__, __ge__ = _operator(ops.greater), _operator(ops.greater_equal)
    __eq__, __ne__ = _comparison(ops.equal), _comparison(ops.not_equal)
    __hash__ = Spec.__hash__
    __getitem__ = _operator(ops.get_item)

    def _refuse(self, *args: object, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"The symbolic tensor from '{self.name}' has no values, so it cannot be tested, iterated or given "
            "to NumPy. Use `kerasish.ops`, or put this code in a layer's `call`."
        )

    __bool__ = __iter__ = __array__ = __float__ = __int__ = _refuse

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


class Node:
    """One use of a layer, a torch module or a function in a graph."""

    def __init__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], specs: Tree) -> None:
        self.operation = operation
        # Whether it was made under `no_grad`, until the first model that holds it settles `stops_gradient`.
        self.made_without_grad, self.stops_gradient = not torch.is_grad_enabled(), False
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

    def repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """Return the outputs of the same call on other symbolic tensors of the same shapes."""
        return Node(self.operation, args, kwargs, self.outputs).outputs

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


def infer(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Return the symbolic outputs of a call, outside any graph."""
    if state_of(operation):
        specs = operation.symbolic_outputs(args, kwargs)
    else:
        specs = shape_inference.probe(operation, args, kwargs)
    return tree.map_structure(lambda leaf: KerasTensor(leaf) if isinstance(leaf, Spec) else leaf, specs)


def trace(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Add a call to the graph that its arguments belong to, and return its symbolic outputs."""
    if (module := mode_reads.module_for(operation, args, kwargs)) is not None:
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
    mode_reads.module_for(module, args, kwargs)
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
