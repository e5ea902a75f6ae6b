"""One layer applied to every step of a sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from kerasish.core import propagation, tags, tree
from kerasish.core.owned import is_layer
from kerasish.core.registry import is_builtin, register
from kerasish.core.tree import Tree
from kerasish.layers.base import symbolic
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import shapes_of
from kerasish.layers.base.spec import Spec


@register("layers")
class TimeDistributed(Layer):
    """Applies a layer, model or torch module to each step of (batch, steps, ...), with the same weights.

    All steps go through as one large batch, unless the layer would notice, as a stateful one would.

    >>> from kerasish.layers import Flatten
    >>> TimeDistributed(Flatten())(torch.ones(2, 5, 3, 4)).shape
    torch.Size([2, 5, 12])
    """

    def __init__(self, layer: nn.Module, **kwargs: Any) -> None:
        if not isinstance(layer, nn.Module):
            raise TypeError(f"TimeDistributed takes a layer or a torch module, but got {layer!r}.")
        if is_layer(layer):  # It casts its inputs itself.
            kwargs.setdefault("dtype", layer.dtype_policy)
            kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.layer: Any = layer

    def build_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.require_rank(shapes_of(args[0]), minimum=3)
        super().build_for(args, kwargs)

    def check_values(self, inputs: Tree) -> None:
        if isinstance(self.layer, Layer) and isinstance(inputs, Tensor) and inputs.ndim >= 3:
            self.layer.check_values(inputs.flatten(0, 1))

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tree:
        self.require_rank(shapes_of(inputs), minimum=3)
        leading = inputs.shape[:2]
        if mask is not None and mask.shape[:2] != leading:
            raise ValueError(
                f"Layer '{self.name}' expects a mask that starts with (batch, steps), {tuple(leading)}, but "
                f"got shape {tuple(mask.shape)}."
            )
        inner = mask.bool() if mask is not None and self._hands_on_mask(inputs.ndim, mask.ndim) else None
        if self._goes_step_by_step(mask is not None):
            masks = [None] * leading[1] if inner is None else inner.unbind(1)
            results = [self._apply_layer(*step) for step in zip(inputs.unbind(1), masks, strict=True)]
            outputs = tree.map_structure(_stacked, *results)
        else:
            folded = propagation.keeping_logits(
                Tensor.reshape, inputs, (leading[0] * leading[1], *inputs.shape[2:])
            )
            result = self._apply_layer(folded, None if inner is None else inner.flatten(0, 1))
            outputs = tree.map_structure(lambda output: _unfolded(output, leading), result)
        if mask is None:
            return outputs
        # Where the layer used up the mask, a step is still padding if all of it was.
        of_steps = mask.bool() if mask.ndim == 2 else mask.bool().flatten(2).any(-1)
        return tree.map_structure(
            lambda output: tags.with_mask(output, of_steps) if tags.get_mask(output) is None else output,
            outputs,
        )

    def _apply_layer(self, inputs: Tensor, mask: Tensor | None) -> Tree:
        return self.layer(tags.with_mask(inputs, mask))

    def _hands_on_mask(self, rank: int, mask_rank: int) -> bool:
        """A mask of whole steps marks rows for the layer, which means nothing to one that reads sequences."""
        if mask_rank > 2 or _has_batch_statistics(self.layer):
            return True
        leaves = [module for module in self.layer.modules() if not module._modules]
        return rank == 3 and all(
            getattr(leaf, "supports_masking", False) or hasattr(leaf, "batch_shape") for leaf in leaves
        )

    def _goes_step_by_step(self, is_masked: bool) -> bool:
        """Whether rows affect each other, so that only a call for each step gives Keras's numbers.

        Masked steps share their batch statistics instead, since a late step may have no real rows at all.
        """
        return any(
            not getattr(module, "rows_are_independent", True)
            or getattr(module, "activity_regularizer", None) is not None
            or (not is_masked and module.training and _has_batch_statistics(module))
            for module in self.layer.modules()
        )

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not is_builtin(type(self).forward) or len(args) > 1 or kwargs.get("mask") is not None:
            return super().symbolic_outputs(args, kwargs)
        self.require_rank(shapes_of(args[0]), minimum=3)
        (batch, steps, *sizes), mask_rank = args[0].shape, args[0].mask_rank
        hands_on = mask_rank is not None and self._hands_on_mask(len(sizes) + 2, mask_rank)
        step = symbolic.KerasTensor(Spec((batch, *sizes), args[0].dtype, mask_rank - 1 if hands_on else None))

        def with_steps(output: Spec) -> Spec:
            outer_rank = None if mask_rank is None else 2
            rank = outer_rank if output.mask_rank is None else output.mask_rank + 1
            return Spec((batch, steps, *output.shape[1:]), output.dtype, rank)

        outputs = symbolic.infer(self.layer, (step,), {})
        if not self.built:
            self.build_for(args, kwargs)
        return tree.map_structure(with_steps, outputs)


def _has_batch_statistics(module: nn.Module) -> bool:
    """Whether this is a batch normalization, ours or torch's, that is not frozen."""
    has_moments = hasattr(module, "moving_mean_initializer") or hasattr(module, "running_mean")
    return has_moments and getattr(module, "trainable", True)


def _unfolded(output: Tensor, leading: torch.Size) -> Tensor:
    mask = tags.get_mask(output)
    result = tags.rearranged(lambda tensor: tensor.unflatten(0, leading), output)
    return tags.with_mask(result, None if mask is None else mask.unflatten(0, leading))


def _stacked(*outputs: Tensor) -> Tensor:
    result = propagation.keeping_logits(torch.stack, outputs, 1)
    masks = [mask for mask in map(tags.get_mask, outputs) if mask is not None]
    return tags.with_mask(result, torch.stack(masks, 1) if masks else None)
