"""The mode that sees torch's calls. It starts with the first tagged tensor, so other code runs at full speed."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasish.core import tags, torch_private, tree
from kerasish.core.propagation import logits, masks, rules
from kerasish.core.propagation.calls import JOINS, VIEWS, Call, name_of

Result = TypeVar("Result")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        follower, name, kwargs = _state.follower, name_of(function), kwargs or {}
        if follower is None or name in rules.IGNORED:
            return function(*args, **kwargs)
        is_masked = follower.has_masks and any(map(tags.is_padded, tree.flatten((args, kwargs))))
        has_work = is_masked or name in logits.KEEPING or follower.steps_taken
        # Recomputing happens during the backward pass, where nothing follows it.
        if not has_work or torch_private.may_be_recomputed():
            return function(*args, **kwargs)
        call = Call(function, name, args, kwargs, follower.fills)
        _state.follower = None
        try:
            result = rules.run(call) if is_masked else call.run()
            logits.carry(call, result)
            if follower.has_masks:
                follower.follow_loop(call, result)
        finally:
            _state.follower = follower
        return result


_MODE = _Mode()


class _Follower:
    """What is known of the code that is being followed."""

    has_masks = is_active = False
    # How many single steps have been taken from masked sequences.
    steps_taken = 0

    def __init__(self, follows_masks: bool, fills: bool, depth: int | None) -> None:
        """`depth` is the number of modes around the code. With None, the mode is on throughout."""
        self.follows_masks, self.fills, self.depth = follows_masks, fills, depth

    def notice(self, values: Iterable[Any]) -> None:
        for value in values:
            if not isinstance(value, Tensor):
                if isinstance(value, (dict, list, tuple)):
                    self.notice(tree.flatten(value))
            elif self.follows_masks and tags.is_padded(value):
                self.has_masks = True
                self.switch(True)
            elif tags.may_have_logits(value):
                self.switch(True)

    def follow_loop(self, call: Call, result: Any) -> None:
        """After a loop over a sequence's steps, a stack of one result from each has that sequence's mask."""
        outs, first = tree.flatten(result), call.args[0] if call.args else None
        if any(map(tags.is_padded, outs)):
            return
        if call.name in VIEWS and (mask := tags.get_mask(first)) is not None:
            for out in outs:
                self.steps_taken += 1
                out._last_step = self.steps_taken, mask
        elif call.name in JOINS and (looped := _mask_of_loop(first)) is not None and result.ndim >= 2:
            axis = call.join_axis(result.ndim)
            for mask in (looped, masks.derived(looped.T, looped)):
                if axis < 2 and mask.shape == result.shape[:2] and len(first or ()) == mask.shape[axis]:
                    return tags.set_masks(result, mask)
        self.pass_step((call.args, call.kwargs), result)

    def pass_step(self, arguments: Any, result: Any) -> None:
        """Note on a result the last step that it was computed from."""
        steps = filter(None, map(_last_step, tree.flatten(arguments))) if self.steps_taken else ()
        if last := max(steps, key=operator.itemgetter(0), default=None):
            for out in tree.flatten(result):
                if type(out) is Tensor and out.ndim:
                    out._last_step = last  # type: ignore[attr-defined]

    def switch(self, is_active: bool) -> None:
        if is_active is not self.is_active and self.depth is not None:
            self.is_active = is_active
            torch_private.insert_mode(_MODE, self.depth) if is_active else torch_private.remove_mode(_MODE)


def _last_step(value: object) -> tuple[int, Tensor] | None:
    return getattr(value, "_last_step", None)


def _mask_of_loop(parts: Any) -> Tensor | None:
    """Each part must have seen a step of its own. Those of a decoder's loop have all seen the encoder's last."""
    steps = [step for step in map(_last_step, parts or ()) if step is not None]
    if len(steps) < 2 or len(steps) < len(parts):
        return None
    moves = {(a[0] < b[0]) - (a[0] > b[0]) for a, b in itertools.pairwise(steps)}
    mask = steps[-1][1]
    return mask if mask.ndim == 2 and moves in ({1}, {-1}) else None


class _State(threading.local):
    def __init__(self) -> None:
        self.follower: _Follower | None = None


_state = _State()


def call(
    function: Callable[..., Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    follows_masks: bool = True,
    fills: bool = True,
) -> Result:
    """Call a function or a module, and carry to its results the tags of its arguments and of what layers return.

    With `fills`, whatever combines steps, such as a sum or a softmax, leaves their padding out.
    """
    if _state.follower is not None:
        return apart(call, function, args, kwargs, follows_masks, fills)
    if not torch.compiler.is_compiling():
        return _followed(_Follower(follows_masks, fills, torch_private.count_modes()), function, args, kwargs)
    # A compiler cannot start the mode halfway.
    leaves = tree.flatten((function, args, kwargs))
    if not (follows_masks and any(tags.is_padded(leaf) or _makes_masks(leaf) for leaf in leaves)):
        return function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():  # It shows a mode only some calls, so this part runs eagerly.
        return torch.compiler.disable(call)(function, args, kwargs, follows_masks, fills)
    with _MODE:
        return _followed(_Follower(follows_masks, fills, None), function, args, kwargs)


def _makes_masks(module: object) -> bool:
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    return any(getattr(part, "makes_mask", False) and getattr(part, "mask_zero", True) for part in parts)


def _followed(follower: _Follower, function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    _state.follower = follower
    try:
        follower.notice((*args, *kwargs.values()))
        return function(*args, **kwargs)
    finally:
        follower.switch(False)
        _state.follower = None


def apart(function: Callable[..., Result], *args: Any) -> Result:
    """Call a function that looks after tags itself, unseen by the code around it until it returns."""
    outer = _state.follower
    if outer is None:
        return function(*args)
    was_active, _state.follower = outer.is_active, None
    outer.switch(False)
    try:
        result = function(*args)
    finally:
        _state.follower = outer
        outer.switch(was_active)
    outer.notice([result])
    outer.pass_step(args, result)
    return result


def notice(tensor: Tensor) -> Tensor:
    """Have the running code followed from here on, since `tensor` has just been given logits."""
    if _state.follower is not None:
        _state.follower.switch(True)
    return tensor


def keeping_logits(function: Callable[..., Result], x: Any, *args: Any) -> Result:
    """Internal. Call a function that only moves, selects or joins the elements of `x`, and keep their logits."""
    if tags.may_have_logits(x[0] if type(x) in (list, tuple) and x else x):
        follower = _state.follower
        if follower is None or not follower.is_active:
            return call(function, (x, *args), {}, follows_masks=False)
    return function(x, *args)
