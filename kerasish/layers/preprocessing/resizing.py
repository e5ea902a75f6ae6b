"""The base of the image layers, and those that change an image's size."""

from typing import Any

import torch
from torch import Tensor

from kerasish import config, random
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.data.workers import worker_seed
from kerasish.layers.base.context import context
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.symbolic import is_symbolic
from kerasish.ops import image, windows

_MOST_COLOURS = 4


class ImageLayer(Layer):
    """Takes a batch of images or a single one. `transform` sees a batch in torch's order of axes."""

    may_mix = False
    casts_integers = True

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = config.resolve_data_format(data_format)

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        """Internal. Return the result for images of shape (batch, channels, height, width)."""
        raise NotImplementedError

    def _require_images(self, shape: Tree) -> None:
        if not isinstance(shape, tuple) or len(shape) not in (3, 4):
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects one image with 3 axes or a batch with "
                f"4, but got {shape}. A grey image needs a channel axis of size 1."
            )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        self._require_images(getattr(inputs, "shape", f"a {type(inputs).__name__}"))
        batch = windows.channels_to_front(inputs if inputs.ndim == 4 else inputs[None], self.data_format)
        result = windows.channels_back(self.transform(batch, training), self.data_format)
        return result if inputs.ndim == 4 else result[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = tuple(input_shape) if isinstance(input_shape, (tuple, list)) else input_shape
        self._require_images(shape)
        is_last = self.data_format == "channels_last"
        if is_last and len(shape) == 3 and shape[0] is None and (shape[2] or 0) > _MOST_COLOURS:
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) would take a batch of shape {shape} for one "
                f"image with {shape[2]} channels, and mix its rows. Add a channel axis: {(*shape, 1)}."
            )
        return shape


class RandomImageLayer(ImageLayer):
    """Acts in training, and also when it is called outside a network without `training`."""

    _worker_seed: int | None = None

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not (kwargs or self.training or context.mode is False or is_symbolic(args[0])):
            kwargs["training"] = None  # The short way through a call would not ask for the default.
        return super().__call__(*args, **kwargs)

    def call(self, inputs: Tensor, training: bool = True) -> Tensor:
        if self.seed is not None and not torch.compiler.is_compiling() and worker_seed() != self._worker_seed:
            # Each worker's copy of the stream would repeat the same draws, in every epoch.
            self._worker_seed = worker_seed()
            self.seed_generator = random.SeedGenerator((self.seed + (self._worker_seed or 0)) % 2**63)
        return super().call(inputs, training)


class _ToSize(ImageLayer):
    def __init__(self, height: int, width: int, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.height, self.width = arguments.integer("height", height), arguments.integer("width", width)

    def _is_large_enough(self, batch: Tensor) -> bool:
        return batch.shape[2] >= self.height and batch.shape[3] >= self.width

    def _largest_window(self, batch: Tensor) -> Tensor:
        size = self.height, self.width
        return image.resize(batch, size, crop_to_aspect_ratio=True, data_format="channels_first")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = super().compute_output_shape(input_shape)
        if self.data_format == "channels_last":
            return (*shape[:-3], self.height, self.width, shape[-1])
        return (*shape[:-2], self.height, self.width)


@register("layers")
class Resizing(_ToSize):
    """Resamples images to `height` by `width`, as `ops.image.resize` does."""

    def __init__(
        self,
        height: int,
        width: int,
        interpolation: str = "bilinear",
        crop_to_aspect_ratio: bool = False,
        pad_to_aspect_ratio: bool = False,
        fill_mode: str = "constant",
        fill_value: float = 0.0,
        antialias: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(height, width, data_format=data_format, **kwargs)
        if crop_to_aspect_ratio and pad_to_aspect_ratio:
            raise ValueError("Choose `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
        self.interpolation = arguments.one_of("interpolation", interpolation, image.RESIZE_INTERPOLATIONS)
        self.crop_to_aspect_ratio = crop_to_aspect_ratio
        self.pad_to_aspect_ratio = pad_to_aspect_ratio
        self.fill_mode = arguments.one_of("fill_mode", fill_mode, ("constant",))
        self.fill_value = arguments.number("fill_value", fill_value)
        self.antialias = antialias

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        return image.resize(
            batch,
            (self.height, self.width),
            self.interpolation,
            self.antialias,
            self.crop_to_aspect_ratio,
            self.pad_to_aspect_ratio,
            self.fill_mode,
            self.fill_value,
            "channels_first",
        )


@register("layers")
class CenterCrop(_ToSize):
    """Keeps the middle `height` by `width` pixels. Of a smaller image it enlarges the most that fits."""

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        if not self._is_large_enough(batch):
            return self._largest_window(batch)
        top, left = (batch.shape[2] - self.height) // 2, (batch.shape[3] - self.width) // 2
        return batch[:, :, top : top + self.height, left : left + self.width]


@register("layers")
class RandomCrop(RandomImageLayer, _ToSize):
    """In training, keeps `height` by `width` pixels at a random place, which is the same for a whole batch.

    Otherwise, and for a smaller image, it resizes the largest central window of those proportions.
    """

    def __init__(
        self, height: int, width: int, seed: int | None = None, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**arguments.passed_on(locals()))

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        if not (training and self._is_large_enough(batch)):
            return self._largest_window(batch)
        # Selecting is fastest along the axes as they lie in memory.
        images = windows.channels_back(batch, self.data_format)
        first = 1 if self.data_format == "channels_last" else 2
        for axis, size in enumerate((self.height, self.width), first):
            places = images.shape[axis] - size + 1
            start = random.randint((), 0, places, "int64", self.seed_generator, device=batch.device)
            images = images.index_select(axis, start + torch.arange(size, device=batch.device))
        return windows.channels_to_front(images, self.data_format)
