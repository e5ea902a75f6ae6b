import inspect
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import losses
from kerasish.core import registry, tags, torch_private
from kerasish.losses.builtin import CLASS_OF_FUNCTION
from tests.losses.cases import CASES, activated, draw, each_case


def close(ours, theirs):
    torch.testing.assert_close(ours, torch.as_tensor(theirs, dtype=ours.dtype), rtol=2e-5, atol=2e-6)


def test_the_cases_cover_every_loss():
    assert {kind.__name__ for kind in CLASS_OF_FUNCTION.values()} == {
        "HalfSquaredError",
        *(c[0] for c in CASES),
    }


@each_case
@pytest.mark.parametrize("shape", [(6, 4), (3, 5, 4)])
def test_values_and_gradients_are_those_of_keras(keras, name, form, settings, shape):
    y_true, y_pred = draw(form, shape, settings.get("from_logits"))
    y_pred.requires_grad_()
    for reduction in ("sum_over_batch_size", "sum", "mean_with_sample_weight", None):
        for weight in (None, torch.rand(shape[:-1])):
            ours, theirs = (
                getattr(module, name)(reduction=reduction, **settings)(y_true, y_pred, weight)
                for module in (losses, keras.losses)
            )
            close(ours, theirs)
            close(*(torch.autograd.grad(value.sum(), y_pred)[0] for value in (ours, theirs)))


@each_case
def test_functions_and_configs_are_those_of_keras(keras, name, form, settings):
    y_true, y_pred = draw(form, from_logits=settings.get("from_logits"))
    function = next(function for function, kind in CLASS_OF_FUNCTION.items() if kind.__name__ == name)
    their_function = getattr(keras.losses, function.__name__)
    assert list(inspect.signature(function).parameters) == list(inspect.signature(their_function).parameters)
    close(function(y_true.tolist(), y_pred.numpy(), **settings), their_function(y_true, y_pred, **settings))
    ours, theirs = getattr(losses, name)(**settings), getattr(keras.losses, name)(**settings)
    assert losses.get(keras.losses.serialize(theirs)).get_config() == ours.get_config()
    twin = keras.losses.deserialize(json.loads(json.dumps(losses.serialize(ours))))
    assert twin.get_config() == theirs.get_config()


@each_case
def test_padding_adds_nothing_whatever_it_holds(name, form, settings):
    loss = getattr(losses, name)(**settings)
    y_true, y_pred = draw(form, (4, 5, 4), settings.get("from_logits"))
    mask = torch.rand(4, 5) > 0.4
    y_true, y_pred = y_true.double(), y_pred.double()
    y_true[~mask], y_pred[~mask] = math.nan, 0
    y_pred.requires_grad_()
    padded = loss(y_true, tags.with_mask(y_pred, mask))
    real = loss(y_true[mask], y_pred[mask])
    assert padded.dtype == torch.float64
    close(padded, real)
    close(*(torch.autograd.grad(value, y_pred)[0] for value in (padded, real)))
    assert loss(y_true, tags.with_mask(y_pred, mask & False)) == 0


@given(st.integers(1, 8), st.sampled_from(["mean", "mean_with_sample_weight"]), st.booleans(), st.booleans())
def test_counts_make_the_mean_independent_of_the_batch_size(size, reduction, masked, weighted):
    torch.manual_seed(size)
    y_true, y_pred = draw("sparse", (9, 5, 4))
    mask, weight = torch.rand(9, 5) > (0.5 if masked else -1), torch.rand(9) if weighted else torch.ones(9)
    loss, total, divisor = losses.SparseCategoricalCrossentropy(reduction=reduction), 0, 0
    for rows in torch.arange(9).split(size):
        outputs = tags.with_mask(y_pred[rows], mask[rows] if masked else None)
        value, count = loss.measure(y_true[rows], outputs, weight[rows] if weighted else None)
        count = len(rows) if count is None else count
        total, divisor = total + value * count, divisor + count
    weights = mask * weight[:, None]
    terms = -y_pred.gather(-1, y_true[..., None])[..., 0].log() * weights
    close(total / divisor, terms.sum() / (mask if reduction == "mean" else weights).sum())


def test_half_squared_error_has_the_error_as_its_derivative():
    y_pred = torch.tensor([[1.0, 2.0], [0.0, 4.0]], requires_grad=True)
    close(losses.half_squared_error([[0, 0], [0, 1]], y_pred), [2.5, 4.5])
    losses.HalfSquaredError()([[0, 0], [0, 1]], y_pred).backward()
    close(y_pred.grad * 2, [[1, 2], [0, 3]])
    close(losses.HalfSquaredError()([0, 0], [1.0, 3.0]), 2.5)


def test_overlap_of_the_whole_batch(keras):
    y_true, y_pred = draw("binary", (3, 4, 4, 1))
    close(losses.dice(y_true[..., 0], y_pred), keras.losses.dice(y_true, y_pred))
    close(
        losses.Tversky(axis=(1, 2, 3))(y_true, y_pred), keras.losses.Tversky(axis=(1, 2, 3))(y_true, y_pred)
    )


