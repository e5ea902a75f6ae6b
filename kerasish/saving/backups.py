"""A running `fit` as a file of weights, with what only that call knows."""

import random
from typing import Any

import numpy as np

from kerasish import processes
from kerasish.core import packing, tree
from kerasish.core.files import PathLike
from kerasish.core.owned import run_of, step_of
from kerasish.core.rollback import Rollback
from kerasish.layers.base.torch_modules import is_stateful
from kerasish.saving import api, archive, limits, training_state, weights
from kerasish.saving.keras import mask_rules
from kerasish.saving.weight_paths import Layout
from kerasish.training import metric_state
from kerasish.training.feed import RunState


def _setup(model: Any, layout: Layout) -> dict[str, Any]:
    """What must be the same for a run to go on. The number of epochs may change."""
    compiled = step_of(model)  # A classic network has no losses and no metrics.
    losses = [] if compiled is None else tree.flatten(compiled.objective.losses)
    return {
        **run_of(model).data_setup,
        "losses": [type(loss).__name__ for loss in losses],
        "optimizers": sorted(layout.optimizers),
        "layers": [type(module).__name__ for module in layout.modules.values()],
    }


def _required_run(model: Any) -> RunState:
    if run_of(model).callbacks is None:
        raise RuntimeError("A backup belongs to a running `fit`. Pass it a BackupAndRestore callback.")
    return run_of(model)


def save(model: Any, filepath: PathLike) -> None:
    """Write a backup. It holds no config, so any model can have one."""
    run, layout = _required_run(model), Layout(model)
    contents = api.capture(layout)
    version, words, gaussian = random.getstate()
    state = {
        "setup": _setup(model, layout),
        "fingerprint": run.fingerprint and run.fingerprint.describe(run.position.epoch),
        "callbacks": run.callbacks.get_state(),
        "stop_training": bool(model.stop_training),
        "metrics": metric_state.running_values(getattr(model, "metrics", ())),
        "batch_logs": run.batch_logs,
        "python_random": (version, np.array(words), gaussian),
        "numpy_random": np.random.get_state(legacy=False),
    }
    contents.extra["backup"] = packing.pack(state, contents.arrays)
    archive.write(filepath, contents)


def restore(model: Any, filepath: PathLike) -> None:
    """Move the `fit` that is starting to where a backup was made."""
    run = _required_run(model)
    try:
        with archive.blaming(filepath):
            _restore(model, run, archive.read(filepath))
    except ValueError as error:
        raise type(error)(
            f"{error} To start afresh, delete it or give this run a `backup_dir` of its own."
        ) from error


def _restore(model: Any, run: RunState, contents: archive.Contents) -> None:
    if "backup" not in contents.extra:
        raise ValueError("It is not a backup.")
    state = packing.unpack(contents.extra["backup"], contents.arrays)
    with limits.allowing(contents.numbers, defers=False):
        layout = weights.built_like(model, contents)
    setup = _setup(model, layout)
    if contents.extra["format_version"] == 1 and is_stateful(model):
        del setup["shuffle"]  # It was on by default.
    for name, now in setup.items():
        if state["setup"].get(name) != now:
            raise ValueError(
                f"It is the backup of another run, which had {name}={state['setup'].get(name)}, not {now}."
            )
    assignment, saved_run = weights.Assignment(layout, contents), training_state.SavedRun(layout, contents)
    if assignment.mismatches:
        raise ValueError(f"It is the backup of another model. {assignment.mismatches[0]}")
    training_state.require_same_optimizers(layout, contents)
    if run.fingerprint is not None and state.get("fingerprint"):  # Version 1 has none.
        # Where processes read different data, the first one's is trained on.
        run.fingerprint.go_on_from(state["fingerprint"], compares_data=processes.rank() == 0)
    with Rollback().on_error() as undo:
        assignment.prepare(undo)
        training_state.restore_optimizers(layout, contents)
        run.callbacks.set_state(state["callbacks"])
        version, words, gaussian = state["python_random"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(state["numpy_random"])
        run.metric_values, run.batch_logs = state["metrics"], state["batch_logs"]
        model.stop_training = bool(state["stop_training"])
    assignment.commit()
    mask_rules.take_rules(layout, contents)
    saved_run.take_up()
    saved_run.drop_earlier()
    run.set_aside = None
    run.set_generators(model.device, also_of_data=True)  # The whole program goes on, so they stay that way.
