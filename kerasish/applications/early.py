"""The two convolutional networks that started it: LeNet-5 (1998) and AlexNet (2012)."""

from kerasish import layers
from kerasish.applications.assembly import Assembly
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.models import Model


def LeNet5(
    include_top: bool = True,
    weights: PathLike | None = None,
    input_tensor: KerasTensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int = 10,
    classifier_activation: Identifier = "softmax",
    name: str = "lenet5",
) -> Model:
    """LeCun's network for 28x28 grey images, in today's form: dense connections and a softmax at the end.

    >>> LeNet5().count_params()
    61706
    """

    def body(x: KerasTensor) -> KerasTensor:
        # The padding stands for the margin that made the paper's digits 32x32.
        for number, (filters, padding) in enumerate([(6, "same"), (16, "valid")], 1):
            x = layers.Conv2D(filters, 5, padding=padding, activation="tanh", name=f"conv{number}")(x)
            x = layers.AveragePooling2D(2, name=f"pool{number}")(x)
        return x

    def neck(x: KerasTensor) -> KerasTensor:
        x = layers.Dense(120, "tanh", name="fc1")(layers.Flatten(name="flatten")(x))
        return layers.Dense(84, "tanh", name="fc2")(x)

    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    return assembly.model(name, body, neck, side=28, channels=1, smallest=12)


def AlexNet(
    include_top: bool = True,
    weights: PathLike | None = None,
    input_tensor: KerasTensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int = 1000,
    classifier_activation: Identifier = "softmax",
    name: str = "alexnet",
) -> Model:
    """Krizhevsky's network in its form for one device, which torchvision has too: 61,100,840 parameters."""

    def body(x: KerasTensor) -> KerasTensor:
        x = layers.ZeroPadding2D(2, name="conv1_pad")(x)
        x = layers.Conv2D(64, 11, strides=4, activation="relu", name="conv1")(x)
        x = layers.MaxPooling2D(3, 2, name="pool1")(x)
        x = layers.Conv2D(192, 5, padding="same", activation="relu", name="conv2")(x)
        x = layers.MaxPooling2D(3, 2, name="pool2")(x)
        for number, filters in enumerate((384, 256, 256), 3):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu", name=f"conv{number}")(x)
        return layers.MaxPooling2D(3, 2, name="pool5")(x)

    def neck(x: KerasTensor) -> KerasTensor:
        x = layers.Flatten(name="flatten")(x)
        for fc in ("fc1", "fc2"):
            x = layers.Dense(4096, "relu", name=fc)(layers.Dropout(0.5, name=f"{fc}_dropout")(x))
        return x

    assembly = Assembly(
        include_top, weights, input_tensor, input_shape, pooling, classes, classifier_activation
    )
    return assembly.model(name, body, neck, smallest=63)
