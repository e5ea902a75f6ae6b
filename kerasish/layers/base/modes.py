"""Training or eval mode, for a call that names none. Augmentation is then active, unless it is part of a network."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from kerasish.core import signatures
from kerasish.core.owned import state_of
from kerasish.layers.base import torch_modules
from kerasish.layers.base.context import context, having, is_trial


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
    if layer._parameters or context.mode is False or is_trial():
        return None
    is_free = context.block_mode is not False and not layer.kerasish_state.told_to_eval
    return True if is_free and _is_augmentation(layer) else None


def note_mode(layer: Any, mode: bool) -> None:
    """Remember the user's `eval()`. Our own changes of mode happen in `in_mode` blocks and in trials."""
    if is_trial() or context.block_mode is not None:
        return
    layer.kerasish_state.has_mode = True
    if _is_augmentation(layer):
        layer.kerasish_state.told_to_eval = not mode


def note_use(layer: Any) -> None:
    """A layer that has run or been given weights keeps its mode when a torch module takes it in."""
    if not is_trial():
        layer.kerasish_state.has_mode = True


def hand_down(parent: nn.Module, child: nn.Module) -> None:
    """Give a new child its parent's mode."""
    with having("block_mode", parent.training):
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
