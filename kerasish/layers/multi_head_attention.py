"""The attention layer of Transformers."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.attention import BaseAttention, dot_scores
from kerasish.layers.base.broadcasting import common_shape, fitted_mask, padding_mask, stored_axes
from kerasish.layers.base.layer import Layer
from kerasish.layers.key_value_cache import KeyValueCache
from kerasish.ops.dispatch import Axes, axes_of


class Projection(Layer):
    """A linear map from the last axes of its input to new last axes, with its owner's weight settings."""

    supports_masking = True

    def add_weights(self, owner: "MultiHeadAttention", inputs: Shape, outputs: Shape) -> None:
        """Make a kernel of shape (*inputs, *outputs), and a bias of shape `outputs`."""
        self.input_rank = len(inputs)
        initializer: Any = owner.kernel_initializer
        if isinstance(initializer, initializers.VarianceScaling) and initializer.input_axes is None:
            initializer = copy.copy(initializer)
            axes = range(len(inputs) + len(outputs))
            initializer.input_axes, initializer.output_axes = axes[: len(inputs)], axes[len(inputs) :]
        self.kernel = self._add(owner, "kernel", (*inputs, *outputs), initializer=initializer)
        self.bias = self._add(owner, "bias", outputs) if owner.use_bias else None
        self.built = True

    def _add(self, owner: Layer, name: str, shape: Shape, **options: Any) -> Tensor:
        weight = self.add_weight(shape, name=name, **(owner.settings_of_weight(name) | options))
        weight.path = f"{owner.name}/{weight.path}"
        return weight

    def call(self, inputs: Tensor) -> Tensor:
        rank, kernel = self.input_rank, self.kernel
        matrix = kernel.flatten(rank).flatten(0, rank - 1)
        bias = None if self.bias is None else self.bias.flatten()
        outputs = torch.nn.functional.linear(inputs.flatten(-rank), matrix.T, bias)
        return outputs.unflatten(-1, kernel.shape[rank:])


