"""Every built-in activation, layer and loss, including those added after this was written."""

import functools
import inspect

import numpy as np
import pytest
import torch

from kerasish import losses
from kerasish.core import registry, tree
from kerasish.layers import Dense
from tests.gradients.helpers import check, faulty, normal, stack
from tests.layers.contract import all_cases

FLAT = {"unit_step", "symmetric_step"}
REQUIRED = {
    "threshold": {"threshold": 0.3, "default_value": -1.0},
    "LossFunctionWrapper": {"fn": lambda y_true, y_pred: (y_pred - y_true).pow(4).sum(-1)},
    "TorchLoss": {"fn": torch.nn.SmoothL1Loss()},
}


def each(family):
    return pytest.mark.parametrize("member", registry.members(family), ids=lambda member: member.__name__)


def ready(member):
    bound = functools.partial(member, **REQUIRED.get(member.__name__, {}))
    return bound() if inspect.isclass(member) else bound


@each("activations")
def test_activation(member):
    x = np.concatenate([3 * normal(4, 6), [[-3, -1, 0, 0.5, 1, 6]]])  # The last row sits on kinks.
    (row,) = check(ready(member), x).rows
    if member.__name__ in FLAT:
        assert row.ok and row.autograd == 0
    else:
        assert row.verdict == "ok"
        assert not check(faulty(ready(member), 1.01), x).ok
        assert not check(faulty(ready(member), -1), x).ok


@each("losses")
@pytest.mark.parametrize("activation", ["softmax", "sigmoid", lambda z: z.softmax(-1)])
def test_loss(member, activation):
    loss = ready(member) if inspect.isclass(member) else member
    labels = np.arange(6) % 3
    y = labels if losses.as_loss(loss).target_kind == "sparse" else np.eye(3)[labels]
    report = check(stack(Dense(3, activation)), normal(6, 4), y, loss=loss)
    assert report.ok and all(row.verdict == "ok" for row in report.rows), report


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_layer(case):
    model, data = case.model(), case.data()
    if not model.trainable_weights and all(x.dtype.kind != "f" for x in data):
        with pytest.raises(ValueError, match="nothing to check"):
            check(model, data)
        return
    report = check(model, data)
    assert report.ok, report
    if any("float" in output.dtype for output in tree.flatten(model.outputs)):
        assert all(row.verdict == "ok" or abs(row.autograd or 0) < 1e-9 for row in report.rows), report
