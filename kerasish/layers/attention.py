"""Attention with dot-product or additive scores, and the step from scores to a weighted sum."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import random
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.layers.activation import masked_softmax
from kerasish.layers.base import symbolic
from kerasish.layers.base.broadcasting import common_shape, padding_mask
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import shapes_of


class BaseAttention(Layer):
    """Works on tensors of shape (..., steps, depth). Each of `masks` is True where a query may see a key."""

    supports_masking = True
    casts_integers = True

    def __init__(self, dropout: float = 0.0, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = arguments.number("dropout", dropout, 0, 1, "[)")
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def _can_fuse(self, query: Tensor, training: bool) -> bool:
        """The fused kernels take no generator, and those of the CPU and of MPS have no dropout."""
        return not (training and self.dropout) or (self.seed is None and not (query.is_cpu or query.is_mps))

    def _attend_fused(
        self, parts: Sequence[Tensor], scale: float, masks: list[Tensor], causal: bool, training: bool
    ) -> Tensor:
        query, key, value = parts
        allowed = _allowed(masks, causal, query.shape[-2], key.shape[-2]) if masks else None
        rate = self.dropout if training else 0.0
        return functional.scaled_dot_product_attention(
            query, key, value, allowed, rate, bool(causal) and not masks, scale=scale
        )

    def _attend(
        self, scores: Tensor, value: Tensor, masks: list[Tensor], causal: bool, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weighted sum of values, and the weights before and after dropout."""
        if masks or causal:
            allowed = _allowed(masks or [scores.new_ones(1, dtype=torch.bool)], causal, *scores.shape[-2:])
            weights = masked_softmax(scores, allowed)
        else:
            weights = scores.softmax(-1)
        weights = weights.to(value.dtype)
        kept = random.dropout(weights, self.dropout, seed=self.seed_generator) if training else weights
        return kept @ value, weights, kept

    def _scores_shape(self, given: dict[str, Any]) -> Shape:
        raise NotImplementedError

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        outputs = super().symbolic_outputs(args, kwargs)
        given = self.kerasish_class.call_signature.by_name(args, kwargs)
        if self.kerasish_class.knows_output_shape and given.get("return_attention_scores"):
            return outputs, symbolic.specs_for(self._scores_shape(given), self.compute_dtype)
        return outputs


def dot_scores(query: Tensor, key: Tensor) -> Tensor:
    """Return query · key for each pair. In float16 that would overflow, so it is taken in float32."""
    if query.dtype is not torch.float16:
        return query @ key.mT
    with torch.autocast(query.device.type, enabled=False):
        return query.float() @ key.float().mT


def _allowed(masks: list[Tensor], causal: bool, queries: int, keys: int) -> Tensor:
    if causal:
        masks = [*masks, masks[0].new_ones(queries, keys).tril()]
    return functools.reduce(torch.logical_and, masks)


@register("layers")
class Attention(BaseAttention):
    """Luong's attention over `[query, value]` or `[query, value, key]`, each (batch, steps, features).

    The result is softmax(scores) @ value. The scores are scale * query · key, or with `score_mode="concat"`,
    weight * sum(tanh(scale * (query + key))). Padding is not attended to, and a padded query gives zeros.
    """

    def __init__(
        self,
        use_scale: bool = False,
        score_mode: str = "dot",
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dropout, seed, **kwargs)
        self.use_scale = use_scale
        self.score_mode = arguments.one_of("score_mode", score_mode, ("dot", "concat"))

    def build(self, input_shape: Tree) -> None:
        self.compute_output_shape(input_shape)
        self.scale = self.add_weight((), "ones", name="scale") if self.use_scale else None
        if self.score_mode == "concat":
            self.concat_score_weight = self.add_weight((), "ones", name="concat_score_weight")

    def call(
        self,
        inputs: Sequence[Tensor],
        mask: Sequence[Tensor | None] | None = None,
        training: bool = False,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        Attention.compute_output_shape(self, shapes_of(inputs))
        if mask is not None and not (isinstance(mask, (list, tuple)) and 2 <= len(mask) <= 3):
            raise ValueError(
                f"`mask` must be a list [query_mask, value_mask], but got {type(mask).__name__}."
            )
        query, value, key = inputs[0], inputs[1], inputs[-1]
        query_mask, *key_masks = mask or [None]
        if "ignore_keys" in self.mask_rules:
            del key_masks[1:]
        masks = [padding_mask(m, value.shape[:-1]).unsqueeze(-2) for m in key_masks if m is not None]
        if self.score_mode == "dot" and not return_attention_scores and self._can_fuse(query, training):
            # The fused kernel wants an axis for heads.
            parts = [part.unsqueeze(-3) for part in (self._scaled(query), key, value)]
            masks = [m.unsqueeze(-3) for m in masks]
            outputs = self._attend_fused(parts, 1.0, masks, use_causal_mask, training).squeeze(-3)
        else:
            outputs, _, weights = self._attend(
                self._scores(query, key), value, masks, use_causal_mask, training
            )
        if query_mask is not None:
            outputs = torch.where(padding_mask(query_mask, outputs.shape), outputs, 0)
        return (outputs, weights) if return_attention_scores else outputs

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scale is None else x * self.scale

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        if self.score_mode == "dot":
            return dot_scores(self._scaled(query), key)
        return _pairwise_tanh(self._scaled(query), self._scaled(key)).sum(-1) * self.concat_score_weight

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tensor | None:
        return previous_mask[0] if previous_mask else None

    def compute_output_shape(self, input_shape: Tree) -> Shape:
        shapes = input_shape if isinstance(input_shape, (list, tuple)) else []
        if len(shapes) not in (2, 3) or not all(isinstance(s, (list, tuple)) and len(s) > 2 for s in shapes):
            raise ValueError(
                f"Layer '{self.name}' expects a list [query, value] or [query, value, key] of tensors shaped "
                f"(batch, steps, features), but got {input_shape}. Reshape a vector to (1, features)."
            )
        query, value, key = shapes[0], shapes[1], shapes[-1]
        batch = common_shape([shape[:-2] for shape in shapes])
        if batch is None or common_shape([(query[-1], value[-2]), (key[-1], key[-2])], False) is None:
            raise ValueError(
                f"Layer '{self.name}' expects equal batches, as many query features as key features, and "
                f"as many values as keys, but got query {query}, value {value} and key {key}."
            )
        return *batch, query[-2], value[-1]

    def _scores_shape(self, given: dict[str, Any]) -> Shape:
        shapes = shapes_of(given["inputs"])
        return *self.compute_output_shape(shapes)[:-1], shapes[1][-2]


def _pairwise_tanh(query: Tensor, key: Tensor) -> Tensor:
    return torch.tanh(query.unsqueeze(-2) + key.unsqueeze(-3))


@register("layers")
class AdditiveAttention(Attention):
    """Bahdanau's attention: `Attention` with scores sum(scale * tanh(query + key)) for a vector `scale`."""

    not_in_config = (*Attention.not_in_config, "score_mode")

    def __init__(self, use_scale: bool = True, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(use_scale, "concat", dropout, **kwargs)

    def build(self, input_shape: Tree) -> None:
        self.compute_output_shape(input_shape)
        self.scale = self.add_weight(input_shape[0][-1:], name="scale") if self.use_scale else None

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        pairs = _pairwise_tanh(query, key)
        return pairs.sum(-1) if self.scale is None else pairs @ self.scale
