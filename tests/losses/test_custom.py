import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kerasish import losses
from kerasish.core import tags
from tests.losses.cases import activated


def squared(y_true, y_pred):
    assert y_true.dtype == y_pred.dtype
    return (y_true - y_pred).square().mean(-1)


class Scaled(losses.Loss):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, y_true, y_pred):
        return self.factor * squared(y_true, y_pred)


@pytest.mark.parametrize("identifier", [squared, Scaled(1.0), nn.MSELoss(), F.mse_loss])
def test_custom_losses_are_aligned_weighted_masked_and_copied(identifier):
    loss, builtin = losses.as_loss(identifier), losses.MeanSquaredError()
    assert loss.is_custom
    y_true, y_pred, weight = torch.arange(4), torch.rand(4, 1), torch.rand(4)
    for twin in (loss, losses.get(losses.serialize(loss)), pickle.loads(pickle.dumps(loss))):
        assert_close(twin.measure(y_true, y_pred)[0], builtin(y_true, y_pred))
        assert_close(twin.measure(y_true, y_pred, weight)[0], builtin(y_true, y_pred, weight))
    y_true, y_pred = torch.tensor([[1, math.nan]]), torch.tensor([[[3.0], [5.0]]], requires_grad=True)
    value, count = loss.measure(y_true, tags.with_mask(y_pred, y_true.isfinite()))
    assert (value, count) == (4, 1)
    assert torch.autograd.grad(value, y_pred)[0].tolist() == [[[4], [0]]]


def test_a_function_is_found_again_by_name():
    config = dict(losses.serialize(losses.as_loss(squared)))
    config["config"] = {**config["config"], "fn": dict(config["config"]["fn"])}
    assert losses.deserialize(config, {"squared": squared}).fn is squared


def test_a_custom_loss_may_have_its_own_targets_and_its_own_padding():
    def own(y_true, y_pred):
        return (y_pred[..., 0] * (y_true != -1)).sum()

    y_true = torch.tensor([[1, -1]])
    assert losses.as_loss(own).measure(y_true, tags.with_mask(torch.ones(1, 2, 3), y_true > 0))[0] == 1


def test_weights_cannot_apply_to_one_number():
    with pytest.raises(ValueError, match="one value for each row"):
        losses.as_loss(lambda a, b: (a - b).mean())(torch.ones(3, 1), torch.ones(3, 1), torch.ones(3))


def test_logits_reach_a_builtin_inside_a_custom_loss():
    class Doubled(losses.BinaryCrossentropy):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    class Shifted(losses.BinaryCrossentropy):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return super().__call__(y_true, y_pred, sample_weight) + 40

    for identifier in (Doubled(), Shifted(), lambda a, b: 2 * losses.binary_crossentropy(a, b)):
        y_pred = activated(torch.tensor([[40.0]]), "sigmoid")
        assert losses.as_loss(identifier).measure(torch.tensor([0]), y_pred)[0] == 80


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 3.0, 4.0])])
def test_torch_cross_entropy(weight):
    module = nn.CrossEntropyLoss(weight, ignore_index=2, label_smoothing=0.1)
    loss, scores, labels = losses.as_loss(module), torch.randn(3, 5, 4), torch.randint(4, (3, 5))
    expected, mask = module(scores.mT, labels), torch.rand(3, 5) > 0.3
    assert_close(loss.measure(labels.float(), scores)[0], expected)
    assert_close(loss.measure(labels.byte(), scores.mT)[0], expected)
    assert_close(loss.measure(labels, tags.with_mask(scores, mask))[0], module(scores[mask], labels[mask]))
    assert module.reduction == "mean"


def test_other_torch_losses():
    scores, soft = torch.randn(3, 4), torch.rand(3, 4).softmax(-1)
    for module in (nn.CrossEntropyLoss(), nn.KLDivLoss(reduction="batchmean"), nn.L1Loss(reduction="sum")):
        for weight in (None, torch.ones(3)):
            assert_close(losses.as_loss(module)(soft, scores, weight), module(scores, soft))
