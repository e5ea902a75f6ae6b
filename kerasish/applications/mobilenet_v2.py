"""MobileNetV2, as Keras defines it."""

import functools
import warnings
from typing import Any

from kerasish import layers
from kerasish.applications import imagenet_utils
from kerasish.applications.assembly import Assembly, channel_axis, sides_of
from kerasish.applications.imagenet_utils import decode_predictions
from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.models import Model

__all__ = ["MobileNetV2", "decode_predictions", "preprocess_input"]

_PUBLISHED_ALPHAS = 0.35, 0.5, 0.75, 1.0, 1.3, 1.4
_PUBLISHED_SIDES = 96, 128, 160, 192, 224
# Each stage's channels, its number of blocks, and the stride of its first.
_STAGES = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)


def MobileNetV2(
    input_shape: Shape | None = None,
    alpha: float = 1.0,
    include_top: bool = True,
    weights: PathLike | None = "imagenet",
    input_tensor: KerasTensor | None = None,
    pooling: str | None = None,
    classes: int = 1000,
    classifier_activation: Identifier = "softmax",
    name: str | None = None,
) -> Model:
    """Sandler's network of inverted residual blocks. Give it `mobilenet_v2.preprocess_input(x)`.

    `alpha` scales the number of channels. Each published `alpha` and image size has weights of its own.
    """
    alpha = arguments.number("alpha", alpha, 0, bounds="()")
    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    height, width = sides_of(assembly.given_shape() or (None,) * 3)
    side = height if height == width and height in _PUBLISHED_SIDES else 224
    if weights == "imagenet":
        arguments.one_of("alpha", alpha, _PUBLISHED_ALPHAS)
        if not include_top and {height, width} - {None, side}:
            warnings.warn(
                f"MobileNetV2 has weights for square images with a side in {_PUBLISHED_SIDES}, so images of "
                f"{height}x{width} get those for {side}.",
                stacklevel=2,
            )
    ending = f"{alpha}_{side}{'' if include_top else '_no_top'}.h5"
    return assembly.model(
        name or f"mobilenetv2_{alpha:.2f}_{side if weights == 'imagenet' else height or side}",
        functools.partial(_body, alpha=alpha),
        lambda x: layers.GlobalAveragePooling2D()(x),
        published=(f"mobilenet_v2/mobilenet_v2_weights_tf_dim_ordering_tf_kernels_{ending}", None),
        side=side,
    )


def preprocess_input(x: Any, data_format: str | None = None) -> Any:
    """Scale pixels from 0 to 255 to [-1, 1]."""
    return imagenet_utils.preprocess_input(x, data_format, "tf")


def _body(x: KerasTensor, alpha: float) -> KerasTensor:
    x = layers.Conv2D(_in_eights(32 * alpha), 3, 2, "same", use_bias=False, name="Conv1")(x)
    x = _normalized(x, "bn_Conv1", "Conv1_relu")
    blocks = [(width, 1 if i else stride) for width, depth, stride in _STAGES for i in range(depth)]
    for number, (width, stride) in enumerate(blocks):
        x = _block(x, _in_eights(int(width * alpha)), stride, number)
    x = layers.Conv2D(_in_eights(1280 * max(alpha, 1)), 1, use_bias=False, name="Conv_1")(x)
    return _normalized(x, "Conv_1_bn", "out_relu")


def _block(inputs: KerasTensor, filters: int, stride: int, number: int) -> KerasTensor:
    x, channels = inputs, inputs.shape[channel_axis()]
    name = f"block_{number}" if number else "expanded_conv"
    if number:
        x = layers.Conv2D(6 * channels, 1, padding="same", use_bias=False, name=f"{name}_expand")(x)
        x = _normalized(x, f"{name}_expand_BN", f"{name}_expand_relu")
    if stride > 1:  # As "same" pads, with an unknown size taken to be even.
        x = layers.ZeroPadding2D([((size or 0) % 2, 1) for size in sides_of(x.shape)], name=f"{name}_pad")(x)
    padding = "valid" if stride > 1 else "same"
    x = layers.DepthwiseConv2D(3, stride, padding, use_bias=False, name=f"{name}_depthwise")(x)
    x = _normalized(x, f"{name}_depthwise_BN", f"{name}_depthwise_relu")
    x = layers.Conv2D(filters, 1, padding="same", use_bias=False, name=f"{name}_project")(x)
    x = _normalized(x, f"{name}_project_BN")
    return layers.Add(name=f"{name}_add")([inputs, x]) if (channels, stride) == (filters, 1) else x


def _normalized(x: KerasTensor, name: str, relu_name: str | None = None) -> KerasTensor:
    x = layers.BatchNormalization(1 if channel_axis() == 1 else -1, momentum=0.999, name=name)(x)
    return layers.ReLU(6.0, name=relu_name)(x) if relu_name else x


def _in_eights(channels: float) -> int:
    """The nearest multiple of 8, or the next one if that would lose more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)
