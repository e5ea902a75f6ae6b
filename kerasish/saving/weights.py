"""A model's weights, vocabularies and torch modules, to a file's contents and back."""

import collections
import contextlib
import copy
import posixpath
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerasish.constraints import Pruned
from kerasish.core import packing, registry
from kerasish.core.owned import state_of
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import dtype_name, to_numpy, to_tensor, torch_dtype
from kerasish.layers.base import building, modes, torch_modules
from kerasish.layers.base.shapes import map_shapes
from kerasish.saving import outlines
from kerasish.saving.archive import Contents
from kerasish.saving.keras import old_layers, old_paths
from kerasish.saving.weight_paths import Layout, join


def capture(layout: Layout) -> Contents:
    """Return the weights themselves, not copies, and what it takes to make room for them again."""
    arrays: dict[str, Any] = {}
    for path, (_, weights) in layout.groups.items():
        put_group(arrays, path, weights)
    assets: dict[str, bytes] = {}
    layer: Any
    for path, layer in layout.layers.items():
        if hasattr(layer, "save_own_variables"):
            layer.save_own_variables(store := dict[str, Any]())
            arrays |= {join(path, "vars", str(key)): to_numpy(value) for key, value in store.items()}
        assets |= {join(path, name): data for name, data in getattr(layer, "save_assets", dict)().items()}
    extra = {
        "layers": {path: _facts(layer) for path, layer in layout.layers.items()},
        "outline": outlines.of_layer(layout.layers[""]),
        "frozen_torch_modules": [
            path for path, module in layout.torch_modules.items() if not vars(module).get("trainable", True)
        ],
        "inner_flags": {
            path: [bool(vars(part)["trainable"]), vars(part).get("kerasish_inherits", False)]
            for path, part in layout.modules.items()
            if "trainable" in vars(part) and path not in layout.torch_modules
        },
        "weights": [[dtype_name(weight.dtype), weight.requires_grad] for weight in layout.weights],
        "pruned": {
            str(index): constraint.bits
            for index, weight in enumerate(layout.weights)
            if isinstance(constraint := getattr(weight, "constraint", None), Pruned)
        },
        "torch_modules": {path: module.state_dict() for path, module in layout.torch_modules.items()},
        "module_state": {
            path: layer.get_extra_state() for path, layer in layout.layers.items() if _has_extra_state(layer)
        },
    }
    for key in ("torch_modules", "module_state"):
        extra[key] = packing.pack(extra[key], arrays)
    return Contents(arrays, assets, extra)


def _facts(layer: Any) -> dict[str, Any]:
    return {
        "class": type(layer).__name__,
        "trainable": layer.trainable,
        "dtype": dtype_name(layer.torch_dtype),
        "mask_rules": layer.mask_rules,
        "build_config": registry.serialize(layer.get_build_config()),
    }


def _has_extra_state(layer: nn.Module) -> bool:
    return type(layer).get_extra_state is not nn.Module.get_extra_state


def put_group(arrays: dict[str, Any], path: str, members: list[Tensor]) -> None:
    """Add the numbered arrays of one layer or optimizer."""
    arrays.update({join(path, "vars", str(index)): member for index, member in enumerate(members)})


