"""Saving and loading whole models and their weights. Any `Layer` can be a model here."""

import os
from collections.abc import Mapping
from typing import Any

from kerasish.core import registry
from kerasish.core.files import PathLike
from kerasish.core.owned import run_of
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import dtype_name
from kerasish.layers.base.layer import Layer
from kerasish.saving import agreement, archive, limits, objects, rehearsal, training_state, weights
from kerasish.saving.archive import Contents
from kerasish.saving.keras import legacy_h5, mask_rules, old_optimizers
from kerasish.saving.weight_paths import Layout


def capture(layout: Layout, include_optimizer: bool = True) -> Contents:
    """Return everything that a file holds of a model, apart from its config."""
    contents = weights.capture(layout)
    if include_optimizer:
        training_state.capture_optimizers(layout, contents)
    training_state.capture_run(layout, contents)
    return contents


def _require_target(filepath: PathLike, ending: str, overwrite: bool) -> None:
    if not os.fspath(filepath).endswith(ending):
        raise ValueError(
            f"`filepath` must end in '{ending}', but got '{filepath}'. A whole model goes in '.keras' with "
            "`save`, and weights alone in '.weights.h5' with `save_weights`."
        )
    if not overwrite and os.path.exists(filepath):
        raise FileExistsError(f"'{filepath}' exists, and `overwrite` is False.")


def _require_built(layout: Layout) -> None:
    model = layout.layers[""]
    if not model.built and not layout.weights:
        raise ValueError(
            f"Model '{model.name}' has no weights yet. Give it an Input, or call it on data first."
        )


def save_model(
    model: Layer, filepath: PathLike, overwrite: bool = True, include_optimizer: bool = True
) -> None:
    """Write a `.keras` file, which Keras can open too. The earlier file stays whole if this fails."""
    _require_target(filepath, ".keras", overwrite)
    try:
        record, members = objects.describe(model, include_optimizer)
    except TypeError as error:
        raise ValueError(
            f"Model '{model.name}' was not saved. {error} `save_weights` works for every model."
        ) from error
    layout = Layout(model)
    contents = capture(layout, include_optimizer)
    contents.config = objects.to_json(record).encode()
    rehearsal.require_loadable(layout, contents, members)
    archive.write(filepath, contents)


def save_weights(model: Layer, filepath: PathLike, overwrite: bool = True) -> None:
    """Write a `.weights.h5` file, which Keras can open too. The earlier file stays whole if this fails."""
    _require_target(filepath, ".weights.h5", overwrite)
    layout = Layout(model)
    _require_built(layout)
    archive.write(filepath, capture(layout))


def load_model(
    filepath: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Return the model in a `.keras` or legacy `.h5` file, ready to go on training. Its code is never run.

    Args:
        filepath: A file that kerasish or Keras wrote.
        custom_objects: Your own classes and functions by name, unless they are registered. A torch module
            is given under its name or its class's, as an instance or a function that makes one.
        compile: Whether to restore the optimizer, the losses and the metrics.
        safe_mode: Must stay True.

    Raises:
        DamagedFileError: If the file is cut short or has changed. Other faults raise a plain ValueError.
    """
    objects.require_safe_mode(safe_mode)
    with (
        archive.blaming(filepath),
        registry.custom_object_scope(custom_objects),
        rehearsal.keeping_draws(),
    ):
        contents = archive.read(filepath)
        if contents.config is None and "model_config" not in contents.legacy.get("", {}):
            raise ValueError("It holds only weights. Build the model in code, and call its `load_weights`.")
        with limits.allowing(contents.numbers, defers=True) as allowance:
            model = _described_model(contents, compile)
        layout = Layout(model)
        mask_rules.take_rules(layout, contents)
        assignment = _assignment(layout, contents, by_name=True)
        run = training_state.SavedRun(layout, contents)
        if isinstance(assignment, legacy_h5.Assignment):
            assignment.require_complete(layout)
        assignment.require_fit()
        assignment.prepare(Rollback())  # A new model needs no way back.
        assignment.commit()
        loaded = set(layout.weights)
        for weight, initializer in allowance.deferred:
            if weight not in loaded:
                weight.assign(initializer(tuple(weight.shape), dtype=dtype_name(weight.dtype)))
        old_optimizers.convert(layout, contents)
        training_state.restore_optimizers(layout, contents)
        run.take_up()
        run.take_compiled_flags()
    return model


def _described_model(contents: Contents, compile: bool) -> Layer:
    """The model of a file, built, with none of its numbers yet."""
    record = legacy_h5.model_record(contents, compile)
    is_ours = bool(contents.extra)
    model, members = objects.construct(record)
    if not isinstance(model, Layer):
        raise ValueError("Its config does not describe a model.")
    if is_ours:
        weights.take_flags(weights.built_like(model, contents), contents.extra)
    else:
        objects.build(members)
    if compile:
        objects.compile_all(members, from_keras=not is_ours)
    return model


def _assignment(layout: Layout, contents: Contents, by_name: bool) -> weights.Assignment:
    if contents.legacy:
        return legacy_h5.Assignment(layout.layers[""], contents, by_name)
    return weights.Assignment(layout, contents)


def load_weights(
    model: Layer,
    filepath: PathLike,
    skip_mismatch: bool = False,
    *,
    by_name: bool = False,
    ignore_config: bool = False,
) -> None:
    """Give a model the weights in a file of any of the three kinds, and offer it the rest of their run."""
    with archive.blaming(filepath), Rollback().on_error() as undo:
        contents = archive.read(filepath)
        if by_name and not contents.legacy:
            raise ValueError("Only legacy .h5 files hold the names for `by_name`. See `skip_mismatch`.")
        with limits.allowing(contents.numbers, defers=False):
            layout = weights.built_like(model, contents)
        _require_built(layout)
        assignment, run = _assignment(layout, contents, by_name), training_state.SavedRun(layout, contents)
        if skip_mismatch and not ignore_config:
            agreement.skip_differing(layout, contents, assignment)
        assignment.require_fit(skip_mismatch)
        if not ignore_config:
            agreement.require(layout, contents, assignment)
        assignment.prepare(undo)
        loans = None
        if getattr(run_of(model), "callbacks", None) is None:  # A running `fit` keeps its own.
            run.drop_earlier()
            if not (assignment.mismatches or contents.legacy):
                old_optimizers.convert(layout, contents)
                loans = training_state.lend_optimizers(layout, contents)
    assignment.commit()
    if not (assignment.mismatches or by_name):
        mask_rules.take_rules(layout, contents)
    if loans is not None:
        run.lend(loans)
        return
    training_state.restart_averages(layout)
    if not assignment.mismatches:
        run.take_columns()


def read_notes(filepath: PathLike) -> dict[str, Any]:
    """Return what callbacks noted in a file."""
    with archive.blaming(filepath):
        return dict(archive.read(filepath).extra.get("notes", {}))
