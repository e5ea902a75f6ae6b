"""Apple's GPU gives the CPU's results. These tests run on it if there is one, and otherwise on a stand-in.

`pytest -m mps` takes every layer, loss, metric, optimizer, operation and classic network. Other runs take a few.
"""

import contextlib
import copy
import operator

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import callbacks, gradients, layers, losses, metrics, ops, optimizers, random
from kerasish.core import tags, tree
from tests.classic import contract as classic
from tests.devices.apple import cpu_as_mps
from tests.devices.helpers import default_device
from tests.devices.test_training import data, network
from tests.layers.contract import all_cases, assert_close, outputs_and_gradients
from tests.losses import cases as loss_cases
from tests.metrics import test_values as metric_cases
from tests.ops import test_against_keras as op_cases
from tests.optimizers.cases import OPTIONS, RULES

pytestmark = pytest.mark.mps
IS_REAL = torch.backends.mps.is_available()
apple_gpu = contextlib.nullcontext if IS_REAL else cpu_as_mps

# For each kind of case: all of them, and the names of those that every run takes.
SWEEPS = {
    "layer": (all_cases, "LSTM RandomRotation"),
    "classic_network": (classic.all_cases, "Hopfield"),
    "loss": (lambda: loss_cases.CASES, "SparseCategoricalFocalCrossentropy"),
    "metric": (lambda: metric_cases.CASES, "AUC R2Score SparseCategoricalAccuracy"),
    "rule": (
        lambda: [
            *RULES,
            *(("Adam", options) for options in OPTIONS),
            ("Newton", {}),
            ("LevenbergMarquardt", {}),
        ],
        "RMSprop LevenbergMarquardt",
    ),
    "operation": (lambda: op_cases.CASES, "qr image.resize"),
}


def pytest_generate_tests(metafunc):
    for kind in SWEEPS.keys() & set(metafunc.fixturenames):
        cases, few = SWEEPS[kind]
        named = [(getattr(case, "id", None) or case[0], case) for case in cases()]
        if metafunc.config.option.markexpr != "mps":
            named = [(name, dict(named)[name]) for name in few.split()]
        metafunc.parametrize(kind, [pytest.param(case, id=name) for name, case in named])


@pytest.fixture(autouse=True)
def host_by_default():
    with default_device("cpu"):
        yield


@contextlib.contextmanager
def placed(how):
    """Yield a function that puts a new model on the GPU, or finds it there."""
    with apple_gpu(), torch.device("mps") if how == "default" else contextlib.nullcontext():

        def place(model):
            assert (model := model.to("mps") if how == "moved" else model).device.type == "mps"
            return model

        yield place


both_ways = pytest.mark.parametrize("how", ["moved", "default"])


def assert_same(run, how="moved", tolerance=1e-4):
    expected = run(lambda model: model)
    with placed(how) as place:
        assert_close(run(place), expected, tolerance)


def on_gpu(values):
    return tree.map_structure(lambda v: v.to("mps") if torch.is_tensor(v) else v, values)


@pytest.mark.skipif(IS_REAL, reason="it is about the stand-in")
@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.to("cpu", torch.float64),
        lambda x: torch.zeros(2, dtype=torch.complex128, device="mps"),
        lambda x: x[:1] + torch.ones(2),
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.numpy(),
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: torch.rand(2, generator=torch.Generator("mps")),
        lambda x: x.mode(),
    ],
)
def test_the_stand_in_refuses_what_mps_refuses(misuse):
    with apple_gpu():
        x = torch.ones(2, device="mps") * torch.tensor(1.0)
        assert (x.device.type, x.is_cpu, x.cpu().is_cpu) == ("mps", False, True)
        with pytest.raises((TypeError, RuntimeError), match="(?i)mps"):
            misuse(x)


