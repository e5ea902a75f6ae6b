"""Reading what other versions of Keras wrote, and the `.h5` format, in which each layer lists its arrays."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from kerasish.core.owned import topology_of
from kerasish.core.rollback import Rollback
from kerasish.layers.base import torch_modules
from kerasish.saving import limits, outlines, weights
from kerasish.saving.archive import Contents
from kerasish.saving.keras import legacy_config, old_layers
from kerasish.saving.keras.legacy_graph import plain_name
from kerasish.saving.limits import DamagedFileError
from kerasish.saving.weight_paths import Layout

# Arrays with the parts of their names, such as ["dense", "kernel"].
Stored: TypeAlias = list[tuple[list[str], np.ndarray]]
_ROLES = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")


def _json(contents: Contents, key: str) -> Any:
    return limits.parse_json("".join(contents.legacy[""][key]).encode())


def written_record(contents: Contents) -> Any:
    """Return the model's description as it stands in a file of any kind, or None if there is none."""
    if contents.config is not None:
        return limits.parse_json(contents.config)
    if "model_config" not in contents.legacy.get("", ()):
        return None
    record = _json(contents, "model_config")
    # Before Keras 2.2.3 the config of a Sequential was a bare list, without its name.
    members = record["config"] if isinstance(record["config"], list) else record["config"].get("layers", ())
    names = _listed(contents, "model_weights", "layer_names")
    for member, name in zip(reversed(members), reversed(names), strict=False):
        if isinstance(member, dict) and isinstance(member.get("config"), list):
            member["config"] = {"name": member.get("name", name), "layers": member["config"]}
    return record


def model_record(contents: Contents, compile: bool) -> dict[str, Any]:
    """Return the model's description in a file of any kind, as today's `.keras` files have it."""
    record, version = written_record(contents), contents.keras_version
    if contents.extra:
        return record
    if _is_from_another_backend(contents, record):
        old_layers.refuse_bicubic(record)
    if contents.legacy or version.startswith("2."):
        record = legacy_config.model_record(record, version)
    if compile and "training_config" in contents.legacy.get("", ()):
        training = _json(contents, "training_config")
        record["compile_config"] = legacy_config.compile_arguments(training, version)
    old_layers.make_loadable(record, version)
    return record


def _is_from_another_backend(contents: Contents, record: dict[str, Any]) -> bool:
    """An archive does not name its backend, but on torch its optimizer comes from a module of its own."""
    if contents.legacy or contents.keras_version.startswith("2."):
        return contents.legacy.get("", {}).get("backend") != ["torch"]
    optimizer = (record.get("compile_config") or {}).get("optimizer")
    return isinstance(optimizer, dict) and optimizer.get("module") == "keras.optimizers"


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


def optimizer_state(contents: Contents) -> tuple[list[Any], bool]:
    """Return the optimizer's arrays, and whether it is of the kind that came before Keras 2.11's."""
    arrays = [array for _, array in _stored(contents, "optimizer_weights")]
    return arrays, '"use_ema"' not in "".join(contents.legacy[""].get("training_config", ()))


def _weights_of(layer: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(torch_modules.all_weights(layer)))


def _leaves(layer: Any) -> Iterator[nn.Module]:
    """A layer, or the layers of a model and of the models in that."""
    if topology_of(layer) and not any(True for _ in torch_modules.own_weights(layer)):
        for member in layer.layers:
            yield from _leaves(member)
    elif _weights_of(layer):
        yield layer


def _leaf_names(outline: outlines.Outline) -> list[str]:
    if "calls" not in outline:
        return [outline["name"]]
    return [name for part in outline["parts"].values() for name in _leaf_names(part)]


def _renumbered(names: list[str], stored: set[str]) -> list[str]:
    """For default names, those that the same code gave in the run that wrote the file."""

    def numbers(name: str) -> list[int]:
        return list(map(int, re.findall(r"_(\d+)", name)))

    renamed: dict[str, str] = {}
    for stem in {re.sub(r"_\d+$", "", name) for name in names}:
        is_like = re.compile(rf"{re.escape(stem)}(_\d+)*").fullmatch
        ours, theirs = (sorted(filter(is_like, side), key=numbers) for side in (names, stored))
        renamed |= zip(ours, theirs, strict=True) if len(ours) == len(theirs) else {}
    return [renamed.get(name, name) for name in names]


def _paired(
    layer: nn.Module, stored: Stored, described: Sequence[str] = ()
) -> list[tuple[Tensor, np.ndarray]] | None:
    """Find the weight for each array, or return None.

    A file lists first what was trainable *when it was written*. So the layers inside a nested model are found
    by name if they can be: their own, or those that are `described` in their places, or their default names
    with other numbers. Otherwise they come in the first likely order that fits.
    """
    leaves = list(dict.fromkeys(_leaves(layer)))
    own, scopes = [getattr(leaf, "name", "") for leaf in leaves], {s for path, _ in stored for s in path[:-1]}
    for names in (own, [name for name in described if name in scopes], _renumbered(own, scopes)):
        shares = [[entry for entry in stored if name in entry[0][:-1]] for name in names]
        is_partition = sorted(map(id, itertools.chain(*shares))) == sorted(map(id, stored))
        if is_partition and len(names) == len(leaves) > 1:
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
        self.model, self.contents, self.pairs, self.mismatches = model, contents, [], []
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
        self.by_name, self.unused = by_name, groups.keys() - {name for _, name in matches}
        self.partners = {layer.name: name for layer, name in matches}
        record = written_record(contents)
        parts = outlines.of_record(record, contents.keras_version)["parts"].values() if record else ()
        described = {part["name"]: _leaf_names(part) for part in parts}
        for layer, name in matches:
            self._take(layer, groups[name], name, described.get(name, ()))
        own = nn.Module()  # The model without its layers.
        for index, weight in enumerate(torch_modules.own_weights(model)):
            own.register_buffer(str(index), weight)
        stored = _stored(contents, posixpath.join(root, "top_level_model_weights"))
        if stored or not by_name:
            self._take(own, stored, "top_level_model_weights")

    def _take(self, layer: nn.Module, stored: Stored, name: str, described: Sequence[str] = ()) -> None:
        if (pairs := _paired(layer, stored, described)) is not None:
            self.pairs += pairs
            return
        wanted = [tuple(weight.shape) for weight in _weights_of(layer)]
        found = [array.shape for _, array in stored]
        hint = " Freeze the same layers as when it was saved." * (sorted(wanted) == sorted(found))
        self.mismatches.append(
            f"Layer '{getattr(layer, 'name', name)}' has weights of shapes {wanted}, but the file has {found} "
            f"at '{name}'.{hint}"
        )

    def prepare(self, undo: Rollback) -> None:
        """These files hold nothing but weights."""

    def require_complete(self, layout: Layout) -> None:
        """Refuse a model whose own file has nothing for some of its weights, or has more."""
        given = {id(weight) for weight, _ in self.pairs}
        missing = [getattr(weight, "path", "unnamed") for weight in layout.weights if id(weight) not in given]
        if missing and not self.mismatches:
            raise DamagedFileError(f"It lacks the weights {missing[:5]} of the model that it describes.")
        if unused := sorted(self.unused):
            raise ValueError(
                f"The model that it describes has no place for the weights of {unused[:5]}, as when its input's "
                "shape is not given. Build the model in code, and call its `load_weights`."
            )
