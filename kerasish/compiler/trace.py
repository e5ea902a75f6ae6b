"""Watch a function run, forward and backward, and write down each kernel call."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from kerasish import fusion, random
from kerasish.compiler.decompose import DECOMPOSITIONS
from kerasish.compiler.graph import Call, Memory, Operand, Recording, operands_in, same_strides
from kerasish.compiler.reorder import PoolBeforeRelu
from kerasish.core import gpu, threads, torch_private, tree
from kerasish.core.rollback import Rollback
from kerasish.core.torch_private import Operation
from kerasish.fusion import Unrecordable

aten = torch.ops.aten

_ESCAPES = {
    "numpy",
    "tolist",
    "__array__",
    "__dlpack__",
    "__repr__",
    "__format__",
    "data_ptr",
    "apply_",
    "map_",
    "register_hook",
    "__float__",
    "__index__",
}
# These read the numbers out of tensors that they are given in a list, as `torch.tensor([a, b])` does.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
MOST_CALLS = 40_000
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS_WITH_LAST_ARGUMENT = {"full", "full_like", "new_full", "scalar_tensor"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = {"clone", "_to_copy"}
# Arguments that an operation changes although its schema does not say so.
_UNDECLARED_CHANGES = {"native_batch_norm": (3, 4), "cudnn_batch_norm": (3, 4)}
_announced = threads.SharedSetting(torch_private.dispatch_mode_announced)


class TooLarge(Unrecordable):
    """The function makes too many calls, or too large a tensor, to be worth recording."""


def record(
    function: Callable[..., tree.Tree],
    inputs: Sequence[Tensor],
    decompose: bool = False,
    largest_tensor: float = math.inf,
) -> Recording:
    """Run `function(*inputs)` and return what it did. Buffers and random generators are put back.

    With `decompose`, composite float32 kernels are written down as the simple ones that they are made of.
    """
    if torch.is_inference_mode_enabled():  # In that mode, tensors do not count their changes.
        with torch.inference_mode(False), torch.no_grad():
            return record(function, inputs, decompose, largest_tensor)
    examples = [tensor.detach().contiguous() for tensor in inputs]
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in examples]
    recorder = _Recorder(DECOMPOSITIONS if decompose else {}, largest_tensor)
    generators = Rollback()
    generators.keep_draws(device := generator_device(inputs))
    operands = [recorder.fresh(tensor) for tensor in inputs]
    try:
        on_gpu = any(gpu.is_gpu(tensor.device) for tensor in inputs)
        reordering = PoolBeforeRelu() if decompose or on_gpu else nullcontext()
        with fusion.recording(), _announced, recorder, reordering, _NoEscape():
            outputs = function(*inputs)
        state, drawn_to = list(recorder.state.values()), random.global_state(device)
        results = [tensor.detach().clone() for tensor in _tensors_in((outputs, state))]
    finally:
        recorder.rollback.restore()
        if recorder.has_drawn:
            generators.restore()
    return Recording(operands, recorder.calls, recorder.operands(outputs), examples, state, results, drawn_to)


def generator_device(inputs: Sequence[Tensor]) -> torch.device:
    """Return the device whose default generator a step on these tensors draws from."""
    return next((tensor.device for tensor in inputs if tensor.is_cuda), torch.device("cpu"))


class _NoEscape(torch.overrides.TorchFunctionMode):
    """Refuses the ways to a tensor's values that pass no kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        read = _read_directly(name, [*args, *kwargs.values()])
        if name in _ESCAPES or _tensors_in(read):
            raise Unrecordable(f"{name} reads the values in a tensor")
        if torch_private.inside_func_transform():
            raise Unrecordable("torch.func wraps its tensors")
        is_attention = name == "scaled_dot_product_attention"
        if is_attention and not (fusion.is_fused() or torch.is_autocast_enabled("cpu")):
            return _plain_attention(*args, **kwargs)
        return function(*args, **kwargs)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """What `sdpa_kernel` would choose for every thread."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
    return torch_private.plain_attention(query, key, value, attn_mask, *args, **kwargs)


def _read_directly(name: str, arguments: Sequence[Any]) -> tree.Tree:
    if name == "tensor_split":
        return arguments[1:]
    if name in ("__getitem__", "__setitem__"):
        arguments = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
    elif name not in _CONSTRUCTORS:
        return None
    return [argument for argument in arguments if isinstance(argument, (list, tuple))]


class _Forecast:
    """Foresees the calls of a loop over a sequence from some early turns, so that a long one is given up at once."""

    FIRST, TURNS = 8, 8
    # With its backward pass, a turn makes at least so many times the calls.
    WITH_GRADIENT = 2.5

    def __init__(self) -> None:
        # Where the two steps lie that begin and end those turns, and the calls made when each was first read.
        self._awaited: list[tuple[Memory, int]] = []
        self._counts: list[int] = []
        self._turns = 0.0

    def watch(
        self, steps: Sequence[Tensor], operand_of: Callable[[Tensor], Operand], is_tracked: bool
    ) -> None:
        if len(steps) > (last := self.FIRST + self.TURNS):
            self._awaited = [
                (op.memory, op.offset) for op in map(operand_of, (steps[self.FIRST], steps[last]))
            ]
            self._counts, self._turns = [], len(steps) * (self.WITH_GRADIENT if is_tracked else 1) - last

    def total(self, call: Call, count: int) -> float:
        """Return how many calls there will be at least, given the latest one and the count so far."""
        if self._awaited and any((op.memory, op.offset) == self._awaited[0] for op in call.uses):
            del self._awaited[0]
            self._counts.append(count)
            if not self._awaited:
                return count + (count - self._counts[0]) / self.TURNS * self._turns
        return count


class _Recorder(torch_private.DispatchMode):
    def __init__(self, decompositions: Mapping[str, Callable[..., Any]], largest_tensor: float) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.has_drawn = False
        self.rollback = Rollback()
        self._decompositions, self._largest_tensor = decompositions, largest_tensor
        self._being_decomposed: list[str] = []
        self.state: dict[Operand, Tensor] = {}
        self._forecast = _Forecast()
        # Weak keys: intermediate tensors are freed as usual, but their keys are never used again.
        self._memories: dict[Any, Memory] = {}

    def _operand(self, tensor: Tensor, is_external: bool = True) -> Operand:
        storage = tensor.untyped_storage()
        if (key := torch_private.weak_key(storage)) not in self._memories:
            kept = storage if is_external else None
            self._memories[key] = Memory(storage.nbytes(), tensor.device, kept, is_external)
        offset = int(tensor.storage_offset())
        return Operand(self._memories[key], offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def fresh(self, tensor: Tensor) -> Operand:
        return self._operand(tensor, is_external=False)

    def operands(self, value: tree.Tree) -> tree.Tree:
        return tree.map_structure(lambda x: self._operand(x) if isinstance(x, Tensor) else x, value)

    def _is_new(self, x: object) -> bool:
        return isinstance(x, Tensor) and torch_private.weak_key(x.untyped_storage()) not in self._memories

    def __torch_dispatch__(self, op: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.has_drawn |= torch.Tag.nondeterministic_seeded in op.tags
        name = op.__name__.partition(".")[0]
        if name == "lift_fresh":  # A literal, which the function may go on to change.
            op, name = aten.clone.default, "clone"
        elif name == "_efficientzerotensor":  # Zeros without any memory.
            op, name = aten.zeros.default, "zeros"
        # Autograd spells these out, but is off in here.
        if composite := torch_private.composite_of(op, any(getattr(arg, "is_cuda", False) for arg in args)):
            with self:
                return composite(*args, **kwargs)
        if name == "set_" and len(args) > 1 and not args[0].numel() and not isinstance(args[1], Tensor):
            # Just a new window on a storage, which is how cuDNN finds its weights.
            return op(*args, **kwargs)
        if obstacle := _obstacle(op, name, args):
            raise Unrecordable(obstacle)
        if not self._decompositions and _has_two_gradients(name, args):
            raise Unrecordable(f"the gradient of {op} would not be the eager one to the bit")
        if op.is_view:
            self.operands(args[0])  # A view of something unknown is external too.
            views = op(*args, **kwargs)
            if name == "unbind":
                self._forecast.watch(views, self._operand, args[0].requires_grad)
            return views
        if (result := self._decomposed(op, name, args, kwargs)) is not NotImplemented:
            return result
        changed = _changed_tensors(op, name, args, kwargs)
        call = Call(op, self.operands(args), self.operands(kwargs), None, tuple(self.operands(changed)))
        self.rollback.keep_generators(call.generators)
        for tensor, operand in zip(changed, call.changes, strict=True):
            if operand.memory.is_external and operand not in self.state:
                self.state[operand] = tensor.data
                self.rollback.keep_tensors([tensor.data])
        result = op(*args, **kwargs)
        if not all(map(_is_plain, _tensors_in(result))):
            raise Unrecordable(f"{op} makes a sparse or complex tensor")
        if tuple(self.operands(changed)) != call.changes:
            raise Unrecordable(f"{op} resizes a tensor")
        is_new = tree.map_structure(self._is_new, result)
        call.results = tree.map_structure(lambda leaf, new: self.fresh(leaf) if new else None, result, is_new)
        if (call.writes or result is None) and name not in _ALLOCATIONS:
            self.calls.append(_lowered(call, name))
        is_large = any(out.memory.size > self._largest_tensor for out in operands_in(call.results))
        if is_large or self._forecast.total(call, len(self.calls)) > MOST_CALLS:
            raise TooLarge
        return result

    def _decomposed(self, op: Operation, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in self._decompositions or name in self._being_decomposed or "out" in kwargs:
            return NotImplemented
        first = tree.flatten(args)[0]
        if not (first.dtype is torch.float32 and first.is_cpu and first.numel()):
            return NotImplemented
        self._being_decomposed.append(name)
        try:
            with self:
                results = self._decompositions[name](*args, **kwargs)
        finally:
            self._being_decomposed.pop()
        if results is NotImplemented or "backward" in name:
            return results
        # The caller may rely on the kernel's own checks, and on its layout for views and for random draws.
        expected = op(*args, **kwargs)
        with self:
            return tree.map_structure(_laid_out_as, results, expected)


def _laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    if tensor.dtype is model.dtype and same_strides(model.shape, tensor.stride(), model.stride()):
        return tensor
    return tensor.new_empty_strided(model.shape, model.stride(), dtype=model.dtype).copy_(tensor)


def _tensors_in(value: tree.Tree) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, Tensor)]


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_complex()


def _changed_tensors(op: Operation, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if torch.Tag.inplace_view in op.tags:
        return []
    written = torch_private.written_arguments(op)
    declared = [args[index] if index < len(args) else kwargs.get(key) for index, key in written]
    undeclared = [args[index] for index in _UNDECLARED_CHANGES.get(name, ())]
    return _tensors_in((declared, undeclared))


def _obstacle(op: Operation, name: str, args: Sequence[Any]) -> str | None:
    if name == "index":  # Its tag fears a boolean index.
        depends_on_values = any(x.dtype in (torch.bool, torch.uint8) for x in _tensors_in(args[1]))
    else:
        depends_on_values = not _DEPENDS_ON_VALUES.isdisjoint(op.tags)
    if depends_on_values or name == "_pack_padded_sequence":
        return f"{op} depends on the values in a tensor"
    if name in ("resize_", "resize_as_", "set_"):
        return f"{op} replaces a tensor's memory"
    if not all(map(_is_plain, _tensors_in(args))):
        return f"{op} takes a tensor of a special kind"
    return None


def _has_two_gradients(name: str, args: Sequence[Any]) -> bool:
    """Whether autograd has one formula that looks at values, and another for when it is being watched."""
    if name == "prod":  # Eagerly it divides the product by each factor, unless one is zero.
        return args[0].requires_grad
    return name.removesuffix("_") == "masked_fill" and getattr(args[2], "requires_grad", False)


def _lowered(call: Call, name: str) -> Call:
    """Restate an operation that can only allocate its result as the one that it is made of."""
    if (result := call.results) is None:
        return call
    if name in _FILLS or name in _FILLS_WITH_LAST_ARGUMENT:
        return Call(aten.fill_.Scalar, (result, _FILLS.get(name, call.args[-1])), changes=(result,))
    if name in _COPIES:
        return Call.copy(result, call.args[0])
    if name == "relu":
        return Call(aten.clamp_min.default, (call.args[0], 0), results=result)
    return call
