"""A recording turned into one Python loop of kernel calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish import tree
from kerasish.replay import passes
from kerasish.replay.binding import bind
from kerasish.replay.recording import Call, Memory, Operand, Recording, operands_in

MOST_STEPS = 256
# Steps are run in groups that are quick, so that Ctrl-C and the progress bar respond, and small.
_WORK_OF_A_GROUP = 4e9
_BYTES_KEPT_BY_A_GROUP = 2**22
# Kernels that keep what their backward pass needs only while gradients are enabled.
_NEED_GRAD_MODE = ("mkldnn_rnn_layer",)


class Program:
    """Replays a recording whose outputs are a pair: tensors to hand on at each step, and a tree to keep."""

    def __init__(self, recording: Recording) -> None:
        handed_on, self._kept = recording.outputs
        kept = operands_in(self._kept)
        inputs = {operand.memory for operand in recording.inputs}
        once, always = passes.split_constants(passes.needed_calls(recording), inputs)
        self.largest_work = max((call.work for call in always), default=0)
        kept_bytes = sum(operand.numel * operand.dtype.itemsize for operand in kept)
        affordable = _WORK_OF_A_GROUP / (1 + sum(call.work for call in always))
        self.group_size = max(1, int(min(MOST_STEPS, affordable, _BYTES_KEPT_BY_A_GROUP / (1 + kept_bytes))))

        with torch.inference_mode():
            writer = _Writer()
            writer.evaluate(once)
            for index, operand in enumerate(recording.inputs):
                writer.lines.append(f"{writer.expression(operand)}.copy_(input_{index})")
            survivors = writer.constants | {operand.memory for operand in operands_in(recording.outputs)}
            writer.write(always, survivors)
            writer.lines.append(f"hand_on({writer.expression(list(handed_on))})")
            writer.lines += [
                f"slot_{i}.copy_({writer.expression(operand)})" for i, operand in enumerate(kept)
            ]
            self._stacks = [
                torch.empty((self.group_size, *out.shape), dtype=out.dtype, device=out.memory.device)
                for out in kept
            ]
            self._slots = [stack.unbind() for stack in self._stacks]
        names = [f"input_{i}" for i in range(len(recording.inputs))] + [f"slot_{i}" for i in range(len(kept))]
        head = f"def run(steps, hand_on):\n    for {', '.join(names)}, in steps:"
        # The source holds only names that are made here; every value is reached through the namespace.
        self.source = "\n        ".join([head, *writer.lines])
        exec(compile(self.source, "<kerasish replay>", "exec"), writer.namespace)
        self._run = writer.namespace.pop("run")
        self.size = writer.allocated + kept_bytes * self.group_size

    def run(self, inputs: Sequence[Tensor], steps: int, hand_on: Callable[[list[Tensor]], Any]) -> tree.Tree:
        """Run `steps` steps, at most `group_size`, on consecutive equal slices of `inputs`.

        Returns the kept tree, each tensor with a new first axis for the step. The next run overwrites it.
        """
        with torch.inference_mode():
            slices = [(tensor,) if steps == 1 else tensor.tensor_split(steps) for tensor in inputs]
            self._run(zip(*slices, *self._slots, strict=False), hand_on)
            stacks = iter([stack[:steps] for stack in self._stacks])
        return tree.map_structure(
            lambda leaf: next(stacks) if isinstance(leaf, Operand) else leaf, self._kept
        )


class _Writer:
    """Writes calls as source lines. A block is either a buffer, whose views are made once and for all, or the
    result of a kernel that allocates, which a local variable holds until its last use."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"relaid": _relaid}
        self.constants: set[Memory] = set()
        self.allocated = 0
        self._buffers: dict[Memory, torch.UntypedStorage] = {}
        self._spare: list[torch.UntypedStorage] = []
        self._locals: dict[Memory, tuple[str, Operand]] = {}

    def _name(self, value: Any, stem: str = "value") -> str:
        name = f"{stem}_{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _view(self, operand: Operand) -> Tensor:
        memory = operand.memory
        if memory.storage is not None:
            return operand.on(memory.storage)
        if memory not in self._buffers:
            fitting = [
                s
                for s in self._spare
                if s.device == memory.device and memory.size <= s.nbytes() <= 2 * memory.size
            ]
            if fitting:
                self._buffers[memory] = fitting[
                    -1
                ]  # The most recently used is the likeliest to be in the cache.
                self._spare = [storage for storage in self._spare if storage is not fitting[-1]]
            else:
                self._buffers[memory] = torch.empty(
                    memory.size, dtype=torch.uint8, device=memory.device
                ).untyped_storage()
                self.allocated += memory.size
        return operand.on(self._buffers[memory])

    def expression(self, value: Any) -> str:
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

    def _real(self, value: tree.Tree) -> tree.Tree:
        return tree.map_structure(lambda leaf: self._view(leaf) if isinstance(leaf, Operand) else leaf, value)

    def evaluate(self, calls: list[Call]) -> None:
        """Run the calls whose results never change."""
        for call in calls:
            results = call.op(*self._real(call.args), **self._real(call.kwargs))
            for operand, result in zip(tree.flatten(call.results), tree.flatten(results), strict=False):
                if operand is not None:
                    self._buffers[operand.memory] = _relaid(result, operand).untyped_storage()
            self.constants.update(operand.memory for operand in call.writes)

    def write(self, calls: list[Call], survivors: set[Memory]) -> None:
        expiring = passes.last_uses(calls, survivors)
        for call in calls:
            self._write_call(_with_tensor_scalar(call))
            for memory in expiring[call]:
                if memory in self._locals:
                    self.lines.append(f"del {self._locals[memory][0]}")
                elif memory in self._buffers:
                    self._spare.append(self._buffers.pop(memory))

    def _write_call(self, call: Call) -> None:
        function, out_keyword = bind(call)
        name = call.op.__name__.partition(".")[0]
        keywords = call.kwargs | ({out_keyword: call.results} if out_keyword else {})
        arguments = [
            *map(self.expression, call.args),
            *(f"{k}={self.expression(v)}" for k, v in keywords.items()),
        ]
        if name in _NEED_GRAD_MODE:
            function = functools.partial(_with_grad_mode, function)
        line = f"{self._name(function, name)}({', '.join(arguments)})"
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
    name = call.op.__name__.partition(".")[0].removesuffix("_")
    if (
        name not in ("add", "sub", "mul", "div")
        or len(call.args) != 2
        or type(call.args[1]) not in (int, float)
    ):
        return call
    tensor, number = call.args
    if not isinstance(tensor, Operand) or tensor.dtype not in (torch.float32, torch.float64):
        return call
    scalar = torch.tensor(number, dtype=tensor.dtype)
    operand = Operand(
        Memory(scalar.nbytes, scalar.device, scalar.untyped_storage(), True), 0, (), (), scalar.dtype
    )
    op = getattr(call.op.overloadpacket, "Tensor_mode" if "rounding_mode" in call.kwargs else "Tensor")
    return Call(op, (tensor, operand), call.kwargs, call.results, call.changes)
