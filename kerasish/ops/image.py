"""Functions of an image, or of a batch of images."""

from collections.abc import Sequence, Sized

import torch
from torch import Tensor
from torch.nn import functional

from kerasish.core import arguments
from kerasish.core.tensors import off_mps, to_tensor
from kerasish.ops import windows
from kerasish.ops.dispatch import Operand, as_floats, operation
from kerasish.ops.windows import Sizes

# Keras's names, with torch's for the same thing.
RESIZE_INTERPOLATIONS = {"bilinear": "bilinear", "nearest": "nearest-exact", "bicubic": "bicubic"}
FILL_MODES = {
    "constant": "zeros",
    "nearest": "border",
    "wrap": "border",
    "reflect": "reflection",
    "mirror": "reflection",
}
WARP_INTERPOLATIONS = ("bilinear", "nearest")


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
    mode = RESIZE_INTERPOLATIONS[arguments.one_of("interpolation", interpolation, RESIZE_INTERPOLATIONS)]
    arguments.one_of("fill_mode", fill_mode, ("constant",))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Choose `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
    if not isinstance(size, Sized) or len(size) != 2:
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
    antialias = antialias and interpolation != "nearest"  # MPS has no gradient for it.
    x = functional.interpolate(
        off_mps(x) if antialias else x, tuple(size), mode=mode, antialias=antialias
    ).to(x.device)
    return _like(images, _rounded_to(x, images.dtype), data_format)


def _rounded_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        x = x.round().clamp(*map(float, limits))
    return x.to(dtype)


@operation
def affine_transform(
    images: Tensor,
    transform: Operand,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Warp images: the output at column x and row y is the input at (a0 x + a1 y + a2, b0 x + b1 y + b2) / k.

    `transform` is [a0, a1, a2, b0, b1, b2, c0, c1], for all images or as one row for each, and
    k = c0 x + c1 y + 1. Without the last two, k is 1. Integer images keep their type. Beyond the edge of
    `a b c` lie `fill_value` ("constant"), `c c c` ("nearest"), `c b a` ("reflect"), `b a b` ("mirror") or
    `a b c` ("wrap").

    >>> affine_transform(torch.tensor([[[1], [2], [3]]]), [1, 0, 1, 0, 1, 0], fill_mode="wrap").tolist()
    [[[2], [3], [1]]]
    """
    arguments.one_of("interpolation", interpolation, WARP_INTERPOLATIONS)
    padding = FILL_MODES[arguments.one_of("fill_mode", fill_mode, FILL_MODES)]
    batch = _batch(images, data_format)
    batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
    x, y = _source_pixels(batch, to_tensor(transform, batch.dtype, batch.device))
    if interpolation == "nearest":  # Ties are settled here, while they are still exact.
        x, y = x.round(), y.round()
    if fill_mode == "wrap":
        x, y = x % batch.shape[3], y % batch.shape[2]
        batch = functional.pad(batch, (0, 1, 0, 1), mode="circular")
    # The kernel's coordinates run from -1 to 1, and it reflects there: at the outer pixels' centres or edges.
    at_centres = fill_mode == "mirror"
    grid = [
        place * (2 / max(size - 1, 1)) - 1 if at_centres else place * (2 / size) + (1 / size - 1)
        for place, size in ((x, batch.shape[3]), (y, batch.shape[2]))
    ]
    fill = fill_value if fill_mode == "constant" else 0  # The kernel fills with zeros only.
    source, places = batch - fill if fill else batch, torch.stack(grid, 1).movedim(1, -1)
    if padding == "border" or source.requires_grad or places.requires_grad:  # MPS has neither in torch 2.11.
        source, places = off_mps(source), off_mps(places)
    warped = functional.grid_sample(source, places, interpolation, padding, at_centres).to(batch.device)
    return _like(images, _rounded_to(warped + fill if fill else warped, images.dtype), data_format)


def _source_pixels(batch: Tensor, transform: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the row that each output pixel reads, both of shape (images, height, width)."""
    count, _, height, width = batch.shape
    fits_batch = transform.ndim == 1 or (transform.ndim == 2 and transform.shape[0] in (count, 1))
    if not fits_batch or transform.shape[-1] not in (6, 8):
        raise ValueError(
            f"`transform` must hold 8 numbers (or the first 6), once or for each of the {count} images, "
            f"but has shape {tuple(transform.shape)}."
        )
    a0, a1, a2, b0, b1, b2, *c = transform.expand(count, -1)[..., None, None].unbind(1)
    columns = torch.arange(width, dtype=batch.dtype, device=batch.device)
    rows = torch.arange(height, dtype=batch.dtype, device=batch.device)[:, None]
    x, y = a0 * columns + a2.addcmul(a1, rows), b0 * columns + b2.addcmul(b1, rows)
    if not c:
        return x, y
    k = c[0] * columns + (c[1] * rows + 1)
    return x / k, y / k
