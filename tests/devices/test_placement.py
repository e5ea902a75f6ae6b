"""Nothing mixes devices, and nothing in a step comes from the host or goes to it. Meta stands in for CUDA."""

import inspect

import pytest
import torch

import kerasish
from kerasish import losses, metrics, optimizers
from kerasish.core import registry, tags, tree
from kerasish.data import Block
from kerasish.training.runner import StepRunner
from tests.devices.helpers import Literals, OneDevice, default_device
from tests.layers.contract import all_cases, as_tensors
from tests.losses.cases import CASES, draw
from tests.optimizers.cases import OPTIONS, RULES


def assert_stays_on_meta(step):
    """The first call may move constants over. Reading a meta tensor's value raises by itself."""
    with OneDevice():
        step()
    with OneDevice() as mode, Literals() as literals:
        results = step()
    assert mode.uploads == literals.uploads == []
    assert all(leaf.is_meta for leaf in tree.flatten(results) if torch.is_tensor(leaf))


def test_the_mode_notices_what_meta_kernels_accept():
    on_meta = torch.ones(2, 2, device="meta")
    for stray in (
        lambda: on_meta @ torch.ones(2, 2),
        lambda: on_meta * torch.ones(2).to("meta"),
        lambda: on_meta * on_meta.new_tensor([1, 2]),
    ):
        with pytest.raises(AssertionError):
            assert_stays_on_meta(stray)


@pytest.mark.parametrize("how", ["moved", "made there"])
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_layer(case, how, monkeypatch):
    monkeypatch.setattr(
        kerasish.layers.Normalization, "kerasish_has_state", lambda layer: True
    )  # Read only once.
    data = as_tensors(case.data())
    if not all(map(torch.is_tensor, data)):
        pytest.skip("text is looked up on the host")
    if how == "moved":
        model = case.model().to("meta")
    else:
        with default_device("meta"):
            inputs = [kerasish.Input(batch_shape=x.shape, dtype=x.dtype) for x in data]
            model = kerasish.Model(inputs, case.call(case.layer(), *inputs))
    data = [x.to("meta").requires_grad_(x.is_floating_point()) for x in data]

    def step():
        outputs = tree.flatten([model(data, training=mode) for mode in (True, False)])
        total = sum(out.sum() for out in outputs if out.requires_grad)
        sources = [x for x in (*data, *model.weights) if x.requires_grad]
        return outputs, torch.is_tensor(total) and torch.autograd.grad(total, sources, allow_unused=True)

    assert_stays_on_meta(step)


def batch(form, is_padded, from_logits=False):
    y_true, y_pred = (part.to("meta") for part in draw(form, (6, 5, 4), from_logits))
    mask = torch.ones(6, 5, dtype=torch.bool, device="meta") if is_padded else None
    weight = torch.ones(6, device="meta") if is_padded else None
    return y_true, tags.with_mask(y_pred.requires_grad_(), mask), weight


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("name", "form", "settings"), CASES)
def test_loss(name, form, settings, is_padded):
    loss = getattr(losses, name)(**settings)
    y_true, y_pred, weight = batch(form, is_padded, settings.get("from_logits"))
    assert_stays_on_meta(lambda: torch.autograd.grad(loss(y_true, y_pred, weight), y_pred))


NEEDED = {
    "num_classes": 4,
    "target_class_ids": [0, 1],
    "fn": "mean_squared_error",
    **dict.fromkeys(("recall", "precision", "sensitivity", "specificity"), 0.5),
}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("kind", [*filter(inspect.isclass, registry.members("metrics"))])
def test_metric(kind, is_padded):
    required = [name for name, p in inspect.signature(kind).parameters.items() if p.default is p.empty]
    with default_device("meta"):
        metric = kind(**{name: NEEDED[name] for name in required if name != "kwargs"})
    y_true, y_pred, weight = batch("sparse" if "Sparse" in kind.__name__ else "one-hot", is_padded)
    given = (y_pred,) if kind in (metrics.Mean, metrics.Sum) else (y_true, y_pred)

    def step():
        metric.update_state(*given, sample_weight=weight)
        return metric.variables

    assert_stays_on_meta(step)
    with OneDevice():
        assert metric.result().is_meta


@pytest.mark.parametrize(("name", "settings"), RULES + [("Adam", options) for options in OPTIONS])
def test_optimizer(name, settings):
    schedule = optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = getattr(optimizers, name)(schedule, **settings)
    layer = kerasish.layers.Dense(2, kernel_constraint="max_norm")
    layer.build((None, 3))
    optimizer.apply([torch.ones_like(weight) for weight in layer.weights], layer.weights)
    weights = layer.to("meta").weights

    def step():
        for _ in range(3):
            optimizer.apply([torch.ones_like(weight) for weight in weights], weights)
        return [list(optimizer.kerasish_state.slots.get(weight, {}).values()) for weight in weights]

    assert_stays_on_meta(step)


def test_a_whole_step_with_masks_and_two_outputs():
    ids, L = kerasish.Input((5,), dtype="int64"), kerasish.layers
    hidden = L.GRU(3, return_sequences=True, kernel_regularizer="l2")(L.Embedding(9, 4, mask_zero=True)(ids))
    model = kerasish.Model(ids, [L.Dense(3, "softmax")(hidden), L.Dense(1)(L.GlobalMaxPooling1D()(hidden))])
    with default_device("meta"):
        loss, scores = ["sparse_categorical_crossentropy", "mse"], [["accuracy"], ["mae"]]
        model.to("meta").compile("adam", loss, metrics=scores)
        labels = torch.ones(4, 5, dtype=torch.int64, device="meta")
        block = Block(labels, [labels, torch.ones(4, 1, device="meta")], None, 1)
        model.kerasish_trainer.step.matched_objective(outputs := model(labels))
        on_host = tree.map_structure(lambda t: torch.ones_like(t, device="cpu") // 2, (block.y, outputs))
        # The checks before the first step do read values.
        model.kerasish_trainer.step.metrics.match(*on_host)
        assert_stays_on_meta(lambda: StepRunner(model.kerasish_trainer, block).train(block))
