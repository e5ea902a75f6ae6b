"""The mathematics of cross-entropy, which the losses share. They add checks, masks and weights to it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kerasish import config
from kerasish.core import tags


def best_source(outputs: Tensor, from_logits: bool, activation: str | None, axis: int) -> tuple[Tensor, bool]:
    """Return the logits behind `outputs` if they are known, or else `outputs`, and whether these are logits."""
    logits = None if from_logits else tags.get_logits(outputs, axis)
    return (logits.scores, True) if logits and logits.activation == activation else (outputs, from_logits)


def log_odds(outputs: Tensor, are_logits: bool) -> Tensor:
    """Return the logits of independent yes-or-no outputs. Probabilities are clipped."""
    return outputs if are_logits else outputs.logit(config.epsilon())


def log_probabilities(outputs: Tensor, are_logits: bool, axis: int = -1) -> Tensor:
    """Return log p for the classes along `axis`. Probabilities are scaled to a sum of 1, and clipped."""
    if are_logits:
        return outputs.log_softmax(axis)
    totals, epsilon = outputs.sum(axis, keepdim=True), config.epsilon()
    return (outputs / totals.masked_fill(totals == 0, 1)).clamp(epsilon, 1 - epsilon).log()


def floored(logs: Tensor) -> Tensor:
    """Replace -inf by a finite number, so that a class which is ruled out adds 0 and not 0 * inf."""
    lowest = torch.finfo(logs.dtype).min
    return F.threshold(logs, lowest, lowest)
