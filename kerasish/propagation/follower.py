"""The mode that sees torch's calls. It starts with the first tagged tensor, so other code runs at full speed."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasish import tags, torch_private, tree
from kerasish.propagation import logits, masks, rules
from kerasish.propagation.calls import JOINS, VIEWS, Call, name_of

Result = TypeVar("Result")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        follower, name, kwargs = _state.follower, name_of(function), kwargs or {}
        if follower is None or name in rules.IGNORED:
            return function(*args, **kwargs)
        is_masked = follower.has_masks and any(map(tags.is_padded, tree.flatten((args, kwargs))))
        if not (is_masked or name in logits.KEEPING):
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
    # The mask of the sequence that single steps were last taken from, and how many were taken in all.
    looped: Tensor | None = None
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
        """After a loop over a sequence's steps, a stack of as many results has that sequence's mask."""
        outs, first = tree.flatten(result), call.args[0] if call.args else None
        if any(map(tags.is_padded, outs)):
            return
        if call.name in VIEWS and tags.get_mask(first) is not None:
            self.looped, self.steps_taken = tags.get_mask(first), self.steps_taken + len(outs)
        elif call.name in JOINS and self.looped is not None and self.looped.ndim == 2 <= result.ndim:
            axis, steps = call.join_axis(result.ndim), len(first or ())
            for mask in (self.looped, masks.derived(self.looped.T, self.looped)):
                if (
                    axis < 2
                    and mask.shape == result.shape[:2]
                    and 1 < steps == mask.shape[axis] <= self.steps_taken
                ):
                    return tags.set_masks(result, mask)

    def switch(self, is_active: bool) -> None:
        if is_active is not self.is_active and self.depth is not None:
            self.is_active = is_active
            torch_private.insert_mode(_MODE, self.depth) if is_active else torch_private.remove_mode(_MODE)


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
    return result


def notice(tensor: Tensor) -> Tensor:
    """Have the running code followed from here on, since `tensor` has just been given logits."""
    if _state.follower is not None:
        _state.follower.switch(True)
    return tensor


def keeping_logits(function: Callable[..., Result], x: Any, *args: Any) -> Result:
    """Call a function that only moves, selects or joins the elements of `x`, and keep their logits."""
    if tags.may_have_logits(x[0] if type(x) in (list, tuple) and x else x):
        follower = _state.follower
        if follower is None or not follower.is_active:
            return call(function, (x, *args), {}, follows_masks=False)
    return function(x, *args)
