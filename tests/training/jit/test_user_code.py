"""User code is replayed where it only computes, and runs as Python wherever that could be told apart."""

import functools
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import callbacks, layers, ops
from tests.layers.contract import assert_close
from tests.training.helpers import count_eager_steps

X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
SETTINGS, LOG, SCALE = {"gain": 1.0}, [], 1.0


class Holder:
    gain = 1.0


class Probe(layers.Layer):
    """Runs `function(self, inputs)`, and has things of many kinds within its reach."""

    class_gain = 1.0

    def __init__(self, function):
        super().__init__()
        self.function, self.gain, self.gains, self.seen, self.holder = function, 1.0, [1.0], [], Holder()
        self.rng, self.array, self.tensor = np.random.default_rng(0), np.ones(4, "float32"), torch.ones(4)
        self.parts, self.mean = [layers.Dense(4), nn.Linear(4, 4)], kerasish.metrics.Mean(name="seen")
        self.parts[0].build((None, 4))
        self.config, self.func = types.SimpleNamespace(gain=1.0), torch.tanh

    @property
    def doubled(self):
        return 2 * self.gain

    def count(self):
        self.gain += 0.01 * self.training
        return self.gain

    def call(self, inputs):
        return self.function(self, inputs)


def through_parts(self, x):
    outputs = []
    for part in self.parts:
        outputs.append(part(x))
    return sum(outputs) / math.sqrt(len(outputs))


def grows_a_list(self, x):
    gains = self.gains
    if self.training:
        gains += [0.01]
    return x * sum(gains)


def fills_a_local_list(self, x):
    outputs = []
    for gain in self.gains:
        outputs.append(x * gain)
    return outputs[0]


def catches(self, x):
    try:
        return x * x.mean().item()
    except:  # noqa: E722
        return x


def has_a_gain(x):
    return x * has_a_gain.gain


@torch.no_grad()
def spread(x):
    return x.std()


PURE = {
    "decorated": lambda self, x: x / spread(x),
    "local list": fills_a_local_list,
    "settings object": lambda self, x: x * self.config.gain,
    "function's attribute": lambda self, x: has_a_gain(x),
    "numpy on numbers": lambda self, x: self.func(x) / np.sqrt(np.pi * np.prod(x.shape[1:])),
    "questions": lambda self, x: x.to(next(self.parameters()).dtype) * (1 + hasattr(self, "flag")),
    "attribute": lambda self, x: x * self.gain,
    "class attribute": lambda self, x: x * self.class_gain,
    "property": lambda self, x: x * self.doubled,
    "list": lambda self, x: x * self.gains[0],
    "tensor": lambda self, x: x * self.tensor,
    "global": lambda self, x: x * SCALE,
    "global dict": lambda self, x: x * SETTINGS["gain"],
    "layers in a list": through_parts,
    "ops and torch": lambda self, x: (
        ops.tanh(x) + nn.functional.dropout(x, 0.5, self.training) + torch.randn_like(x)
    ),
    "partial": functools.partial(lambda self, x, power: x**power, power=2),
}
IMPURE = {
    "list grown in place": grows_a_list,
    "handler": catches,
    "disguise": functools.wraps(torch.relu)(lambda self, x: x * random.random()),
    "seeded layer": lambda self, x: layers.Dropout(0.5, seed=1)(x, training=self.training),
    "counter": lambda self, x: x * self.count(),
    "own log": lambda self, x: x * (self.training and (self.seen.append(1) or len(self.seen)) or 1) / 9,
    "global log": lambda self, x: x * (self.training and (LOG.append(1) or len(LOG)) or 1) / 9,
    "numpy's generator": lambda self, x: x * np.random.rand(),
    "own generator": lambda self, x: x * self.rng.random(),
    "python's generator": lambda self, x: x * random.random(),
    "integer seed": lambda self, x: x + kerasish.random.normal((4,), seed=1),
    "branch": lambda self, x: x if x.sum() > 0 else -x,
    "item": lambda self, x: x * x.mean().item(),
    "tolist": lambda self, x: x * x.tolist()[0][0],
    "to numpy": lambda self, x: x * float(ops.convert_to_numpy(x)[0, 0]),
    "unpacked": lambda self, x: x * torch.tensor([x.detach()[0, 0]]),
    "math on a tensor": lambda self, x: x * math.tanh(x.detach().sum()),
    "unknown object": lambda self, x: x * self.holder.gain,
    "array": lambda self, x: x * ops.convert_to_tensor(self.array),
    "metric": lambda self, x: (self.mean.update_state(x), x)[1],
    "print": lambda self, x: print(end="") or x,
    "reseeding": lambda self, x: torch.manual_seed(1) and x * torch.rand(4),
}


