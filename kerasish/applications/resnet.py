"""Residual networks: ResNet50 as Keras defines it, and ResNet18 as torchvision does."""

from collections.abc import Sequence
from typing import Any

from kerasish import layers
from kerasish.applications.assembly import Assembly, Stage, channel_axis
from kerasish.applications.vgg16 import decode_predictions, preprocess_input
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.models import Model

__all__ = ["ResNet18", "ResNet50", "decode_predictions", "preprocess_input"]

# With the top, and without.
PUBLISHED = {
    True: ("resnet/resnet50_weights_tf_dim_ordering_tf_kernels.h5", "2cb95161c43110f7111970584f804107"),
    False: (
        "resnet/resnet50_weights_tf_dim_ordering_tf_kernels_notop.h5",
        "4d473c1dd8becc155b73f8504c6f6626",
    ),
}


def ResNet50(
    include_top: bool = True,
    weights: PathLike | None = "imagenet",
    input_tensor: KerasTensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int = 1000,
    classifier_activation: Identifier = "softmax",
    name: str = "resnet50",
) -> Model:
    """He's network of 16 blocks with three convolutions each. Give it `resnet.preprocess_input(x)`."""
    body = _body((3, 4, 6, 3), [(1, 1), (1, 3), (4, 1)], {"epsilon": 1.001e-5})
    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    return assembly.model(name, body, _neck, published=PUBLISHED[bool(include_top)], names_pooling=True)


def ResNet18(
    include_top: bool = True,
    weights: PathLike | None = None,
    input_tensor: KerasTensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int = 1000,
    classifier_activation: Identifier = "softmax",
    name: str = "resnet18",
) -> Model:
    """He's network of 8 blocks with two convolutions each: 11,689,512 trainable parameters."""
    norm = {"momentum": 0.9, "epsilon": 1e-5}
    body = _body((2, 2, 2, 2), [(1, 3), (1, 3)], norm, use_bias=False, kernel_initializer="he_normal")
    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    return assembly.model(name, body, _neck, smallest=1, names_pooling=True)


def _body(depths: Sequence[int], branch: list[tuple[int, int]], norm: dict[str, Any], **conv: Any) -> Stage:
    """`branch` gives each convolution of a block its multiple of the stage's width, and its size.

    `norm` and `conv` are the settings of every BatchNormalization and Conv2D.
    """

    def convolve(x: KerasTensor, filters: int, size: int, stride: int, name: str) -> KerasTensor:
        if size > 1 and stride > 1:  # "same" would pad one side more than the other.
            x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
        padding = "same" if size > 1 and stride == 1 else "valid"
        x = layers.Conv2D(filters, size, stride, padding, name=f"{name}_conv", **conv)(x)
        return layers.BatchNormalization(channel_axis(), name=f"{name}_bn", **norm)(x)

    def block(inputs: KerasTensor, width: int, stride: int, name: str) -> KerasTensor:
        x, shortcut, filters = inputs, inputs, branch[-1][0] * width
        if stride > 1 or inputs.shape[channel_axis()] != filters:
            shortcut = convolve(inputs, filters, 1, stride, f"{name}_0")
        for number, (multiple, size) in enumerate(branch, 1):
            x = convolve(x, multiple * width, size, stride if number == 1 else 1, f"{name}_{number}")
            if number < len(branch):
                x = layers.Activation("relu", name=f"{name}_{number}_relu")(x)
        return layers.Activation("relu", name=f"{name}_out")(layers.Add(name=f"{name}_add")([shortcut, x]))

    def body(x: KerasTensor) -> KerasTensor:
        x = layers.Activation("relu", name="conv1_relu")(convolve(x, 64, 7, 2, "conv1"))
        x = layers.MaxPooling2D(3, 2, name="pool1_pool")(layers.ZeroPadding2D(1, name="pool1_pad")(x))
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                x = block(x, 64 * 2**stage, stride, f"conv{stage + 2}_block{index + 1}")
        return x

    return body


def _neck(x: KerasTensor) -> KerasTensor:
    return layers.GlobalAveragePooling2D(name="avg_pool")(x)
