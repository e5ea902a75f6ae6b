"""How far training has come: the optimizers' state, the random streams and the place in the data."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import arguments, random, registry
from kerasish.optimizers import LossScaleOptimizer, Optimizer
from kerasish.optimizers.torch_optimizer import TorchOptimizer
from kerasish.saving import values
from kerasish.saving.containers import Contents
from kerasish.saving.layout import Layout, join
from kerasish.saving.weights import put_group, stored_groups
from kerasish.training.columns import note_columns, remembered_by
from kerasish.training.feed import Position, RunState
from kerasish.variable import Variable


def _adapted(part: Any) -> Any:
    return TorchOptimizer(part, name="adapter") if isinstance(part, torch.optim.Optimizer) else part


def _kind(part: object) -> str:
    if isinstance(part, LossScaleOptimizer):
        return f"LossScaleOptimizer({_kind(part.inner_optimizer)})"
    held = part.optimizer if isinstance(part, TorchOptimizer) else part
    return f"{'' if isinstance(held, Optimizer) else 'torch.'}{type(held).__name__}"


def _listed_weights(layout: Layout, path: str, optimizer: Optimizer) -> list[Tensor]:
    """The weights whose slots Keras lists: a model's trainable ones, or those that it was built for."""
    owner, _, attribute = path.rpartition("/")
    built_for = list(optimizer._places or optimizer._joined)
    if (
        attribute == "optimizer"
        and owner in layout.layers
        and (registry.is_builtin(optimizer) or not built_for)
    ):
        return layout.layers[owner].trainable_weights
    return [weight for weight in built_for if weight.requires_grad or not registry.is_builtin(optimizer)]


def capture_optimizers(layout: Layout, contents: Contents) -> None:
    """Add each optimizer's state: Keras's arrays, and in our own member what those leave out."""
    weights, described = layout.weights, {}
    places = {weight: place for place, weight in enumerate(weights)}
    for path, part in layout.optimizers.items():
        optimizer, listed = _adapted(part), None
        if isinstance(optimizer, Optimizer):
            listed = [w for w in _listed_weights(layout, path, optimizer) if optimizer.built and w in places]
            if optimizer.built or registry.is_builtin(optimizer):
                put_group(contents.arrays, path, optimizer.state_in_keras_order(listed))
            if isinstance(optimizer, LossScaleOptimizer):  # Keras looks for the slots in both places.
                slots = optimizer.inner_optimizer.state_in_keras_order(listed)
                put_group(contents.arrays, join(path, "inner_optimizer"), slots)
        state = part.state_dict() if listed is None else optimizer.exact_state(weights)
        described[path] = {
            "class": _kind(part),
            "weights": [places[weight] for weight in listed or ()],
            "state": values.pack(state, contents.arrays),
        }
    contents.extra["optimizers"] = described


def restore_optimizers(layout: Layout, contents: Contents, strict: bool) -> bool:
    """Load the optimizers that the file has, and return whether any has taken its state."""
    groups, weights, any_loaded = stored_groups(contents), layout.weights, False
    described = contents.extra.get("optimizers", {})
    for path, part in layout.optimizers.items():
        if path not in groups and path not in described:
            continue
        optimizer = _adapted(part)
        try:
            with _reporting_new_rate(optimizer, enabled=not strict):
                if path in described:
                    _restore(optimizer, described[path], groups.get(path), weights, contents)
                else:
                    _restore_from_keras(layout, path, optimizer, groups[path])
            any_loaded = True
        except ValueError as error:
            if strict and contents.extra:
                raise
            warnings.warn(f"The state of '{path}' was not loaded, only the weights. {error}", stacklevel=4)
    return any_loaded


def _restore(
    optimizer: Any, described: dict[str, Any], arrays: Any, weights: list[Tensor], contents: Contents
) -> None:
    if described["class"] != _kind(optimizer):
        raise ValueError(f"It was saved with {described['class']}, but the model has {_kind(optimizer)}.")
    state = values.unpack(described["state"], contents.arrays)
    if not isinstance(optimizer, Optimizer):
        optimizer.load_state_dict(state)
        return
    if arrays is not None:
        optimizer.load_state_in_keras_order([weights[place] for place in described["weights"]], arrays)
    optimizer.load_exact_state(weights, state)


def _restore_from_keras(layout: Layout, path: str, optimizer: object, arrays: list[Any]) -> None:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, TorchOptimizer):
        raise ValueError(f"It comes from Keras, but the model has {_kind(optimizer)}.")
    # Before its first step, Keras's optimizer has no slots.
    is_unused = registry.is_builtin(optimizer) and len(arrays) <= 2 and not arrays[0].any()
    optimizer.load_state_in_keras_order([] if is_unused else _listed_weights(layout, path, optimizer), arrays)


@contextlib.contextmanager
def _reporting_new_rate(optimizer: Any, enabled: bool) -> Iterator[None]:
    """Someone who has just compiled with a rate of their own must hear that the file replaces it."""
    is_new = enabled and isinstance(optimizer, Optimizer) and not int(optimizer.iterations)
    before = float(optimizer.learning_rate) if is_new and optimizer._schedule is None else None
    yield
    if before is not None and before != (after := float(optimizer.learning_rate)):
        warnings.warn(
            f"The optimizer goes on from the file, at its learning rate of {after:g} and not {before:g}. "
            "To start afresh, call `compile` with a new optimizer after `load_weights`.",
            stacklevel=6,
        )


def _streams(modules: dict[str, nn.Module]) -> dict[str, random.SeedGenerator]:
    return {
        join(path, name): value
        for path, module in modules.items()
        for name, value in vars(module).items()
        if isinstance(value, random.SeedGenerator) and value.seed is not None
    }


