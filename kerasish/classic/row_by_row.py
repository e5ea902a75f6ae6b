"""The perceptron's rule and Adaline's, as one loop of generated code.

Each row waits for the one before, so calls to torch or NumPy would cost far more than their arithmetic.
"""

import ctypes
import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from kerasish import compiler
from kerasish.compiler.cpu.ir import Function, Index

_LANES = 32  # Several registers' worth, so that the sums do not wait for one another.
_BYTES_OF_A_BLOCK = 2**17  # These rows stay in the cache while one unit after another learns from them.
_KINDS = {"float32": "float", "float64": "double"}


def correct_errors(
    x: Tensor, targets: Tensor, kernel: Tensor, bias: Tensor | None, rate: float, is_threshold: bool
) -> Tensor:
    """Add rate e x to `kernel` and rate e to `bias` after each row, on the CPU, and return every e there.

    With u = x @ kernel + bias, e is target - u. For a threshold unit it is the target if target u <= 0, else 0.
    """
    dtype = torch.promote_types(kernel.dtype, torch.float32)
    units, features = kernel.T.shape
    if x.shape != (len(targets), features) or targets.shape[1:] != (units,):  # The loop trusts its addresses.
        raise ValueError(
            f"x {tuple(x.shape)} and y {tuple(targets.shape)} do not fit {features, units} weights."
        )
    rows = x.detach().to("cpu", dtype).contiguous().numpy()
    errors, weights, offsets = (
        np.array(part.detach().to("cpu", dtype).numpy(), order="C")
        for part in (targets, kernel.T, kernel.new_zeros(units) if bias is None else bias)
    )
    rates = np.array([rate, 0 if bias is None else rate], rows.dtype)
    loop = _Loop(_KINDS[rows.dtype.name], features, units, is_threshold)
    run = loop.run if compiler.HAS_COMPILER and _is_sound(loop) else loop.interpret
    run(rows, errors, weights, offsets, rates)
    kernel.copy_(torch.from_numpy(weights).T)
    if bias is not None:
        bias.copy_(torch.from_numpy(offsets))
    return torch.from_numpy(errors)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """`write` spells out in LLVM's text what `interpret` does. Each target is overwritten by its error."""

    kind: str
    features: int
    units: int
    is_threshold: bool

    @np.errstate(all="ignore")
    def interpret(self, *arrays: np.ndarray) -> None:
        rows, targets, weights, biases, (rate, bias_rate) = arrays
        for row, target in zip(rows, targets, strict=True):
            net = weights @ row + biases
            target[:] = target * (target * net <= 0) if self.is_threshold else target - net
            weights += np.outer(rate * target, row)
            biases += bias_rate * target

    def run(self, *arrays: np.ndarray) -> None:
        from kerasish.compiler.cpu import llvm  # Loading LLVM takes a moment.

        code, rows = llvm.compile_all([self])[self], arrays[0]
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)(code.address)
        places = np.array([(place, 0) for place in range(len(arrays))], np.int64)
        bases = np.array([array.ctypes.data for array in arrays], np.uint64)
        block = len(rows) if self.units == 1 else 1 + _BYTES_OF_A_BLOCK // rows[0].nbytes
        for start in range(0, len(rows), block):
            kernel(places.ctypes.data, bases.ctypes.data, start, min(start + block, len(rows)))

    def write(self, f: Function) -> None:
        kind, (rows, targets, kernel, biases, rates) = self.kind, map(f.argument, range(5))
        rate, bias_rate = (_load(f, kind, f.at(rates, kind, [(place, 1)])) for place in (0, 1))
        with f.loop(0, self.units) as unit, f.loop("%first", "%last") as row:
            x, weights = f.at(rows, kind, [(row, self.features)]), f.at(kernel, kind, [(unit, self.features)])
            bias, place = f.at(biases, kind, [(unit, 1)]), f.at(targets, kind, [(row, self.units), (unit, 1)])
            net = f.value(f"fadd {kind} {self._dot(f, x, weights)}, {_load(f, kind, bias)}")
            target = _load(f, kind, place)
            if self.is_threshold:
                is_wrong = f.value(f"fcmp ole {kind} {f.value(f'fmul {kind} {target}, {net}')}, 0.0")
                error = f.value(f"select i1 {is_wrong}, {kind} {target}, {kind} 0.0")
            else:
                error = f.value(f"fsub {kind} {target}, {net}")
            f.do(f"store {kind} {error}, ptr {place}")
            with f.loop(0, f.value(f"zext i1 {f.value(f'fcmp une {kind} {error}, 0.0')} to i64")):  # An `if`.
                _add_product(f, kind, bias, error, bias_rate)
                step = f.value(f"fmul {kind} {error}, {rate}")
                first = f.value(f"insertelement <1 x {kind}> poison, {kind} {step}, i32 0")
                for start, size in f.tiles(self.features, _LANES):
                    steps, vector = _shuffled(f, f"<1 x {kind}>", first, [0] * size), f"<{size} x {kind}>"
                    inputs = _load(f, vector, self._at(f, x, start))
                    _add_product(f, vector, self._at(f, weights, start), steps, inputs)

    def _at(self, f: Function, row: str, column: Index) -> str:
        return f.at(row, self.kind, [(column, 1)])

    def _dot(self, f: Function, left: str, right: str) -> str:
        kind, whole = self.kind, f"<{_LANES} x {self.kind}>"
        sums = f.variable(whole)
        f.do(f"store {whole} zeroinitializer, ptr {sums}")
        for start, size in f.tiles(self.features, _LANES):
            vector, padded = f"<{size} x {kind}>", [min(lane, size) for lane in range(_LANES)]
            parts = (_load(f, vector, self._at(f, row, start)) for row in (left, right))
            _add_product(f, whole, sums, *(_shuffled(f, vector, part, padded) for part in parts))
        reduce = f"{kind} @llvm.vector.reduce.fadd.v{_LANES}f{32 if kind == 'float' else 64}"
        f.declarations.add(f"declare {reduce}({kind}, {whole})")
        return f.value(f"call reassoc {reduce}({kind} 0.0, {whole} {_load(f, whole, sums)})")


