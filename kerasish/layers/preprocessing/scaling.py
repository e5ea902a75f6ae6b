"""Layers that shift and scale their inputs by fixed amounts."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import config
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.settings import Reading
from kerasish.core.tensors import Shape, as_float64, to_numpy
from kerasish.data.convert import text_at_fault
from kerasish.layers.base.layer import Elementwise, Layer
from kerasish.layers.preprocessing.adapting import Adaptable, inputs_in
from kerasish.ops.dispatch import axes_of


def _numbers(name: str, value: object) -> Any:
    """A finite float, or nested tuples of them."""
    array = to_numpy(value)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be a finite number or an array of them, but got {value!r}.")
    return tuple(_numbers(name, row) for row in array) if array.ndim else float(array)


def _add_constant(layer: Layer, name: str, value: npt.ArrayLike) -> None:
    """Keep a setting as a tensor that moves with the layer, and is not among its weights."""
    with torch.inference_mode(False):
        layer.register_buffer(name, torch.tensor(value, dtype=layer.torch_dtype, device=layer.device), False)


def is_rounding_error(deviation: np.ndarray, magnitude: npt.ArrayLike, dtype: npt.DTypeLike) -> np.ndarray:
    """Tell where numbers of some magnitude and type vary by no more than their rounding explains."""
    precision = np.finfo(np.promote_types(dtype, np.float32)).eps
    return deviation <= 4 * precision * np.abs(magnitude) + 1e-12


def _require_fit(layer: Layer, factors: Sequence[int], shape: Sequence[int | None]) -> None:
    pairs = zip(reversed(factors), reversed(shape), strict=False)
    if len(factors) > len(shape) or any(own != 1 and size not in (None, own) for own, size in pairs):
        raise ValueError(
            f"Layer '{layer.name}' ({type(layer).__name__}) has values of shape {tuple(factors)}, which do "
            f"not fit inputs of shape {tuple(shape)}."
        )


@register("layers")
class Rescaling(Elementwise):
    """`inputs * scale + offset`. Each is a number, or has one value for each channel.

    >>> Rescaling(1 / 2, offset=-1)(torch.tensor([0, 2, 4])).tolist()
    [-1.0, 0.0, 1.0]
    """

    may_mix = False

    _scale: Tensor
    _offset: Tensor

    def __init__(self, scale: npt.ArrayLike, offset: npt.ArrayLike = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.offset = (
            arguments.number(name, value)
            if isinstance(value, Tensor) and not value.ndim
            else _numbers(name, value)
            for name, value in (("scale", scale), ("offset", offset))
        )
        self._channels_first = config.image_data_format() == "channels_first"
        _add_constant(self, "_scale", self.scale)
        _add_constant(self, "_offset", self.offset)

    def _factors(self, shape: Sequence[int | None]) -> list[Tensor]:
        pairs = (self.scale, self._scale), (self.offset, self._offset)
        factors = [kept.new_tensor(given) if isinstance(given, Reading) else kept for given, kept in pairs]
        if self._channels_first and len(shape) >= 3:
            factors = [factor[:, None, None] if factor.ndim == 1 else factor for factor in factors]
        for factor in factors:
            _require_fit(self, factor.shape, shape)
        return factors

    def call(self, inputs: Tensor) -> Tensor:
        if isinstance(self.scale, float) and isinstance(self.offset, float):
            return inputs * self.scale + self.offset if self.offset else inputs * self.scale
        scale, offset = self._factors(inputs.shape)
        return offset.addcmul(inputs, scale)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape)
        self._factors(input_shape)
        return input_shape


@register("layers")
class Normalization(Adaptable):
    """`(inputs - mean) / max(sqrt(variance), epsilon)`, or with `invert` the way back.

    Each position along `axis` has its own statistics; None means one pair for all. They are given here, or
    found by `adapt`, and training never changes them. A constant feature gets the variance 1, so that other
    values of it are only shifted.

    >>> layer = Normalization()
    >>> layer.adapt([[0.0, 10.0], [4.0, 30.0]])
    >>> layer([[4.0, 0.0]]).tolist()
    [[1.0, -2.0]]
    """

    supports_masking = True
    casts_integers = True
    stored_as = {"mean": "input_mean", "variance": "input_variance"}
    _lacks = (
        "statistics, so it would change nothing. Call its `adapt(data)` on the training data, load its "
        "weights, or give it `mean` and `variance`."
    )
    _mean: Tensor
    _variance: Tensor

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        mean: npt.ArrayLike | None = None,
        variance: npt.ArrayLike | None = None,
        invert: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis = () if axis is None else tuple(axis) if isinstance(axis, Sequence) else (axis,)
        self.invert = invert
        self.input_mean: Any = None
        self.input_variance: Any = None
        self._is_known_ready = mean is not None
        if (mean is None) != (variance is None):
            raise ValueError("Give Normalization both `mean` and `variance`, or neither.")
        if mean is not None:
            self._give(mean, variance)
            if self._mean.shape != self._variance.shape or self._mean.ndim > len(self.axis):
                raise ValueError(
                    f"`mean` and `variance` must have one shape, with at most the {len(self.axis)} axes of "
                    f"`axis`, but have {tuple(self._mean.shape)} and {tuple(self._variance.shape)}."
                )
            if np.min(np.asarray(self.input_variance)) < 0:
                raise ValueError(f"`variance` must not be negative, but got {variance!r}.")
            self._give(mean, self._unless_constant(mean, variance))

    def _give(self, mean: object, variance: object) -> None:
        self.input_mean, self.input_variance = _numbers("mean", mean), _numbers("variance", variance)
        _add_constant(self, "_mean", self.input_mean)
        _add_constant(self, "_variance", self.input_variance)

    def _unless_constant(self, mean: object, variance: object) -> np.ndarray:
        values, dtype = to_numpy(variance), "float64" if self.dtype == "float64" else "float32"
        return np.where(is_rounding_error(np.sqrt(values), to_numpy(mean), dtype), values.clip(1), values)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        if config.get("variance") is not None:  # A saved model computes as it was trained to.
            layer._give(layer.input_mean, config["variance"])
        return layer

    def _kept(self, rank: int) -> list[int]:
        return sorted(axes_of(self.axis, rank))

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape)
        self._rank = len(input_shape)
        if self.input_mean is None:
            # A vector of unknown length is a batch of single numbers.
            sizes = [1 if tuple(input_shape) == (None,) else input_shape[a] for a in self._kept(self._rank)]
            self.adapt_mean = self.add_weight(sizes, "zeros", trainable=False, name="mean")
            self.adapt_variance = self.add_weight(sizes, "ones", trainable=False, name="variance")
            self.count = self.add_weight((), "zeros", "int64", trainable=False, name="count")

    def _statistics(self, shape: Sequence[int | None]) -> tuple[Tensor, Tensor]:
        """The mean and the variance, with an axis for each of the input's."""
        is_given = self.input_mean is not None
        mean, variance = (self._mean, self._variance) if is_given else (self.adapt_mean, self.adapt_variance)
        sizes = [1] * len(shape)
        for axis, size in zip(reversed(self._kept(len(shape))), reversed(mean.shape), strict=False):
            sizes[axis] = size
            if size != 1 or not (is_given or axis == 0):
                self.require_size(tuple(shape), axis, size)
        return mean.view(sizes), variance.view(sizes)

    @property
    def mean(self) -> Tensor | None:
        """The mean, shaped to broadcast against the inputs. None until the layer is built."""
        return self._statistics([None] * self._rank)[0] if self.built else None

    @property
    def variance(self) -> Tensor | None:
        """The variance, shaped like `mean`."""
        return self._statistics([None] * self._rank)[1] if self.built else None

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:
        """Set the statistics from anything that `fit` takes as `x`, or from its first `steps` batches."""
        if self.input_mean is not None:
            raise ValueError(f"Layer '{self.name}' was given `mean` and `variance`, so it cannot be adapted.")
        count: int = 0
        mean: Any = 0.0
        squares: Any = 0.0
        for piece in inputs_in(self, data, batch_size, steps):
            features = self._features(piece)
            # Chan's update joins the centred sums of two pieces, so a large mean costs no digits.
            piece_mean, added = features.mean(0), len(features)
            shift, count = piece_mean - mean, count + added
            squares += (features - piece_mean).square_().sum(0) + shift**2 * (added * (count - added) / count)
            mean += shift * (added / count)
        variance = (squares / count).to(self.torch_dtype)
        if not (variance + mean.to(self.torch_dtype)).isfinite().all():
            raise ValueError(f"The data's statistics are too large for {self.dtype}. Use dtype='float64'.")
        self.adapt_mean.assign(mean)
        self.adapt_variance.assign(self._unless_constant(mean, variance))
        self.count.assign(count)
        self._is_known_ready = True

    def lists_batches(self, shapes: list[tuple[int, ...]]) -> bool:
        rank = len(shapes[0])
        if super().lists_batches(shapes) or (self.built and rank == self._rank > 1):
            return True
        if not self.built and all(abs(axis) < rank for axis in self.axis) and max(self.axis, default=0) > 0:
            raise ValueError(
                f"`adapt` got a list of arrays of shape {shapes[0]}, and `axis` {self.axis} means another axis if "
                "they are batches than if they are samples. Pass np.concatenate(batches) or np.stack(samples)."
            )
        return False

    def _features(self, piece: Tensor | np.ndarray) -> Tensor:
        """Build for some data, and return it with all the axes to average over joined as the first."""
        if not isinstance(piece, Tensor):
            raise TypeError(
                f"Layer '{self.name}' (Normalization) needs numbers, but got {text_at_fault(piece)}."
            )
        if piece.ndim == 1 and self.axis in ((-1,), (1,)):
            piece = piece[:, None]
        kept, shape = self._kept(piece.ndim), (None, *piece.shape[1:])
        if 0 in kept:
            raise ValueError(
                f"`axis` {self.axis} includes the batch axis. It names the axes whose positions each have "
                "their own statistics, such as -1 for columns."
            )
        if not self.built:
            self.build(shape)
        self._statistics(shape)
        rows = math.prod(size for axis, size in enumerate(piece.shape) if axis not in kept)
        moved = as_float64(piece).movedim(kept, list(range(-len(kept), 0)))
        return moved.reshape(rows, *self.adapt_mean.shape)

    def kerasish_has_state(self) -> bool:
        # Loading goes past every setter, and Keras's files leave `count` at 0: only the values can tell.
        if self.built and not self._is_known_ready:
            self._is_known_ready = bool(
                self.count or self.adapt_mean.any() or self.adapt_variance.ne(1).any()
            )
        return self._is_known_ready

    def call(self, inputs: Tensor) -> Tensor:
        self._require_ready()
        mean, variance = self._statistics(inputs.shape)
        deviation = variance.sqrt().clamp_min(config.epsilon())
        return mean.addcmul(inputs, deviation) if self.invert else (inputs - mean) / deviation

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self._statistics(input_shape)
        return input_shape
