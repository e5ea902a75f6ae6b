"""Adaptive resonance: clustering that opens a new category for a row that no existing one matches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.callbacks.base import Logs
from kerasish.classic.network import LearningRate, Network
from kerasish.core import arguments, registry
from kerasish.core.tensors import to_numpy

_BLOCK = 32


class _Resonance(Network):
    """ART1 is the fuzzy rule on zeros and ones, so the two differ in little but how they find overlaps."""

    growing = ("templates",)
    step_rows = 32 * _BLOCK
    predict_rows = 1024
    _choice_offset: float

    def __init__(self, vigilance: float, complement_coding: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vigilance = arguments.number("vigilance", vigilance, 0, 1)
        self.complement_coding = bool(complement_coding)

    def build(self) -> None:
        width = self.features * (1 + self.complement_coding)
        self.templates = self.add_weight((0, width), "zeros", trainable=False, name="templates")

    @property
    def categories(self) -> int:
        """How many categories have been opened."""
        return len(self.templates) if self.built else 0

    def _refuse(self, x: Tensor, faulty: Tensor, wanted: str, way_out: str) -> None:
        if faulty.any():
            row, column = faulty.nonzero()[0].tolist()
            raise ValueError(
                f"{type(self).__name__} takes {wanted}, but x has {float(x[row, column]):g} at row {row}, "
                f"column {column}. {way_out}"
            )

    def check(self, x: Tensor, y: None) -> None:
        if not self.complement_coding and (empty := x.sum(1) == 0).any():
            raise ValueError(
                f"Row {int(empty.nonzero()[0])} of x is all zeros, so no share of it can match. "
                "Drop it, or use `complement_coding=True`."
            )

    def _coded(self, x: Tensor) -> Tensor:
        return torch.cat([x, 1 - x], 1) if self.complement_coding else x

    def _overlaps(self, rows: Tensor, templates: Tensor) -> Tensor:
        """Return |x ∧ w| for each row and template."""
        raise NotImplementedError

    def _least_overlaps(self, rows: Tensor) -> Tensor:
        """What meets the vigilance. A row must match its own copy, in whatever order the sums are taken."""
        return rows.sum(1).double() * self.vigilance * (1 - 4 * torch.finfo(rows.dtype).eps)

    def learn(self, x: Tensor, y: None) -> Logs:
        count, changes = self.categories, 0
        templates = x.new_empty(count + len(x), self.templates.shape[1])
        templates[:count] = self.templates
        for rows in x.split(_BLOCK):
            count, changed = self._learn_block(self._coded(rows), templates, count)
            changes += changed
        self.resize(self.templates, templates[:count])
        return {"changed": changes / len(x)}

    def _learn_block(self, rows: Tensor, templates: Tensor, count: int) -> tuple[int, int]:
        """Score the block once, and again only against a template that changes."""
        overlaps, divisors = np.empty((len(rows), count + len(rows))), np.empty(count + len(rows))
        overlaps[:, :count] = to_numpy(self._overlaps(rows, templates[:count]))
        divisors[:count] = to_numpy(templates[:count].sum(1).double()) + self._choice_offset
        changes, rate = 0, getattr(self, "learning_rate", 1)
        for index, (row, least) in enumerate(zip(rows, self._least_overlaps(rows).tolist(), strict=True)):
            shared = overlaps[index, :count]
            choices = np.where(shared >= least, shared / divisors[:count], -1)
            if count and choices[winner := int(choices.argmax())] >= 0:
                template = templates[winner]
                learnt = torch.minimum(row, template)
                learnt = learnt if rate == 1 else template.lerp(learnt, rate)
                if torch.equal(learnt, template):
                    continue
            else:
                winner, learnt, count = count, row, count + 1
            templates[winner] = learnt
            divisors[winner] = float(learnt.sum()) + self._choice_offset
            overlaps[index + 1 :, winner] = self._overlaps(learnt[None], rows[index + 1 :])[0].cpu().numpy()
            changes += 1
        return count, changes

    def end_epoch(self, x: Tensor, y: None, logs: Logs) -> Logs:
        self.converged = logs["changed"] == 0 and not self.stop_training
        return {"categories": self.categories} | logs

    @torch.no_grad()
    def call(self, x: Tensor) -> Tensor:
        rows, templates = self._coded(x), self.templates.detach()
        overlaps = self._overlaps(rows, templates).double()
        choices = overlaps / (templates.sum(1).double() + self._choice_offset)
        choices = choices.where(overlaps >= self._least_overlaps(rows)[:, None], -2)
        return torch.nn.functional.pad(choices, (1, 0), value=-1).argmax(1) - 1

    def measure(self, x: Tensor, y: None) -> Logs:
        return {"matched": torch.cat([self.call(rows) >= 0 for rows in x.split(1024)]).double().mean()}


@registry.register("classic")
class ART1(_Resonance):
    """Carpenter and Grossberg's clustering of rows of zeros and ones.

    A template w matches a row x if |x ∧ w| / |x| >= `vigilance`, where |·| counts ones. Of those that match,
    the one with the greatest |x ∧ w| / (`choice` - 1 + |w|) wins and becomes x ∧ w. If none does, x becomes a
    new template. `complement_coding` appends 1 - x, so that zeros have to match too.

    `fit` stops after an epoch that changes nothing. `predict` gives the winner's number, or -1 for no match.

    >>> network = ART1(vigilance=0.6)
    >>> _ = network.fit([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1], [1, 1, 0, 0, 0]], verbose=0)
    >>> network.predict([[1, 1, 0, 0, 1], [0, 0, 1, 0, 0]]).tolist()
    [0, -1]
    """

    def __init__(
        self, vigilance: float = 0.5, choice: float = 2.0, complement_coding: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(vigilance, complement_coding, **kwargs)
        self.choice = arguments.number("choice", choice, 1, bounds="()")
        self._choice_offset = self.choice - 1

    def check(self, x: Tensor, y: None) -> None:
        self._refuse(x, (x != 0) & (x != 1), "zeros and ones", "Threshold it, or use FuzzyART.")
        super().check(x, y)

    def _overlaps(self, rows: Tensor, templates: Tensor) -> Tensor:
        return rows @ templates.T


@registry.register("classic")
class FuzzyART(_Resonance):
    """`ART1` for values from 0 to 1: ∧ is the minimum, and |·| the sum.

    The matching template with the greatest |x ∧ w| / (`choice` + |w|) wins, and moves by `learning_rate`
    towards x ∧ w. With `complement_coding` a template is a box: its lower corner, then 1 less its upper one.
    """

    learning_rate = LearningRate(highest=1)

    def __init__(
        self,
        vigilance: float = 0.75,
        choice: float = 1e-3,
        learning_rate: float = 1.0,
        complement_coding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(vigilance, complement_coding, **kwargs)
        self.choice = self._choice_offset = arguments.number("choice", choice, 0, bounds="()")
        self.learning_rate = learning_rate

    def check(self, x: Tensor, y: None) -> None:
        self._refuse(x, (x < 0) | (x > 1), "values from 0 to 1", "Scale each column into that range.")
        super().check(x, y)

    def _overlaps(self, rows: Tensor, templates: Tensor) -> Tensor:
        if len(rows) == 1:
            return torch.minimum(rows, templates).sum(1)[None]
        # As many templates at a time as keep the minima in the cache.
        pieces = templates.split(max(1, 2**17 // rows.numel()))
        return torch.cat([torch.minimum(rows[:, None], piece).sum(2) for piece in pieces], 1)
