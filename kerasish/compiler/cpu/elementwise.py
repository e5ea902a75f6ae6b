"""aten's elementwise operations on vectors, under their own names and with their own arguments."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kerasish.compiler.cpu.ir import Value, Vector

_LN2_HIGH = 355 / 512  # Short enough that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients rise from the constant term."""
    *lower, highest = coefficients
    return functools.reduce(x.multiply_add, reversed(lower), x.kernel.constant(highest, "float"))


def _clamp(x: Vector, min: Value | None = None, max: Value | None = None) -> Vector:
    """NaN passes, from either side."""
    for limit, beyond in ((min, operator.lt), (max, operator.gt)):
        if limit is not None:
            is_cut = beyond(x, limit)
            x = (is_cut | limit.differs(limit) if isinstance(limit, Vector) else is_cut).where(limit, x)
    return x


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Write x as n ln 2 + r with a small r, and return 2^(n - 1) and e^r - 1."""
    x = _clamp(x, -86.6, 89.0)
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    half_power = ((shifted.bits_as("i32") + 126) << 23).bits_as("float")
    return half_power, (r * r).multiply_add(_polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)


def _exp(x: Vector) -> Vector:
    half_power, rest = _exp_parts(x)
    # What would be nearly denormal is zero, since many CPUs are slow on denormal numbers.
    return (x < -86.6).where(0.0, half_power.multiply_add(rest, half_power) * 2)


def _expm1(x: Vector) -> Vector:
    half_power, rest = _exp_parts(x)
    return half_power.multiply_add(rest, half_power - 0.5) * 2


def _tanh(x: Vector) -> Vector:
    grown = _expm1(_clamp(x * 2, max=40.0))
    return grown / (grown + 2)


def _log(x: Vector) -> Vector:
    """Write x as 2^n m with m near 1. Then log m = 2 artanh(s), with s = (m - 1) / (m + 1)."""
    is_tiny = x < 2.0**-100
    bits = is_tiny.where(x * 2.0**24, x).bits_as("i32")
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    m = (bits - (exponent << 23)).bits_as("float")
    s, n = (m - 1) / (m + 1), exponent.to("float") - is_tiny.where(24.0, 0.0)
    result = n * _LN2_HIGH + n.multiply_add(
        _LN2_LOW, s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)])
    )
    return ((x > 0) & (x < math.inf)).where(result, x.equals(0).where(-math.inf, (x < 0).where(math.nan, x)))


def _log1p(x: Vector) -> Vector:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).where(x, _log(rounded) * (x / (rounded - 1)))


def _sqrt(x: Vector) -> Vector:
    return x.intrinsic("sqrt")


def _sign(x: Vector) -> Vector:
    return (x > 0).to("float") - (x < 0).to("float")


def _lerp(start: Vector, end: Vector, weight: Value) -> Vector:
    share = start.kernel.alike(weight, start)[0]
    return (share < 0.5).where(start + share * (end - start), end - (end - start) * (1 - share))


POWERS: dict[float, Callable[[Vector], Vector]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _sqrt,
    -0.5: lambda x: 1 / _sqrt(x),
    -1: lambda x: 1 / x,
}

# These make floats, and every tensor that they take is turned into floats first.
ARITHMETIC: dict[str, Callable[..., Vector]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "lerp": _lerp,
    "abs": lambda x: x.intrinsic("fabs"),
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": POWERS[-1],
    "sqrt": _sqrt,
    "rsqrt": POWERS[-0.5],
    "pow": lambda x, exponent: POWERS[exponent](x),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "clamp": _clamp,
    "clamp_min": lambda x, limit: _clamp(x, min=limit),
    "clamp_max": lambda x, limit: _clamp(x, max=limit),
    "maximum": lambda x, y: _clamp(x, min=y),
    "minimum": lambda x, y: _clamp(x, max=y),
    "threshold": lambda x, limit, value: (x <= limit).where(value, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "threshold_backward": lambda gradient, x, limit: (x <= limit).where(0.0, gradient),
    "leaky_relu_backward": lambda gradient, x, slope, is_result: (x > 0).where(gradient, gradient * slope),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
}

# These take and make any type.
CHOICES: dict[str, Callable[..., Any]] = {
    "copy": lambda source, non_blocking=False: source,
    "fill": lambda value: value,
    "zero": lambda: 0,
    "where": Vector.where,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "eq": Vector.equals,
    "ne": Vector.differs,
    "isnan": lambda x: x.differs(x),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda x, y: x.to("i1") & x.kernel.as_dtype(y, torch.bool),
    "logical_or": lambda x, y: x.to("i1") | x.kernel.as_dtype(y, torch.bool),
}
# What the bitwise operations mean for booleans.
ON_BOOLEANS = {"bitwise_not": "logical_not", "bitwise_and": "logical_and", "bitwise_or": "logical_or"}
# These do not read the tensor that they write.
OVERWRITING = ("copy", "fill", "zero")

# Each reduction's starting value and step.
REDUCTIONS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "sum": (0.0, operator.add),
    "amax": (-math.inf, ARITHMETIC["maximum"]),
}
