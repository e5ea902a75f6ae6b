"""Layers that standardize their input, over the batch or within each sample."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from kerasish import initializers, ops, processes
from kerasish.core import arguments, tags
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape, widened
from kerasish.layers.base import forward_pass
from kerasish.layers.base.broadcasting import padding_mask, stored_axes
from kerasish.layers.base.layer import Elementwise
from kerasish.ops.dispatch import Axes, axes_of


class _Normalization(Elementwise):
    """Has an `axis` setting, and maybe weights with one value for each position along those axes."""

    axis: Any
    _sizes: Shape = ()

    @property
    def mixes_steps(self) -> bool:  # type: ignore[override]
        return self.axis != -1

    def kerasish_convert_input(self, value: Any) -> Any:
        """Round nothing to 16 bits: a large mean would swallow the differences, and large values overflow."""
        if not self.autocast:
            return super().kerasish_convert_input(value)
        is_half = isinstance(value, Tensor) and value.dtype is self.kerasish_state.half_dtype
        return forward_pass.as_input(value, widened(self.kerasish_state.placement), not is_half, True)

    def _rounded(self, outputs: Tensor) -> Tensor:
        dtype = self.kerasish_state.half_dtype or self.kerasish_state.placement.dtype
        return outputs.to(dtype) if dtype.itemsize == 2 else outputs

    def _axes(self, rank: int) -> tuple[int, ...]:
        return tuple(sorted(axes_of(self.axis, rank)))

    def _fix_axes(self, input_shape: Shape, has_weights: bool) -> Shape:
        """Check `axis` against the first input, and return the sizes along it."""
        self.require_rank(input_shape, minimum=1)
        axes = self._axes(len(input_shape))
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(f"`axis` must name at least one axis and none twice, but got {self.axis}.")
        self.rows_are_independent = 0 not in axes
        sizes = tuple(input_shape[axis] for axis in axes)
        self._sizes = sizes if has_weights else ()
        return sizes

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        for axis, size in zip(self._axes(len(input_shape)), self._sizes, strict=False):
            self.require_size(input_shape, axis, size or 0)
        return input_shape

    def _with_axes_last(self, kernel: Callable[[Tensor, Any], Tensor], inputs: Tensor) -> Tensor:
        """Run a kernel that normalizes the last axes and takes their sizes."""
        if self.axis == -1:
            return self._rounded(kernel(inputs, inputs.shape[-1:]))
        axes = self._axes(inputs.ndim)
        last = tuple(range(-len(axes), 0))
        moved = inputs.movedim(axes, last)
        return self._rounded(kernel(moved, moved.shape[-len(axes) :])).movedim(last, axes)


class _Affine(_Normalization):
    """Multiplies its result by `gamma` if `scale` is set, and adds `beta` if `center` is."""

    def __init__(
        self,
        axis: Axes = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Identifier = "zeros",
        gamma_initializer: Identifier = "ones",
        beta_regularizer: Identifier = None,
        gamma_regularizer: Identifier = None,
        beta_constraint: Identifier = None,
        gamma_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis = stored_axes(axis)
        self.epsilon = arguments.number("epsilon", epsilon, 0)
        self.center, self.scale = bool(center), bool(scale)
        self.configure_weight("beta", beta_initializer, beta_regularizer, beta_constraint)
        self.configure_weight("gamma", gamma_initializer, gamma_regularizer, gamma_constraint)

    def _add_gamma_and_beta(self, shape: Shape) -> None:
        self.gamma = self.add_configured_weight("gamma", shape) if self.scale else None
        self.beta = self.add_configured_weight("beta", shape) if self.center else None


def _one_axis(axis: Any) -> int:
    """Files hold a single axis in a list."""
    is_wrapped = isinstance(axis, (list, tuple)) and len(axis) == 1
    return arguments.integer("axis", axis[0] if is_wrapped else axis, minimum=-64)


@register("layers")
class BatchNormalization(_Affine):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, for each channel along `axis`.

    In training, the mean and the biased variance are those of the batch without its padding, and each moving
    statistic becomes momentum * old + (1 - momentum) * new. Otherwise, and while the layer is frozen, the
    moving statistics are used. Under torchrun the batch is one process's rows, or all with `synchronized`.
    """

    mixes_steps = False
    _OWN_SETTINGS = ("momentum", "moving_mean_initializer", "moving_variance_initializer", "synchronized")

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Identifier = "zeros",
        gamma_initializer: Identifier = "ones",
        moving_mean_initializer: Identifier = "zeros",
        moving_variance_initializer: Identifier = "ones",
        beta_regularizer: Identifier = None,
        gamma_regularizer: Identifier = None,
        beta_constraint: Identifier = None,
        gamma_constraint: Identifier = None,
        *,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        axis = _one_axis(axis)
        super().__init__(**arguments.passed_on(locals(), *self._OWN_SETTINGS))
        self.synchronized = bool(synchronized)
        self.momentum = arguments.number("momentum", momentum, 0, 1)
        self.moving_mean_initializer = initializers.get(moving_mean_initializer)
        self.moving_variance_initializer = initializers.get(moving_variance_initializer)

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=2)
        shape = self._fix_axes(input_shape, has_weights=True)
        self._add_gamma_and_beta(shape)
        # In 16 bits the variance would overflow, and the small steps of both would be rounded away.
        settings: dict[str, Any] = {"trainable": False, "dtype": widened(self.kerasish_state.placement).dtype}
        self.moving_mean = self.add_configured_weight("moving_mean", shape, **settings)
        self.moving_variance = self.add_configured_weight("moving_variance", shape, **settings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        statistics = [*map(id, self._buffers.values())]

        def converted(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            would_round = id(tensor) in statistics and new.itemsize == 2
            return tensor.to(new.device, torch.float32) if would_round else new

        return super()._apply(converted, recurse)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor | None = None) -> Tensor:
        mask = mask if (fine := tags.get_fine_mask(inputs)) is None else fine
        mean: Tensor = self.moving_mean
        variance: Tensor = self.moving_variance
        if not (training and self.trainable):
            if self.trainable and torch.is_grad_enabled():
                # A call in training mode may move the statistics before this call's backward pass.
                mean, variance = mean.clone(), variance.clone()
            return self._fused(inputs, mean, variance, False)
        count = inputs.numel() // mean.shape[0]
        if mask is not None or count < 2 or (self.synchronized and processes.is_split()):
            return self._train_without_padding(inputs, mask)
        # The kernel would keep a moving average of the unbiased variance, so it gets one of its own.
        share = torch.zeros_like(variance)
        outputs = self._fused(inputs, mean, share, True)
        variance.mul_(self.momentum).add_(share, alpha=(count - 1) / count)
        return outputs

    def _fused(self, inputs: Tensor, mean: Tensor, variance: Tensor, training: bool) -> Tensor:
        # The kernel wants channels on axis 1. It takes a channels-last view of images and volumes as it is.
        as_rows = inputs.ndim not in (2, 4, 5) and self.axis in (-1, inputs.ndim - 1)
        view = inputs.flatten(0, -2) if as_rows else inputs.movedim(self.axis, 1)
        settings = training, 1 - self.momentum, self.epsilon, torch.backends.cudnn.enabled
        # Without a gamma, CUDA's kernel loses beta's gradient.
        gamma = torch.ones_like(mean) if self.gamma is None else self.gamma
        if mean.itemsize == 2:  # Files of format version 1 hold the statistics in the layer's own type.
            view, beta = view.to(mean.dtype), self.beta
        else:
            gamma, beta = widened(gamma), widened(self.beta)
        outputs = self._rounded(torch.batch_norm(view, gamma, beta, mean, variance, *settings))
        return outputs.view(inputs.shape) if as_rows else outputs.movedim(1, self.axis)

    def _train_without_padding(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        self.compute_output_shape(inputs.shape)
        x = widened(inputs)
        real = padding_mask(x.new_ones(1) if mask is None else mask, x.shape)
        axes = [axis for axis in range(x.ndim) if axis != self.axis % x.ndim]
        repeats = math.prod([x.shape[axis] for axis in axes if real.shape[axis] == 1])
        pooled = processes.summed if self.synchronized and processes.is_split() else lambda total: total
        count = pooled(real.sum(axes, keepdim=True, dtype=x.dtype) * repeats)
        divisor = count.clamp(min=1)
        mean = pooled(torch.where(real, x, 0).sum(axes, keepdim=True)) / divisor
        variance = pooled(torch.where(real, x - mean, 0).square().sum(axes, keepdim=True)) / divisor
        # A batch that is all padding says nothing about the data.
        step = (count.clamp(max=1) * (1 - self.momentum)).flatten().to(self.moving_mean.dtype)
        for moving, new in ((self.moving_mean, mean), (self.moving_variance, variance)):
            # Unseen by autograd, which holds the mean for a fused call's backward pass but never reads it.
            target = moving if torch.compiler.is_compiling() else moving.data
            target.lerp_(new.detach().flatten().to(moving.dtype), step)
        outputs = ops.batch_normalization(x, mean, variance, self.axis, self.beta, self.gamma, self.epsilon)
        return self._rounded(outputs)


@register("layers")
class LayerNormalization(_Affine):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, with each sample's moments over `axis`."""

    def build(self, input_shape: Shape) -> None:
        self._add_gamma_and_beta(self._fix_axes(input_shape, has_weights=self.scale or self.center))

    def call(self, inputs: Tensor) -> Tensor:
        x, gamma, beta = map(widened, (inputs, self.gamma, self.beta))
        return self._with_axes_last(lambda x, sizes: torch.layer_norm(x, sizes, gamma, beta, self.epsilon), x)


@register("layers")
class GroupNormalization(_Affine):
    """Standardizes each group of channels within each sample. `groups=-1` makes each channel a group."""

    mixes_steps = True

    def __init__(
        self,
        groups: int = 32,
        axis: int = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Identifier = "zeros",
        gamma_initializer: Identifier = "ones",
        beta_regularizer: Identifier = None,
        gamma_regularizer: Identifier = None,
        beta_constraint: Identifier = None,
        gamma_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        axis = _one_axis(axis)
        super().__init__(**arguments.passed_on(locals(), "groups"))
        self.groups = -1 if groups == -1 else arguments.integer("groups", groups)

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=2)
        (channels,) = self._fix_axes(input_shape, has_weights=True)
        if channels is None or channels % self.groups or not self.rows_are_independent:
            raise ValueError(
                f"Layer '{self.name}' needs a channel axis whose size is a multiple of groups={self.groups}, "
                f"but got axis={self.axis} of shape {input_shape}."
            )
        self._add_gamma_and_beta((channels,))

    def call(self, inputs: Tensor) -> Tensor:
        x, gamma, beta = map(widened, (inputs, self.gamma, self.beta))
        # The CPU's channels-last kernel takes E[x²] - E[x]², which fails when the mean is large.
        x = x.movedim(self.axis, 1).contiguous()
        # The kernel's backward pass cannot do a bias without a weight.
        gamma = torch.ones_like(beta) if gamma is None and beta is not None else gamma
        groups = x.shape[1] if self.groups == -1 else self.groups
        # Flat, since with one channel an image counts as channels-last anyway, and that backward pass can crash.
        y = torch.group_norm(x.flatten(min(2, x.ndim - 1)), groups, gamma, beta, self.epsilon)
        return self._rounded(y).view(x.shape).movedim(1, self.axis)


@register("layers")
class RMSNormalization(_Normalization):
    """scale * x / sqrt(mean(x²) + epsilon), with each sample's mean over `axis`."""

    def __init__(self, axis: Axes = -1, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = stored_axes(axis)
        self.epsilon = arguments.number("epsilon", epsilon, 0)

    def build(self, input_shape: Shape) -> None:
        self.scale = self.add_weight(self._fix_axes(input_shape, has_weights=True), "ones", name="scale")

    def call(self, inputs: Tensor) -> Tensor:
        scale = self.scale.to(inputs.dtype)  # The fused kernel takes one type, also under a mixed policy.
        return self._with_axes_last(lambda x, sizes: torch.rms_norm(x, sizes, scale, self.epsilon), inputs)


@register("layers")
class UnitNormalization(_Normalization):
    """Scales each sample to Euclidean length 1 along `axis`. Zeros stay zeros.

    >>> UnitNormalization()(torch.tensor([[0.0, -4.0]])).tolist()
    [[0.0, -1.0]]
    """

    def __init__(self, axis: Axes = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = stored_axes(axis)

    def build(self, input_shape: Shape) -> None:
        self._fix_axes(input_shape, has_weights=False)

    def call(self, inputs: Tensor) -> Tensor:
        return self._rounded(ops.normalize(inputs, self.axis, epsilon=1e-12))
