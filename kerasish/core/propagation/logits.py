"""The logits of what is made by only moving, selecting, joining or casting probabilities."""

from typing import Any

import torch
from torch import Tensor

from kerasish.core import tags, tree
from kerasish.core.propagation.calls import CASTS, JOINS, MOVES, PICKS, Call, moved, varying_rank
from kerasish.core.tags import Logits

KEEPING = MOVES | CASTS | JOINS


def carry(call: Call, result: Any) -> None:
    """Note their logits on the results of a call, if its input has any."""
    sources, results = tree.flatten(call.args[:1]), tree.flatten(result)
    if call.name not in KEEPING or not sources or not all(map(tags.may_have_logits, sources)):
        return
    found = [logits for source in sources if (logits := tags.get_logits(source, None))]
    is_float = all(isinstance(out, Tensor) and out.is_floating_point() for out in results)
    if len(found) < len(sources) or not is_float or not results or result is sources[0]:
        return
    (x, *_), (scores, activation) = sources, found[0]
    if call.name in JOINS:
        _join(call, sources, found, result)
    elif call.name in CASTS:
        tags.with_logits(result, Logits(call.run(scores), activation), tags.class_axis(x))
    elif call.is_move():
        axes = [-1] * len(results) if activation == "sigmoid" else _class_axes(call, result)
        if None in axes:
            scores, activation = as_sigmoid(x, found[0]), "sigmoid"
        # `view` may refuse the logits, which can lie otherwise in memory.
        parts = scores.reshape(result.shape) if call.name in ("view", "view_as") else call.run(scores)
        for out, part, axis in zip(results, tree.flatten(parts), axes, strict=True):
            tags.with_logits(out, Logits(part, activation), -1 if axis is None else axis)


def _class_axes(call: Call, result: Any) -> list[int | None]:
    """Where a softmax's classes lie in each result, or None if they are not all there on an axis of their own."""
    x, axis = call.args[0], tags.class_axis(call.args[0])
    classes, key = x.shape[axis], call.argument(1, "dim")
    if classes == 1:
        return [-1] * len(tree.flatten(result))
    if call.name in PICKS and (key is None or key % x.ndim == axis % x.ndim):
        return [None]
    if call.name == "__getitem__" and isinstance(key, (Tensor, list)):  # Some of the rows.
        return [axis if torch.as_tensor(key).ndim <= x.ndim + axis else None]
    marks = x.new_ones((*[1] * (x.ndim + axis), classes, *[1] * (-1 - axis)), dtype=torch.bool)
    return [
        varying_rank(after) - 1 if after.numel() == max(after.shape, default=1) == classes else None
        for after in moved(call, marks, result)
    ]


def as_sigmoid(probabilities: Tensor, logits: Logits) -> Tensor:
    """Return log(p / (1 - p)), which holds for each class by itself."""
    if logits.activation == "sigmoid":
        return logits.scores
    axis = tags.class_axis(probabilities)
    log_p = logits.scores.log_softmax(axis)
    # Only the likeliest class can be so near 1 that its complement must be summed from the others.
    is_top = torch.zeros_like(log_p, dtype=torch.bool).scatter(axis, log_p.argmax(axis, keepdim=True), True)
    others = torch.where(is_top, torch.finfo(log_p.dtype).min, log_p)
    return log_p - torch.where(is_top, others.logsumexp(axis, keepdim=True), torch.log1p(-others.exp()))


def _join(call: Call, sources: list[Tensor], found: list[Logits], result: Tensor) -> None:
    along, axis = call.join_axis(result.ndim) - result.ndim, tags.class_axis(sources[0])
    is_alike = all(logits.activation == "softmax" for logits in found) and all(
        tags.class_axis(source) == axis for source in sources
    )
    if call.name == "stack" and along >= axis:
        axis -= 1
    if is_alike and (along != axis or len(sources) == 1):
        tags.with_logits(result, Logits(call.run([logits.scores for logits in found]), "softmax"), axis)
    else:
        tags.with_logits(result, Logits(call.run(list(map(as_sigmoid, sources, found))), "sigmoid"))