@both_ways
def test_layer(layer, how):
    x = layer.data()
    inputs = x if len(x) > 1 else x[0]

    def run(place):
        model = place(layer.model())
        model.set_weights(start)
        results = [outputs_and_gradients(model, x, False), model.predict(inputs, verbose=0)]
        trained = outputs_and_gradients(model, x, True)
        if model.trainable_weights:
            y = [np.ones(out.shape) for out in trained[0]]
            model.compile("sgd", ["mse"] * len(y), run_eagerly=model.device.type == "cpu")
            history = model.fit(inputs, y, len(x[0]), shuffle=False, verbose=0).history
            trained = trained, history, model.train_on_batch(inputs, y), model.evaluate(inputs, y, verbose=0)
        return results, [] if layer.is_random or layer.unlike_keras else [trained, model.get_weights()]

    start = layer.model().get_weights()
    assert_same(run, how)


def test_loss(loss):
    name, form, settings = loss
    batch = *loss_cases.draw(form, (6, 4), settings.get("from_logits")), np.arange(6.0)

    def run(y_true, y_pred, weight):
        value = getattr(losses, name)(**settings)(y_true, y_pred.requires_grad_(), weight)
        return value, torch.autograd.grad(value, y_pred)

    with apple_gpu():
        assert_close(run(*on_gpu(batch)), run(*batch))


@both_ways
def test_metric(metric, how):
    name, form, settings = metric
    y_true, y_pred = metric_cases.draw(form, (6, 5, 4), settings)
    mask, weight = torch.rand(6, 5) > 0.3, np.arange(6.0)

    def run(y_true, y_pred, mask):
        made = getattr(metrics, name)(**settings)
        return made.result(), made(y_true, y_pred), made(y_true, tags.with_mask(y_pred.clone(), mask), weight)

    expected = run(y_true, y_pred, mask)
    with placed(how):
        assert_close(run(*on_gpu((y_true, y_pred, mask))), expected)


def test_sums_keep_their_digits():
    with apple_gpu():
        mean, ones = metrics.Mean(dtype="float64"), torch.ones(3, device="mps")
        mean(ones[:1], sample_weight=[2.0**40])
        assert float(mean(ones * 2)) == (2**40 + 6) / (2**40 + 3) != 1


@both_ways
def test_optimizer(rule, how):
    def run(place):
        model, (x, _) = place(network()), data(8)
        model.layers[0].kernel.regularizer = kerasish.regularizers.L2()
        model.compile(getattr(optimizers, rule[0])(**rule[1]), "mse", run_eagerly=model.device.type == "cpu")
        return model.fit(x, x[:, :3], epochs=3, verbose=0).history, model.get_weights()

    assert_same(run, how, 1e-3)


def test_operation(operation):
    name, *given = operation

    def run(device):
        def as_tensor(leaf):
            is_array = isinstance(leaf, np.ndarray)
            return (
                torch.tensor(leaf, device=device).requires_grad_(leaf.dtype.kind == "f") if is_array else leaf
            )

        args, kwargs = tree.map_structure(as_tensor, given)
        sources = [leaf for leaf in tree.flatten((args, kwargs)) if getattr(leaf, "requires_grad", False)]
        outputs = tree.flatten(operator.attrgetter(name)(ops)(*args, **kwargs))
        assert all(out.device.type == device for out in outputs if out.requires_grad)
        terms = [out.sin().sum() for out in outputs if out.requires_grad]
        slopes = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else ()
        return [value.nan_to_num(9, 8, 7) for value in (*outputs, *slopes) if value is not None]

    expected = run("cpu")
    with apple_gpu():
        assert_close(run("mps"), expected, 1e-4)


@both_ways
def test_classic_network_stays_on_the_cpu(classic_network, how):
    x, y = classic_network.arrays()
    expected = classic_network.fitted().predict(x)
    with placed(how):
        made = classic_network.make(seed=1).to("mps")
        if classic_network.learns:
            made.fit(x, y, epochs=2, verbose=0)
        assert made.device.type == "cpu"
        assert_close(made.predict(x), expected)


