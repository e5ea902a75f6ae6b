"""The mode that sees torch's calls. It starts with the first tagged tensor, so other code runs at full speed."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasish import tags, torch_private, tree
from kerasish.propagation import logits, rules
from kerasish.propagation.calls import Call, name_of
from kerasish.tree import Tree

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
        finally:
            _state.follower = follower
        return result


_MODE = _Mode()


class _Follower:
    """What is known of the code that is being followed."""

    def __init__(self, follows_masks: bool, fills: bool) -> None:
        self.follows_masks, self.fills = follows_masks, fills
        self.has_masks = self.is_active = False
        self._depth = 0 if torch.compiler.is_compiling() else torch_private.count_modes()

    def notice(self, values: Tree) -> None:
        leaves = tree.flatten(values)
        self.has_masks = self.has_masks or (self.follows_masks and any(map(tags.is_padded, leaves)))
        if self.has_masks or any(map(tags.may_have_logits, leaves)):
            self.switch(True)

    def switch(self, is_active: bool) -> None:
        if is_active is not self.is_active and not torch.compiler.is_compiling():
            self.is_active = is_active
            torch_private.insert_mode(_MODE, self._depth) if is_active else torch_private.remove_mode(_MODE)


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
    module: Any = None,
) -> Result:
    """Call `function`, and carry the tags of its arguments, and of what layers return to it, to its results.

    With `fills`, whatever combines steps, such as a sum or a softmax, leaves their padding out. `module` is
    the one that runs, if any.
    """
    if not torch.compiler.is_compiling():
        return apart(_followed, _Follower(follows_masks, fills), function, args, kwargs)
    # A compiler cannot start the mode halfway.
    parts = () if module is None else module.modules()
    may_mask = any(getattr(part, "makes_mask", False) and getattr(part, "mask_zero", True) for part in parts)
    if not (follows_masks and (may_mask or any(map(tags.is_padded, tree.flatten((args, kwargs)))))):
        return function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():  # It shows a mode only some calls, so this part runs eagerly.
        return torch.compiler.disable(call)(function, args, kwargs, follows_masks, fills, module)
    with _MODE:
        return apart(_followed, _Follower(follows_masks, fills), function, args, kwargs)


def _followed(follower: _Follower, function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    _state.follower = follower
    try:
        follower.notice((args, kwargs))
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
    outer.notice(result)
    return result


def notice(tensor: Tensor) -> Tensor:
    """Have the running code followed from this freshly tagged tensor on."""
    if _state.follower is not None:
        _state.follower.notice(tensor)
    return tensor


def keeping_logits(function: Callable[..., Result], *args: Any) -> Result:
    """Call a function that only moves, selects or joins elements, and keep their logits."""
    follower = _state.follower
    if (follower is not None and follower.is_active) or not any(
        map(tags.may_have_logits, tree.flatten(args))
    ):
        return function(*args)
    return call(function, args, {}, follows_masks=False)