def run(function, monkeypatch, **options):
    """Train while a callback changes everything that the layer could read."""

    def change(gain):
        probe.gain = probe.gains[0] = probe.holder.gain = SETTINGS["gain"] = probe.array[:] = gain
        probe.config.gain = has_a_gain.gain = gain
        probe.tensor = torch.full((4,), gain)
        if gain < 1:
            probe.flag = []
        monkeypatch.setattr(Probe, "class_gain", gain)
        monkeypatch.setitem(globals(), "SCALE", gain)

    kerasish.utils.set_random_seed(0)
    LOG.clear()
    probe = Probe(function)
    change(1.0)
    model = kerasish.Sequential([kerasish.Input((4,)), layers.Dense(4), probe, layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    hook = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: change(0.5 - epoch))
    with count_eager_steps() as eager_steps:
        history = model.fit(X, X[:, 0], 8, epochs=3, verbose=0, callbacks=[hook]).history
    return (model.get_weights(), history), len(eager_steps)


@pytest.mark.parametrize("name", PURE | IMPURE)
def test_the_result_is_that_of_eager_steps(name, monkeypatch):
    function = (PURE | IMPURE)[name]
    result, eager_steps = run(function, monkeypatch)
    assert_close(result, run(function, monkeypatch, run_eagerly=True)[0])
    assert eager_steps == (0 if name in PURE else 18)


class NoisyConvolution(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight * random.random(), bias)


class Applies(layers.Layer):
    def call(self, inputs, function):
        return function(inputs)


class BuiltLate(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.Dense(4)

    def call(self, inputs, training=False):
        return self.inner(inputs) + torch.randn_like(inputs) if training else inputs


def gain_of(layer, gain):
    if isinstance(layer, layers.Lambda):
        layer.arguments["gain"] = gain
    else:
        layer.padding = [1, 0] if gain < 1 else [0, 1]


GRAPHS = {
    "lambda's generator": layers.Lambda(lambda x, draw: x * draw(), arguments={"draw": random.random}),
    "lambda's number": layers.Lambda(lambda x, gain: x * gain, arguments={"gain": 1.0}),
    "a list as a setting": nn.ZeroPad1d(1),
    "a method that the base class calls": lambda x: NoisyConvolution(1, 1, 1)(x[:, None])[:, 0],
    "a function as an argument": lambda x: Applies()(x, function=lambda x: x * random.random()),
    "weights made in training": lambda x: BuiltLate()(x),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_code_and_settings_are_found_wherever_they_are(name):
    def trained(**options):
        def change(gain):
            if name in ("lambda's number", "a list as a setting"):
                gain_of(GRAPHS[name], gain)

        kerasish.utils.set_random_seed(0)
        change(1.0)
        inputs = kerasish.Input((4,))
        model = kerasish.Model(inputs, layers.Dense(1)(GRAPHS[name](layers.Dense(4)(inputs))))
        model.compile("sgd", "mse", **options)
        hook = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: change(0.5))
        model.fit(X, X[:, 0], 8, epochs=2, verbose=0, callbacks=[hook])
        return model.get_weights()

    assert_close(trained(), trained(run_eagerly=True))


def test_jit_compile_still_watches_what_the_code_reads(monkeypatch):
    def function(self, x):
        return print(end="") or x * self.tensor * self.config.gain

    result, eager_steps = run(function, monkeypatch, jit_compile=True)
    assert eager_steps == 0
    assert_close(result, run(function, monkeypatch)[0])


CALLS = 0


def counters():
    """Functions that count their calls, each in another kind of place, and return the count."""
    enclosed, array = 0, np.zeros(1, int)

    def in_attribute(self):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls

    def in_class(self):
        type(self).class_gain += 1
        return self.class_gain

    def in_global(self):
        global CALLS
        CALLS += 1
        return CALLS

    def in_closure(self):
        nonlocal enclosed
        enclosed += 1
        return enclosed

    def in_array(self):
        array[0] += 1
        return int(array[0])

    def in_dict(self):
        SETTINGS["calls"] = SETTINGS.get("calls", 0) + 1
        return SETTINGS["calls"]

    def in_buffer(self):
        self.tally = self.tally + 1
        return self.tally

    return [in_attribute, in_class, in_global, in_closure, in_array, in_dict, in_buffer]


@pytest.mark.parametrize("count", counters(), ids=lambda count: count.__name__)
def test_a_recording_that_is_given_up_is_not_counted(count, monkeypatch):
    monkeypatch.setattr(Probe, "class_gain", 0)
    probe = Probe(lambda self, x: x + 0 * count(self) if self.training else x)
    probe.register_buffer("tally", torch.zeros(()))
    model = kerasish.Sequential([kerasish.Input((4,)), layers.Dense(1), probe])
    model.compile("sgd", "mse", jit_compile=True)
    model.fit(X, X[:, 0], 8, epochs=2, verbose=0)
    assert count(probe) == 13


ARRAYS = {
    "operand": lambda x, array: x * array[0],
    "member of a list": lambda x, array: ops.concatenate([x, array]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_that_is_edited_in_place_is_seen(name):
    inputs, array = kerasish.Input(batch_shape=(1, 4)), np.ones((1, 8))[:, ::2]  # torch gets a copy.
    model = kerasish.Model(inputs, ARRAYS[name](inputs, array))
    before = model.predict(X[:1], verbose=0)
    array *= 3
    assert_close(model.predict(X[:1], verbose=0), model(X[:1]).numpy())
    assert not np.allclose(model(X[:1]), before)


@pytest.mark.parametrize("optimizer", ["sgd", "newton"])
def test_a_layer_that_runs_only_in_training_takes_its_first_step(optimizer):
    class Heads(kerasish.Model):
        def __init__(self):
            super().__init__()
            self.main, self.extra = (layers.Dense(1, kernel_initializer="ones") for _ in range(2))

        def call(self, x, training=False):
            return self.main(x) + self.extra(x) if training else self.main(x)

    model = Heads()
    model.compile(optimizer, "mse")
    model.test_on_batch(X, X[:, 0])
    model.train_on_batch(X, X[:, 0])
    assert_close(model.extra.get_weights(), model.main.get_weights(), 1e-3)


def test_measuring_a_prediction_leaves_no_trace():
    probe = Probe(lambda self, x: (self.seen.append(1), x)[1])
    model = kerasish.Sequential([kerasish.Input((4,)), probe])
    probe.seen.clear()
    model.predict(X, 4, verbose=0)
    model.predict(X[:1], verbose=0)
    assert len(probe.seen) == 13


def test_a_weight_given_another_view_of_its_memory_is_seen():
    model = kerasish.Sequential([kerasish.Input((4,)), dense := layers.Dense(4)])
    model.predict(X[:1], verbose=0)
    dense.kernel.data = dense.kernel.data.T
    assert_close(model.predict(X[:1], verbose=0), X[:1] @ dense.kernel.numpy())


def test_jit_compile_records_what_cannot_be_shown_to_be_pure(monkeypatch):
    result, eager_steps = run(IMPURE["print"], monkeypatch, jit_compile=True)
    assert eager_steps == 0
    assert_close(result, run(IMPURE["print"], monkeypatch)[0])
    assert run(IMPURE["branch"], monkeypatch, jit_compile=True)[1] == 18


def test_a_subclassed_model_with_its_own_loss_is_replayed():
    class Net(kerasish.Model):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU())
            self.head = layers.Dense(1)

        def call(self, inputs, training=False):
            hidden = self.body(inputs)
            self.add_loss(0.1 * ops.mean(hidden**2))
            return self.head(hidden)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    def trained(**options):
        kerasish.utils.set_random_seed(0)
        model = Net()
        model.compile("sgd", lambda y_true, y_pred: ops.mean(abs(y_true - y_pred), axis=-1), **options)
        with count_eager_steps() as eager_steps:
            history = model.fit(X, X[:, 0], 8, epochs=2, verbose=0, validation_split=0.2).history
        return (model.get_weights(), history), len(eager_steps)

    result, eager_steps = trained()
    assert eager_steps == 0
    assert_close(result, trained(run_eagerly=True)[0])


def test_a_label_out_of_range_for_a_torch_loss_is_named():
    model = kerasish.Sequential([kerasish.Input((4,)), layers.Dense(3)])
    model.compile("sgd", nn.CrossEntropyLoss())
    with pytest.raises((IndexError, ValueError), match="7"):
        model.fit(X, [0] * 47 + [7], 8, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
