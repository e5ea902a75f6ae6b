"""Reading the legacy `.h5` format, in which each layer lists its arrays by name."""

import contextlib
import itertools
import posixpath
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from kerasish.layers import foreign
from kerasish.saving import legacy_config, limits, weights
from kerasish.saving.containers import Contents
from kerasish.saving.layout import Layout
from kerasish.saving.legacy_graph import plain_name
from kerasish.saving.limits import DamagedFileError

# Arrays with the parts of their names, such as ["dense", "kernel"].
Stored: TypeAlias = list[tuple[list[str], np.ndarray]]
_ROLES = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")


def _json(contents: Contents, key: str) -> Any:
    return limits.parse_json("".join(contents.legacy[""][key]).encode())


def model_record(contents: Contents, compile: bool) -> dict[str, Any]:
    """Return the model's description as a `.keras` file would have it."""
    if contents.config is not None:
        return limits.parse_json(contents.config)
    record = legacy_config.model_record(_json(contents, "model_config"), contents.keras_version)
    if compile and "training_config" in contents.legacy[""]:
        training = _json(contents, "training_config")
        record["compile_config"] = legacy_config.compile_arguments(training, contents.keras_version)
    return record


def _listed(contents: Contents, group: str, key: str) -> list[str]:
    """A long list of names is split over numbered attributes."""
    attributes = contents.legacy.get(group, {})
    keys = itertools.takewhile(attributes.__contains__, (f"{key}{number}" for number in itertools.count()))
    return attributes.get(key) or [name for part in keys for name in attributes[part]]


def _stored(contents: Contents, group: str) -> Stored:
    found = []
    for name in _listed(contents, group, "weight_names"):
        if (array := contents.arrays.get(posixpath.normpath(f"/{group}/{name}").lstrip("/"))) is None:
            raise DamagedFileError(f"'{group}' lists the array '{name}', which is not there.")
        found.append((name.removesuffix(":0").split("/"), array))
    return found


def add_optimizer_state(model: Any, contents: Contents) -> None:
    """Put the optimizer's arrays where, and in the order in which, a `.keras` file has them."""
    arrays: list[Any] = [array for _, array in _stored(contents, "optimizer_weights")]
    if not arrays or not getattr(model, "compiled", False):
        return
    if not contents.keras_version.startswith("3."):
        optimizer, count, slots = model.optimizer, len(model.trainable_weights), arrays[1:]
        kind = type(optimizer).__name__
        in_blocks = _json(contents, "training_config")["optimizer_config"]["config"].get(
            "is_legacy_optimizer", True
        )
        if in_blocks and kind in ("Adam", "Adamax", "Adadelta") and len(slots) >= 2 * count:
            pairs = zip(slots[:count], slots[count : 2 * count], strict=True)
            slots = [*itertools.chain.from_iterable(pairs), *slots[2 * count :]]
        if kind == "SGD" and not optimizer.momentum:
            slots = []
        arrays = [
            arrays[0],
            *optimizer.state_in_keras_order([])[1 : 1 + (optimizer._schedule is None)],
            *slots,
        ]
    contents.arrays = {f"optimizer/vars/{index}": array for index, array in enumerate(arrays)}


def _weights_of(layer: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(foreign.all_weights(layer)))


def _leaves(layer: Any) -> Iterator[nn.Module]:
    """A layer, or the layers of a model and of the models in that."""
    if hasattr(type(layer), "get_layer") and not any(True for _ in foreign.own_weights(layer)):
        for member in layer.layers:
            yield from _leaves(member)
    elif _weights_of(layer):
        yield layer


