"""Write one kernel as LLVM's text: counted loops over addresses, and arithmetic on vectors."""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, Union

import torch

from kerasish.compiler.cpu.target import Target

# An integer that is known now, or the name of one that the kernel computes.
Index: TypeAlias = int | str
Value: TypeAlias = Union["Vector", float]
Operator: TypeAlias = Callable[["Vector", Value], "Vector"]

# The place in `bases` where a kernel notes an index out of range.
FAULT = 1

STORED_AS = {
    torch.float32: "float",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.uint8: "i8",
    torch.bool: "i8",
}
_HELD_AS = STORED_AS | {torch.bool: "i1", torch.uint8: "i32", torch.int16: "i32"}
_BY_WIDTH = ("i1", "i8", "i16", "i32", "i64", "float", "double")
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Operator:
    def write(x: "Vector", other: Value) -> "Vector":
        left, right = x.kernel.alike(*((other, x) if reflected else (x, other)))
        operation = on_floats if left.is_float else on_integers
        return x.kernel.vector(left.kind, f"{operation} {left}, {right.text}")

    return write


def _comparison(on_floats: str, on_integers: str) -> Operator:
    def write(x: "Vector", other: Value) -> "Vector":
        left, right = x.kernel.alike(x, other, at_least="i32")
        test = f"fcmp {on_floats}" if left.is_float else f"icmp {on_integers}"
        return x.kernel.vector("i1", f"{test} {left}, {right.text}")

    return write


class Vector:
    """A value in a kernel, one number to a lane. Python's operators write the instructions."""

    def __init__(self, kernel: "Function", kind: str, text: str) -> None:
        self.kernel, self.kind, self.text = kernel, kind, text

    def __str__(self) -> str:
        return f"{self.kernel.type_of(self.kind)} {self.text}"

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "double")

    def to(self, kind: str) -> "Vector":
        if kind == self.kind:
            return self
        if kind == "i1":
            return self.differs(0)
        widens, is_unsigned = _BY_WIDTH.index(kind) > _BY_WIDTH.index(self.kind), self.kind in ("i1", "i8")
        if self.is_float:
            cast = "fpext" if widens else "fptrunc" if kind == "float" else "fptosi"
        elif kind in ("float", "double"):
            cast = "uitofp" if is_unsigned else "sitofp"
        else:
            cast = "trunc" if not widens else "zext" if is_unsigned else "sext"
        return self.kernel.vector(kind, f"{cast} {self} to {self.kernel.type_of(kind)}")

    def bits_as(self, kind: str) -> "Vector":
        return self.kernel.vector(kind, f"bitcast {self} to {self.kernel.type_of(kind)}")

    def intrinsic(self, name: str, *others: Value) -> "Vector":
        values = self.kernel.alike(self, *others)
        kind = values[0].kind
        return self.kernel.vector(kind, self.kernel.call(self.kernel.type_of(kind), name, [kind], values))

    def multiply_add(self, factor: Value, addend: Value) -> "Vector":
        return self.intrinsic("fmuladd", factor, addend)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    _times = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")
    differs = _comparison("une", "ne")

    def __mul__(self, other: Value) -> "Vector":
        return self if type(other) is int and other == 1 else self._times(other)

    __rmul__ = __mul__

    def __neg__(self) -> "Vector":
        return self * -1.0

    def where(self, if_true: Value, if_false: Value) -> "Vector":
        first, second = self.kernel.alike(if_true, if_false)
        return self.kernel.vector(first.kind, f"select {self.to('i1')}, {first}, {second}")


