"""What a config holds, and which models are refused when they are saved."""

import functools
import json

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from kerasish.core import registry
from kerasish.layers import Dense
from kerasish.models import load_model, model_from_json
from tests.saving.helpers import assert_equal, data, reloaded, small_model, trained

X = data()[0]


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[-1:], "random_normal")

    def call(self, inputs):
        return inputs * self.gain * self.factor


class OwnStep(Model):
    def train_step(self, data):
        return super().train_step(data)


class PassesOn(Model):
    def __init__(self, *args, rate=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.rate = rate


class OwnNames(Model):
    def __init__(self, source, sink, rate):
        super().__init__(source, sink)
        self.rate = rate


class MakesItsGraph(Model):
    def __init__(self, units):
        super().__init__(x := Input((4,)), Dense(units)(x))


class MakesItsStack(Sequential):
    def __init__(self, units):
        super().__init__([Dense(units), Dense(1)])


class Wraps(Model):
    def __init__(self, body):
        super().__init__()
        self.body, self.parts = body, {"b": Dense(2), "a": nn.Linear(2, 2)}
        self.extras = nn.ParameterList([nn.Parameter(torch.randn(2))])

    def call(self, x):
        return self.parts["a"](self.parts["b"](self.body(x))) + self.extras[0]


class BuildsInCall(Model):
    def call(self, x):
        if not hasattr(self, "late"):
            self.late = Dense(2)
        return self.late(x)


class Lazy(Model):
    def __init__(self):
        super().__init__()
        self.out = nn.LazyLinear(2)

    def call(self, x):
        return self.out(x)


class TakesIds(Model):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 3), Dense(1)

    def call(self, ids):
        return self.head(self.table(ids))


def doubled(x):
    return 2 * x


CUSTOM = {
    kind.__name__: kind
    for kind in (
        Scale,
        OwnStep,
        PassesOn,
        OwnNames,
        MakesItsGraph,
        MakesItsStack,
        Wraps,
        BuildsInCall,
        Lazy,
        doubled,
    )
}


def graph(function, kind=Model, **options):
    return kind(x := Input((4,)), function(x), **options)


def shared_between_nested():
    shared = Dense(4)
    first, second = graph(shared), Sequential([Dense(4), shared])
    return graph(lambda x: shared(second(first(x))))


MODELS = {
    "custom layer": lambda: Sequential([Scale(2.0), layers.Lambda(doubled), Dense(2, torch.sin)]),
    "own train_step": lambda: graph(Dense(2), OwnStep),
    "*args": lambda: graph(Dense(2), PassesOn, rate=3),
    "own names": lambda: graph(Dense(2), OwnNames, rate=3),
    "makes its graph": lambda: MakesItsGraph(3),
    "makes its stack": lambda: MakesItsStack(3),
    "wraps": lambda: Wraps(Sequential([Dense(3), Scale(0.5)])),
    "builds in call": BuildsInCall,
    "lazy torch module": Lazy,
    "shared between nested": shared_between_nested,
    "twice in a stack": lambda: Sequential([(layer := Dense(4)), layer]),
    "torch functions": lambda: graph(
        lambda x: torch.cat([Dense(2)(x).exp(), nn.functional.gelu(x)], 1).to(torch.float64).mean(dim=(1,))
    ),
    "indexing": lambda: graph(lambda x: x[:, [3, 0]] + x[:, None, 1] + kerasish.activations.mish(x[:, ::-2])),
    "double": lambda: graph(lambda x: Dense(2)(Scale(2.0)(x))).double(),
    "bfloat16": lambda: Sequential([Input((4,)), Scale(2.0), Dense(2)]).bfloat16(),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=list(MODELS))
def test_a_model_comes_back(make, tmp_path):
    model = make()
    expected = model(X)
    loaded = reloaded(model, tmp_path, custom_objects=CUSTOM)
    assert (type(loaded), loaded.name, loaded.dtype) == (type(model), model.name, model.dtype)
    assert getattr(loaded, "rate", None) == getattr(model, "rate", None)
    assert [w.dtype for w in loaded.weights] == [w.dtype for w in model.weights]
    assert torch.equal(loaded(X), expected)


