"""How far training has come: the optimizers' state, the random streams and the place in the data."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import random
from kerasish.core import arguments, packing, registry
from kerasish.core.owned import names_known_to, remember_names, run_of, step_of, topology_of
from kerasish.core.tensors import to_numpy
from kerasish.core.torch_private import non_persistent_buffers
from kerasish.core.variable import Variable
from kerasish.optimizers import LossScaleOptimizer, Optimizer
from kerasish.optimizers.torch_optimizer import TorchOptimizer, load_torch_state
from kerasish.saving import fingerprint
from kerasish.saving.archive import Contents
from kerasish.saving.weight_paths import Layout, join
from kerasish.saving.weights import put_group, stored_groups
from kerasish.training.columns import note_columns
from kerasish.training.feed import Position, RunState
from kerasish.training.resume import Loaded, OptimizerLoan, unwrapped


def _adapted(part: Any) -> Any:
    return TorchOptimizer(part, name="adapter") if isinstance(part, torch.optim.Optimizer) else part


def _kind(part: object) -> str:
    if isinstance(part, LossScaleOptimizer):
        return f"LossScaleOptimizer({_kind(part.inner_optimizer)})"
    held = part.optimizer if isinstance(part, TorchOptimizer) else part
    return f"{'' if isinstance(held, Optimizer) else 'torch.'}{type(held).__name__}"


def _identity(part: object) -> str | None:
    return getattr(unwrapped(part)[0], "identity", None)


def _listed_weights(layout: Layout, path: str, optimizer: Optimizer) -> list[Tensor]:
    """The weights whose slots Keras lists: a model's trainable ones, or those that it was built for."""
    owner, _, attribute = path.rpartition("/")
    built_for = list(optimizer.kerasish_state.places or optimizer.kerasish_state.joined)
    is_builtin = registry.is_builtin(optimizer)
    if attribute == "optimizer" and owner in layout.layers and (is_builtin or not built_for):
        return layout.layers[owner].trainable_weights
    return [weight for weight in built_for if weight.requires_grad or not is_builtin]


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
            "identity": _identity(part),
            "schedule": fingerprint.of_schedule(part),
            "weights": [places[weight] for weight in listed or ()],
            "state": packing.pack(state, contents.arrays),
        }
    contents.extra["optimizers"] = described


def require_same_optimizers(layout: Layout, contents: Contents) -> None:
    """Refuse the state of an optimizer of another class."""
    for path, described in contents.extra.get("optimizers", {}).items():
        if path in layout.optimizers and described["class"] != (kind := _kind(layout.optimizers[path])):
            raise ValueError(f"It was saved with {described['class']}, but the model has {kind}.")


def restore_optimizers(layout: Layout, contents: Contents) -> None:
    """Load the optimizers of a model that is the file's own."""
    require_same_optimizers(layout, contents)
    groups, weights = stored_groups(contents), layout.weights
    described = contents.extra.get("optimizers", {})
    for path, part in layout.optimizers.items():
        if path in described:
            state = packing.unpack(described[path]["state"], contents.arrays)
            _restore(_adapted(part), described[path], groups.get(path), weights, state)
        elif path in groups:
            try:
                _restore_from_keras(layout, path, part, groups[path])
            except ValueError as error:
                # Slots fill again within a few steps, but a schedule would start over.
                count = to_numpy(groups[path][0])
                if isinstance(part, Optimizer) and not count.ndim and count.dtype.kind == "i":
                    part.iterations = count
                warnings.warn(
                    f"The state of '{path}' was not loaded, apart from its step count. {error}", stacklevel=3
                )


