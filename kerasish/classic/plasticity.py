"""Self-organisation for ordinary models: growing, pruning, and removing what was pruned.

What is pruned is held at zero by a `constraints.Pruned` on its weight. So `fit` goes on as before, with any
optimizer and with recorded steps, and a saved model keeps its masks.
"""

from collections.abc import Sequence

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.utils.prune import L1Unstructured

from kerasish import random
from kerasish.classic.wiring import (
    Chosen,
    Synapses,
    Wiring,
    alive,
    hidden_wirings,
    hold,
    rewired,
    synapses_of,
    wiring_of,
)
from kerasish.core import arguments
from kerasish.core.tensors import to_tensor
from kerasish.layers import Layer
from kerasish.models import Model
from kerasish.optimizers.curvature import flat


def widen(model: Model, layer: Layer | str, units: int, seed: int | None = None) -> Model:
    """Return a copy of a model with the same outputs, in which a hidden Dense or Conv layer has `units` units.

    Each new unit copies an old one, and the two split its outgoing weights unevenly, so that training drives
    them apart (Net2Net). The copy is compiled like the model, with a fresh optimizer, unless that is torch's.

    >>> from kerasish import Input, Sequential, layers
    >>> model = Sequential([Input((2,)), layers.Dense(3, "relu", name="hidden"), layers.Dense(1)])
    >>> x = torch.randn(4, 2)
    >>> torch.allclose(widen(model, "hidden", 8)(x), model(x), atol=1e-6)
    True
    """
    wiring = wiring_of(model, *synapses_of(model, [layer]))
    added = arguments.integer("units", units, wiring.units) - wiring.units
    living, stream = wiring.living().nonzero()[:, 0], random.SeedGenerator(seed)
    if not len(living):
        raise ValueError(f"Every unit of layer '{wiring.layer.name}' is dead, so there is none to copy.")
    device, kind = living.device, wiring.layer.torch_dtype
    copied = random.shuffle(living, seed=stream).repeat(added // len(living) + 1)[:added]
    sources = torch.cat([torch.arange(wiring.units, device=device), copied])
    parts = random.uniform((units,), 0.2, 1, kind, stream, device=device)
    totals = parts.new_zeros(units).index_add(0, sources, parts)
    return rewired(model, wiring, sources, parts / totals[sources])


def prune(
    model: Model, share: float, of: str = "weights", layers: Chosen = None, pooled: bool = False
) -> None:
    """Hold the weakest weights or units at zero, so that `share` of them are dead. Then go on with `fit`.

    Args:
        model: It is changed in place. What was dead stays dead, and counts towards `share`.
        share: A number in [0, 1].
        of: "weights" ranks each kernel's elements by size. "units" ranks each layer's units by the norm of
            their incoming weights times that of their outgoing ones.
        layers: Dense or Conv layers, or their names. By default all, or for units all hidden ones.
        pooled: Rank the weights of all these layers together. That can empty a layer whose weights are small.
    """
    share = arguments.number("share", share, 0, 1)
    if arguments.one_of("of", of, ("weights", "units")) == "weights":
        chosen = synapses_of(model, layers)
        for group in [chosen] if pooled else [[one] for one in chosen]:
            weights = flat([one.kernel.detach() for one in group])
            hold_weights(group, _strongest(weights, living(group), share))
    elif pooled:
        raise ValueError("Units are ranked within each layer, so `pooled` applies only to weights.")
    else:
        wirings = hidden_wirings(model, layers)
        masks = [_strongest(_strengths(wiring), wiring.living(), share) for wiring in wirings]
        for wiring, mask in zip(wirings, masks, strict=True):
            hold_units(wiring, mask)


def _strengths(wiring: Wiring) -> Tensor:
    return wiring.layer.kernel.detach().flatten(0, -2).norm(dim=0) * wiring.outgoing().norm(dim=1)


def _strongest(scores: Tensor, mask: Tensor, share: float) -> Tensor:
    """Clear the weakest places of `mask` until `share` of all its places are clear."""
    more, kept = round(share * len(mask)) - int((~mask).sum()), mask.clone()
    kept[mask] = L1Unstructured(max(more, 0)).compute_mask(scores[mask], mask[mask])
    return kept


def living(layers: Sequence[Synapses]) -> Tensor:
    """Return, for each element of the layers' kernels, whether it is free to change."""
    return flat([alive(layer.kernel) for layer in layers])


def hold_weights(layers: Sequence[Synapses], mask: Tensor) -> None:
    """Hold at zero the elements of the layers' kernels where the vector `mask` is false."""
    for layer, part in zip(layers, mask.split([layer.kernel.numel() for layer in layers]), strict=True):
        hold(layer, "kernel", alive(layer.kernel) & part.view(layer.kernel.shape))


def hold_units(wiring: Wiring, mask: Tensor) -> None:
    """Cut off the units where `mask` is false. Zero inputs would not do: a sigmoid would still send 0.5."""
    layer = wiring.layer
    hold(layer, "kernel", alive(layer.kernel) & mask)
    if layer.bias is not None:
        hold(layer, "bias", alive(layer.bias) & mask)
    for reader in wiring.readers:
        rows = mask.repeat(reader.kernel.shape[-2] // len(mask))
        hold(reader, "kernel", alive(reader.kernel) & rows[:, None])


def kill_units(model: Model, layer: Layer | str, units: npt.ArrayLike) -> None:
    """Hold dead the units of a hidden layer that have these indices. The model acts as if it lacked them."""
    wiring = wiring_of(model, *synapses_of(model, [layer]))
    indices = to_tensor(units, device=wiring.layer.device).flatten()
    is_whole = not indices.is_floating_point() and indices.dtype is not torch.bool
    if len(indices) and not (is_whole and 0 <= indices.min() <= indices.max() < wiring.units):
        raise ValueError(f"`units` must be indices from 0 to {wiring.units - 1}, but got {units!r}.")
    hold_units(wiring, wiring.living().index_fill(0, indices.long(), False))


def kill_weights(model: Model, layer: Layer | str, where: npt.ArrayLike) -> None:
    """Hold a layer's kernel at zero where a boolean array of its shape is true."""
    (found,) = synapses_of(model, [layer])
    dead = to_tensor(where, device=found.device)
    if dead.dtype is not torch.bool or dead.shape != found.kernel.shape:
        raise ValueError(
            f"`where` must be booleans of shape {tuple(found.kernel.shape)}, "
            f"but got {dead.dtype} of shape {tuple(dead.shape)}."
        )
    hold_weights([found], ~dead.flatten())


def sparsity(model: Model) -> dict[str, float]:
    """Return the share of each Dense or Conv layer's kernel that is held at zero."""
    return {layer.name: float((~alive(layer.kernel)).double().mean()) for layer in synapses_of(model)}


def release(model: Model) -> None:
    """Stop holding anything at zero. The zeros stay until training moves them, and Keras can load the model."""
    for layer in synapses_of(model):
        for name in ("kernel", "bias")[: 1 + layer.use_bias]:
            hold(layer, name, torch.tensor(True, device=layer.device))


def shrink(model: Model, layers: Chosen = None) -> Model:
    """Return a smaller copy with the same outputs: without the dead units. It is compiled as by `widen`."""
    places = [synapses_of(model).index(wiring.layer) for wiring in hidden_wirings(model, layers)]
    for place in places:
        wiring = wiring_of(model, synapses_of(model)[place])
        kept = wiring.living().nonzero()[:, 0]
        sources = kept if len(kept) else kept.new_zeros(1)  # A layer needs one unit, if only a dead one.
        model = rewired(model, wiring, sources, torch.ones_like(sources))
    return model
