"""One call of a torch function, and where it puts the elements of its input if it only moves them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kerasish.core import tree

VIEWS = frozenset(
    """__getitem__ select narrow split split_with_sizes chunk tensor_split unbind permute transpose swapaxes
    swapdims movedim moveaxis t T mT squeeze unsqueeze expand expand_as broadcast_to unfold diagonal""".split()
)
RESHAPES = frozenset("reshape reshape_as view view_as flatten unflatten ravel".split())
PICKS = frozenset("index_select gather take_along_dim".split())
COPIES = PICKS | frozenset("flip roll tile repeat repeat_interleave interpolate".split())
MOVES = VIEWS | RESHAPES | COPIES
CASTS = frozenset("clone contiguous data detach to type type_as float double half bfloat16 cpu cuda".split())
JOINS = frozenset("cat concat concatenate hstack vstack stack".split())


def name_of(function: Any) -> str:
    """Return the name of a torch function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


class Call(NamedTuple):
    """A torch function with its arguments. `fills` says whether it may be given other values for padding."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fills: bool

    def run(self, *first: Any, **changes: Any) -> Any:
        """Make the call, with other first arguments or keywords if any are given."""
        return self.function(*first, *self.args[len(first) :], **self.kwargs | changes)

    def argument(self, position: int, keywords: str, default: Any = None) -> Any:
        """Return the argument that is given at this position, or by one of these keywords."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[key] for key in keywords.split() if key in self.kwargs), default)

    def is_move(self) -> bool:
        """Whether each element of the result is one of the first argument's."""
        return self.name in MOVES and self.kwargs.get("mode", "nearest").startswith("nearest")

    def picks_by_indices(self) -> bool:
        """Whether this is indexing by a tensor or a list, which copies."""
        keys = self.args[1] if self.name == "__getitem__" else ()
        return any(isinstance(key, (Tensor, list)) for key in (keys if isinstance(keys, tuple) else [keys]))

    def join_axis(self, rank: int) -> int:
        """Return the axis along which one of `JOINS` joins, for a result of this rank."""
        return self.argument(1, "dim axis", int(self.name == "hstack")) % rank


def moved(call: Call, marks: Tensor, result: Any) -> list[Tensor]:
    """Move `marks`, which broadcast to the call's input, as the call moves that. One for each result.

    An axis along which the marks do not vary keeps the size 1. That is how axes are told apart, without a look
    at any value.
    """
    x = call.args[0]
    if call.name in RESHAPES:
        return [_compact(_reshaped(marks, x.shape, result.shape))]
    if call.name in VIEWS and not (call.picks_by_indices() and result.ndim == x.ndim):
        return list(map(_compact, tree.flatten(call.run(marks.expand(x.shape)))))
    whole = call.run(marks.to(x.dtype).expand(x.shape)).bool()
    first = varying_rank(marks) if call.name in VIEWS else 0
    even = tuple(axis for axis in range(first - x.ndim, 0) if marks.shape[axis] == 1)
    return [whole.any(even, keepdim=True) if even and whole.ndim >= x.ndim else whole]


def _reshaped(marks: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    rank = varying_rank(marks)
    cells = math.prod(old[:rank])
    for count in range(len(new) + 1):
        if math.prod(new[:count]) == cells:
            head = marks.expand((*old[:rank], *marks.shape[rank:]))
            return head.reshape((*new[:count], *[1] * (len(new) - count)))
    return marks.expand(old).reshape(new)


def _compact(marks: Tensor) -> Tensor:
    return marks[tuple(slice(1 if stride == 0 else None) for stride in marks.stride())]


def varying_rank(marks: Tensor) -> int:
    """Return the number of axes up to the last one whose size is not 1."""
    return max([0, *(axis + 1 for axis, size in enumerate(marks.shape) if size != 1)])