def test_a_subclass_needs_no_forward_pass_to_load(tmp_path):
    model, ids = TakesIds(), np.array([[1, 8]])
    expected = model(ids)
    assert torch.equal(reloaded(model, tmp_path, custom_objects={"TakesIds": TakesIds})(ids), expected)


def test_configs_make_twins_without_custom_objects():
    for model in (graph(Scale(2.0)), Sequential([Input((4,)), Scale(2.0), nn.Linear(4, 1)])):
        twin = type(model).from_config(model.get_config())
        twin.set_weights(model.get_weights())
        assert torch.equal(twin(X), model(X))
        assert not {id(w) for w in twin.weights} & {id(w) for w in model.weights}


def test_json_brings_the_compile_settings():
    model = small_model(optimizer=kerasish.optimizers.SGD(0.25))
    twin = model_from_json(model.to_json(indent=1))
    assert json.loads(twin.to_json()) == json.loads(model.to_json())
    assert float(twin.optimizer.learning_rate) == 0.25


def test_an_undeclared_input_stays_open(tmp_path):
    model = Sequential([Dense(2)])
    model(np.ones((1, 3, 4)))
    assert reloaded(model, tmp_path)(np.ones((1, 7, 4))).shape == (1, 7, 2)
    with pytest.raises(ValueError, match="expects shape"):
        reloaded(Sequential([Input((3, 4)), Dense(2)]), tmp_path)(np.ones((1, 7, 4)))


def test_an_explicit_mode_is_kept(tmp_path):
    model = reloaded(graph(lambda x: layers.Dropout(0.5)(x, training=False)), tmp_path)
    assert_equal(model(X, training=True), X)


def test_frozen_flags_are_kept(tmp_path):
    model = Wraps(Sequential([Dense(3), Dense(3)]))
    model(X)
    model.body.trainable = model.parts["a"].trainable = False
    model.body.layers[1].trainable = True
    model.parts["b"].bias.trainable = False
    loaded = reloaded(model, tmp_path, custom_objects=CUSTOM)
    assert [w.requires_grad for w in loaded.weights] == [w.requires_grad for w in model.weights]
    flags = [[getattr(m, "trainable", None) for m in one.modules()] for one in (model, loaded)]
    assert flags[0] == flags[1]
    loaded.parts["a"].trainable = True
    assert len(loaded.trainable_weights) == len(model.trainable_weights) + 2


def test_torch_modules_come_through_custom_objects(tmp_path):
    model = Sequential([Input((4,)), nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 2)])
    model.compile("adam", nn.CrossEntropyLoss())
    trained(model).double().save(path := tmp_path / "model.keras")
    given = {"Linear": nn.Linear(4, 3), "BatchNorm1d": lambda: nn.BatchNorm1d(3), "Dropout": nn.Dropout(0.1)}
    given["CrossEntropyLoss"] = nn.CrossEntropyLoss
    with pytest.raises(ValueError, match=r"torch module Linear\(in_features=4.*custom_objects"):
        load_model(path)
    with pytest.raises(ValueError, match=f"but was given Linear.*'{model.layers[3].name}'"):
        load_model(path, given)
    given[model.layers[3].name] = nn.Linear(3, 2)
    with pytest.raises(ValueError, match=r"Dropout\(p=0.1.*but was given Dropout\(p=0.5"):
        load_model(path, given | {"Dropout": nn.Dropout})
    assert load_model(path, given).evaluate(*data(), verbose=0) == model.evaluate(*data(), verbose=0)


def test_own_names_are_never_taken_for_built_ins(tmp_path):
    def relu(x):
        return -x

    model = Sequential([Input((4,)), Dense(2, relu), type("Dense", (Scale,), {})(2.0)])
    with pytest.raises(ValueError, match="Unknown function 'relu'"):
        reloaded(model, tmp_path)
    with pytest.raises(ValueError, match="Unknown class 'Dense'"):
        reloaded(model, tmp_path, custom_objects={"relu": relu})
    loaded = reloaded(model, tmp_path, custom_objects={"relu": relu, "Dense": type(model.layers[1])})
    assert torch.equal(loaded(X), model(X))