def lend_optimizers(layout: Layout, contents: Contents) -> dict[str, OptimizerLoan] | None:
    """Load the state of optimizers that the program made, on trial. Return None if they are not the run's."""
    groups, weights = stored_groups(contents), layout.weights
    described = contents.extra.get("optimizers", {})
    parts = {path: part for path, part in layout.optimizers.items() if path in described or path in groups}
    states = {
        path: packing.unpack(described[path]["state"], contents.arrays) for path in described.keys() & parts
    }
    if not all(_is_same(parts[path], described[path], state) for path, state in states.items()):
        return None
    loans = {path: OptimizerLoan(part) for path, part in parts.items()}
    loaded = []
    try:
        for path, part in parts.items():
            if path in described:
                _restore(_adapted(part), described[path], groups.get(path), weights, states[path])
            else:
                ours = unwrapped(part)[0]
                rate = None if ours is None else ours.fixed_rate()
                _restore_from_keras(layout, path, part, groups[path])
                if ours is not None and rate is not None:  # Keras does not say who set its rate.
                    ours.set_rate(rate)
            loaded.append(path)
    except ValueError:  # Other slots: other settings, or other trainable weights.
        for path in loaded:
            loans[path].note_loaded()
            loans[path].settle(goes_on=False)
        return None
    for path, loan in loans.items():
        is_own = (described.get(path, {}).get("identity") or "") == _identity(parts[path])
        loan.note_loaded(is_own, knows_choice=path not in states or "chosen_rates" in states[path])
    return loans if loans or not (layout.optimizers or described) else None


def _is_same(part: Any, described: dict[str, Any], state: dict[str, Any]) -> bool:
    """Whether the program has made the optimizer that the run had. Version 1 tells only its class."""
    schedule = fingerprint.of_schedule(part)
    if described["class"] != _kind(part) or fingerprint.differences(described.get("schedule", {}), schedule):
        return False
    ours = unwrapped(part)[0]
    if ours is None or ours.schedule is not None or not state.get("chosen_rates"):
        return True
    return ours.chosen_rate() in (*state["chosen_rates"], state["learning_rate"])


def restart_averages(layout: Layout) -> None:
    """Let the optimizers' moving averages begin at the weights as they are now."""
    for part in layout.optimizers.values():
        if (ours := unwrapped(part)[0]) is not None:
            ours.restart_averages()


def _restore(
    optimizer: Any, described: dict[str, Any], arrays: Any, weights: list[Tensor], state: dict[str, Any]
) -> None:
    if not isinstance(optimizer, Optimizer):
        load_torch_state(optimizer, state)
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


def _streams(modules: dict[str, nn.Module]) -> dict[str, random.SeedGenerator]:
    return {
        join(path, name): value
        for path, module in modules.items()
        for name, value in vars(module).items()
        if isinstance(value, random.SeedGenerator) and value.seed is not None
    }


def _carried(module: nn.Module) -> dict[str, Tensor | None]:
    """The buffers that are no weights. In our own layers only variables count: the rest are caches."""
    buffers = {name: module._buffers.get(name) for name in sorted(non_persistent_buffers(module))}
    return {k: v for k, v in buffers.items() if isinstance(v, Variable) or not registry.is_builtin(module)}


def capture_run(layout: Layout, contents: Contents) -> None:
    """Add the place in the data, the random streams, and the state that layers carry between batches."""
    modules, runs, compiled, frozen = layout.modules, {}, {}, {}
    paths = {module: path for path, module in modules.items()}
    for path, layer in layout.layers.items():
        if (run := run_of(layer)) is not None:
            runs[path] = {
                "position": dataclasses.asdict(run.position),
                "random_state": run.current_random_state(layer.device),
                "columns": run.columns,
                "by_batches": run.by_batches,
            }
        if (step := step_of(layer)) is None:
            continue
        made = step.freezing
        frozen_paths = [paths[inner] for inner in made.frozen_models if inner in paths]
        frozen[path] = frozen_paths, made.is_thawed_for_itself
        if made.trains_as_compiled:
            compiled[path] = {paths[inner]: flag for inner, flag in made.trainable.items() if inner in paths}
    state = {
        "runs": runs,
        "columns": {path: known for path, module in modules.items() if (known := names_known_to(module))},
        "trains_as_compiled": compiled,
        "frozen_models": frozen,
        "streams": {path: stream.get_state() for path, stream in _streams(modules).items()},
        "buffers": {path: carried for path, module in modules.items() if (carried := _carried(module))},
    }
    contents.extra["run"] = packing.pack(state, contents.arrays)
    callbacks = getattr(run_of(layout.layers[""]), "callbacks", None) or ()
    contents.extra["notes"] = {
        key: note for callback in callbacks for key, note in getattr(callback, "file_notes", {}).items()
    }


