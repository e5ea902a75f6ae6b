"""Write calls and kernels as lines of Python, and give their operands memory."""

import collections
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish.compiler import rewrite
from kerasish.compiler.binding import bind
from kerasish.compiler.cpu.ir import FAULT
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.graph import Call, Memory, Operand, map_operands, operands_in
from kerasish.core import tree
from kerasish.fusion import Unrecordable

if TYPE_CHECKING:
    from kerasish.compiler.cpu.llvm import Compiled
    from kerasish.compiler.cpu.runtime import Launch

# Kernels that keep what their backward pass needs only while gradients are enabled.
_NEED_GRAD_MODE = ("mkldnn_rnn_layer",)
# Base 0 is always 0, for memory that never moves.
_FIRST_BASE = FAULT + 1


class Writer:
    """A block is either a buffer, whose views are made once and for all, or lies where each step says.

    The second kind is the result of a kernel that allocates, which a local variable holds until its last use,
    or one of `passed`, whose address the loop puts into `bases`. The lines hold only names that are made
    here; every value is reached through `namespace`.
    """

    def __init__(self, passed: Sequence[Memory], most_blocks: int) -> None:
        self.lines: list[str] = []
        self.bases = (ctypes.c_int64 * (_FIRST_BASE + len(passed) + most_blocks))()
        self.namespace: dict[str, Any] = {"relaid": _relaid, "bases": self.bases, "buffers": []}
        self.allocated = 0
        self._buffers: dict[Memory, torch.UntypedStorage] = {}
        self._spare: dict[Any, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self._locals: dict[Memory, tuple[str, Operand]] = {}
        self._base_of = {memory: index for index, memory in enumerate(passed, _FIRST_BASE)}
        self._launches: list[Launch] = []
        self._after_launches: list[str] = []

    def base(self, memory: Memory) -> str:
        """Return Python for the place that holds a block's address."""
        return f"bases[{self._base_of[memory]}]"

    def _name(self, value: object, stem: str = "value") -> str:
        name = f"{stem}_{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _storage(self, memory: Memory) -> torch.UntypedStorage:
        if memory.storage is not None:
            return memory.storage
        if memory in self._base_of:
            raise Unrecordable("a kernel of torch's needs a tensor of which only the address is known")
        if memory not in self._buffers:
            # The buffer that was used last is the likeliest to be in the cache.
            spare = self._spare[memory.device, memory.size]
            self._buffers[memory] = spare.pop() if spare else self._allocate(memory)
        return self._buffers[memory]

    def _allocate(self, memory: Memory) -> torch.UntypedStorage:
        self.allocated += memory.size
        buffer = torch.empty(memory.size, dtype=torch.uint8, device=memory.device)
        if buffer.is_cpu:
            buffer.numpy()  # From now on torch refuses to move it, which generated code would not notice.
        self.namespace["buffers"].append(buffer)
        return buffer.untyped_storage()

    def _real(self, value: tree.Tree) -> tree.Tree:
        return map_operands(lambda operand: operand.on(self._storage(operand.memory)), value)

    def expression(self, value: Any) -> str:
        """Return Python for an argument, whose operands become tensors."""
        if not any(operand.memory in self._locals for operand in operands_in(value)):
            return self._name(self._real(value))
        if not isinstance(value, Operand):
            return f"[{', '.join(map(self.expression, value))}]"
        local, whole = self._locals[value.memory]
        if value == whole:
            return local
        if value.dtype is whole.dtype:
            return f"{local}.as_strided({value.shape}, {value.stride}, {value.offset})"
        return f"{self._name(value)}.on({local}.untyped_storage())"

    def evaluate(self, calls: list[Call]) -> None:
        """Run the calls whose results never change."""
        for call in calls:
            results = call.op(*self._real(call.args), **self._real(call.kwargs))
            for operand, result in zip(tree.flatten(call.results), tree.flatten(results), strict=False):
                if operand is not None:
                    self._buffers[operand.memory] = _relaid(result, operand).untyped_storage()
                    self.namespace["buffers"].append(self._buffers[operand.memory])

    def write(self, items: list[Call | Kernel], survivors: set[Memory], code: "dict[Any, Compiled]") -> None:
        """Add the lines for `items`. Only `survivors` keep their memory after their last use."""
        expiring = rewrite.last_uses(items, survivors)
        for item in items:
            if isinstance(item, Kernel):
                self._add_launch(item, code[item.recipe])
            else:
                self._end_launches()
                self._write_call(_with_tensor_scalar(item))
            for memory in expiring[item]:
                if memory in self._locals:
                    lines = self._after_launches if self._launches else self.lines
                    lines.append(f"del {self._locals[memory][0]}")
                elif memory in self._buffers:
                    self._spare[memory.device, memory.size].append(self._buffers.pop(memory))
        self._end_launches()

    def _add_launch(self, kernel: Kernel, code: "Compiled") -> None:
        from kerasish.compiler.cpu.runtime import Launch

        places = {operand.memory: self._place(operand.memory) for operand in kernel.uses}
        arguments: list[int] = []
        for operand in kernel.uses:
            base, address = places[operand.memory]
            arguments += base, address + operand.offset * operand.dtype.itemsize
        # Blocks take turns in a buffer, so it is buffers that kernels compete for.
        touched = {sum(place) for place in places.values()}
        written = {sum(places[operand.memory]) for operand in kernel.writes}
        self._launches.append(Launch(code, kernel.work, arguments, touched, written))
        if kernel.may_fault:
            self._after_launches.append(f"if bases[{FAULT}]: {self._name(_raise_fault, 'fault')}(bases)")

    def _place(self, memory: Memory) -> tuple[int, int]:
        if memory in self._locals and memory not in self._base_of:
            local, whole = self._locals[memory]
            self._base_of[memory] = _FIRST_BASE + len(self._base_of)
            self.lines.append(
                f"{self.base(memory)} = {local}.data_ptr() - {whole.offset * whole.dtype.itemsize}"
            )
        if memory in self._base_of:
            return self._base_of[memory], 0
        if memory.storage is not None:
            self.namespace["buffers"].append(memory.storage)
        return 0, self._storage(memory).data_ptr()

    def _end_launches(self) -> None:
        if self._launches:
            from kerasish.compiler.cpu.runtime import Job

            job = self._name(Job(self._launches, self.bases), "kernels")
            self.lines += [f"{job}()", *self._after_launches]
            self._launches, self._after_launches = [], []

    def _write_call(self, call: Call) -> None:
        function, out_keyword = bind(call)
        keywords = call.kwargs | ({out_keyword: call.results} if out_keyword else {})
        arguments = [self.expression(value) for value in call.args]
        arguments += [f"{key}={self.expression(value)}" for key, value in keywords.items()]
        if call.name in _NEED_GRAD_MODE:
            function = functools.partial(_with_grad_mode, function)
        line = f"{self._name(function, call.name)}({', '.join(arguments)})"
        if out_keyword or not operands_in(call.results):
            self.lines.append(line)
            return
        self.lines.append(f"{self._targets(call.results)} = {line}")
        for result in operands_in(call.results):
            local, whole = self._locals[result.memory]
            if result is whole and len(result.shape) > 1:
                # A library may choose another layout when the number of threads changes.
                self.lines.append(
                    f"if {local}.stride() != {whole.stride}: {local} = relaid({local}, {self._name(whole)})"
                )

    def _targets(self, results: tree.Tree) -> str:
        if isinstance(results, (list, tuple)):
            return f"({', '.join(map(self._targets, results))},)"
        if results is None or results.memory in self._locals:
            return "_"
        self._locals[results.memory] = f"local_{len(self._locals)}", results
        return self._locals[results.memory][0]


def _raise_fault(bases: ctypes.Array[ctypes.c_int64]) -> None:
    bases[FAULT] = 0
    raise IndexError("An index given to `index_add_` is out of range.")


def _relaid(tensor: Tensor, operand: Operand) -> Tensor:
    if tensor.stride() == operand.stride:
        return tensor
    memory = torch.empty(operand.memory.size, dtype=torch.uint8, device=tensor.device)
    return operand.on(memory.untyped_storage()).copy_(tensor)


def _with_grad_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return function(*args, **kwargs)


def _with_tensor_scalar(call: Call) -> Call:
    """Arithmetic wraps and converts a Python number at each call, which costs as much as a small kernel."""
    if call.name.removesuffix("_") not in ("add", "sub", "mul", "div") or len(call.args) != 2:
        return call
    tensor, number = call.args
    is_float = isinstance(tensor, Operand) and tensor.dtype in (torch.float32, torch.float64)
    if not (is_float and type(number) in (int, float)):
        return call
    scalar = torch.tensor(number, dtype=tensor.dtype, device="cpu")
    memory = Memory(scalar.nbytes, scalar.device, scalar.untyped_storage(), is_external=True)
    op = getattr(call.op.overloadpacket, "Tensor_mode" if "rounding_mode" in call.kwargs else "Tensor")
    return dataclasses.replace(call, op=op, args=(tensor, Operand(memory, 0, (), (), scalar.dtype)))
