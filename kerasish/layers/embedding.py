"""The layers that start a sequence model, and that mark its padding."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape, constant, dtype_name, to_tensor
from kerasish.core.tree import Tree
from kerasish.layers.base import id_checks
from kerasish.layers.base.layer import Elementwise, Layer


@register("layers")
class Embedding(Layer, fits_any_shape=True):
    """Replaces each id in [0, input_dim) by its row of `embeddings`, and refuses any other value.

    With `mask_zero`, id 0 is padding for the layers that follow. `weights` is a matrix to start from.

    >>> Embedding(10, 3)(torch.tensor([[1, 9]])).shape
    torch.Size([1, 2, 3])
    """

    not_in_config = (*Layer.not_in_config, "input_length")
    input_dtype = "int64"
    makes_mask = True

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        embeddings_regularizer: Identifier = None,
        embeddings_constraint: Identifier = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        input_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        if input_length is not None:
            shape = (arguments.integer("input_length", input_length),)
            if tuple(kwargs.setdefault("input_shape", shape)) != shape:
                raise ValueError(
                    f"`input_length` {input_length} contradicts `input_shape` {kwargs['input_shape']}."
                )
        lists_one = isinstance(weights, (list, tuple)) and len(weights) == 1
        if weights is not None and not (lists_one and to_tensor(weights[0]).ndim == 2):
            weights = [weights]
        kwargs.setdefault("autocast", False)  # A cast to the layer's own type could round an id.
        super().__init__(weights=weights, **kwargs)
        self.input_dim = arguments.integer("input_dim", input_dim)
        self.output_dim = arguments.integer("output_dim", output_dim)
        self.configure_weight(
            "embeddings", embeddings_initializer, embeddings_regularizer, embeddings_constraint
        )
        self.mask_zero = mask_zero
        if weights is not None:
            self.build()

    def build(self, input_shape: Shape | None = None) -> None:
        self.embeddings = self.add_configured_weight("embeddings", (self.input_dim, self.output_dim))

    def build_from_config(self, config: dict[str, Tree]) -> None:
        self.build(config.get("input_shape"))

    def call(self, inputs: Tensor) -> Tensor:
        if isinstance(inputs, np.ndarray):  # Only text is not a tensor by now.
            self.check_values(inputs)
        ids = inputs if inputs.dtype is torch.int32 else inputs.long()
        if inputs.is_floating_point():
            self._require_exact(inputs.dtype)
            # The lookup refuses -1, so a fraction is caught without reading any value here.
            ids = torch.where(ids == inputs, ids, -1)
        ids = id_checks.guarded(self, inputs, ids, 0, self.input_dim - 1)
        try:
            return torch.embedding(self.embeddings, ids)
        except IndexError:
            self.check_values(inputs)
            raise

    def _require_exact(self, dtype: torch.dtype) -> None:
        limit = int(2 / torch.finfo(dtype).eps)
        if self.input_dim > limit:
            raise ValueError(
                f"Layer '{self.name}' (Embedding) has input_dim={self.input_dim}, but got its ids as "
                f"{dtype_name(dtype)}, which rounds those above {limit}. Pass integers, through "
                '`Input(..., dtype="int64")` in a graph.'
            )

    def check_values(self, inputs: Tree) -> None:
        if isinstance(inputs, np.ndarray):
            raise TypeError(
                f"Layer '{self.name}' (Embedding) takes ids, but got text. Put a TextVectorization or a "
                "StringLookup in front of it."
            )
        if not isinstance(inputs, Tensor):
            return
        ids = inputs if inputs.is_floating_point() else inputs.long()
        is_bad = (ids < 0) | (ids.long() >= self.input_dim) | (ids.long() != ids)
        if is_bad.any():
            bad = ids[is_bad].max().item()
            bad = int(bad) if bad % 1 == 0 else bad
            way_out = "Encode each token as one of those."
            if isinstance(bad, int) and bad > 0:
                way_out = f"Raise `input_dim` to at least {bad + 1}, or map rare tokens to one id."
            raise ValueError(
                f"Layer '{self.name}' (Embedding) has input_dim={self.input_dim}, so it takes whole numbers "
                f"from 0 to {self.input_dim - 1}, but got the id {bad}. {way_out}"
            )

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        if self.mask_zero:
            return inputs != 0
        return previous_mask if previous_mask is not None and previous_mask.ndim == inputs.ndim else None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape)
        return *input_shape, self.output_dim

    def compute_output_dtype(self, input_dtype: str) -> str:
        return self.compute_dtype


@register("layers")
class Masking(Elementwise):
    """Marks as padding, and zeroes, each step whose features all equal `mask_value`, which may be NaN.

    >>> Masking(-1)(torch.tensor([[[2.0, -1.0], [-1.0, -1.0]]])).tolist()
    [[[2.0, -1.0], [0.0, 0.0]]]
    """

    makes_mask = True
    may_mix = False

    def __init__(self, mask_value: npt.ArrayLike = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        value = to_tensor(mask_value, "float64", torch.device("cpu"))
        if value.ndim > 1:
            raise ValueError(
                f"`mask_value` must be a number, or one for each feature, but got {mask_value!r}."
            )
        self.mask_value: Any = tuple(value.tolist()) if value.ndim else value.item()

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=2)
        if isinstance(self.mask_value, tuple) and len(self.mask_value) > 1:
            self.require_size(input_shape, -1, len(self.mask_value))

    def call(self, inputs: Tensor) -> Tensor:
        return torch.where(self.compute_mask(inputs)[..., None], inputs, 0)

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        if isinstance(self.mask_value, tuple):
            return ~torch.isclose(inputs, constant(self.mask_value, inputs), 0, 0, equal_nan=True).all(-1)
        return (~inputs.isnan() if math.isnan(self.mask_value) else inputs != self.mask_value).any(-1)