class SavedRun:
    """What `capture_run` stored, checked so that taking it up cannot fail."""

    def __init__(self, layout: Layout, contents: Contents) -> None:
        self.layout, self.modules = layout, layout.modules
        state = packing.unpack(contents.extra["run"], contents.arrays) if contents.extra else {}
        self.runs: list[tuple[Any, dict[str, Any]]] = [
            (model, _checked_run(saved))
            for path, saved in state.get("runs", {}).items()
            if run_of(model := layout.layers.get(path))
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
        self.frozen: dict[str, tuple[list[str], bool]] = state.get("frozen_models", {})

    def take_columns(self) -> None:
        """Learn the names of the columns that the weights were trained on."""
        for model, saved in self.runs:
            note_columns(model, saved["columns"])
        for module, known in self.columns:
            remember_names(module, **known)

    def _take_runs(self) -> None:
        self.take_columns()
        for model, fields in self.runs:
            run: RunState = run_of(model)
            run.position, run.random_state = fields["position"], fields["random_state"]
            run.by_batches = fields["by_batches"]
            # A classic network inside another draws from the outer one's numbers.
            has_own_calls = model is self.layout.layers[""] or topology_of(model)
            run.seeding = random.seeding() if has_own_calls else None

    def _models(self) -> dict[str, Any]:
        return {path: layer for path, layer in self.layout.layers.items() if run_of(layer)}

    def drop_earlier(self) -> None:
        """Undo what an earlier load left on trial."""
        for model in self._models().values():
            run: RunState = run_of(model)
            if run.loaded is not None:
                run.loaded.settle(goes_on=False)
            run.loaded = run.seeding = None

    def lend(self, loans: dict[str, OptimizerLoan]) -> None:
        """Offer the run to a model that the program made. Its next call that trains takes it or leaves it."""
        self._take_runs()
        streams = []
        for stream, state in self.streams:
            if all(random.seed_of(data, kind) == (stream.seed or 0) % 2**64 for kind, data in state.items()):
                streams.append((stream, stream.get_state()))
                stream.set_state(state)
        buffers = [
            (module, buffer, saved)
            for module, name, saved in self.buffers
            if saved is not None
            and (buffer := module._buffers.get(name)) is not None
            and buffer.shape == saved.shape
        ]
        for path, model in self._models().items():
            inside = set(model.modules())
            held = _streams({str(id(module)): module for module in inside}).values() if streams else ()
            run_of(model).by_batches &= bool(self.runs)
            run_of(model).loaded = Loaded(
                vars(model).get("optimizer"),
                [loan for key, loan in loans.items() if not path or key.startswith(f"{path}/")],
                [pair for pair in streams if pair[0] in held],
                [(buffer, saved) for module, buffer, saved in buffers if module in inside],
            )

    def take_up(self) -> None:
        """Make the model what the saved one was. The global generators wait for a call that continues it."""
        self._take_runs()
        for model, _ in self.runs:
            run_of(model).loaded = Loaded(vars(model).get("optimizer"))
        for stream, state in self.streams:
            stream.set_state(state)
        for module, name, saved in self.buffers:
            buffer = module._buffers.get(name)
            if buffer is not None and saved is not None and buffer.shape == saved.shape:
                buffer.detach().copy_(saved)
            elif saved is not None and not isinstance(buffer, Variable):
                beside = self.layout.layers[""] if buffer is None else buffer
                module._buffers[name] = saved.to(beside.device)

    def take_compiled_flags(self) -> None:
        """Let a GAN's frozen discriminator go on training in its own calls, and in no others."""
        for path, layer in self.layout.layers.items():
            if (step := step_of(layer)) is None:
                continue
            made = step.freezing
            made.trains_as_compiled = path in self.compiled
            if path in self.frozen:
                inner, made.is_thawed_for_itself = self.frozen[path]
                made.frozen_models = [self.modules[key] for key in inner]
            if made.trains_as_compiled:  # It was loaded frozen whole, so only the flags can tell.
                made.trainable |= {self.modules[key]: flag for key, flag in self.compiled[path].items()}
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
        "trained_classes": list(map(str, known.get("trained_classes", ()))),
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
        "by_batches": bool(saved.get("by_batches", not (position["epoch"] or position["step"]))),
        "random_state": state and _checked_random({"cpu": state["cpu"]} | state),
        "columns": columns and {key: list(map(str, names)) for key, names in columns.items()},
    }