def test_a_registered_lambda_is_saved_by_that_name(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered_by_users", {})
    halved = kerasish.saving.register_keras_serializable("mine", "halved")(lambda x: x / 2)
    assert_equal(reloaded(graph(layers.Lambda(halved)), tmp_path)(X), X / 2)


class Forgets(Scale):
    def get_config(self):
        return {}


def times(factor):
    def scaled(x):
        return x * factor

    return layers.Lambda(scaled)


def tied():
    model = Sequential([Input((4,)), Dense(4), Dense(4)])
    model.layers[1].kernel = model.layers[0].kernel
    return model


def extended():
    model = MakesItsStack(3)
    model.add(layers.Activation("relu"))
    return model


def compiled(optimizer=lambda model: "sgd", loss="mse"):
    model = graph(Dense(2))
    model.compile(optimizer(model), loss)
    return model


UNLOADABLE = {
    "saved by its name": lambda: graph(layers.Lambda(lambda x: x)),
    "never as code": lambda: graph(Dense(2, functools.partial(ops.leaky_relu, negative_slope=0.5))),
    "Define it with `def`": lambda: compiled(loss=lambda y, p: (y - p) ** 2),
    "two different classes or functions named 'scaled'": lambda: Sequential([times(2), times(3)]),
    "needs a `get_config`": lambda: graph(Forgets(2.0)),
    "Cannot describe": lambda: graph(Scale(complex(2, 0))),
    "would turn into a string": lambda: graph(Dense(2), PassesOn, rate={1: 2}),
    "tied to 'layers/dense/vars/0'": tied,
    "'layers/activation' is Activation, but would be loaded as absent": extended,
    "calls `lgamma` on a symbolic tensor": lambda: graph(torch.lgamma),
    "uses a weight directly": lambda: graph(lambda x: x * kerasish.Variable(2.0)),
    "torch's SGD.*include_optimizer=False": lambda: compiled(lambda m: torch.optim.SGD(m.parameters())),
}


@pytest.mark.parametrize("message", UNLOADABLE)
def test_what_could_not_be_loaded_is_refused_but_its_weights_are_not(message, tmp_path):
    model, twin = UNLOADABLE[message](), UNLOADABLE[message]()
    model(X)
    with pytest.raises(ValueError, match=message):
        model.save(tmp_path / "model.keras")
    assert not list(tmp_path.iterdir())
    model.save_weights(tmp_path / "model.weights.h5")
    twin.load_weights(tmp_path / "model.weights.h5")
    assert_equal(twin.get_weights(), model.get_weights())


def test_one_def_may_run_twice(tmp_path):
    model = Sequential([Input((4,)), times(2), times(2)])
    assert_equal(reloaded(model, tmp_path, custom_objects={"scaled": times(2).function})(X), 4 * X)


def test_the_optimizer_can_be_left_out(tmp_path):
    compiled(loss=lambda y, p: y - p).save(tmp_path / "a.keras", include_optimizer=False)
    trained(small_model()).save(tmp_path / "b.keras")
    assert not load_model(tmp_path / "a.keras").compiled
    assert not load_model(tmp_path / "b.keras", compile=False).compiled


def test_saving_leaves_no_trace(tmp_path):
    model = Wraps(Dense(3))
    model(X)
    number, state = int(Dense(1).name.removeprefix("dense_")), torch.get_rng_state()
    model.save(tmp_path / "model.keras")
    assert torch.equal(torch.get_rng_state(), state)
    assert Dense(1).name == f"dense_{number + 1}"


def test_any_weighted_module_can_be_saved(tmp_path):
    class Counter(layers.Layer):
        def __init__(self, size):
            super().__init__()
            self.table, self.labels = self.add_weight((size,), "random_normal", trainable=False), None

        def get_extra_state(self):
            return {"labels": self.labels}

        def set_extra_state(self, state):
            self.labels = state["labels"]

    module = Counter(3)
    module.labels = ("a", 1)
    kerasish.saving.save_model(module, tmp_path / "model.keras")
    loaded = load_model(tmp_path / "model.keras", {"Counter": Counter})
    assert loaded.labels == ("a", 1)
    assert torch.equal(loaded.table, module.table)


def test_a_model_that_saved_once_is_checked_again_when_its_weights_are_tied(tmp_path):
    model = Sequential([Input((4,)), Dense(4), Dense(4)])
    model.save(tmp_path / "model.keras")
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="does not rebuild it"):
        model.save(tmp_path / "model.keras")
