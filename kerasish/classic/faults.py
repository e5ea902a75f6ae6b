"""Fault tolerance of ordinary models: random failures, what they cost, and repair."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import random
from kerasish.callbacks import History
from kerasish.classic import plasticity
from kerasish.classic.wiring import Chosen, hidden_wirings, synapses_of
from kerasish.core import arguments
from kerasish.core.rollback import Rollback
from kerasish.models import Model
from kerasish.optimizers.curvature import flat


def damage(
    model: Model, share: float, of: str = "units", layers: Chosen = None, seed: int | None = None
) -> None:
    """Make a random `share` of a model's living units or weights fail, in place. They stay dead in training.

    Units fail at that share in each layer. `layers` is as in `prune`.
    """
    _fail(model, share, of, layers, random.SeedGenerator(seed))


def _fail(model: Model, share: float, of: str, layers: Chosen, stream: random.SeedGenerator) -> None:
    share = arguments.number("share", share, 0, 1)

    def survivors(mask: Tensor) -> Tensor:
        living = random.shuffle(mask.nonzero()[:, 0], seed=stream)
        return mask.index_fill(0, living[: round(share * len(living))], False)

    if arguments.one_of("of", of, ("weights", "units")) == "weights":
        chosen = synapses_of(model, layers)
        plasticity.hold_weights(chosen, survivors(plasticity.living(chosen)))
    else:
        for wiring, mask in [(one, survivors(one.living())) for one in hidden_wirings(model, layers)]:
            plasticity.hold_units(wiring, mask)


def _restored(model: Model) -> Rollback:
    rollback = Rollback()
    for layer in synapses_of(model):
        for weight in (weight for weight in (layer.kernel, layer.bias) if weight is not None):
            rollback.add(weight.assign, weight.detach().clone())
            rollback.add(setattr, weight, "constraint", weight.constraint)
            rollback.add(setattr, layer, f"{weight.name}_constraint", weight.constraint)
    return rollback


def fault_tolerance(
    model: Model,
    x: Any,
    y: Any = None,
    shares: float | Sequence[float] = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7),
    of: str = "units",
    layers: Chosen = None,
    trials: int = 5,
    seed: int | None = None,
) -> dict[str, np.ndarray]:
    """Evaluate a compiled model after `damage` at each of `shares`, and leave it as it was.

    Returns the loss and each metric as an array of shape (shares, trials).
    """
    if isinstance(x, Iterator):
        raise TypeError("The data is read many times, so an iterator will not do. Pass arrays or a dataset.")
    if not np.size(shares):
        raise ValueError("`shares` is empty. Give at least one share of failures, such as [0.1].")
    trials, stream = arguments.integer("trials", trials), random.SeedGenerator(seed)

    def trial(share: float) -> dict[str, Any]:
        with _restored(model):
            _fail(model, share, of, layers, stream)
            return model.evaluate(x, y, verbose=0, return_dict=True)

    results = [[trial(share) for _ in range(trials)] for share in np.ravel(shares).tolist()]
    return {name: np.array([[logs[name] for logs in row] for row in results]) for name in results[0][0]}


def repair(model: Model, x: Any, y: Any = None, **fit_arguments: Any) -> History:
    """Retrain a damaged model with `fit`, so that what is left takes over from what has failed.

    A kernel's elements that are NaN or infinite count as failed too, and are held at zero with the rest.
    """
    layers = synapses_of(model)
    plasticity.hold_weights(layers, flat([torch.isfinite(layer.kernel) for layer in layers]))
    return model.fit(x, y, **fit_arguments)
