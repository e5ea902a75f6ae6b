"""What the library keeps for each layer, apart from the attributes of the layer's own class."""

import copy
import dataclasses
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree


@dataclasses.dataclass(eq=False)
class LayerState:
    """A layer's `kerasish_state`. Only `nodes` and `added_losses` change in place, so a shallow copy is a snapshot."""

    trainable: bool
    # An empty tensor that `.to()` moves with the weights, so that weights made later follow.
    placement: Tensor
    # The 16-bit type of a mixed policy.
    half_dtype: torch.dtype | None
    # The constructor's `input_shape`, and its `weights` until the layer is built.
    declared_shape: Shape | None
    initial_weights: list[npt.ArrayLike] | None
    # Whether `.to()` has chosen the device, and the type.
    was_moved: bool = False
    was_converted: bool = False
    # Whether the user's last choice of mode was `eval()`.
    told_to_eval: bool = False
    # Whether the user or a parent has chosen a mode, or the layer has been used in one.
    has_mode: bool = False
    build_shapes: dict[str, Tree] = dataclasses.field(default_factory=dict)
    # The layer's calls on symbolic tensors.
    nodes: list[Any] = dataclasses.field(default_factory=list)
    added_losses: list[Tensor] = dataclasses.field(default_factory=list)
    # The keys in torch's tables of weights that no attribute holds yet, and of the members of containers.
    unnamed: frozenset[str] = frozenset()
    from_containers: frozenset[str] = frozenset()
    # What the containers held when they were last searched, and the weights among that by their torch names.
    listed: tuple[Any, ...] = ()
    listed_weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # The containers themselves, while copies with stand-ins take their place.
    set_aside: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerState":
        """Made in one step: a torch function mode may flatten `memo`, and would fail on a half-made copy."""
        return LayerState(**copy.deepcopy(vars(self), memo))


# So that an export puts it back afterwards, and leaves no traced tensor among the losses.
torch.export.register_dataclass(LayerState)