def _carried(module: nn.Module) -> dict[str, Tensor | None]:
    """The buffers that are no weights. In our own layers only variables count: the rest are caches."""
    buffers = {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}
    return {k: v for k, v in buffers.items() if isinstance(v, Variable) or not registry.is_builtin(module)}


def capture_run(layout: Layout, contents: Contents) -> None:
    """Add the place in the data, the random streams, and the state that layers carry between batches."""
    modules, runs, compiled = layout.modules, {}, {}
    paths = {module: path for path, module in modules.items()}
    for path, layer in layout.layers.items():
        if (run := getattr(layer, "_run", None)) is not None:
            runs[path] = {
                "position": dataclasses.asdict(run.position),
                "random_state": run.current_random_state(layer.device),
                "columns": run.columns,
            }
        if (made := getattr(layer, "_compiled", None)) is not None and made.trains_as_compiled:
            compiled[path] = {
                paths[module]: flag for module, flag in made.trainable.items() if module in paths
            }
    state = {
        "runs": runs,
        "columns": {path: known for path, module in modules.items() if (known := remembered_by(module))},
        "trains_as_compiled": compiled,
        "streams": {path: stream.get_state() for path, stream in _streams(modules).items()},
        "buffers": {path: carried for path, module in modules.items() if (carried := _carried(module))},
    }
    contents.extra["run"] = values.pack(state, contents.arrays)
    callbacks = getattr(getattr(layout.layers[""], "_run", None), "callbacks", None) or ()
    contents.extra["notes"] = {
        key: note for callback in callbacks for key, note in getattr(callback, "file_notes", {}).items()
    }


class SavedRun:
    """What `capture_run` stored, checked so that taking it up cannot fail."""

    def __init__(self, layout: Layout, contents: Contents) -> None:
        self.layout, self.modules = layout, layout.modules
        state = values.unpack(contents.extra["run"], contents.arrays) if contents.extra else {}
        self.runs: list[tuple[Any, dict[str, Any]]] = [
            (model, _checked_run(saved))
            for path, saved in state.get("runs", {}).items()
            if hasattr(model := layout.layers.get(path), "_run")
        ]
        self.columns = [
            (module, _checked_columns(known))
            for path, known in state.get("columns", {}).items()
            if (module := self.modules.get(path)) is not None
        ]
        streams = _streams(self.modules)
        self.streams = [
            (streams[path], _checked_random(saved))
            for path, saved in state.get("streams", {}).items()
            if path in streams
        ]
        self.buffers = [
            (module, name, None if saved is None else saved.detach())
            for path, buffers in state.get("buffers", {}).items()
            if (module := self.modules.get(path)) is not None
            for name, saved in buffers.items()
            if name in _carried(module)
        ]
        self.compiled: dict[str, dict[str, bool]] = state.get("trains_as_compiled", {})

    def take_columns(self) -> None:
        """Learn the names of the columns that the weights were trained on."""
        for model, saved in self.runs:
            note_columns(model, saved["columns"])
        for module, known in self.columns:
            vars(module).update(known)

    def take_up(self, resizes: bool) -> None:
        """Go on from where the saved model was. Only with `resizes` may carried state change its shape."""
        self.take_columns()
        for model, fields in self.runs:
            run: RunState = model._run
            run.position, run.random_state = fields["position"], fields["random_state"]
            run.loaded_at_seeding = random.times_seeded()
        for stream, state in self.streams:
            stream.set_state(state)
        for module, name, saved in self.buffers:
            buffer = module._buffers.get(name)
            if buffer is not None and saved is not None and buffer.shape == saved.shape:
                buffer.detach().copy_(saved)
            elif resizes and saved is not None and not isinstance(buffer, Variable):
                module._buffers[name] = saved.to(
                    self.layout.layers[""].device if buffer is None else buffer.device
                )

    def take_compiled_flags(self) -> None:
        """Let a GAN's frozen discriminator go on training in its own calls."""
        for path, layer in self.layout.layers.items():
            if (made := getattr(layer, "_compiled", None)) is not None:
                made.trains_as_compiled = path in self.compiled
                made.trainable |= {
                    self.modules[key]: flag for key, flag in self.compiled.get(path, {}).items()
                }
                if made.trains_as_compiled:  # It was loaded frozen whole, so only the flags can tell.
                    still = (m for m, flag in made.trainable.items() if not (flag or hasattr(m, "built")))
                    made.frozen = {weight for module in still for weight in module.parameters()}


def _checked_random(state: dict[str, Tensor]) -> dict[str, Tensor]:
    if "cpu" in state:
        torch.Generator().set_state(state["cpu"])
    return {kind: data.to(torch.uint8) for kind, data in state.items()}


def _checked_columns(known: dict[str, Any]) -> dict[str, Any]:
    checked = {
        "adapted_columns": list(map(str, known.get("adapted_columns", ()))),
        "trained_columns": [list(map(str, names)) for names in known.get("trained_columns", ())],
    }
    return {name: value for name, value in checked.items() if value}


def _checked_run(saved: dict[str, Any]) -> dict[str, Any]:
    position: dict[str, Any] = {
        key: None if (key, value) == ("pass_seed", None) else arguments.integer(key, value, 0)
        for key, value in saved["position"].items()
    }
    state, columns = saved["random_state"], saved["columns"]
    return {
        "position": Position(**position),
        "random_state": state and _checked_random({"cpu": state["cpu"]} | state),
        "columns": columns and {key: list(map(str, names)) for key, names in columns.items()},
    }
