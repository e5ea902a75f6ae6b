import math

import pytest
import torch

from kerasish import losses
from tests.losses.cases import activated

SPARSE = "sparse_categorical_crossentropy"


@pytest.mark.parametrize(
    ("name", "y_true", "shape", "message"),
    [
        (SPARSE, [0, 3], (None, 3), "from 0 to 2.*row 101 holds 3"),
        (SPARSE, [-100, 1], (None, 3), "row 100 holds -100"),
        (SPARSE, [[0], [1.5]], (32, 3), "row 101 holds 1.5"),
        (SPARSE, [0, math.nan], (None, 3), "holds nan"),
        (SPARSE, [[0, 1, 0]], (None, 3), "one-hot"),
        (SPARSE, [0, 0], (None, 1), "one class"),
        ("categorical_crossentropy", [0, 1, 2], (None, 3), SPARSE),
        ("categorical_crossentropy", [0, 1], (None, 1), "one class"),
        ("bce", [1, 2], (None, 1), "row 101 holds 2"),
        ("bce", [-1, 1], (None,), "holds -1"),
        ("bce", [0, 1], (None, 2), "one unit"),
        ("hinge", [0, 2], (None, 1), "categorical_hinge"),
        ("mse", [0, 1, 2], (None, 3), r"\(3, 3\), but got \(3,\)"),
        ("poisson", [-1], (None, 1), "counts"),
        ("dice", [[255, 0]], (None, 2), "255"),
        ("kld", [[3, 1]], (None, 2), "probabilities"),
        (torch.nn.CrossEntropyLoss(), [0, 3], (None, 3), "holds 3"),
    ],
)
def test_wrong_targets_are_refused(name, y_true, shape, message):
    with pytest.raises(ValueError, match=message):
        losses.as_loss(name).check_targets(torch.tensor(y_true), shape, first_row=100)


@pytest.mark.parametrize(
    ("name", "y_true", "shape", "mask"),
    [
        (losses.SparseCategoricalCrossentropy(ignore_class=-1), [-1, 2.0], (None, 3), None),
        (SPARSE, [[1, -7]], (None, None, 3), [[True, False]]),
        ("categorical_crossentropy", [[0.2, 0.8], [0, 0], [-3, 0]], (None, 2), None),
        ("bce", [0.1, 1.04], (None, 1), None),
        (lambda y_true, y_pred: y_pred, [[7, 8, 9]], (None, 2), None),
        (torch.nn.CrossEntropyLoss(), [-100, 1], (None, 2), None),
    ],
)
def test_legitimate_targets_pass(name, y_true, shape, mask):
    assert (
        losses.as_loss(name).check_targets(torch.tensor(y_true), shape, mask and torch.tensor(mask)) is None
    )


@pytest.mark.parametrize(
    ("loss", "make", "message"),
    [
        ("mse", lambda x: activated(x[:, :1], "softmax"), "softmax over one unit"),
        (lambda a, b: b, lambda x: x[:, :1].softmax(-1), "softmax over one unit"),
        (losses.SparseCategoricalCrossentropy(True), lambda x: activated(x, "softmax"), "softmax already"),
        (losses.CategoricalCrossentropy(True), lambda x: x.detach().softmax(-1), "softmax already"),
        (losses.BinaryCrossentropy(True), torch.sigmoid, "sigmoid already"),
        (torch.nn.CrossEntropyLoss(), lambda x: activated(x, "softmax"), "softmax already"),
        (SPARSE, lambda x: x, "'softmax' activation, or pass `from_logits=True`"),
        ("bce", lambda x: x * 1e-4, "'sigmoid' activation"),
        ("poisson", lambda x: x, "softplus"),
    ],
)
def test_wrong_outputs_are_refused(loss, make, message):
    with pytest.raises(ValueError, match=message):
        losses.as_loss(loss).check_outputs(make(torch.randn(8, 3, requires_grad=True)))


@pytest.mark.parametrize(
    ("loss", "make"),
    [
        (SPARSE, lambda x: (x.softmax(-1) + (2 * x).softmax(-1)) / 2),
        ("categorical_crossentropy", lambda x: activated(x, "sigmoid")),
        ("bce", lambda x: activated(x[:, :1] + 100, "sigmoid")),
        ("bce", lambda x: 1 - x.softmax(-1).cumsum(-1)),
        (losses.CategoricalCrossentropy(True), lambda x: x.log_softmax(-1)),
        (losses.CategoricalCrossentropy(True), lambda x: x * 0 + 1 / 3),
        ("hinge", torch.tanh),
    ],
)
def test_legitimate_outputs_pass(loss, make):
    assert losses.as_loss(loss).check_outputs(make(torch.randn(64, 3, requires_grad=True))) is None


def test_direct_calls_check_where_they_can():
    with pytest.raises(ValueError, match="holds 2"):
        losses.sparse_categorical_crossentropy([2], [[0.5, 0.5]])
    with pytest.raises(ValueError, match="expects probabilities"):
        losses.BinaryCrossentropy()([1], [3.0])
    y_true, y_pred = torch.ones(2, 3, 1), torch.rand(2, 3, 1)
    mapped = torch.func.vmap(losses.binary_crossentropy)(y_true, y_pred)
    torch.testing.assert_close(mapped, -y_pred[..., 0].log())


@pytest.mark.parametrize(
    "args, kwargs", [((1.0, "sum"), {}), ((), {"reduction": "sum"}), ((1.0,), {"delta": 2.0})]
)
def test_a_function_form_takes_only_the_settings_of_its_formula(args, kwargs):
    with pytest.raises(TypeError):
        losses.huber([[0.0]], [[1.0]], *args, **kwargs)
