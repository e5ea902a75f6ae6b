"""GPT-2: a stack of causal Transformer blocks that predicts the next token."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import activations, initializers, layers, random
from kerasish.applications import decoding, gpt2_files
from kerasish.core import arguments, tags
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.layers import KeyValueCache
from kerasish.layers.base import building, forward_pass, load_limits
from kerasish.models import Model


class TiedEmbedding(layers.Embedding):
    """An Embedding that also scores tokens. It lies in memory as a Dense kernel, which that reads faster."""

    def build(self, input_shape: Shape | None = None) -> None:
        shape = self.input_dim, self.output_dim
        self.embeddings = self.add_configured_weight("embeddings", shape, memory_order=(1, 0))

    def logits(self, features: Tensor) -> Tensor:
        """Return the product of each step's features with each token's row."""
        return nn.functional.linear(features.to(self.embeddings.dtype), self.embeddings)


@register("models")
class GPT2(Model):
    """From token ids (batch, steps) to logits for each step's next token (batch, steps, vocab_size).

    The defaults are those of the smallest GPT-2, with 124,439,808 parameters. `attention_dropout` and
    `embedding_dropout` default to `dropout`. Train it with a cross-entropy that has `from_logits=True`.

    >>> model = GPT2(vocab_size=10, max_length=8, num_layers=1, num_heads=2, width=4)
    >>> len(model.generate([3, 1], max_new_tokens=5))
    7
    """

    input_dtype = "int64"
    supports_masking = True

    def __init__(
        self,
        vocab_size: int = 50257,
        max_length: int = 1024,
        num_layers: int = 12,
        num_heads: int = 12,
        width: int = 768,
        intermediate_dim: int | None = None,
        dropout: float = 0.1,
        *,
        attention_dropout: float | None = None,
        embedding_dropout: float | None = None,
        activation: Identifier = "gelu_tanh",
        epsilon: float = 1e-5,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False} | kwargs)
        self.vocab_size = arguments.integer("vocab_size", vocab_size)
        self.max_length = arguments.integer("max_length", max_length)
        self.num_layers = arguments.integer("num_layers", num_layers)
        self.width = arguments.integer("width", width)
        self.num_heads, self.intermediate_dim, self.dropout = num_heads, intermediate_dim, dropout
        self.attention_dropout, self.embedding_dropout = attention_dropout, embedding_dropout
        self.activation, self.epsilon, self.use_bias = activations.get(activation), epsilon, use_bias

        def built(kind: Any, name: str, *args: Any, **options: Any) -> Any:
            layer = kind(*args, name=name, dtype=self.dtype_policy, **options)
            layer.build((None, None) if kind is TiedEmbedding else (None, None, self.width))
            return layer

        normal = initializers.RandomNormal(stddev=0.02)
        settings = {
            "causal": True,
            "attention_dropout": dropout if attention_dropout is None else attention_dropout,
            "epsilon": epsilon,
            "use_bias": use_bias,
            "kernel_initializer": normal,
        }
        self.tokens = built(TiedEmbedding, "tokens", vocab_size, width, normal)
        self.positions = built(layers.AddPositionEmbedding, "positions", max_length, normal)
        rate = dropout if embedding_dropout is None else embedding_dropout
        self.input_dropout = built(layers.Dropout, "dropout", rate)
        sizes = num_heads, intermediate_dim, dropout, activation
        self.blocks = nn.ModuleList(
            built(layers.TransformerBlock, f"block_{number}", *sizes, **settings)
            for number in range(num_layers)
        )
        self.final_norm = built(layers.LayerNormalization, "final_norm", epsilon=epsilon, center=use_bias)
        for block in self.blocks:
            # Scaled so that the sum of all the residual branches does not grow with the depth.
            for last in ("attention.output_dense.kernel", "projection.kernel"):
                block.get_parameter(last).detach().div_(math.sqrt(2 * num_layers))
        building.finish(self, {"input_shape": (None, None)})

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, revision: str | None = None, **overrides: Any) -> Self:
        """Load a GPT-2 from a folder or the Hugging Face hub, such as "distilbert/distilgpt2".

        This needs the `hub` extra. Only config.json and safetensors are read, so no code is run. `overrides`
        replace the constructor's arguments, such as `dropout` or `dtype`.
        """
        folder = gpt2_files.folder_of(name_or_folder, revision)
        settings, tensors = gpt2_files.read_settings(folder), gpt2_files.read_tensors(folder)
        if "dropout" in overrides:
            del settings["attention_dropout"], settings["embedding_dropout"]
        if not overrides.get("use_bias", True):
            raise ValueError("A GPT-2 checkpoint has biases, so `use_bias` must stay True.")
        # A subclass may have weights of its own, which need their initializers.
        with load_limits.limited_to(sum(map(Tensor.numel, tensors.values())), defers=cls is GPT2):
            model = cls(**settings | overrides)
        gpt2_files.fill(model, tensors)
        return model

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None) -> Tensor:
        return self.tokens.logits(self.features(inputs, mask))

    def features(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        start: int | Tensor = 0,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        """Return the last layer's (batch, steps, width), from which the logits are made.

        `mask` is False for padding, `start` is the first step's position, and each block may have a cache.
        """
        self.require_rank(np.shape(ids), 2)
        x = self.input_dropout(self.positions(self.tokens(ids), start=start))
        x = x if mask is None else tags.with_mask(x, forward_pass.as_extras(self, mask).bool())
        for number, block in enumerate(self.blocks):
            x = block(x, cache=caches[number] if caches else None)
        return self.final_norm(x)

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token: int | None = None,
        seed: random.Seed = None,
        use_cache: bool = True,
    ) -> np.ndarray | list[np.ndarray]:
        """Return the prompt's ids followed by new ones. A batch of prompts, of any lengths, gives a list.

        Args:
            prompt: A sequence of token ids, or several.
            max_new_tokens: How many to add. Past `max_length`, the model sees the latest `max_length` tokens.
            temperature: Divides the logits before a token is drawn. 0 always takes the likeliest.
            top_k: Draw from this many of the likeliest tokens only.
            top_p: Of those, draw from the fewest whose chances add up to this.
            stop_token: An id that ends its sequence, and is kept.
            seed: Makes the draws repeatable.
            use_cache: Whether to keep earlier keys and values. Without that each token costs a whole pass.
        """
        sample = decoding.Sampler(temperature, top_k, top_p, seed)
        count = arguments.integer("max_new_tokens", max_new_tokens, minimum=0)
        prompts, is_batch = decoding.read_prompts(prompt)
        self.check_values(torch.from_numpy(np.concatenate(prompts)))
        if stop_token is not None and arguments.integer("stop_token", stop_token, 0) >= self.vocab_size:
            raise ValueError(f"`stop_token` must be an id below {self.vocab_size}, but got {stop_token}.")
        caches = [KeyValueCache() for _ in self.blocks] if use_cache else None

        def next_logits(*state: Any) -> Tensor:
            return self.tokens.logits(self.features(*state)[:, -1])

        with torch.inference_mode(), self.in_mode(False):
            results = decoding.continued(
                next_logits, prompts, count, sample, stop_token, self.max_length, caches, self.device
            )
        return results if is_batch else results[0]

    def check_values(self, inputs: Tree) -> None:
        self.tokens.check_values(inputs)

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        self.require_rank(input_shape, 2)
        return *input_shape, self.vocab_size

    def compute_output_dtype(self, input_dtype: str) -> str:
        return self.dtype
