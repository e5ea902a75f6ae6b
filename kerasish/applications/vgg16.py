"""VGG16, as Keras defines it."""

from typing import Any

from kerasish import layers
from kerasish.applications import imagenet_utils
from kerasish.applications.assembly import Assembly
from kerasish.applications.imagenet_utils import decode_predictions
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.models import Model

__all__ = ["VGG16", "decode_predictions", "preprocess_input"]

# With the top, and without.
PUBLISHED = {
    True: ("vgg16/vgg16_weights_tf_dim_ordering_tf_kernels.h5", "64373286793e3c8b2b4e3219cbf3544b"),
    False: ("vgg16/vgg16_weights_tf_dim_ordering_tf_kernels_notop.h5", "6d6bbae143d832006294945121d1f1fc"),
}


def VGG16(
    include_top: bool = True,
    weights: PathLike | None = "imagenet",
    input_tensor: KerasTensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int = 1000,
    classifier_activation: Identifier = "softmax",
    name: str = "vgg16",
) -> Model:
    """Simonyan and Zisserman's 13 convolutions and 3 dense layers. Give it `vgg16.preprocess_input(x)`."""
    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    return assembly.model(name, _body, _neck, published=PUBLISHED[bool(include_top)])


def preprocess_input(x: Any, data_format: str | None = None) -> Any:
    """Turn RGB pixels from 0 to 255 into BGR, and subtract ImageNet's mean."""
    return imagenet_utils.preprocess_input(x, data_format, "caffe")


def _body(x: KerasTensor) -> KerasTensor:
    for block, (filters, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for number in range(1, depth + 1):
            name = f"block{block}_conv{number}"
            x = layers.Conv2D(filters, 3, padding="same", activation="relu", name=name)(x)
        x = layers.MaxPooling2D(2, name=f"block{block}_pool")(x)
    return x


def _neck(x: KerasTensor) -> KerasTensor:
    x = layers.Dense(4096, "relu", name="fc1")(layers.Flatten(name="flatten")(x))
    return layers.Dense(4096, "relu", name="fc2")(x)
