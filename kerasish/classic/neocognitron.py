"""Fukushima's neocognitron."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kerasish.callbacks.base import Logs
from kerasish.classic.network import Network
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import to_numpy

_IMAGES_AT_A_TIME = 16
# Self-organisation settles after a few hundred images.
_IMAGES_TO_ORGANISE = 512
# A patch recruits a plane only if it has this share of the strongest patch's size.
_FAINTEST = 0.3
_UNMOVED = 12  # The middle one of the top cells' 5 x 5 views.


def _bell(size: int, spread: float, like: Tensor) -> Tensor:
    """A Gaussian window that sums to 1."""
    offsets = torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2
    line = (-0.5 * (offsets / spread).square()).exp()
    return line.outer(line) / line.sum().square()


def _filtered(planes: Tensor, window: Tensor, stride: int = 1) -> Tensor:
    count = planes.shape[1]
    return functional.conv2d(
        planes, window.expand(count, 1, -1, -1), None, stride, len(window) // 2, 1, count
    )


@register("classic")
class Neocognitron(Network):
    """Classifies images (height, width) or (height, width, channels) wherever the pattern lies, without gradients.

    On- and off-center cells extract contrast. Then each stage has planes of S cells, which detect a feature,
    and C cells, which blur each plane and halve its size, so that each stage forgives a small shift:

        S = t / (1 - t) * max(0, (1 + Σ a x) / (1 + t b v) - 1),  v = sqrt(Σ c x²),  b = sqrt(Σ a² / c)
        C = u / (1 + u),  u = Σ d S

    c and d are fixed Gaussian windows and t is the stage's threshold. The stages organise themselves in turn
    on the first data, without labels: a patch that no plane answers recruits a new one, and in each image a
    plane's strongest winning cell adds c x to the plane's a. The top cells have labels: an image is added to
    the cell that is most like it if that has its label, and otherwise recruits a new one. Training has
    converged when an epoch recruits none.

    Args:
        planes: The most planes in each stage.
        thresholds: For each stage, the cosine between a patch and a feature above which the S cell answers.
            By default 0.5 in the first and 0.7 in the others.
        kernel_size: The odd side of the S cells' window.
        classes: All the labels, if the first data lacks some.
    """

    targets = "labels"
    flattens = False
    shuffles = True
    step_rows = predict_rows = 128
    growing = ("top_cells", "top_labels")

    def __init__(
        self,
        planes: Sequence[int] = (16, 48),
        thresholds: float | Sequence[float] | None = None,
        kernel_size: int = 5,
        classes: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(planes, Sequence) or not planes:
            raise ValueError(f"`planes` must list each stage's size, such as (16, 48), but got {planes!r}.")
        self.planes = arguments.integers("planes", planes, len(planes))
        if thresholds is None:
            thresholds = [0.5] + [0.7] * (len(planes) - 1)
        levels = thresholds if isinstance(thresholds, Sequence) else [thresholds] * len(planes)
        if len(levels) != len(planes):
            raise ValueError(f"`thresholds` must be one number or {len(planes)}, but got {thresholds!r}.")
        self.thresholds = tuple(arguments.number("thresholds", level, 0, 1, "()") for level in levels)
        self.kernel_size = arguments.integer("kernel_size", kernel_size, 3)
        if self.kernel_size % 2 == 0:
            raise ValueError(f"`kernel_size` must be odd, but got {kernel_size}.")
        self.classes = None if classes is None else np.unique(np.asarray(classes)).tolist()

    def check(self, x: Tensor, y: Tensor | None) -> None:
        if x.ndim not in (3, 4):
            raise ValueError(
                "x must have shape (images, height, width) or (images, height, width, channels), "
                f"but has shape {tuple(x.shape)}."
            )

    def build(self) -> None:
        height, width, channels = (size or 1 for size in (*self.input_shape, 1)[:3])
        for stage, (below, planes) in enumerate(zip((2 * channels, *self.planes), self.planes, strict=False)):
            shape, name = (self.kernel_size, self.kernel_size, below, planes), f"kernel_{stage}"
            setattr(self, name, self.add_weight(shape, "zeros", name=name, memory_order=(3, 2, 0, 1)))
            height, width = (height + 1) // 2, (width + 1) // 2
        self.top_cells = self.add_weight((0, planes, height, width), "zeros", name="top_cells")
        self.top_labels = self.add_weight((0,), "zeros", "int64", trainable=False, name="top_labels")

    def _excitation(self, stage: int) -> Tensor:
        """A stage's a, as (planes, planes below, height, width)."""
        return getattr(self, f"kernel_{stage}").permute(3, 2, 0, 1)

    def _window(self) -> Tensor:
        return _bell(self.kernel_size, self.kernel_size / 3, self.top_cells)

    def _contrast(self, x: Tensor) -> Tensor:
        images = x[:, None] if x.ndim == 3 else x.movedim(-1, 1)
        # Repeating the border keeps a background of any brightness from showing edges there.
        images = functional.pad(images, (2, 2, 2, 2), "replicate")
        contrast = _filtered(images, _bell(5, 0.7, x) - _bell(5, 2.0, x))[..., 2:-2, 2:-2]
        both = torch.cat([contrast, -contrast], 1)
        # S cells answer to shape at any strength, so the rounding noise of an even area has to go.
        return (both - 1e-4 * images.abs().amax((1, 2, 3), keepdim=True)).relu()

    def _s_cells(self, stage: int, x: Tensor) -> Tensor:
        a, c, threshold = self._excitation(stage), self._window(), self.thresholds[stage]
        v = _filtered(x.square().sum(1, keepdim=True), c).clamp(min=0).sqrt()
        b = (a.square() / c).sum((1, 2, 3)).sqrt()[:, None, None]
        ratio = (1 + functional.conv2d(x, a, padding="same")) / (1 + threshold * b * v)
        return (ratio - 1).relu() * (threshold / (1 - threshold))

    def _c_cells(self, s_cells: Tensor, stride: int = 2) -> Tensor:
        blurred = _filtered(s_cells, _bell(2 * self.kernel_size - 3, self.kernel_size / 3, s_cells), stride)
        return blurred / (1 + blurred)

    def _through(self, x: Tensor, stages: int) -> Tensor:
        planes = self._contrast(x)
        for stage in range(stages):
            planes = self._c_cells(self._s_cells(stage, planes))
        return planes

    def start(self, x: Tensor, y: Tensor) -> None:
        chosen = torch.randperm(len(x), generator=self.generator, device=self.device)[:_IMAGES_TO_ORGANISE]
        for stage in range(len(self.planes)):
            for images in x[chosen].split(_IMAGES_AT_A_TIME):
                self._organise(stage, self._through(images, stage))
            if not self._excitation(stage).any():
                raise ValueError("The images have no contrast, so a Neocognitron finds no features in them.")

    def _organise(self, stage: int, x: Tensor) -> None:
        """In terms of √c x and a / √c, an S cell compares directions and the rule adds patches."""
        a, threshold = self._excitation(stage), self.thresholds[stage]
        root = self._window().sqrt().expand_as(a[0]).flatten()
        patches = functional.unfold(x, self.kernel_size, padding=self.kernel_size // 2).mT * root
        sizes, features = patches.norm(dim=2), a.flatten(1) / root
        answers = patches @ functional.normalize(features).T - threshold * sizes[..., None]
        for plane in (~features.any(1)).nonzero()[:, 0].tolist():
            unanswered = sizes * (answers.amax(2) <= 0)
            if unanswered.max() <= _FAINTEST * sizes.max():
                break
            seed = patches.flatten(0, 1)[unanswered.argmax()]
            answers[..., plane] = patches @ (seed / seed.norm()) - threshold * sizes
        strength, places = (answers * (answers == answers.amax(2, keepdim=True))).max(1)
        seeds = patches.take_along_dim(places[..., None], 1) * (strength > 0)[..., None]
        a += (seeds.sum(0) * root).view(a.shape)

    def _views(self, x: Tensor) -> Tensor:
        """The last C cells as unit vectors (images, views, cells), moved by half cells up to one each way."""
        last = len(self.planes) - 1
        fine = self._c_cells(self._s_cells(last, self._through(x, last)), stride=1)
        height, width = self.top_cells.shape[2:]
        padded = functional.pad(fine, (2, 2, 2, 2))[..., : 2 * height + 3, : 2 * width + 3]
        views = functional.unfold(padded, (height, width), dilation=2).mT
        return views / views[:, _UNMOVED].norm(dim=1).clamp(min=1e-12)[:, None, None]

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        count, labels = len(self.top_cells), self.top_labels.tolist()
        cells = torch.cat([self.top_cells.flatten(1), (views := self._views(x))[:, _UNMOVED]])
        directions = functional.normalize(cells)
        for view, label in zip(views, y.tolist(), strict=True):
            likeness = view @ directions[: max(len(labels), 1)].T
            place, cell = divmod(int(likeness.argmax()), likeness.shape[1])
            if labels and labels[cell] == label:
                cells[cell] += view[place]
            else:
                cell = len(labels)
                cells[cell] = view[_UNMOVED]
                labels.append(label)
            directions[cell] = functional.normalize(cells[cell], dim=0)
        self.resize(self.top_cells, cells[: len(labels)].view(-1, *self.top_cells.shape[1:]))
        self.resize(self.top_labels, torch.tensor(labels))
        return {"accuracy": 1 - (len(labels) - count) / len(x)}

    def end_epoch(self, x: Tensor, y: Tensor, logs: Logs) -> Logs:
        self.converged = logs["accuracy"] == 1
        return logs | {"top_cells": len(self.top_cells)}

    def call(self, x: Tensor) -> Tensor:
        likeness = self._views(x) @ functional.normalize(self.top_cells.flatten(1)).T
        return self.top_labels[likeness.amax(1).argmax(1)]

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        answers = torch.cat([self.call(part) for part in x.split(self.step_rows)])
        return {"accuracy": (answers == y).double().mean()}

    @torch.no_grad()
    def responses(self, x: Any) -> dict[str, np.ndarray]:
        """Return the planes "contrast", "S1", "C1", "S2"... for some images, as (images, height, width, planes)."""
        found = {"contrast": (planes := self._contrast(self.read(x)))}
        for stage in range(len(self.planes)):
            found[f"S{stage + 1}"] = planes = self._s_cells(stage, planes)
            found[f"C{stage + 1}"] = planes = self._c_cells(planes)
        return {name: to_numpy(planes.movedim(1, -1)) for name, planes in found.items()}
