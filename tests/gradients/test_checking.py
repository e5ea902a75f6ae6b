import random

import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Layer, Model, Sequential, gradients, layers, ops
from kerasish.layers import Activation, Dense, Dropout
from tests.gradients.helpers import Tamper, check, faulty, images, normal, source_model, stack


def verdicts(report):
    return {row.name: row.verdict for row in report.rows}


def test_source_model_prints_three_agreeing_columns():
    report = gradients.check_gradients(source_model(), *images())
    assert report.ok and report.layer_at_fault is None and len(report.rows) == 5
    for row in report.rows:
        assert row.verdict == "ok"
        assert row.differences == pytest.approx(row.autograd, rel=1e-6)
        assert row.by_hand == pytest.approx(row.autograd, rel=1e-12)
    assert all(word in str(report) for word in ("hidden/kernel", "Autograd", "Differences", "By hand"))


def test_the_work_does_not_grow_with_the_data():
    rows = []
    model = source_model(lambda z: rows.append(len(z)) or z.sigmoid())
    check(model, *images(2000))
    assert max(rows) == 32 and len(rows) < 300


@pytest.mark.parametrize("factor", [1.01, -1, 0])
def test_points_at_a_weightless_layer(factor):
    report = check(source_model(faulty(torch.sigmoid, factor)), *images())
    assert not report.ok and not report and list(report.faults) == ["squash"]
    assert [row.verdict for row in report.rows] == ["wrong"] * 3 + ["ok"] * 2
    assert "At fault: layer 'squash'" in str(report)


@pytest.mark.parametrize("index", [(0, 0), (300, 7), (406, 31), (783, 31)])
@pytest.mark.parametrize("change", [lambda g: g * 1.01, lambda g: -g, lambda g: g + 1e-5])
def test_finds_one_wrong_element_among_25088(index, change):
    def spoil(gradient):
        gradient[index] = change(gradient[index])
        return gradient

    class Spoilt(Dense):
        def call(self, inputs):
            return inputs @ Tamper.apply(self.kernel, spoil) + self.bias

    report = check(source_model(first=Spoilt), *images())
    assert report.layer_at_fault == "hidden"
    assert index in (report.faults["hidden"].index, report.rows[1].index)


def test_finds_a_fault_where_the_gradient_has_vanished():
    first = Dense(4, faulty(torch.tanh, 1.01), name="first")
    model = stack(first, Activation(lambda a: a * 1e-18), Dense(1), loss="mse")
    report = check(model, normal(8, 4), normal(8))
    assert list(report.faults) == ["first"]


def test_blames_the_innermost_layer_and_the_loss():
    inner = Sequential([Dense(3), Activation(faulty(torch.relu, 1.01), name="bad")], name="inner")
    assert list(check(stack(inner, Dense(1)), normal(8, 4)).faults) == ["inner/bad"]
    wrong = faulty(lambda y_pred, y_true: (y_pred - y_true).square(), 1.01)
    model = stack(Dense(1), loss=lambda y_true, y_pred: wrong(y_pred, y_true))
    assert list(check(model, normal(8, 4), normal(8)).faults) == ["the loss"]


def test_a_cut_in_the_models_own_code():
    class Cut(Model):
        def __init__(self):
            super().__init__()
            self.dense = Dense(2)

        def call(self, x):
            return self.dense(x.detach())

    model = Cut()
    report = check(model, normal(8, 4))
    assert verdicts(report)["x"] == "wrong" and not report.faults and "outside any layer" in str(report)
    assert not model.built


def test_a_nan_gradient_is_a_fault():
    root = Activation(lambda z: torch.where(z > 0, z.sqrt(), 0), name="root")
    report = check(stack(Dense(3), root), normal(8, 4))
    assert report.layer_at_fault == "root" and verdicts(report)["x"] == "not finite"


def conv_net(activation="relu"):
    return stack(
        layers.Conv2D(3, 3, activation=activation, name="conv"),
        layers.MaxPooling2D(),
        layers.Conv2D(2, 3, name="before"),
        layers.BatchNormalization(),
        Activation("relu"),
        layers.Flatten(),
        Dropout(0.3),
        Dropout(0.2, seed=1),
        Dense(10, "softmax"),
        shape=(14, 14, 1),
        loss="sparse_categorical_crossentropy",
    )


def small_images():
    x, y = images(4)
    return x.reshape(4, 28, 28)[:, :14, :14], y


@pytest.mark.parametrize("seed", range(3))
def test_kinks_ties_dropout_and_zero_gradients_raise_no_alarm(seed):
    torch.manual_seed(seed)
    found = verdicts(check(conv_net(), *small_images(), seed=seed))
    assert found.pop("before/bias") == "too small to measure"
    assert set(found.values()) == {"ok"}


