"""Functions of single elements, with NumPy's broadcasting."""

from collections.abc import Callable

import torch
from torch import Tensor

from kerasish.core.tensors import as_float64
from kerasish.ops import dispatch
from kerasish.ops.dispatch import Operand, as_floats, operation, promoted


def _binary(name: str, kernel: Callable[..., Tensor], floats: bool = False) -> Callable[..., Tensor]:
    takes_numbers = kernel in (torch.add, torch.sub, torch.mul, torch.div)

    def function(x1: Operand, x2: Operand) -> Tensor:
        # Left as it is, a number costs no tensor, and is not rounded to half precision.
        if takes_numbers and type(x2) in (int, float) and isinstance(x1, Tensor) and x1.is_floating_point():
            return kernel(x1, x2)
        x1, x2 = promoted(x1, x2)
        return kernel(as_floats(x1), as_floats(x2)) if floats else kernel(x1, x2)

    function.__doc__ = f"Return `{name}` of each pair of elements, after broadcasting."
    return operation(function, name)


abs = absolute = dispatch.unary("absolute", torch.abs, Tensor)
negative = dispatch.unary("negative", torch.neg, Tensor)
sign = dispatch.unary("sign", torch.sign, Tensor)
square = dispatch.unary("square", torch.square, Tensor)
logical_not = dispatch.unary("logical_not", torch.logical_not, Tensor)
isfinite = dispatch.unary("isfinite", torch.isfinite, Tensor)
isinf = dispatch.unary("isinf", torch.isinf, Tensor)
isnan = dispatch.unary("isnan", torch.isnan, Tensor)
trunc = dispatch.unary("trunc", torch.trunc, Tensor)
ceil = dispatch.unary("ceil", torch.ceil)
floor = dispatch.unary("floor", torch.floor)
reciprocal = dispatch.unary("reciprocal", torch.reciprocal)
sqrt = dispatch.unary("sqrt", torch.sqrt)
rsqrt = dispatch.unary("rsqrt", torch.rsqrt)
exp = dispatch.unary("exp", torch.exp)
expm1 = dispatch.unary("expm1", torch.expm1)
log = dispatch.unary("log", torch.log)
log1p = dispatch.unary("log1p", torch.log1p)
log2 = dispatch.unary("log2", torch.log2)
log10 = dispatch.unary("log10", torch.log10)
sin = dispatch.unary("sin", torch.sin)
cos = dispatch.unary("cos", torch.cos)
tan = dispatch.unary("tan", torch.tan)
sinh = dispatch.unary("sinh", torch.sinh)
cosh = dispatch.unary("cosh", torch.cosh)
arcsin = dispatch.unary("arcsin", torch.asin)
arccos = dispatch.unary("arccos", torch.acos)
arctan = dispatch.unary("arctan", torch.atan)
arcsinh = dispatch.unary("arcsinh", torch.asinh)
arccosh = dispatch.unary("arccosh", torch.acosh)
arctanh = dispatch.unary("arctanh", torch.atanh)
erf = dispatch.unary("erf", torch.erf)
erfinv = dispatch.unary("erfinv", torch.erfinv)

add = _binary("add", torch.add)
subtract = _binary("subtract", torch.sub)
multiply = _binary("multiply", torch.mul)
divide = true_divide = _binary("divide", torch.div, floats=True)
floor_divide = _binary("floor_divide", torch.floor_divide)
mod = _binary("mod", torch.remainder)
maximum = _binary("maximum", torch.maximum)
minimum = _binary("minimum", torch.minimum)
arctan2 = _binary("arctan2", torch.atan2, floats=True)
logaddexp = _binary("logaddexp", torch.logaddexp, floats=True)
equal = _binary("equal", torch.eq)
not_equal = _binary("not_equal", torch.ne)
greater = _binary("greater", torch.gt)
greater_equal = _binary("greater_equal", torch.ge)
less = _binary("less", torch.lt)
less_equal = _binary("less_equal", torch.le)
logical_and = _binary("logical_and", torch.logical_and)
logical_or = _binary("logical_or", torch.logical_or)
logical_xor = _binary("logical_xor", torch.logical_xor)


@operation
def power(x1: Operand, x2: Operand) -> Tensor:
    """Return x1 to the power of x2."""
    base, exponent = promoted(x1, x2)
    # torch has much faster kernels for the common exponents, when it is given them as numbers.
    return base.pow(x2 if type(x2) in (int, float) else exponent)


@operation
def divide_no_nan(x1: Operand, x2: Operand) -> Tensor:
    """Return x1 / x2, and 0 with a zero gradient where x2 is 0."""
    x1, x2 = promoted(x1, x2)
    zero = x2 == 0
    return torch.where(zero, 0, divide(x1, torch.where(zero, 1, x2)))


@operation
def clip(x: Operand, x_min: Operand, x_max: Operand) -> Tensor:
    """Limit x to an interval. None leaves that side open."""
    x, low, high = promoted(x, *(False if limit is None else limit for limit in (x_min, x_max)))
    return x.clamp(None if x_min is None else low, None if x_max is None else high)


@operation
def round(x: Tensor, decimals: int = 0) -> Tensor:
    """Round to a number of decimals, with halves going to the even neighbour."""
    if x.is_floating_point():
        return x.round(decimals=decimals)
    return x if decimals >= 0 else as_float64(x).round(decimals=decimals).to(x)


@operation
def nan_to_num(
    x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, the latter by the largest finite numbers unless told otherwise."""
    return x.nan_to_num(nan, posinf, neginf)


@operation
def isclose(
    x1: Operand, x2: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether |x1 - x2| <= atol + rtol * |x2|."""
    x1, x2 = promoted(x1, x2)
    return torch.isclose(x1, x2, rtol, atol, equal_nan)