class Function:
    """The body of `void kernel(arguments, bases, first, last)`, which does its shares `first` to `last`.

    Argument i is the address `bases[arguments[2i]] + arguments[2i + 1]`. Every size and stride is a constant.
    """

    def __init__(self, target: Target) -> None:
        self.lanes, self.registers = target.lanes, target.registers
        self.shares = 1
        self.declarations: set[str] = set()
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self, name: str) -> str:
        head = f"define void @{name}(ptr %arguments, ptr %bases, i64 %first, i64 %last) #0 {{"
        return "\n".join([head, *self._variables, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        self._count += 1
        self.do(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def variable(self, kind: str) -> str:
        """Return the address of a local variable, which LLVM turns into a register if it can."""
        self._count += 1
        self._variables.append(f"%v{self._count} = alloca {kind}, align 64")
        return f"%v{self._count}"

    def call(self, result: str, name: str, kinds: Sequence[str], arguments: Sequence[Vector | str]) -> str:
        """Return the call of an intrinsic that is overloaded on vectors of `kinds`, or on "p0", a pointer."""
        suffixes = [kind if kind == "p0" else f"v{self.lanes}{_SUFFIXES.get(kind, kind)}" for kind in kinds]
        callee, typed = ".".join(["@llvm", name, *suffixes]), list(map(str, arguments))
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in typed]
        self.declarations.add(f"declare {result} {callee}({', '.join(types)})")
        return f"call {result} {callee}({', '.join(typed)})"

    # Loops and addresses

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index) -> Iterator[Index]:
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        counter = self.variable("i64")
        test, body, end = (f"{counter[1:]}.{part}" for part in ("test", "body", "end"))
        self.do(f"store i64 {start}, ptr {counter}\nbr label %{test}\n{test}:")
        index = self.value(f"load i64, ptr {counter}")
        self.do(f"br i1 {self.value(f'icmp slt i64 {index}, {stop}')}, label %{body}, label %{end}\n{body}:")
        yield index
        self.do(f"store i64 {self.value(f'add nsw i64 {index}, 1')}, ptr {counter}\nbr label %{test}\n{end}:")

    def tiles(self, total: int, size: int, shared: bool = False) -> Iterator[tuple[Index, int]]:
        """Yield (start, length) inside a loop over whole tiles, and once more for a shorter last one.

        With `shared`, each tile is one of the shares that threads divide among themselves.
        """
        whole, rest = divmod(total, size)
        if shared:
            self.shares = whole + bool(rest)
        for start, stop, length in ((0, whole, size), (whole, whole + bool(rest), rest)):
            if start < stop:
                first = self._bound("sgt", "%first", start) if shared else start
                last = self._bound("slt", "%last", stop) if shared else stop
                with self.loop(first, last) as i:
                    yield i * size if isinstance(i, int) else self.value(f"mul nsw i64 {i}, {size}"), length

    def grid(self, sizes: Sequence[int], shared: bool = False) -> Iterator[tuple[Index, ...]]:
        """Yield the indices inside nested loops, of which the outermost may be shared."""
        if not sizes:
            yield ()
            return
        for index, _ in self.tiles(sizes[0], 1, shared):
            for others in self.grid(sizes[1:]):
                yield index, *others

    def _bound(self, test: str, name: str, limit: int) -> str:
        is_within = self.value(f"icmp {test} i64 {name}, {limit}")
        return self.value(f"select i1 {is_within}, i64 {name}, i64 {limit}")

    def argument(self, position: int) -> str:
        slot, offset = (
            self.value(f"load i64, ptr {self.at('%arguments', 'i64', [(2 * position + half, 1)])}")
            for half in (0, 1)
        )
        base = self.value(f"load i64, ptr {self.at('%bases', 'i64', [(slot, 1)])}")
        return self.value(f"inttoptr i64 {self.value(f'add i64 {base}, {offset}')} to ptr")

    def at(self, pointer: str, kind: str, steps: Iterable[tuple[Index, int]]) -> str:
        """Return the address that lies the sum of index * stride elements further on."""
        constant = 0
        for index, stride in steps:
            if isinstance(index, int):
                constant += index * stride
            elif stride:
                pointer = self.value(f"getelementptr [{stride} x {kind}], ptr {pointer}, i64 {index}")
        return self.value(f"getelementptr {kind}, ptr {pointer}, i64 {constant}") if constant else pointer

    # Vectors

    def type_of(self, kind: str) -> str:
        return f"<{self.lanes} x {kind}>"

    def vector(self, kind: str, instruction: str) -> Vector:
        return Vector(self, kind, self.value(instruction))

    def constant(self, number: float, kind: str) -> Vector:
        if kind in ("float", "double"):
            text = f"0x{struct.pack('>d', ctypes.c_float(number).value).hex()}"
        else:
            text = str(int(bool(number) if kind == "i1" else number))
        return Vector(self, kind, f"<{', '.join([f'{kind} {text}'] * self.lanes)}>")

    def listed(self, kind: str, numbers: Iterable[int]) -> Vector:
        return Vector(self, kind, f"<{', '.join(f'{kind} {int(number)}' for number in numbers)}>")

    def first_lanes(self, count: int) -> Vector:
        return self.listed("i1", (lane < count for lane in range(self.lanes)))

    def alike(self, *values: Value, at_least: str = "i1") -> list[Vector]:
        """Bring vectors and Python numbers to the widest of their kinds."""
        kinds = [value.kind if isinstance(value, Vector) else _kind_of(value) for value in values]
        kind = max([at_least, *kinds], key=_BY_WIDTH.index)
        return [x.to(kind) if isinstance(x, Vector) else self.constant(x, kind) for x in values]

    def as_dtype(self, value: Value, dtype: torch.dtype) -> Vector:
        """Return what a tensor of this type would hold of `value`."""
        vector = value if isinstance(value, Vector) else self.alike(value)[0]
        return (vector if dtype is torch.bool else vector.to(STORED_AS[dtype])).to(_HELD_AS[dtype])

    def shuffle(self, first: Vector, second: Vector, lanes: Iterable[int]) -> Vector:
        return self.vector(first.kind, f"shufflevector {first}, {second}, {self.listed('i32', lanes)}")

    def load(self, pointer: str, dtype: torch.dtype, stride: int, count: int) -> Vector:
        """Read `count` lanes. A stride of 0 repeats one element."""
        kind = STORED_AS[dtype]
        whole, zeros = self.type_of(kind), Vector(self, kind, "zeroinitializer")
        if stride == 0:
            element = self.value(f"load {kind}, ptr {pointer}")
            first = self.vector(kind, f"insertelement {zeros}, {kind} {element}, i32 0")
            instruction = f"shufflevector {first}, {zeros}, {self.type_of('i32')} zeroinitializer"
        elif stride == 1 and count == self.lanes:
            instruction = f"load {whole}, ptr {pointer}, align 1"
        else:
            kinds, where = self._masked(pointer, kind, stride, count)
            name = "masked.load" if stride == 1 else "masked.gather"
            instruction = self.call(whole, name, kinds, [*where, zeros])
        return self.vector(kind, instruction).to(_HELD_AS[dtype])

    def store(self, value: Vector, pointer: str, dtype: torch.dtype, stride: int, count: int) -> None:
        """Write `count` lanes."""
        kind = STORED_AS[dtype]
        value = value.to(kind)
        if count == 1:
            self.do(f"store {kind} {self.value(f'extractelement {value}, i32 0')}, ptr {pointer}")
        elif stride == 1 and count == self.lanes:
            self.do(f"store {value}, ptr {pointer}, align 1")
        else:
            kinds, where = self._masked(pointer, kind, stride, count)
            name = "masked.store" if stride == 1 else "masked.scatter"
            self.do(self.call("void", name, kinds, [value, *where]))

    def _masked(self, pointer: str, kind: str, stride: int, count: int) -> tuple[list[str], list[str]]:
        """Return a masked intrinsic's overloads, and its arguments for the addresses, alignment and lanes."""
        overload, place = "p0", f"ptr {pointer}"
        if stride != 1:
            offsets = self.listed("i64", (lane * stride for lane in range(self.lanes)))
            overload, place = "ptr", str(self.vector("ptr", f"getelementptr {kind}, {place}, {offsets}"))
        return [kind, overload], [place, "i32 1", str(self.first_lanes(count))]


class Register:
    """A vector that changes from one turn of a loop to the next."""

    def __init__(self, initial: Vector) -> None:
        self._kernel, self._kind = initial.kernel, initial.kind
        self._type = self._kernel.type_of(self._kind)
        self._address = self._kernel.variable(self._type)
        self.set(initial)

    def get(self) -> Vector:
        return self._kernel.vector(self._kind, f"load {self._type}, ptr {self._address}")

    def set(self, value: Vector) -> None:
        self._kernel.do(f"store {value}, ptr {self._address}")


def _kind_of(number: float) -> str:
    if isinstance(number, bool):
        return "i1"
    return "float" if isinstance(number, float) else "i32" if -(2**31) <= number < 2**31 else "i64"