class Largest(metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value, self.rows = self.add_variable(), self.add_variable(dtype="float64")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(torch.maximum(self.value, y_pred.max()))
        self.rows.assign_add(ops.sum(ops.ones_like(y_true)))

    def result(self):
        return {"largest": self.value, "rows": self.rows}


@both_ways
def test_training(how, tmp_path):
    x, y = data(24)

    def run(place):
        model = place(network(layers.BatchNormalization()))
        loss = losses.SparseCategoricalCrossentropy(ignore_class=2)
        model.compile("adam", loss, metrics=["acc", Largest()], weighted_metrics=[metrics.AUC()])
        watchers = [
            callbacks.EarlyStopping(patience=5, restore_best_weights=True),
            callbacks.ReduceLROnPlateau(),
            callbacks.ModelCheckpoint(tmp_path / "best.keras"),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.TerminateOnNaN(),
        ]
        options = {"validation_split": 0.25, "class_weight": {0: 2.0}, "sample_weight": np.arange(24.0)}
        history = model.fit(x.astype("float64"), y, 8, 2, 1, watchers, shuffle=False, **options).history
        loaded = kerasish.saving.load_model(tmp_path / "best.keras", {"Largest": Largest})
        there = torch.tensor(x, device=model.device), torch.tensor(y, device=model.device)
        return (
            history,
            model.evaluate(*there),
            model.predict(there[0]),
            loaded.predict(x),
            model(x.astype(float)),
        )

    assert_same(run, how, 1e-3)


def test_several_outputs_with_masks():
    ids = np.random.default_rng(0).integers(0, 5, (8, 4))

    def run(place):
        kerasish.utils.set_random_seed(0)
        hidden = layers.Embedding(5, 3, mask_zero=True)(inputs := kerasish.Input((4,), dtype="int64"))
        model = place(
            kerasish.Model(inputs, [layers.Dense(5, name="a")(hidden), layers.Dense(1, name="b")(hidden)])
        )
        both = [nn.CrossEntropyLoss(torch.arange(1.0, 6)), "mse"]
        model.compile("sgd", both, metrics=[["acc"], ["mae", "acc"]], run_eagerly=model.device.type == "cpu")
        return model.fit(ids, [ids, ids % 2.0], verbose=0).history

    assert_same(run)


def test_a_model_that_is_moved_before_it_is_built_runs_eagerly_there(monkeypatch):
    monkeypatch.setattr(kerasish.training.jit.cache.ReplayedStep, "__init__", None)
    monkeypatch.setattr(kerasish.training.jit.cache.ReplayedForward, "__init__", None)
    with apple_gpu():
        stack = [layers.Dense(4), nn.Linear(4, 4), layers.Dense(3, "softmax")]
        model = kerasish.Sequential(stack).to("mps")
        model.compile(optimizers.Adam(0.05), "sparse_categorical_crossentropy", jit_compile=True)
        first, last = model.fit(*data(), 8, 2, verbose=0).history["loss"]
        model.predict(data()[0], 4, verbose=0)
        assert last < first
        assert all(weight.is_mps for weight in model.weights)
        model.cpu().run_eagerly = True
        assert model.fit(*data(), 75, verbose=0).history["loss"][0] < last


def test_float64_is_refused_by_name():
    with apple_gpu():
        model = network().double()
        with pytest.raises(ValueError, match=r"Apple's GPU.*`\.float\(\)`"):
            model.to("mps")
        assert all(weight.is_cpu for weight in model.weights)
        with pytest.raises(ValueError, match="Apple's GPU"):
            model.to("mps", torch.float32).double()


@both_ways
@pytest.mark.parametrize("file", ["run.keras", "run.weights.h5"])
def test_a_run_with_noise_resumes_exactly(how, file, tmp_path):
    with placed(how) as place:

        def noisy():
            return place(network(layers.Dropout(0.3), layers.Dropout(0.3, seed=3)))

        def train(model, first, last):
            model.fit(*data(16), 8, last, initial_epoch=first, verbose=0)
            return model

        expected, half = train(noisy(), 0, 2), train(noisy(), 0, 1)
        if file.endswith("h5"):
            half.save_weights(tmp_path / file)
            (resumed := noisy()).load_weights(tmp_path / file)
        else:
            half.save(tmp_path / file)
            torch.rand(3, device="mps")
            resumed = place(kerasish.saving.load_model(tmp_path / file))
        assert_close(train(resumed, 1, 2).get_weights(), expected.get_weights(), 1e-6)


def test_running_out_of_memory_gets_advice():
    with pytest.raises(RuntimeError, match="batch_size"), kerasish.core.gpu.AdviceOnMemory("fit"):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")


def test_bad_ids_and_labels_are_refused():
    class Own(kerasish.Sequential):
        def train_step(self, batch):
            return {"loss": self.compute_loss(y=batch[1], y_pred=self(batch[0]))}

    with apple_gpu():
        with pytest.raises(ValueError, match="got the id 7"):
            layers.Embedding(5, 2).to("mps")(np.array([1, 7]))
        model = Own([layers.Dense(2, "softmax")]).to("mps")
        model.compile("sgd", "sparse_categorical_crossentropy")
        with pytest.raises(ValueError, match="holds 2"):
            model.fit(*data(), verbose=0)


@both_ways
def test_gradient_tools(how):
    x, y = data(3)

    def run(place):
        model = place(network(layers.ReLU()))
        assert gradients.check_gradients(model, torch.tensor(x, device=model.device), y).ok
        assert gradients.check_gradients(torch.sin, torch.tensor(x, device=model.device)).ok
        assert "dense" in str(gradients.gradient_flow(model, x, y))
        with_targets = gradients.weight_gradients, gradients.per_sample_gradients, gradients.hessian
        return (
            [tool(model, x, y) for tool in with_targets],
            gradients.saliency(model, x),
            gradients.integrated_gradients(model, x),
            optimizers.minimize(lambda v: (v - 1).square().sum(), [0.0, 3.0], "newton", 2),
        )

    assert_same(run, how)


def test_per_sample_gradients_of_text():
    def run(place):
        kerasish.utils.set_random_seed(0)
        lookup = layers.StringLookup(vocabulary=["a", "b"])
        model = kerasish.Sequential([kerasish.Input((1,), dtype="string"), lookup, layers.Embedding(3, 2)])
        return gradients.per_sample_gradients(
            place(model), np.array([["a"], ["b"]]), np.ones((2, 1, 2)), loss="mse"
        )

    assert_same(run)


def test_a_second_order_step_sees_one_draw_of_noise():
    with apple_gpu():
        model, (x, _) = network(layers.Dropout(0.5)).to("mps"), data(8)
        twin = copy.deepcopy(model)
        ends = []
        for each, optimizer in ((model, optimizers.Newton()), (twin, "sgd")):
            each.compile(optimizer, "mse")
            torch.manual_seed(0)
            each.train_on_batch(x, x[:, :3])
            ends.append(torch.rand(4, device="mps"))
        assert_close(*ends)


def test_adapt_and_draws_that_need_float64():
    x = data()[0] + 1000
    with apple_gpu():
        layer = layers.Normalization().to("mps")
        layer.adapt(torch.tensor(x, device="mps"))
        assert_close(layer.variance[0], x.astype("float64").var(0))
        assert ops.round(torch.tensor([2**40 + 1], device="mps"), -1).item() == 2**40 + 4
        for draw, settings, mean in (
            (random.gamma, [3], 3),
            (random.beta, [1, 3], 0.25),
            (random.binomial, [4, 0.5], 2),
        ):
            drawn = draw(4000, *settings, seed=random.SeedGenerator(1), device="mps")
            assert drawn.is_mps and drawn.mean().item() == pytest.approx(mean, 0.05)


@pytest.mark.parametrize("policy", kerasish.mixed_precision.MIXED)
def test_mixed_precision_with_attention_dropout(policy):
    kerasish.mixed_precision.set_global_policy(policy)
    x = np.random.default_rng(0).normal(size=(8, 3, 4))
    with apple_gpu():
        inputs = kerasish.Input((3, 4))
        model = kerasish.Model(inputs, layers.MultiHeadAttention(2, 4, dropout=0.1)(inputs, inputs)).to("mps")
        model.compile(optimizers.Adam(0.05), "mse")
        loss = model.fit(x, np.ones_like(x), epochs=5, verbose=0).history["loss"]
        assert loss[-1] < 0.8 * loss[0]
