"""Arrays that earlier versions of Keras kept at other paths than today's, or that nothing needs."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from kerasish.core.owned import topology_of
from kerasish.layers.base import torch_modules
from kerasish.layers.base.layer import Layer
from kerasish.metrics import Metric
from kerasish.saving.archive import Contents
from kerasish.saving.weight_paths import Layout, join

_GRAPH = "_layer_checkpoint_dependencies"
_METRICS = re.compile(r"(^|/)(_?metrics|_compile_metrics|_loss_tracker)/")
_PROJECTION = re.compile(r"(?<=/)_(?=(query|key|value|output)_dense/)")


class _Keras213(Layout):
    """It walks attributes in Python's order, and meets each layer of a graph twice if it has weights."""

    def _children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        children = dict(super()._children(layer))
        if (topology := topology_of(layer)) and topology.lists_layers:
            yield _GRAPH, children["layers"]
        yield from sorted(children.items())

    def _numbers_taken(self, path: str, member: Any) -> int:
        return 1 + (path.endswith(_GRAPH) and any(True for _ in torch_modules.all_weights(member)))


class _Keras214(_Keras213):
    """A layer that it has met before takes no number."""

    def _numbers_taken(self, path: str, member: Any) -> int:
        return id(member) not in self._seen


class _Keras215(_Keras214):
    """It walks attributes backwards."""

    def _children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        yield from sorted(dict(Layout._children(self, layer)).items(), reverse=True)


class _Keras314(Layout):
    """Up to 3.14 it skips a list inside a list, so it finds such layers only among a model's `layers`."""

    def _visit(self, path: str, part: object) -> None:
        if isinstance(part, Layer) or not re.search(r"/container(_\d+)?$", path):
            super()._visit(path, part)


def update(layout: Layout, contents: Contents) -> None:
    """Move the arrays and assets of one of Keras's files to the paths of `layout`, and drop its metrics."""
    # On Windows, Keras 2 joined paths with backslashes.
    arrays = {name.replace("\\", "/"): array for name, array in contents.arrays.items()}
    arrays = {_PROJECTION.sub("", name): array for name, array in arrays.items()}
    if not contents.keras_version and any(_GRAPH in name or name.startswith("metrics/") for name in arrays):
        contents.keras_version = "2."
    assets = {name.replace("\\", "/"): data for name, data in contents.assets.items()}
    keras_2 = [] if contents.keras_version.startswith("3.") else [_Keras215, _Keras214, _Keras213]
    moves = _moves(layout, [_Keras314, *keras_2], arrays, assets)
    trackers = tuple(
        join(moves.get(path, path), key, "vars")
        for path, layer in layout.layers.items()
        for key, value in vars(layer).items()
        if isinstance(value, Metric)
    )
    arrays = {_moved(name, moves, 2): array for name, array in arrays.items()}
    contents.assets = {_moved(name, moves, 1): data for name, data in assets.items()}
    contents.arrays = {
        name: array
        for name, array in arrays.items()
        if _owner(name, 2) in layout.groups or not (_METRICS.search(name) or name.startswith(trackers))
    }


def _owner(name: str, depth: int) -> str:
    return "/".join(name.split("/")[:-depth])


def _moved(name: str, moves: dict[str, str], depth: int) -> str:
    return join(moves.get(owner := _owner(name, depth), owner), *name.split("/")[-depth:])


def _paths(layout: Layout) -> dict[int, str]:
    """The path of each layer, and of each group of weights."""
    found = {id(weights[0]): path for path, (_, weights) in layout.groups.items()}
    return found | {id(layer): path for path, layer in layout.layers.items()}


def _moves(
    layout: Layout, versions: list[type[Layout]], arrays: dict[str, Any], assets: dict[str, bytes]
) -> dict[str, str]:
    """A file of weights does not say who wrote it, so take the version whose paths fit best."""

    def fit(candidate: Layout) -> int:
        return sum(
            getattr(arrays.get(join(path, "vars/0")), "shape", None) == tuple(weights[0].shape)
            for path, (_, weights) in candidate.groups.items()
        ) + sum(posixpath.dirname(name) in candidate.layers for name in assets)

    if fit(layout) == len(layout.groups) + len(assets):
        return {}
    root: nn.Module = layout.layers[""]
    old = max([layout, *(version(root) for version in versions)], key=fit)
    new = _paths(layout)
    return {path: new[key] for key, path in _paths(old).items() if key in new}
