"""Functions of an image, or of a batch of images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import arguments
from kerasish.ops import windows
from kerasish.ops.dispatch import as_floats, operation
from kerasish.ops.windows import Sizes

_MODES = {"bilinear": "bilinear", "nearest": "nearest-exact", "bicubic": "bicubic"}


def _batch(images: Tensor, data_format: str | None, rank: int = 2) -> Tensor:
    if images.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"Expected an image of rank {rank + 1} or a batch of rank {rank + 2}, but got shape "
            f"{tuple(images.shape)}. A grey image needs a channel axis of size 1."
        )
    return windows.channels_to_front(images if images.ndim == rank + 2 else images[None], data_format)


def _like(images: Tensor, batch: Tensor, data_format: str | None) -> Tensor:
    result = windows.channels_back(batch, data_format)
    return result if result.ndim == images.ndim else result[0]


@operation
def extract_patches(
    images: Tensor,
    size: Sizes,
    strides: Sizes | None = None,
    dilation_rate: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Return a grid of patches, each flattened into the channel axis. Three sizes cut up a volume.

    >>> extract_patches(torch.zeros(8, 28, 28, 3), 7).shape
    torch.Size([8, 4, 4, 147])
    """
    rank = 3 if isinstance(size, Sequence) and len(size) == 3 else 2
    sizes = arguments.integers("size", size, rank)
    strides = sizes if strides is None else arguments.integers("strides", strides, rank)
    dilation = arguments.integers("dilation_rate", dilation_rate, rank)
    spans = windows.dilated(sizes, dilation)
    x = windows.padded(_batch(images, data_format, rank), spans, strides, padding)
    for axis in range(rank):
        x = x.unfold(axis + 2, spans[axis], strides[axis])[..., :: dilation[axis]]
    return _like(images, x.movedim(1, -1).flatten(rank + 1).movedim(-1, 1), data_format)


@operation
def resize(
    images: Tensor,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """Resample to (height, width), after cropping or padding to that aspect ratio if asked.

    Integer images keep their type.
    """
    mode = _MODES[arguments.one_of("interpolation", interpolation, _MODES)]
    arguments.one_of("fill_mode", fill_mode, ("constant",))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Choose `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
    if len(size) != 2:
        raise ValueError(f"`size` must be (height, width), but got {size!r}.")
    x = as_floats(_batch(images, data_format))
    height, width = x.shape[2:]
    fitting_height, fitting_width = width * size[0] // size[1], height * size[1] // size[0]
    if crop_to_aspect_ratio:
        for axis, fitting in ((2, fitting_height), (3, fitting_width)):
            kept = max(min(x.shape[axis], fitting), 1)
            x = x.narrow(axis, (x.shape[axis] - kept) // 2, kept)
    elif pad_to_aspect_ratio:
        top, left = max(fitting_height - height, 0) // 2, max(fitting_width - width, 0) // 2
        x = functional.pad(x, (left, left, top, top), value=fill_value)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = functional.interpolate(x, tuple(size), mode=mode, antialias=antialias and interpolation != "nearest")
    if not images.is_floating_point():
        limits = (
            (0, 1)
            if images.dtype is torch.bool
            else (torch.iinfo(images.dtype).min, torch.iinfo(images.dtype).max)
        )
        x = x.round().clamp(*map(float, limits))
    return _like(images, x.to(images.dtype), data_format)
