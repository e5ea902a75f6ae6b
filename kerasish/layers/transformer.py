"""The block that Transformers stack."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kerasish import activations, initializers
from kerasish.core import arguments, tags
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Layer
from kerasish.layers.dense import Dense
from kerasish.layers.dropout import Dropout
from kerasish.layers.key_value_cache import KeyValueCache
from kerasish.layers.multi_head_attention import MultiHeadAttention
from kerasish.layers.normalization import LayerNormalization


@register("layers")
class TransformerBlock(Layer):
    """Self-attention, attention to a `context` if there is one, and a two-layer network on each step.

    Each part f turns x into x + dropout(f(norm(x))), or without `normalize_first`, norm(x + dropout(f(x))).
    `block(x)` is an encoder's block. With `causal`, no step sees a later one, as in GPT, and then
    `block(x, context)` is a decoder's. Padding in `x` or `context` is never attended to. `attention_mask` and
    `cache` go to the self-attention.

    Args:
        num_heads: How many heads share the input's features.
        intermediate_dim: The hidden width of the two-layer network. By default, four times the input's.
        dropout: The rate for each part's result.
        attention_dropout: The rate for attention weights.
        use_bias: Whether the projections and the normalizations have offsets.

    >>> import torch
    >>> TransformerBlock(2, causal=True)(torch.ones(1, 5, 8), torch.ones(1, 7, 3)).shape
    torch.Size([1, 5, 8])
    """

    supports_masking = True
    casts_integers = True

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int | None = None,
        dropout: float = 0.0,
        activation: Identifier = "relu",
        *,
        causal: bool = False,
        normalize_first: bool = True,
        attention_dropout: float = 0.0,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = arguments.integer("num_heads", num_heads)
        self.intermediate_dim = (
            None if intermediate_dim is None else arguments.integer("intermediate_dim", intermediate_dim)
        )
        self.dropout = arguments.number("dropout", dropout, 0, 1, "[)")
        self.attention_dropout = arguments.number("attention_dropout", attention_dropout, 0, 1, "[)")
        self.epsilon = arguments.number("epsilon", epsilon, 0)
        self.activation = activations.get(activation)
        self.causal, self.normalize_first, self.use_bias = bool(causal), bool(normalize_first), bool(use_bias)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.seed = None if seed is None else arguments.integer("seed", seed, minimum=0)

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        self.require_rank(inputs_shape, 3)
        width = inputs_shape[-1]
        if width is None or width % self.num_heads:
            raise ValueError(
                f"Layer '{self.name}' (TransformerBlock) needs a number of features that is a multiple of "
                f"num_heads={self.num_heads}, but got shape {inputs_shape}."
            )
        shape = None, None, width
        shared: dict[str, Any] = {"use_bias": self.use_bias, "kernel_initializer": self.kernel_initializer}
        seeds = [None if self.seed is None else self.seed + offset for offset in range(3)]

        def part(kind: Callable[..., Any], name: str, shapes: list[Shape], *args: Any, **kwargs: Any) -> Any:
            layer = kind(*args, name=f"{self.name}_{name}", dtype=self.dtype_policy, **kwargs)
            layer.build(*shapes)
            return layer

        def norm(name: str) -> LayerNormalization:
            return part(LayerNormalization, name, [shape], epsilon=self.epsilon, center=self.use_bias)

        def attention(name: str, source: Shape) -> MultiHeadAttention:
            sizes = self.num_heads, width // self.num_heads
            options = shared | {"dropout": self.attention_dropout, "seed": seeds.pop()}
            return part(MultiHeadAttention, name, [shape, source], *sizes, **options)

        self.attention_norm = norm("attention_norm")
        self.attention = attention("attention", shape)
        if context_shape is not None:
            self.cross_attention_norm = norm("cross_attention_norm")
            self.cross_attention = attention("cross_attention", context_shape)
        hidden = self.intermediate_dim or 4 * width
        self.feed_forward_norm = norm("feed_forward_norm")
        self.expansion = part(Dense, "expansion", [shape], hidden, self.activation, **shared)
        self.projection = part(Dense, "projection", [(None, None, hidden)], width, **shared)
        self.residual_dropout = part(Dropout, "dropout", [shape], self.dropout, seed=seeds.pop())

    def call(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        self._require_context_as_built(context is not None)

        def attend_to_self(x: Tensor) -> Tensor:
            return self.attention(
                x, x, value_mask=mask, attention_mask=attention_mask, use_causal_mask=self.causal, cache=cache
            )

        def attend_to_context(x: Tensor) -> Tensor:
            return self.cross_attention(x, context, value_mask=context_mask)

        # Only keys need the mask. Without it, the parts take their short paths.
        x = self._add(attend_to_self, self.attention_norm, tags.with_mask(inputs, None))
        if context is not None:
            x = self._add(attend_to_context, self.cross_attention_norm, x)
        return self._add(lambda x: self.projection(self.expansion(x)), self.feed_forward_norm, x)

    def _add(self, part: Callable[[Tensor], Tensor], norm: Layer, x: Tensor) -> Tensor:
        x = x + self.residual_dropout(part(norm(x) if self.normalize_first else x))
        return x if self.normalize_first else norm(x)

    def _require_context_as_built(self, has_context: bool) -> None:
        if has_context != ("cross_attention" in self._modules):
            built, called = ("without", "with") if has_context else ("with", "without")
            raise ValueError(
                f"Layer '{self.name}' (TransformerBlock) was built {built} a `context`, but is called "
                f"{called} one. Use one block for the encoder and another for the decoder."
            )

    def compute_output_shape(self, inputs_shape: Shape, context_shape: Shape | None = None) -> Shape:
        self.require_rank(inputs_shape, 3)
        if self.built:
            self._require_context_as_built(context_shape is not None)
            self.require_size(inputs_shape, -1, self.projection.units)
            if context_shape is not None:
                self.cross_attention.compute_output_shape(inputs_shape, context_shape)
        return inputs_shape
