"""What the image networks share: their input, their ending and their weights."""

import dataclasses
import os
import sys
from collections.abc import Callable

from kerasish import activations, config, layers
from kerasish.applications.imagenet_utils import CLASSES
from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.layers.base import load_limits
from kerasish.layers.base.symbolic import KerasTensor, originals
from kerasish.models import Model
from kerasish.models.functional import is_input
from kerasish.utils.download import get_file

BASE_URL = "https://storage.googleapis.com/tensorflow/keras-applications/"
Stage = Callable[[KerasTensor], KerasTensor]


def channel_axis() -> int:
    """Return the axis of a batch of images that holds the channels."""
    return 3 if config.image_data_format() == "channels_last" else 1


def sides_of(shape: Shape) -> Shape:
    """Return the height and width in the shape of an image, or of a batch of images."""
    return tuple(shape[-3:-1] if channel_axis() == 3 else shape[-2:])


@dataclasses.dataclass
class Assembly:
    """The arguments that every image network takes, as Keras's do."""

    include_top: bool
    weights: PathLike | None
    input_tensor: KerasTensor | None
    input_shape: Shape | None
    pooling: str | None
    classes: int
    classifier_activation: Identifier

    def model(
        self,
        name: str,
        body: Stage,
        neck: Stage,
        *,
        published: tuple[str, str | None] | None = None,
        side: int = 224,
        channels: int = 3,
        smallest: int = 32,
        names_pooling: bool = False,
    ) -> Model:
        """Return `body`, followed by `neck` and a classifier if the top is included, with its weights.

        `published` is the path below `BASE_URL` and the hash of the file for `weights="imagenet"`.
        """
        self._check_options(name, published is not None)
        shape = self._checked_shape(side, channels, smallest)
        images = layers.Input(shape) if self.input_tensor is None else self.input_tensor
        # Drawing values that the file will overwrite would take seconds.
        with load_limits.limited_to(sys.maxsize, defers=self._is_pretrained):
            x = body(images)
            if self.include_top:
                x = layers.Dense(self.classes, self.classifier_activation, name="predictions")(neck(x))
        if not self.include_top and self.pooling is not None:
            kind = layers.GlobalAveragePooling2D if self.pooling == "avg" else layers.GlobalMaxPooling2D
            x = kind(name=f"{self.pooling}_pool" if names_pooling else None)(x)
        sources = _inputs_of(images)
        model = Model(sources[0] if len(sources) == 1 else sources, x, name=name)
        if published and self._is_pretrained:
            path, file_hash = published
            model.load_weights(get_file(origin=BASE_URL + path, file_hash=file_hash, cache_subdir="models"))
        elif self.weights is not None:
            model.load_weights(self.weights)
        return model

    @property
    def _is_pretrained(self) -> bool:
        return self.weights == "imagenet"

    def given_shape(self) -> Shape | None:
        """Return the shape of an image according to `input_shape` and `input_tensor`, if either is given."""
        shape = None if self.input_shape is None else tuple(self.input_shape)
        if self.input_tensor is not None:
            if not isinstance(self.input_tensor, KerasTensor):
                raise ValueError(
                    f"`input_tensor` must stem from `Input`, but got a {type(self.input_tensor).__name__}."
                )
            shape, declared = self.input_tensor.shape[1:], shape
            if declared and (
                len(declared) != len(shape)
                or any(None not in pair and pair[0] != pair[1] for pair in zip(declared, shape, strict=True))
            ):
                raise ValueError(f"`input_shape` {declared} contradicts `input_tensor`, which has {shape}.")
        if shape is not None and len(shape) != 3:
            raise ValueError(f"An image has a height, a width and channels, but got the shape {shape}.")
        return shape

    def _check_options(self, name: str, is_published: bool) -> None:
        arguments.one_of("pooling", self.pooling, (None, "avg", "max"))
        if self._is_pretrained and not is_published:
            raise ValueError(f"There are no ImageNet weights for '{name}'. Pass `weights=None`, or a file.")
        if not (self.weights is None or self._is_pretrained or os.path.isfile(self.weights)):
            raise ValueError(f"`weights` must be None, 'imagenet' or a file, but got {self.weights!r}.")
        if self._is_pretrained and self.include_top:
            if self.classes != CLASSES:
                raise ValueError(
                    f"ImageNet's top has {CLASSES} classes, but got classes={self.classes}. Pass "
                    "`include_top=False`, and add a top of your own."
                )
            if activations.get(self.classifier_activation) not in (activations.softmax, activations.linear):
                raise ValueError(
                    "ImageNet's top takes 'softmax' or None as `classifier_activation`, but got "
                    f"{self.classifier_activation!r}."
                )

    def _checked_shape(self, side: int, channels: int, smallest: int) -> Shape:
        sides = (side, side) if self.include_top else (None, None)
        shape = self.given_shape() or ((*sides, channels) if channel_axis() == 3 else (channels, *sides))
        known = [size for size in sides_of(shape) if size is not None]
        if any(size < smallest for size in known):
            raise ValueError(f"Images must be at least {smallest}x{smallest}, but got the shape {shape}.")
        if self._is_pretrained and shape[channel_axis() - 1] != channels:
            raise ValueError(f"ImageNet's weights need {channels} channels, but got the shape {shape}.")
        if self._is_pretrained and self.include_top and any(size != side for size in known):
            raise ValueError(
                f"ImageNet's top was trained on {side}x{side} images, but got the shape {shape}. Resize "
                "them, or pass `include_top=False`."
            )
        return shape


def _inputs_of(tensor: KerasTensor) -> list[KerasTensor]:
    found, stack = {}, [originals(tensor)]
    while stack:
        tensor = stack.pop()
        if id(tensor) not in found and tensor.node is not None:
            found[id(tensor)] = tensor
            stack += reversed(tensor.node.inputs)
    return [tensor for tensor in found.values() if is_input(tensor)]
