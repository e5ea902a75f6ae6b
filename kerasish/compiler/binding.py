"""The cheapest way to call a kernel from Python.

`torch.addmm(..., out=)` costs a third of `torch.ops.aten.addmm(...)`, but nothing says which binding leads to
which kernel. So we try each one under a dispatch mode that stops at the first kernel, and compare.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasish.compiler.graph import Call, Operand, map_operands
from kerasish.core import torch_private, tree


class Binding(NamedTuple):
    """A function, and the keyword under which it takes its results if it can write them in place."""

    function: Callable[..., Any]
    out_keyword: str | None = None


_known: dict[Any, Binding] = {}


def bind(call: Call) -> Binding:
    """Return the fastest function that runs exactly this call's kernel."""
    leaves = tree.flatten((call.args, call.kwargs, call.results))
    kinds = tuple(leaf.shape == () if isinstance(leaf, Operand) else type(leaf) for leaf in leaves)
    if (key := (call.op, tuple(call.kwargs), kinds)) not in _known:
        fitting = (binding for binding in _candidates(call) if _reaches_kernel(binding, call))
        _known[key] = next(fitting, Binding(call.op))
    return _known[key]


def _candidates(call: Call) -> Iterator[Binding]:
    spaces = (space for space in torch_private.BINDING_SPACES if hasattr(space, call.name))
    functions = [getattr(space, call.name) for space in spaces]
    # Any other `out` form is code of its own: batch norm's misreads some layouts, and a loss's moves its result.
    is_one_kernel = torch.Tag.pointwise in call.op.tags or torch_private.is_structured(call.op)
    results = tree.flatten(call.results)
    if is_one_kernel and not call.changes and all(isinstance(result, Operand) for result in results):
        # Only keywords that exist: torch's complaint about another has crashed with the Windows wheels.
        forms = (getattr(call.op.overloadpacket, name) for name in call.op.overloadpacket.overloads())
        own = [
            torch_private.written_arguments(form) for form in forms if torch.Tag.generated not in form.tags
        ]
        for keyword in {"out" if len(out) > 1 else out[0][1] for out in own if out} & {"out", "grad_input"}:
            yield from (Binding(function, keyword) for function in functions)
    yield from map(Binding, functions)


class _Reached(Exception):
    pass


class _StopAtKernel(torch_private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(op, args, kwargs or {})


def _reaches_kernel(binding: Binding, call: Call) -> bool:
    args, kwargs, results = map_operands(_placeholder, (call.args, call.kwargs, call.results))
    out = {binding.out_keyword: results} if binding.out_keyword else {}
    try:
        with _StopAtKernel():
            binding.function(*args, **kwargs, **out)
    except _Reached as reached:
        op, seen_args, seen_kwargs = reached.args
    except (TypeError, RuntimeError):
        return False
    else:
        return False
    if binding.out_keyword:
        # A generated `out` form only wraps the allocating kernel in a copy.
        same_kernel = op.overloadpacket is call.op.overloadpacket and torch.Tag.generated not in op.tags
    else:
        same_kernel = op is call.op
    seen = tree.flatten((seen_args, [seen_kwargs.get(keyword) for keyword in kwargs]))
    sent = tree.flatten((args, list(kwargs.values())))
    return same_kernel and len(seen) == len(sent) and all(map(_is_same, seen, sent))


def _placeholder(operand: Operand) -> Tensor:
    return torch.empty((), dtype=operand.dtype, device=operand.memory.device).expand(operand.shape)


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return isinstance(first, torch.Generator) or first == second
