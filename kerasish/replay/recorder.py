"""Watch a function run, forward and backward, and write down each kernel call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish import torch_private, tree
from kerasish.replay.recording import Call, Memory, Operand, Recording

aten = torch.ops.aten

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS_WITH_LAST_ARGUMENT = {"full", "full_like", "new_full", "scalar_tensor"}
_COPIES = {"clone", "_to_copy"}
# Arguments that an operation changes although its schema does not say so.
_UNDECLARED_CHANGES = {"native_batch_norm": (3, 4), "cudnn_batch_norm": (3, 4)}


class Unrecordable(Exception):
    """The function's course or shapes depend on the values in its tensors."""


def record(function: Callable[..., tree.Tree], inputs: Sequence[Tensor]) -> Recording:
    """Run `function(*inputs)` and return what it did. Buffers and random generators are put back."""
    inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    recorder = _Recorder()
    operands = [recorder.fresh(tensor) for tensor in inputs]
    devices = {tensor.device.index for tensor in inputs if tensor.is_cuda}
    try:
        with torch.random.fork_rng(list(devices)), recorder:
            outputs = function(*inputs)
    finally:
        for undo in reversed(recorder.undo):
            undo()
    if recorder.obstacle is not None:
        raise Unrecordable(recorder.obstacle)
    return Recording(operands, recorder.calls, recorder.operands(outputs))


class _Recorder(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.undo: list[Callable[[], Any]] = []
        self.obstacle: str | None = None
        # Weak keys: intermediate tensors are freed as usual, but their keys are never used again.
        self._memories: dict[Any, Memory] = {}

    def _operand(self, tensor: Tensor, is_external: bool = True) -> Operand:
        storage = tensor.untyped_storage()
        key = torch_private.weak_key(storage)
        if key not in self._memories:
            self._memories[key] = Memory(
                storage.nbytes(), tensor.device, storage if is_external else None, is_external
            )
        offset = int(tensor.storage_offset())
        return Operand(self._memories[key], offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def fresh(self, tensor: Tensor) -> Operand:
        return self._operand(tensor, is_external=False)

    def operands(self, value: tree.Tree) -> tree.Tree:
        return tree.map_structure(
            lambda leaf: self._operand(leaf) if isinstance(leaf, Tensor) else leaf, value
        )

    def _is_new(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and torch_private.weak_key(value.untyped_storage()) not in self._memories
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.__name__.partition(".")[0]
        changed = _changed_tensors(op, name, args, kwargs)
        self.obstacle = self.obstacle or _obstacle(op, name, args)
        for generator in (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)):
            self.undo.append(lambda g=generator, state=generator.get_state(): g.set_state(state))  # type: ignore[misc]
        for tensor in changed:
            if tensor.layout is torch.strided and self._operand(tensor).memory.is_external:
                self.undo.append(lambda t=tensor.data, old=tensor.clone(): t.copy_(old))  # type: ignore[misc]
        if self.obstacle is not None:
            return op(*args, **kwargs)
        call = Call(op, self.operands(args), self.operands(kwargs), None, tuple(self.operands(changed)))
        if name == "lift_fresh":  # A literal, which the function may go on to change.
            call.op, name, op = aten.clone.default, "clone", aten.clone.default
        result = op(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and not _is_plain(leaf) for leaf in tree.flatten(result)):
            self.obstacle = f"{op} makes a sparse or complex tensor"
            return result
        is_new = tree.map_structure(self._is_new, result)
        call.results = tree.map_structure(lambda leaf, new: self.fresh(leaf) if new else None, result, is_new)
        if (call.writes or result is None) and name not in _ALLOCATIONS:
            self.calls.append(_lowered(call, name))
        return result


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_complex()


def _changed_tensors(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if torch.Tag.inplace_view in op.tags:
        return []
    declared = [
        args[i] if i < len(args) else kwargs.get(key) for i, key in torch_private.written_arguments(op)
    ]
    undeclared = [args[index] for index in _UNDECLARED_CHANGES.get(name, ())]
    return [leaf for leaf in tree.flatten((declared, undeclared)) if isinstance(leaf, Tensor)]


def _obstacle(op: Any, name: str, args: Any) -> str | None:
    if name == "index":  # Its tag fears a boolean index.
        depends_on_values = any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
    else:
        depends_on_values = (
            torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        )
    if depends_on_values or name == "_pack_padded_sequence":
        return f"{op} depends on the values in a tensor"
    if name in ("resize_", "resize_as_", "set_"):
        return f"{op} replaces a tensor's memory"
    if not all(_is_plain(leaf) for leaf in tree.flatten(args) if isinstance(leaf, Tensor)):
        return f"{op} takes a tensor of a special kind"
    return None


def _lowered(call: Call, name: str) -> Call:
    """Restate an operation that can only allocate its result as the one that it is made of."""
    result = call.results
    if name in _FILLS or name in _FILLS_WITH_LAST_ARGUMENT:
        return Call(aten.fill_.Scalar, (result, _FILLS.get(name, call.args[-1])), changes=(result,))
    if name in _COPIES and result is not None:
        return Call(aten.copy_.default, (result, call.args[0]), changes=(result,))
    if name == "relu":
        return Call(aten.clamp_min.default, (call.args[0], 0), results=result)
    return call
