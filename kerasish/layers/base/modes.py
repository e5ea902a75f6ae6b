"""Training or eval mode, for a call that names none. Augmentation is then active, unless it is part of a network."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kerasish.core import signatures
from kerasish.core.owned import state_of
from kerasish.layers.base import torch_modules
from kerasish.layers.base.context import context


class Scope(threading.local):
    """What this thread's calls are part of."""

    def __init__(self) -> None:
        # The mode of the innermost `in_mode` block, as in `fit` and `predict`.
        self.mode: bool | None = None
        # Whether a model's first call is running, which may be meant only to make its weights.
        self.builds = False

    def having(self, name: str, value: bool) -> contextlib.AbstractContextManager[None]:
        """Set an attribute inside a `with` block."""
        return (
            contextlib.nullcontext() if torch.compiler.is_compiling() else _Setting(vars(self), name, value)
        )


class _Setting:
    """Cheaper than a generator, which every `predict` would pay for."""

    def __init__(self, state: dict[str, Any], name: str, value: bool) -> None:
        self._state, self._name, self._value, self._before = state, name, value, state[name]

    def __enter__(self) -> None:
        self._state[self._name] = self._value

    def __exit__(self, *error: object) -> None:
        self._state[self._name] = self._before


scope = Scope()


@functools.lru_cache(maxsize=1024)
def _trains_by_default(forward: Callable[..., Any]) -> bool:
    training = signatures.of(forward).parameters.get("training")
    return training is not None and training.default is True


def _is_augmentation(root: nn.Module) -> bool:
    """Whether nothing in it learns, and some part's `call` has the default `training=True`."""
    modules = [root]
    for module in modules:
        may_make_weights = not getattr(module, "built", True) and hasattr(module.build, "finishes_build")
        if module._parameters or (may_make_weights and module.may_mix and not module._modules):
            return False
        modules += [child for child in module._modules.values() if child is not None]
    return any(hasattr(module, "built") and _trains_by_default(type(module).forward) for module in modules)


def default_mode(layer: Any) -> bool | None:
    """Return True if a call without `training` should augment, or None to leave it to the layer's mode."""
    if (
        layer._parameters
        or context.mode is False
        or torch.compiler.is_compiling()
        or context.probed_buffers is not None
    ):
        return None
    is_free = scope.mode is not False and not layer.kerasish_state.told_to_eval
    return True if is_free and _is_augmentation(layer) else None


def note_mode(layer: Any, mode: bool) -> None:
    """Remember the user's `eval()`. Our own changes of mode happen in a scope, or while shapes are probed."""
    if torch.compiler.is_compiling() or scope.mode is not None or context.probed_buffers is not None:
        return
    layer.kerasish_state.has_mode = True
    if _is_augmentation(layer):
        layer.kerasish_state.told_to_eval = not mode


def note_use(layer: Any) -> None:
    """A layer that has run or been given weights keeps its mode when a torch module takes it in."""
    if not torch.compiler.is_compiling() and context.probed_buffers is None:
        layer.kerasish_state.has_mode = True


def hand_down(parent: nn.Module, child: nn.Module) -> None:
    """Give a new child its parent's mode."""
    with scope.having("mode", parent.training):
        torch_modules.set_mode(child, parent.training)
    if state := state_of(child):
        state.has_mode = True


def _follow_torch_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Our layers start in eval mode and torch's in training mode. A mode that was chosen stays, as in torch."""
    if child is None or (state := state_of(child)) is None or state.has_mode or state_of(parent):
        return
    # torch's wrappers, as of `torch.compile` and DistributedDataParallel, only stand for their child.
    home = type(parent).__module__
    is_wrapper = home.startswith("torch.") and not home.startswith("torch.nn.modules.")
    if not is_wrapper and parent.training != child.training:
        hand_down(parent, child)


nn.modules.module.register_module_module_registration_hook(_follow_torch_parent)  # No call pays for this one.
