"""Replayed training gives eager training's weights: to the bit on torch's kernels, else up to rounding."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerasish
from kerasish import callbacks, layers, optimizers
from kerasish.data import Block
from kerasish.training.objective import block_of
from kerasish.training.runner import StepRunner
from tests.layers.contract import assert_close
from tests.training.helpers import count_eager_steps

X = np.random.default_rng(0).normal(size=(70, 6)).astype("float32")
Y = np.random.default_rng(1).integers(0, 3, 70)
KERNELS = [(False, 0), ("auto", 1e-5)]


def classifier(**compile_options):
    kerasish.utils.set_random_seed(0)
    model = kerasish.Sequential(
        [
            kerasish.Input((6,)),
            layers.Dense(8, "tanh", kernel_regularizer="l2"),
            layers.Dropout(0.25),
            layers.Dense(3, "softmax"),
        ]
    )
    options = {
        "optimizer": optimizers.Adam(0.01),
        "loss": "sparse_categorical_crossentropy",
        "metrics": ["accuracy"],
    }
    model.compile(**options | compile_options)
    return model


def replace_kernel(model):
    model.layers[0].kernel = kerasish.Variable(torch.full((6, 8), 0.1))


def replace_memory(model):
    model.layers[0].kernel.data = torch.full((6, 8), 0.1)


CHANGES = {
    "nothing": lambda model: None,
    "learning rate": lambda model: setattr(model.optimizer, "learning_rate", 0.1),
    "trainable": lambda model: setattr(model.layers[0], "trainable", False),
    "requires_grad": lambda model: model.layers[2].bias.requires_grad_(False),
    "set_weights": lambda model: model.set_weights([w * 0.5 for w in model.get_weights()]),
    "replaced weight": replace_kernel,
    "replaced memory": replace_memory,
    "dropout rate": lambda model: setattr(model.layers[1], "rate", 0.6),
    "activation": lambda model: setattr(model.layers[0], "activation", kerasish.activations.relu),
    "penalty": lambda model: setattr(model.layers[0].kernel_regularizer, "l2", 0.3),
    "constraint": lambda model: setattr(model.layers[0].kernel, "constraint", kerasish.constraints.NonNeg()),
    "dtype": lambda model: model.double(),
    "optimizer": lambda model: setattr(model, "optimizer", optimizers.SGD(0.2)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["epoch", "batch"])
@pytest.mark.parametrize(("jit_compile", "tolerance"), KERNELS)
def test_a_change_in_mid_run_takes_effect(change, when, jit_compile, tolerance):
    def run(run_eagerly, action):
        model = classifier(run_eagerly=run_eagerly, jit_compile=jit_compile)
        hook = {f"on_{when}_end": lambda index, logs: index == 1 and action(model)}
        with count_eager_steps() as eager_steps:
            history = model.fit(X, Y, 16, epochs=3, verbose=0, callbacks=[callbacks.LambdaCallback(**hook)])
        return model.get_weights(), history.history, len(eager_steps)

    weights, history, eager_steps = run(False, CHANGES[change])
    expected_weights, expected_history, _ = run(True, CHANGES[change])
    assert eager_steps == 0
    assert_close(weights, expected_weights, tolerance)
    assert_close(history, expected_history, 1e-6)
    if change not in ("nothing", "dtype"):
        assert not np.allclose(weights[-1], run(False, CHANGES["nothing"])[0][-1], atol=1e-6)


@given(
    widths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    activation=st.sampled_from(["relu", "gelu", "sigmoid", "selu", "softplus", "silu", None]),
    optimizer=st.sampled_from(["sgd", "adam", "rmsprop", "nadam", "adagrad"]),
    loss=st.sampled_from(["mse", "mae", "huber", "binary_crossentropy", "categorical_crossentropy"]),
    batch_size=st.integers(5, 80),
    rate=st.sampled_from([0, 0.3]),
    is_weighted=st.booleans(),
)
def test_random_models(widths, activation, optimizer, loss, batch_size, rate, is_weighted):
    def run(run_eagerly, jit_compile=False, optimizer=optimizer):
        kerasish.utils.set_random_seed(1)
        features = inputs = kerasish.Input((6,))
        for width in widths:
            hidden = layers.Dropout(rate)(layers.Dense(width, activation)(features))
            features = hidden + features if width == features.shape[-1] else hidden
        last = {"binary_crossentropy": "sigmoid", "categorical_crossentropy": "softmax"}.get(loss)
        model = kerasish.Model(inputs, layers.Dense(3, last)(features))
        model.compile(
            optimizer,
            loss,
            metrics=["mae"],
            weighted_metrics=["mse"],
            run_eagerly=run_eagerly,
            jit_compile=jit_compile,
        )
        weights = np.linspace(0, 2, len(X)) if is_weighted else None
        with count_eager_steps() as eager_steps:
            history = model.fit(X, np.eye(3)[Y], batch_size, epochs=2, verbose=0, sample_weight=weights)
        assert bool(eager_steps) == run_eagerly
        return model.get_weights(), history.history

    (weights, history), (expected_weights, expected_history) = run(False), run(True)
    assert_close(weights, expected_weights, 0)
    assert_close(history, expected_history, 1e-6)
    assert_close(run(False, "auto", "sgd"), run(True, False, "sgd"))


def trained_while(change, make, y, **options):
    """The weights after two epochs, with `change(model)` between them."""
    kerasish.utils.set_random_seed(0)
    model, loss = make()
    model.compile("sgd", loss, **options)
    hook = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: change(model))
    with count_eager_steps() as eager_steps:
        model.fit(X, y, 35, epochs=2, verbose=0, callbacks=[hook])
    assert bool(eager_steps) == bool(options)
    return model.get_weights()


def assert_seen(change, make, y):
    weights = trained_while(change, make, y)
    assert_close(weights, trained_while(change, make, y, run_eagerly=True))
    assert not np.allclose(weights[0], trained_while(lambda model: None, make, y)[0], atol=1e-4)


@pytest.mark.parametrize(("kind", "classes"), [(np.array, 3), (list, 1001)])
def test_a_setting_that_is_edited_in_place(kind, classes):
    def make():
        loss = kerasish.losses.CategoricalFocalCrossentropy([1.0] * classes)
        loss.alpha = kind(loss.alpha)
        return kerasish.Sequential([layers.Dense(classes, "softmax")]), loss

    def change(model):
        model.loss.alpha[1] = 9.0

    assert_seen(change, make, np.eye(classes)[Y])


def test_a_new_epsilon(monkeypatch):
    def make():
        monkeypatch.setattr(kerasish.config, "_epsilon", 1e-7)
        return kerasish.Sequential([layers.Dense(1)]), "mape"

    assert_seen(lambda model: kerasish.config.set_epsilon(5), make, Y + 1.0)


def test_the_mode_of_a_module_outside_the_model():
    outside = torch.nn.Dropout(1.0)

    def make():
        outside.eval()
        return kerasish.Sequential([layers.Dense(1)]), lambda y_true, y_pred: (y_true - outside(y_pred)) ** 2

    assert_seen(lambda model: outside.train(), make, Y[:, None] + 1.0)


class Counting(layers.Layer):
    calls = 0

    def call(self, inputs):
        self.calls += self.training
        return inputs


def test_user_code_runs_at_every_step():
    counter = Counting()
    model = kerasish.Sequential([layers.Dense(3), counter])
    model.compile("sgd", "mse")
    model.fit(X, X[:, :3], 10, verbose=0)
    assert counter.calls == 7


@pytest.mark.parametrize("kind", ["forward", "gradient", "loss", "activation", "regularizer"])
def test_hooks_and_functions_run_at_every_step(kind):
    calls = []

    def noting(function):
        return lambda *args: (calls.append(torch.is_grad_enabled() or kind == "gradient"), function(*args))[1]

    dense = layers.Dense(
        3,
        noting(torch.tanh) if kind == "activation" else None,
        kernel_regularizer=noting(torch.sum) if kind == "regularizer" else None,
    )
    model = kerasish.Sequential([kerasish.Input((6,)), dense])
    model.compile("sgd", noting(kerasish.losses.mean_squared_error) if kind == "loss" else "mse")
    if kind == "forward":
        dense.register_forward_hook(noting(lambda *args: None))
    if kind == "gradient":
        dense.bias.register_hook(noting(lambda gradient: gradient))
    model.fit(X, X[:, :3], 10, verbose=0)
    assert sum(calls) == 7


def test_ever_changing_shapes_are_not_recorded_for_ever(monkeypatch):
    model, recordings, record = classifier(), [], kerasish.compiler.record
    monkeypatch.setattr(kerasish.compiler, "record", lambda *args: recordings.append(1) or record(*args))
    model.fit([(X[:rows], Y[:rows]) for rows in range(1, 60)], epochs=3, verbose=0)
    assert len(recordings) == 2


def test_a_block_that_is_too_long_for_one_run_gives_each_steps_loss(monkeypatch):
    def losses(**options):
        model, block = classifier(**options), Block(torch.tensor(X[:60]), torch.tensor(Y[:60]), None, 3)
        model.test_on_batch(X, Y)
        return StepRunner(model.kerasish_trainer, block_of(block, 0)).train(block)

    monkeypatch.setattr(kerasish.compiler.program, "MOST_STEPS", 2)
    with count_eager_steps() as eager_steps:
        replayed = losses()
    assert not eager_steps
    assert_close(replayed, losses(run_eagerly=True))


def test_a_copy_does_not_train_the_original():
    model = classifier()
    model.fit(X, Y, verbose=0)
    before, twin = model.get_weights(), copy.deepcopy(model)
    twin.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), before, 0)
    assert not np.allclose(twin.get_weights()[0], before[0])


def test_process_wide_settings_are_put_back():
    torch.set_num_threads(2)
    try:
        classifier().fit(X, Y, verbose=0)
        assert (torch.get_num_threads(), torch.is_grad_enabled()) == (2, True)
    finally:
        torch.set_num_threads(1)