def test_the_logits_of_a_softmax_serve_only_its_own_axis():
    y_true, y_pred = torch.rand(3, 4, 5), activated(torch.randn(3, 4, 5), "softmax")
    loss = losses.CategoricalCrossentropy(axis=1)
    close(loss(y_true, y_pred), loss(y_true, y_pred.clone()))


def test_classes_on_another_axis():
    scores, labels = torch.randn(3, 4, 5), torch.randint(4, (3, 5))
    expected = torch.nn.functional.cross_entropy(scores, labels)
    close(losses.SparseCategoricalCrossentropy(True, axis=1)(labels[:, None], scores), expected)
    close(losses.CategoricalCrossentropy(axis=1)(torch.eye(4)[labels].mT, scores.softmax(1)), expected)


@pytest.mark.parametrize(
    ("name", "y_true", "activation"),
    [
        ("sparse_categorical_crossentropy", [0], "softmax"),
        ("categorical_crossentropy", [[1, 0]], "softmax"),
        ("kld", [[1, 0]], "softmax"),
        ("bce", [[1, 0]], "sigmoid"),
    ],
)
def test_a_confident_mistake_keeps_its_gradient(name, y_true, activation):
    scores = torch.tensor([[-40.0, 40.0]], requires_grad=True)
    value, _ = losses.as_loss(name).measure(torch.tensor(y_true), activated(scores, activation))
    share = 0.5 if activation == "sigmoid" else 1
    close(value, 80 * share)
    close(torch.autograd.grad(value, scores)[0], [[-share, share]])


def test_plain_probabilities_are_clipped_as_in_keras(keras):
    y_true, y_pred = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]])
    for name in ("binary_crossentropy", "categorical_crossentropy", "kl_divergence"):
        close(losses.get(name)(y_true, y_pred), keras.losses.get(name)(y_true, y_pred))


def test_a_class_ruled_out_by_an_infinite_logit_adds_nothing():
    close(losses.CategoricalCrossentropy(True)([[1, 0, 0]], [[0, 0, -math.inf]]), math.log(2))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float64])
def test_targets_of_any_type_and_a_trailing_axis(dtype):
    y_true, y_pred = torch.tensor([1, 0, 1]), torch.rand(3, 1)
    for name, outputs in [
        ("bce", y_pred),
        ("hinge", y_pred),
        ("sparse_categorical_crossentropy", torch.rand(3, 2)),
    ]:
        loss = losses.as_loss(name)
        loss.check_targets(y_true.to(dtype), outputs.shape)
        close(loss.measure(y_true.to(dtype), outputs)[0], loss(y_true[:, None].float(), outputs))


def test_weights_follow_rows_when_rows_and_steps_are_equally_many():
    y_pred, weight = torch.rand(3, 3, 1), torch.tensor([1.0, 0.0, 0.0])
    for weights in (weight, weight[:, None], weight[:, None].expand(3, 3)):
        close(losses.MeanAbsoluteError("sum")(torch.zeros(3, 3), y_pred, weights), y_pred[0].sum())
    close(losses.MeanAbsoluteError()(np.zeros(3), [3.0, 5.0, 7.0], weight), 1)
    with pytest.raises(ValueError, match=r"sample weights of shape \(3,\)"):
        losses.MeanAbsoluteError()(torch.zeros(2, 3, 1), torch.zeros(2, 3, 1), weight)


def test_a_mask_on_every_output():
    y_pred = tags.with_mask(
        torch.tensor([[1.0, 9.0], [2.0, 3.0]]), torch.tensor([[True, False], [True, True]])
    )
    value, count = losses.MeanAbsoluteError().measure(torch.zeros(2, 2), y_pred)
    assert (value, count) == (2, 3)


class Operations(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op.__name__.partition(".")[0])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "form", "activation", "expected"),
    [
        ("sparse_categorical_crossentropy", "sparse", "softmax", ["_log_softmax", "nll_loss_forward"]),
        ("bce", "binary", "sigmoid", ["binary_cross_entropy_with_logits"]),
        ("mse", "real", "sigmoid", ["mse_loss"]),
    ],
)
def test_the_common_cases_take_the_fewest_operations(name, form, activation, expected):
    y_true, scores = draw(form, from_logits=True)
    y_pred = activated(scores, activation)
    with Operations() as seen:
        losses.as_loss(name).measure(y_true, y_pred)
    assert seen.names == expected


@each_case
def test_a_recording_reads_no_values(name, form, settings):
    y_true, y_pred = draw(form, (3, 5, 4), settings.get("from_logits"))
    y_pred, weight = tags.with_mask(y_pred, torch.rand(3, 5) > 0.5), torch.rand(3)
    with Operations() as seen:
        getattr(losses, name)(**settings)(y_true, y_pred, weight)
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero"} & set(seen.names)


def test_names():
    assert losses.get("MSE") is losses.mean_squared_error
    assert losses.get(None) is None
    assert type(losses.as_loss("huber")) is losses.Huber
    assert not any(losses.as_loss(function).is_custom for function in CLASS_OF_FUNCTION)
    assert all(function in registry.members("losses") for function in CLASS_OF_FUNCTION)
    with pytest.raises(ValueError, match="Did you mean 'binary_crossentropy'"):
        losses.get("binary_crosentropy")
