"""Which weights a model trains when it shares layers with others, as the two stacks of a GAN do."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from kerasish.core import threads
from kerasish.core.owned import state_of, step_of, topology_of
from kerasish.layers.base import torch_modules
from kerasish.layers.base.torch_modules import all_modules
from kerasish.training.user_code import overrides

if TYPE_CHECKING:
    from kerasish.models.model import Model

# Models may share layers without holding each other.
_compiled_models: weakref.WeakSet[Model] = weakref.WeakSet()
_listing = threads.Lock()


class Freezing:
    """What was frozen when a model was compiled."""

    def __init__(self, model: Model) -> None:
        modules: list[Any] = all_modules(model)
        # Each module's `trainable` at the time, and whether the model goes on training that way although frozen.
        self.trainable = {module: bool(getattr(module, "trainable", True)) for module in modules}
        self.trains_as_compiled = False
        # The weights, and the whole models inside this one, that were frozen.
        self.frozen: set[Tensor] = {weight for weight in model.parameters() if not weight.requires_grad}
        inner = (module for module in modules[1:] if topology_of(module) and _is_frozen(module))
        self.frozen_models: list[Model] = [module for module in inner if module.built or not module.trainable]
        # Whether the model has been compiled, or trained while thawed, since it was frozen for another's `compile`.
        self.is_thawed_for_itself = True
        # The members of `frozen_models` that were still frozen in one of this model's steps.
        self._seen_frozen: set[nn.Module] = set()
        self._tell_sharing_models(model)
        with _listing:
            _compiled_models.add(model)

    def _tell_sharing_models(self, model: Model) -> None:
        """Weights that were frozen for this `compile` still train in the models that were compiled to train them."""
        inner = [step.freezing for step in map(step_of, self.frozen_models) if step]
        others = _compiled_to_train(self.frozen, model) if self.frozen else []
        for theirs in inner + others:
            theirs.trains_as_compiled, theirs.is_thawed_for_itself = True, False

    def trained_weights(self) -> list[Tensor]:
        """Return the weights that were trainable at the time."""
        modules = (module for module, flag in self.trainable.items() if flag)
        weights = (weight for module in modules for weight in module._parameters.values())
        return [weight for weight in weights if weight is not None and weight not in self.frozen]

    def as_compiled(self, model: Model) -> contextlib.AbstractContextManager[None]:
        """Inside a `with` block, let each model of a GAN train what it was compiled to train."""
        flags = {module: False for rival in self._rivals(model) for module in all_modules(rival)}
        if self.trains_as_compiled:
            if any(weight.requires_grad for weight in self.trained_weights()):
                self.is_thawed_for_itself = True
            else:
                flags = self.trainable
        return _with_flags(flags, self.frozen) if flags else contextlib.nullcontext()

    def _rivals(self, model: Model) -> Iterator[Model]:
        """The models that were frozen for this one's `compile`, and thawed only to train in their own calls."""
        trainer = model.kerasish_trainer
        for inner in self.frozen_models:
            if _is_frozen(inner):
                self._seen_frozen.add(inner)
            elif trainers := _trainers_of(inner, model):
                is_claimed = any(theirs.is_thawed_for_itself for theirs in trainers)
                has_trained = overrides(model, "train_step") or int(trainer.optimizer.iterations)
                if is_claimed and inner not in self._seen_frozen:
                    yield inner
                elif is_claimed or not has_trained:
                    raise ValueError(
                        f"Model '{inner.name}' has its own optimizer, was frozen when '{model.name}' was compiled, "
                        f"and has been thawed since. To train it as a part of '{model.name}', compile that again. If "
                        "it is a GAN's discriminator, leave its `trainable` False: it still trains in its own calls."
                    )


def _trainers_of(inner: Model, outer: Model) -> list[Freezing]:
    """What was compiled to train just this model: the model itself, or else others around it."""
    if step := step_of(inner):
        return [] if inner.optimizer is None else [step.freezing]
    return _compiled_to_train(set(inner.parameters()), outer)


def _compiled_to_train(weights: set[Tensor], apart_from: Model) -> list[Freezing]:
    """The other models that were compiled to train some of these weights, and nothing else."""
    with _listing:
        steps = [step_of(model) for model in _compiled_models if model is not apart_from]
    others = (step.freezing for step in steps if step)
    return [other for other in others if (trained := other.trained_weights()) and weights.issuperset(trained)]


def _is_frozen(model: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in torch_modules.all_weights(model))


@contextlib.contextmanager
def _with_flags(flags: dict[nn.Module, bool], frozen: Container[Tensor]) -> Iterator[None]:
    """Give modules these values of `trainable` inside a `with` block. Weights in `frozen` do not thaw."""
    tables = {module: vars(state_of(module) or module) for module in flags}
    keys = "trainable", "kerasish_thaws"
    states = [(state, key, state[key]) for state in tables.values() for key in keys if key in state]
    weights = {w: w.requires_grad for module in flags for w in module._parameters.values() if w is not None}
    try:
        for module, flag in flags.items():
            if "trainable" in (state := tables[module]):
                state["trainable"] = flag
            if flag:
                state.pop("kerasish_thaws", None)
            for weight in module._parameters.values():
                if weight is not None and (not flag or weight not in frozen):
                    weight.requires_grad = flag and weight.is_floating_point()
        yield
    finally:
        for state, key, value in states:
            state[key] = value
        for weight, requires_grad in weights.items():
            weight.requires_grad = requires_grad
