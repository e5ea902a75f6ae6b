"""The state of earlier versions' optimizers, in the order in which Keras lists it today."""

import itertools
from typing import Any

import numpy as np

from kerasish.optimizers import SGD, Nadam, Optimizer
from kerasish.saving import weights
from kerasish.saving.archive import Contents
from kerasish.saving.keras import legacy_h5
from kerasish.saving.weight_paths import Layout


def convert(layout: Layout, contents: Contents) -> None:
    """Put the arrays of the model's optimizer where today's files have them."""
    outer = layout.optimizers.get("optimizer")
    if contents.extra or not isinstance(outer, Optimizer):
        return
    if contents.legacy:
        arrays, is_old_style = legacy_h5.optimizer_state(contents)
    else:
        arrays, is_old_style = weights.stored_groups(contents).get("optimizer", []), False
    if not arrays:
        return
    optimizer, count = getattr(outer, "inner_optimizer", outer), len(layout.layers[""].trainable_weights)
    # Keras 2 lists no learning rate, so a slot follows the step count.
    lacks_rate = optimizer.kerasish_state.schedule is None and len(arrays) > 1 and arrays[1].ndim
    if contents.keras_version.startswith("2.") or (lacks_rate and not contents.keras_version):
        steps, slots = (np.int64(0), arrays) if arrays[0].ndim else (arrays[0], arrays[1:])
        if isinstance(optimizer, SGD) and not optimizer.momentum:
            slots = slots[:-count]  # It kept momenta even without momentum.
        elif is_old_style:
            slots = _interleaved(optimizer, slots, count)
        arrays = _completed(outer, optimizer, steps, slots)
    elif isinstance(optimizer, Nadam) and arrays[-1].ndim:
        # Before Keras 3.10 the product of the momenta came before the slots, if at all.
        start = len(outer.state_in_keras_order([])) - 1 + (len(optimizer.kerasish_state.blocks()) - 1) * count
        slots = arrays[start + (len(arrays) - start) % 2 :]
        arrays = [*arrays[:start], *slots, *optimizer.kerasish_derived()]
    contents.arrays = {key: item for key, item in contents.arrays.items() if not key.startswith("optimizer/")}
    weights.put_group(contents.arrays, "optimizer", arrays)


def _interleaved(optimizer: Optimizer, slots: list[Any], count: int) -> list[Any]:
    """The optimizers from before Keras 2.11 list one kind of slot for all weights, and then the next."""
    blocks = optimizer.kerasish_slots()
    if not blocks or len(blocks[0]) != 2:
        return slots
    if isinstance(optimizer, Nadam) and len(slots) == 2 * count + 1:
        slots = slots[1:]  # The product of its momenta.
    elif len(blocks) == 1 and len(slots) == 3 * count:
        slots = slots[: 2 * count]  # Adam had placeholders for amsgrad.
    pairs = zip(slots[:count], slots[count : 2 * count], strict=False)
    return [*itertools.chain.from_iterable(pairs), *slots[2 * count :]]


def _completed(outer: Optimizer, optimizer: Optimizer, steps: Any, slots: list[Any]) -> list[Any]:
    """Add what Keras 2 did not list: the state of loss scaling, the rate, and what follows from the steps."""
    fresh = outer.state_in_keras_order([])
    start = len(fresh) - len(optimizer.state_in_keras_order([]))
    rate = fresh[start + 1 : start + 1 + (optimizer.kerasish_state.schedule is None)]
    return [*fresh[:start], steps, *rate, *slots, *optimizer.kerasish_derived()]