def _paired(layer: nn.Module, stored: Stored) -> list[tuple[Tensor, np.ndarray]] | None:
    """Find the weight for each array, or return None.

    A file lists first what was trainable *when it was written*. So the layers inside a nested model are found
    by name if they can be, and otherwise in the first likely order that fits.
    """
    leaves = list(dict.fromkeys(_leaves(layer)))
    shares = [[entry for entry in stored if getattr(leaf, "name", None) in entry[0][:-1]] for leaf in leaves]
    if len(leaves) > 1 and sorted(map(id, itertools.chain(*shares))) == sorted(map(id, stored)):
        parts = list(map(_paired, leaves, shares))
        if None not in parts:
            return [pair for part in parts for pair in part or ()]
    members = _weights_of(layer)
    as_they_are = sorted(members, key=lambda weight: not weight.requires_grad)
    thawed = sorted(members, key=lambda weight: getattr(weight, "is_state", False))
    for order in (as_they_are, thawed, members):
        if len(order) == len(stored) and all(map(_fits, order, stored)):
            return [(weight, array) for weight, (_, array) in zip(order, stored, strict=True)]
    return None


def _fits(weight: Tensor, entry: tuple[list[str], np.ndarray]) -> bool:
    roles = {getattr(weight, "name", None), entry[0][-1]}
    return tuple(weight.shape) == entry[1].shape and len(roles.intersection(_ROLES)) < 2


class Assignment(weights.Assignment):
    """A legacy file's layers matched to a model's: those with weights in order, or all by name."""

    def __init__(self, model: Any, contents: Contents, by_name: bool) -> None:
        self.pairs, self.mismatches = [], []
        root = "model_weights" if "model_weights" in contents.legacy else ""
        groups = {
            plain_name(name): stored
            for name in _listed(contents, root, "layer_names")
            if (stored := _stored(contents, posixpath.join(root, name)))
        }
        is_flipped = contents.legacy[root].get("backend", contents.legacy[""].get("backend")) == ["theano"]
        if is_flipped and any(array.ndim > 2 for stored in groups.values() for _, array in stored):
            raise ValueError("It was written on Theano, whose convolution kernels are mirrored.")
        layers = [layer for layer in getattr(model, "layers", ()) if _weights_of(layer)]
        if by_name:
            matches = [(layer, layer.name) for layer in layers if layer.name in groups]
            if layers and not matches:
                raise ValueError(
                    f"None of its layers, {list(groups)[:5]} and so on, is named as one of the model's."
                )
        elif len(layers) == len(groups):
            matches = list(zip(layers, groups, strict=True))
        else:
            raise ValueError(
                f"It has {len(groups)} layers with weights, but the model has {len(layers)}. To load those whose "
                "names match, pass `by_name=True`."
            )
        for layer, name in matches:
            self._take(layer, groups[name], name)
        own = nn.Module()  # The model without its layers.
        for index, weight in enumerate(foreign.own_weights(model)):
            own.register_buffer(str(index), weight)
        stored = _stored(contents, posixpath.join(root, "top_level_model_weights"))
        if stored or not by_name:
            self._take(own, stored, "top_level_model_weights")

    def _take(self, layer: nn.Module, stored: Stored, name: str) -> None:
        if (pairs := _paired(layer, stored)) is not None:
            self.pairs += pairs
            return
        wanted = [tuple(weight.shape) for weight in _weights_of(layer)]
        found = [array.shape for _, array in stored]
        hint = " Freeze the same layers as when it was saved." * (sorted(wanted) == sorted(found))
        self.mismatches.append(
            f"Layer '{getattr(layer, 'name', name)}' has weights of shapes {wanted}, but the file has {found} "
            f"at '{name}'.{hint}"
        )

    def prepare(self, undo: contextlib.ExitStack) -> None:
        """These files hold nothing but weights."""


def require_complete(layout: Layout, assignment: weights.Assignment) -> None:
    """Refuse a model for some of whose weights its own file has nothing."""
    given = {id(weight) for weight, _ in assignment.pairs}
    missing = [getattr(weight, "path", "unnamed") for weight in layout.weights if id(weight) not in given]
    if missing and not assignment.mismatches:
        raise DamagedFileError(f"It lacks the weights {missing[:5]} of the model that it describes.")