@functools.lru_cache(64)
def _is_sound(loop: _Loop) -> bool:
    """Whether the generated code does what `interpret` does, on numbers that leave nothing to round."""
    draw = np.random.default_rng(0).choice
    dtype = np.float32 if loop.kind == "float" else np.float64
    shapes = (2, loop.features), (2, loop.units), (loop.units, loop.features), loop.units, 2
    expected = [draw(np.array([-1, 1], dtype), shape) for shape in shapes]
    actual = [array.copy() for array in expected]
    loop.interpret(*expected)
    try:
        with compiler.compiling():
            loop.run(*actual)
        if not all(map(np.allclose, actual, expected)):
            raise compiler.CompileError("its learning rule gives other weights than NumPy's")
    except compiler.CompileError as error:
        compiler.warn_of_fallback(error)
        return False
    return True


def _load(f: Function, kind: str, pointer: str) -> str:
    return f.value(f"load {kind}, ptr {pointer}, align 1")


def _add_product(f: Function, kind: str, pointer: str, left: str, right: str) -> None:
    total = f.value(f"fadd {kind} {_load(f, kind, pointer)}, {f.value(f'fmul {kind} {left}, {right}')}")
    f.do(f"store {kind} {total}, ptr {pointer}, align 1")


def _shuffled(f: Function, kind: str, vector: str, lanes: list[int]) -> str:
    """Pick lanes of a vector. The one after its last is zero."""
    picks = ", ".join(f"i32 {lane}" for lane in lanes)
    return f.value(f"shufflevector {kind} {vector}, {kind} zeroinitializer, <{len(lanes)} x i32> <{picks}>")