def _stores(contents: Contents) -> dict[str, dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, array in contents.arrays.items():
        folder, key = posixpath.split(name)
        if posixpath.basename(folder) == "vars":
            found[posixpath.dirname(folder)][key] = array
    return found


def stored_groups(contents: Contents) -> dict[str, list[np.ndarray]]:
    """Return the numbered arrays of each layer and optimizer."""
    return {
        path: [store[key] for key in keys]
        for path, store in _stores(contents).items()
        if (keys := sorted(filter(str.isdecimal, store), key=int))
    }


def built_like(root: nn.Module, contents: Contents) -> Layout:
    """Build each unbuilt layer for the shapes that one of our files has for it. No forward pass is needed."""
    facts = contents.extra.get("layers", {})

    def arrive(path: str, layer: Any) -> None:
        config = registry.deserialize(facts.get(path, {}).get("build_config"))
        if config and hasattr(layer, "make_room"):  # Its weights may have grown since it was built.
            layer.make_room(config)
        if not config or layer.built:
            return
        if not registry.is_builtin(type(layer).build_from_config):
            layer.build_from_config(config)
            return
        shapes = map_shapes(tuple, config.get("shapes_dict", config))
        if layer.kerasish_class.build_signature is None:
            building.finish(layer, shapes)
        elif "input_shape" in shapes and len(shapes) == 1:
            layer.build(shapes["input_shape"])
        else:
            layer.build(**shapes)

    layout = Layout(root, arrive)
    is_unfinished = facts.keys() - layout.layers.keys() or any(map(nn.parameter.is_lazy, layout.weights))
    if is_unfinished and not registry.is_builtin(root):
        # Some layers may be made only by a call. If none can be made up, the weights will not fit.
        with contextlib.suppress(Exception):
            root.infer_from_config(state_of(root).build_shapes)  # type: ignore[operator]
        layout = Layout(root, arrive)
    return layout


def take_flags(layout: Layout, extra: dict[str, Any]) -> None:
    """Give the layers and weights the types and the frozen state that they were saved with."""
    for path, layer in layout.layers.items():
        facts = extra["layers"].get(path)
        if facts is not None:
            layer.kerasish_state.trainable = bool(facts["trainable"])
            if torch_dtype(facts["dtype"]) is not layer.torch_dtype:
                layer.to(torch_dtype(facts["dtype"]))
    for path, module in layout.torch_modules.items():
        vars(module)["trainable"] = path not in extra["frozen_torch_modules"]
        torch_modules.honour_trainable(module)
    for path, part in layout.modules.items():
        if path in extra.get("inner_flags", ()):
            vars(part)["trainable"], vars(part)["kerasish_inherits"] = map(bool, extra["inner_flags"][path])
            torch_modules.honour_trainable(part)
    weights = layout.weights
    if len(weights) == len(extra["weights"]):  # Otherwise the check of the weights says what is wrong.
        for weight, (dtype, is_trainable) in zip(weights, extra["weights"], strict=True):
            weight.data = weight.data.to(torch_dtype(dtype))
            weight.requires_grad_(is_trainable)
        for index, bits in extra.get("pruned", {}).items():
            pruned: Any = weights[int(index)]
            if not isinstance(pruned.constraint, Pruned):  # A user's constructor has made the layer afresh.
                pruned.constraint = Pruned(pruned.shape, bits, pruned.constraint)


def first_few(faults: list[str], verb: str) -> str:
    """Join up to five sentences, and count the rest."""
    return " ".join(faults[:5] + [f"{len(faults) - 5} more {verb}."] * (len(faults) > 5))


class Assignment:
    """A file's weights matched to a model's. Making one changes nothing; `mismatches` says what is wrong."""

    # Only legacy files pair layers otherwise than by path: `partners` has the file's name for each of ours.
    by_name = False
    partners: dict[str, str] | None = None

    def __init__(self, layout: Layout, contents: Contents) -> None:
        self.layout, self.model, self.contents = layout, layout.layers[""], contents
        self.mismatches: list[str] = []
        self.pairs: list[tuple[Tensor, Any]] = []
        self._states: list[tuple[nn.Module, dict[str, Any]]] = []
        self._misfits: set[nn.Module] = set()
        if not contents.extra:
            old_paths.update(layout, contents)
        stored = stored_groups(contents)
        for path, (layer, weights) in layout.groups.items():
            arrays = stored.pop(path, [])
            if self._fits(layer, path, [tuple(w.shape) for w in weights], [tuple(a.shape) for a in arrays]):
                self.pairs += zip(weights, arrays, strict=True)
        self._extra = contents.extra or {"torch_modules": {"dict": []}, "module_state": {"dict": []}}
        states = packing.unpack(self._extra["torch_modules"], contents.arrays)
        for path, module in layout.torch_modules.items():
            state = states.pop(path, {})
            if self._fits(module, path, _shapes(module.state_dict(), state), _shapes(state, state)):
                self._states.append((module, state))
        unused = [path for path, arrays in stored.items() if not self._is_optimizer(path, arrays)]
        self.mismatches += [
            f"The file has weights at '{path}', where the model has none."
            for path in [*unused, *(path for path, state in states.items() if state)]
        ]

    def _is_optimizer(self, path: str, arrays: list[np.ndarray]) -> bool:
        if self.contents.extra:
            return path.removesuffix("/inner_optimizer") in self.contents.extra.get("optimizers", ())
        begins_with_count = arrays[0].ndim == 0 and arrays[0].dtype.kind == "i"
        return begins_with_count and path not in self.layout.layers

    def _fits(self, layer: nn.Module, path: str, wanted: Any, found: Any) -> bool:
        if wanted != found:
            self._misfits.add(layer)
            self.mismatches.append(
                f"Layer '{getattr(layer, 'name', path)}' ({type(layer).__name__}) has weights of shapes "
                f"{wanted}, but the file has {found or 'none'} at '{path}'."
            )
        return wanted == found

    def require_fit(self, skip_mismatch: bool = False) -> None:
        """Refuse a file that does not fit, or warn of what will be skipped."""
        if not self.mismatches:
            return
        report = first_few(self.mismatches, "do not fit")
        if not skip_mismatch:
            raise ValueError(f"The weights do not fit the model, so none was changed. {report}")
        warnings.warn(f"Some weights were skipped. {report}", stacklevel=5)

    def prepare(self, undo: Rollback) -> None:
        """Load what runs a layer's own code and so may fail, and leave on `undo` the way back."""
        files: dict[str, dict[str, bytes]] = collections.defaultdict(dict)
        for name, data in self.contents.assets.items():
            files[posixpath.dirname(name)][posixpath.basename(name)] = data
        stores = _stores(self.contents)
        modes.note_use(self.model)
        states = packing.unpack(self._extra["module_state"], self.contents.arrays)
        layer: Any
        for path, layer in self.layout.layers.items():
            if layer in self._misfits:
                continue
            if _has_extra_state(layer):
                undo.add(layer.set_extra_state, copy.deepcopy(layer.get_extra_state()))
                if path in states:
                    layer.set_extra_state(states[path])
                    if registry.is_builtin(layer):  # That is all that the other two would bring.
                        continue
            if path in stores and hasattr(layer, "load_own_variables"):
                layer.load_own_variables({key: array.copy() for key, array in stores[path].items()})
            if path in files and hasattr(layer, "load_assets"):
                layer.load_assets(files[path])
        for module, state in self._states:
            old = {key: item for key, item in module.state_dict().items() if not nn.parameter.is_lazy(item)}
            undo.add(module.load_state_dict, copy.deepcopy(old), strict=False)
            module.load_state_dict(state)

    def commit(self) -> None:
        """Copy the weights, which cannot fail any more."""
        with torch.no_grad():
            for weight, array in self.pairs:
                weight.copy_(to_tensor(array, weight.dtype, torch.device("cpu")))
        if not self.contents.extra:
            old_layers.accept_unadapted(self.model, {weight for weight, _ in self.pairs})


def _shapes(state: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The shape under each key. A lazy parameter takes whatever is stored."""
    known = {key: stored.get(key) if nn.parameter.is_lazy(item) else item for key, item in state.items()}
    return {key: tuple(item.shape) if isinstance(item, Tensor) else None for key, item in known.items()}