@register("layers")
class MultiHeadAttention(BaseAttention):
    """Each head takes softmax(q · k / sqrt(key_dim)) @ v of its own projections, and a last one joins them.

    Call it as `layer(query, value, key)`. The key defaults to the value. It attends over `attention_axes`,
    by default all between the batch and the features. A query sees a key if all of these allow it:
    `attention_mask` (True or 1 means "attend"; shape (batch, queries, keys), or with heads on axis 1), the
    padding masks, `use_causal_mask`, and a distance below `sliding_window`. One that sees nothing gets zeros
    before the last projection. `use_gate` multiplies each head's result by a sigmoid of the query. With a
    `cache`, the steps of a call follow those of the earlier calls, and attend to them too.

    >>> MultiHeadAttention(num_heads=2, key_dim=4)(torch.ones(1, 5, 8), torch.ones(1, 7, 3)).shape
    torch.Size([1, 5, 8])
    """

    query_dense: Projection
    key_dense: Projection
    value_dense: Projection
    output_dense: Projection
    _gate_dense: Projection  # Keras's files hold it under this name.

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        attention_axes: Axes = None,
        sliding_window: int | None = None,
        *,
        kernel_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        use_gate: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dropout, seed, **kwargs)
        self.num_heads = arguments.integer("num_heads", num_heads)
        self.key_dim = arguments.integer("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else arguments.integer("value_dim", value_dim)
        self.use_bias, self.use_gate = use_bias, use_gate
        rank = len(output_shape) if isinstance(output_shape, Sequence) else 1
        self.output_shape = arguments.integers("output_shape", output_shape, rank) if output_shape else None
        self.attention_axes = stored_axes(attention_axes)
        self.sliding_window = (
            None if sliding_window is None else arguments.integer("sliding_window", sliding_window)
        )
        self.configure_weight("kernel", kernel_initializer, kernel_regularizer, kernel_constraint)
        self.configure_weight("bias", bias_initializer, bias_regularizer, bias_constraint)

    def build(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> None:
        if value_shape is None:
            raise TypeError(
                f"Layer '{self.name}' needs a query and a value. For self-attention, call layer(x, x)."
            )
        self.compute_output_shape(query_shape, value_shape, key_shape)
        keys, values = (self.num_heads, self.key_dim), (self.num_heads, self.value_dim)
        self._add_projection("query_dense", "query", query_shape[-1:], keys)
        self._add_projection("key_dense", "key", (key_shape or value_shape)[-1:], keys)
        if self.use_gate:
            self._add_projection("_gate_dense", "gate", query_shape[-1:], values)
        self._add_projection("value_dense", "value", value_shape[-1:], values)
        self._add_projection(
            "output_dense", "attention_output", values, self.output_shape or query_shape[-1:]
        )

    def _add_projection(self, attribute: str, name: str, inputs: Shape, outputs: Shape) -> None:
        # The last projection's activity is this layer's own.
        penalty = self.activity_regularizer if name in ("query", "key", "value") else None
        projection = Projection(name=name, dtype=self.dtype_policy, activity_regularizer=penalty)
        setattr(self, attribute, projection)
        projection.add_weights(self, inputs, outputs)

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        value = self.kerasish_convert_input(value)
        key = value if key is None else self.kerasish_convert_input(key)
        axes = self._axes(query.ndim)
        scores_shape = self._checked_scores_shape(query.shape, value.shape, key.shape)
        if len(axes) > 1 and (use_causal_mask or self.sliding_window or cache is not None):
            raise ValueError(
                f"`use_causal_mask`, `sliding_window` and `cache` need one attention axis, but got {axes}."
            )
        q = _by_head(self.query_dense(query), axes)
        k = _by_head(self.key_dense(key), axes)
        v = _by_head(self.value_dense(value), axes)

        named = ("value_mask", value_mask), ("key_mask", key_mask)
        masks = [_steps(mask, value, axes, name).mT for name, mask in named if mask is not None]
        past = 0 if cache is None else cache.length
        if cache is not None:
            k, v, masks = cache.extend(self, k, v, masks)
            scores_shape = *scores_shape[:-1], cache.length
        if past and use_causal_mask:  # The kernels line the first query up with the first key.
            use_causal_mask = False
            if value.shape[axes[0]] > 1:
                masks.append(q.new_ones(scores_shape[-2:], dtype=torch.bool).tril(past))
        if query_mask is not None:
            masks.append(_steps(query_mask, query, axes, "query_mask"))
        if attention_mask is not None:
            masks.append(_pairs(attention_mask, scores_shape, len(axes)))
        if self.sliding_window is not None:
            everywhere = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool)
            masks.append(everywhere.tril(past + self.sliding_window - 1).triu(past + 1 - self.sliding_window))

        scale = 1 / math.sqrt(self.key_dim)
        if not return_attention_scores and self._can_fuse(q, training):
            heads = self._attend_fused((q, k, v), scale, masks, use_causal_mask, training)
        else:
            heads, weights, _ = self._attend(dot_scores(q * scale, k), v, masks, use_causal_mask, training)
        if "average" in self.mask_rules and masks and not return_attention_scores:
            allowed = functools.reduce(torch.logical_and, masks)
            if use_causal_mask:
                allowed = allowed & allowed.new_ones(q.shape[-2], k.shape[-2]).tril()
            heads = torch.where(allowed.any(-1, keepdim=True), heads, v.mean(-2, keepdim=True))
        heads = heads.unflatten(-2, [query.shape[axis] for axis in axes]).movedim(_before_last(axes), axes)
        if self.use_gate:
            heads = heads * torch.sigmoid(self._gate_dense(query))
        outputs = self.output_dense(heads)
        return (outputs, weights.reshape(scores_shape)) if return_attention_scores else outputs

    def _axes(self, rank: int) -> tuple[int, ...]:
        if self.attention_axes is None:
            return tuple(range(1, rank - 1))
        axes = axes_of(self.attention_axes, rank)
        if not axes or len(set(axes)) < len(axes) or not all(0 < axis < rank - 1 for axis in axes):
            raise ValueError(
                f"`attention_axes` must be different axes between the batch and the features, but got "
                f"{self.attention_axes} for inputs with {rank} axes."
            )
        return axes

    def _checked_scores_shape(self, query: Shape, value: Shape, key: Shape) -> tuple[Any, ...]:
        """The axes without attention, the heads, then the query's attention axes and the value's."""
        batch = None
        if len(query) == len(value) == len(key) > 2 and common_shape([value[1:-1], key[1:-1]], False):
            axes = self._axes(len(query))
            others = [axis for axis in range(len(query) - 1) if axis not in axes]
            batch = common_shape([tuple(shape[axis] for axis in others) for shape in (query, value, key)])
        if batch is None:
            raise ValueError(
                f"Layer '{self.name}' expects tensors shaped (batch, steps, features), with equal batches "
                f"and as many values as keys, but got query {tuple(query)}, value {tuple(value)} "
                f"and key {tuple(key)}."
            )
        return *batch, self.num_heads, *[shape[axis] for shape in (query, value) for axis in axes]

    def _scores_shape(self, given: dict[str, Any]) -> Shape:
        return self._checked_scores_shape(given["query"].shape, given["value"].shape, given["value"].shape)

    def compute_output_shape(  # type: ignore[override]
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        shapes = query_shape, value_shape, key_shape or value_shape
        batch = iter(self._checked_scores_shape(*shapes))
        if self.built:
            for shape, dense in zip(
                shapes, (self.query_dense, self.value_dense, self.key_dense), strict=True
            ):
                self.require_size(shape, -1, dense.kernel.shape[0])
        axes = self._axes(len(query_shape))
        steps = [size if axis in axes else next(batch) for axis, size in enumerate(query_shape[:-1])]
        return *steps, *(self.output_shape or query_shape[-1:])


def _before_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(-len(axes) - 1, -1))


def _by_head(projected: Tensor, axes: tuple[int, ...]) -> Tensor:
    """From (batch, ..., heads, depth) to (batch, ..., heads, steps, depth), with `axes` merged as steps."""
    return projected.movedim(axes, _before_last(axes)).flatten(-len(axes) - 1, -2)


def _steps(mask: Tensor, inputs: Tensor, axes: tuple[int, ...], name: str) -> Tensor:
    """A padding mask as (batch, ..., 1, steps, 1)."""
    shape = inputs.shape[:-1]
    return _by_head(padding_mask(mask, shape, name).expand(shape)[..., None, None], axes)


def _pairs(mask: Tensor, scores_shape: tuple[int, ...], rank: int) -> Tensor:
    """An attention mask as (batch, ..., heads, queries, keys), for `rank` attention axes."""
    while mask.ndim < len(scores_shape):
        mask = mask.unsqueeze(max(mask.ndim - 2 * rank, 0))
    mask = fitted_mask(mask, scores_shape, "attention_mask").bool()
    if rank == 1:
        return mask
    mask = mask.expand(*mask.shape[: -2 * rank], *scores_shape[-2 * rank :])
    return mask.flatten(-rank).flatten(-rank - 1, -2)
