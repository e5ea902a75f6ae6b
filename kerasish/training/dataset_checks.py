"""Datasets of files and flows against what a model was trained on: the same classes, and other samples.

Each numbers the classes that it finds, so a folder that lacks one would shift the labels after it. The names
are kept on the model's last layer with weights, so that a new head starts afresh.
"""

import weakref
from typing import Any

import numpy as np
from torch import nn

from kerasish.core.owned import names_known_to, remember_names
from kerasish.data.splits import Listed

_trained_on: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Listed]] = weakref.WeakKeyDictionary()


def _head(model: nn.Module) -> nn.Module:
    return [model, *(module for module in model.modules() if module._parameters)][-1]


def _known_classes(model: nn.Module) -> list[str] | None:
    return names_known_to(_head(model)).get("trained_classes") or names_known_to(model).get("trained_classes")


def _scores_classes(model: Any, known: list[str]) -> bool:
    """False for a model that embeds its samples: its labels only tell which belong together."""
    shape = getattr(model, "output_shape", None)
    has_unit_for_each = not isinstance(shape, tuple) or shape[-1] in (1, len(known))
    return has_unit_for_each or model.kerasish_trainer.step.objective.classifies


def training_data(model: Any, data: Any, has_class_weight: bool) -> Any:
    """Return the data for `fit`. If it lacks some classes of an earlier `fit`, the others keep their labels."""
    if isinstance(data, Listed) and data.infers_classes:
        names, known = data.named_classes(), _known_classes(model)
        if names and known and set(names) < set(known) and _scores_classes(model, known):
            if has_class_weight and names != known[: len(names)]:
                raise ValueError(
                    f"The data has only the classes {names} of the model's {known}, so `class_weight` could be "
                    "keyed by the numbers of either. List all of them in `class_names` for a dataset, or in "
                    "`classes` for a flow."
                )
            return _numbered_like(data, names, known)
    return data


def note_training_data(model: nn.Module, data: Any) -> None:
    """Remember what a model that is built by now is trained on."""
    _trained_on.pop(model, None)
    if isinstance(data, Listed):
        _trained_on[model] = weakref.ref(data)
    names = data.named_classes() if isinstance(data, Listed) else None
    if names != _known_classes(model):
        remember_names(model, trained_classes=None)
        remember_names(_head(model), trained_classes=names)


def test_data(model: Any, data: Any, validates: bool = False) -> Any:
    """Return the data for `evaluate`, or for validation in `fit`, with the labels that training used."""
    if not isinstance(data, Listed):
        return data
    trained = _trained_on.get(model, lambda: None)()
    if trained is not None and (validates or (trained.subset, data.subset) == ("training", "validation")):
        _require_apart(trained, data)
    names, known = data.named_classes(), _known_classes(model)
    if names and not known and data.infers_classes:
        _require_all_classes(model, names)
    if not (names and known) or names == known or not _scores_classes(model, known):
        return data
    # A list of the user's own that shares no name with training gives its classes other names.
    is_renaming = not data.infers_classes and len(names) == len(known) and set(names).isdisjoint(known)
    return data if is_renaming else _numbered_like(data, names, known)


def _require_apart(training: Listed, validation: Listed) -> None:
    """Data that holds all of the other may be meant so, unless they are the sides of a split."""
    trained, scored = training.sample_keys(), validation.sample_keys()
    is_meant = (scored <= trained or trained <= scored) and training.subset == validation.subset
    if (shared := trained & scored) and not is_meant:
        raise ValueError(
            f"{len(shared)} of the {len(scored)} validation samples are in the training data too, so the "
            "scores would be too good. Make subset='training' and subset='validation' from the same data, "
            "with the same `validation_split` and, for a directory, the same `seed`; or split the files first."
        )


def _require_all_classes(model: Any, names: list[str]) -> None:
    shape = getattr(model, "output_shape", None)
    width = shape[1] if isinstance(shape, tuple) and len(shape) == 2 else None
    if width and len(names) < max(width, 2) and model.kerasish_trainer.step.objective.classifies:
        raise ValueError(
            f"The data has only the classes {names}, but the model has {max(width, 2)} and does not know their "
            "names, so the labels may be shifted. List the model's classes in order: `class_names` for a "
            "dataset, or `classes` for a flow."
        )


def _numbered_like(data: Listed, names: list[str], known: list[str]) -> Listed:
    places = {name: place for place, name in enumerate(known)}
    if strangers := [names[label] for label in sorted(data.used_labels()) if names[label] not in places]:
        raise ValueError(
            f"The data has the classes {strangers[:20]}, but the model is trained on {known[:20]}. Give them "
            "the same names, or leave them out with `class_names` for a dataset or `classes` for a flow."
        )
    return data.relabelled(known, np.array([places.get(name, -1) for name in names], np.int32))