def test_kinks_do_not_hide_a_fault():
    report = check(conv_net(faulty(torch.relu, 1.01)), *small_images())
    assert list(report.faults) == ["conv"] and verdicts(report)["conv/bias"] == "wrong"


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(["relu", "sigmoid", "tanh", "hard_sigmoid", "selu", "softplus", "hard_shrink"], 3)
    model = stack(*(Dense(5, str(name)) for name in names), loss=str(rng.choice(["mse", "mae", "huber"])))
    x = normal(6, 4, seed=seed).round() * 10.0 ** rng.integers(-6, 4)
    report = check(model, x, normal(6, 5), seed=seed)
    assert report.ok, report


def test_float32_inside_a_layer_raises_no_alarm():
    model = stack(Dense(3), Activation(lambda z: z.float().sin().to(z.dtype)), Dense(1), loss="mse")
    assert all(check(model, normal(8, 4), normal(8), seed=seed).ok for seed in range(3))


def test_leaves_the_model_and_the_generators_alone():
    model, (x, y) = conv_net(), small_images()
    model.fit(x, y, verbose=0)

    def state():
        streams = torch.get_rng_state().numpy(), model.layers[7].seed_generator.get_state()["cpu"].numpy()
        generators = *streams, np.random.get_state(), random.getstate()
        return model.get_weights(), x.copy(), model.get_metrics_result(), model.training, *generators

    before = state()
    check(model, x, y)
    np.testing.assert_equal(state(), before)
    assert all(w.dtype is torch.float32 and w.grad is None for w in model.trainable_weights)


@pytest.mark.parametrize("compiled", [False, True])
def test_several_inputs_and_outputs_with_integers_and_a_frozen_layer(compiled):
    ids, values = Input((3,), dtype="int32", name="ids"), Input((4,), name="values")
    words = layers.Flatten()(layers.Embedding(7, 2, name="words")(ids))
    hidden = ops.concatenate([words, Dense(3, trainable=False, name="fixed")(values)], axis=-1)
    model = Model([ids, values], {"kind": Dense(3, "softmax")(hidden), "size": Dense(1)(hidden)})
    if compiled:
        model.compile(
            loss={"kind": "sparse_categorical_crossentropy", "size": "mae"}, loss_weights={"size": 3}
        )
    x = {"values": normal(6, 4), "ids": np.arange(18).reshape(6, 3) % 7}
    found = verdicts(check(model, x, {"size": normal(6), "kind": np.arange(6) % 3}, np.arange(6.0)))
    assert found.pop("fixed/kernel") == found.pop("fixed/bias") == "frozen"
    assert set(found.values()) == {"ok"} and {"x['values']", "words/embeddings"} < found.keys()


def test_streams_frames_and_padding():
    import pandas as pd

    model, x, y = stack(Dense(1), loss="mse"), normal(8, 4), normal(8)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    expected = check(model, x, y).rows
    for data in (
        (pd.DataFrame(x), y),
        (dataset,),
        (torch.utils.data.DataLoader(dataset, 8),),
        (iter([(x, y)]),),
    ):
        assert check(model, *data).rows == expected
    padded = normal(3, 4, 2) * (np.arange(4) < 2)[:, None]
    model = stack(layers.Masking(), Dense(1), shape=(4, 2), loss="mse")
    assert set(verdicts(check(model, padded, normal(3, 4, 1))).values()) == {"ok"}


def test_layers_torch_modules_and_own_losses():
    class Doubling(Layer):
        def call(self, inputs):
            self.add_loss(inputs.exp().sum())
            return inputs.mul_(2)

    class Own(Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return (y_pred - x).pow(4).mean()

    own = Own([Dense(4)])
    own.compile()
    module = nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(3, 1))
    for subject in (Dense(2), module, stack(module), own):
        assert set(verdicts(check(subject, normal(8, 4))).values()) == {"ok"}
    assert check(Doubling(), normal(8, 3)).ok


def test_functions():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient * b, gradient * b

    assert verdicts(check(Product, normal(3), normal(3, seed=1))) == {
        "argument 0": "ok",
        "argument 1": "wrong",
    }
    assert check(torch.sin, 0.5).rows[0].differences == pytest.approx(np.cos(0.5), rel=1e-9)
    assert check(lambda x, ids, power: x[ids] ** power, ([1.0, 2.0], [1, 1, 0], 3)).ok


def test_bad_input():
    counter = iter(range(100))
    for arguments, message in [
        ((lambda x: x * next(counter), [1.0]), "changes from call to call"),
        ((torch.log, [-1.0]), "NaN or infinite"),
        ((torch.abs, [1, 2]), "nothing to check"),
        ((source_model(), images()[0], np.full(32, 10)), "10"),
        ((source_model(), normal(3, 5), np.zeros(3)), "expects shape"),
        (("model", [1.0]), "Expected a model"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            check(*arguments)


@pytest.mark.parametrize("function", [lambda x: x.sum().item(), lambda x: np.sin(x.detach().numpy())])
def test_a_function_that_returns_no_tensor_does_not_pass(function):
    with pytest.raises(ValueError, match="must return a tensor of floats"):
        gradients.check_gradients(function, normal(3))
