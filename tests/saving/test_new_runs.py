"""A file never overrides what the program chose: its run comes back only when that run is continued."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from kerasish import Input, Sequential, Variable, callbacks, classic, layers, optimizers
from kerasish.models import load_model
from kerasish.optimizers import SGD, Adam, schedules
from kerasish.utils import set_random_seed
from tests.saving.helpers import assert_equal, data, noisy_model, small_model
from tests.saving.test_resuming import gan

FILES, WEIGHTS, WHOLE = Path(__file__).parent / "files", "a.weights.h5", "a.keras"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(optimizer=lambda model: "adam", seed=0, own_seed=1):
    set_random_seed(seed)
    noise = [layers.Dropout(0.3), layers.Dropout(0.2, seed=own_seed)]
    model = Sequential([Input((4,)), layers.Dense(8), *noise, layers.Dense(1)])
    model.compile(optimizer(model), "mse", run_eagerly=True)
    return model


def fit(model, start=0, end=None, *watchers):
    model.fit(*data(), 8, end or start + 1, 0, watchers, initial_epoch=start)
    return model


def steps(model):
    for _ in range(3):
        model.train_on_batch(*data())
    return model


def saved(model):
    model.save_weights(WEIGHTS)
    if not isinstance(model.optimizer, optimizers.TorchOptimizer):
        model.save(WHOLE)
    return model


def loaded(model):
    model.load_weights(WEIGHTS)
    return model


def kernel(model):
    return model.get_weights()[0].tobytes()


def halving():
    return callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


def nested():
    outer = Sequential([Input((4,)), load_model(WHOLE)])
    outer.compile("sgd", "mse", run_eagerly=True)
    return outer


def recompiled():
    model = load_model(WHOLE)
    model.compile("adam", "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("seed_with", [set_random_seed, torch.manual_seed])
@pytest.mark.parametrize(
    "first, load, train",
    [
        (fit, lambda: load_model(WHOLE), fit),
        (fit, lambda: load_model(WHOLE), steps),
        (steps, lambda: load_model(WHOLE), steps),
        (fit, nested, fit),
        (fit, recompiled, lambda model: fit(model, 1)),
        (fit, lambda: pickle.loads(pickle.dumps(load_model(WHOLE))), fit),
    ],
)
def test_each_seed_gives_its_own_run(seed_with, first, load, train):
    saved(first(made()))
    results = []
    for seed in (1, 2, 1):
        seed_with(seed)
        results.append(kernel(train(load())))
    assert results[0] == results[2] != results[1]


def test_torchs_seed_after_loading_wins_over_a_continued_run():
    saved(fit(made()))
    results = set()
    for seed in (1, 2):
        model = load_model(WHOLE)
        torch.manual_seed(seed)
        results.add(kernel(fit(model, 1)))
    assert len(results) == 2


@pytest.mark.parametrize("train", [fit, steps])
def test_loaded_copies_make_an_ensemble(train):
    saved(train(made()))
    assert len({kernel(train(load_model(WHOLE))) for _ in range(3)}) == 3


def test_a_continued_run_leaves_the_programs_generator_alone():
    whole = fit(saved(fit(made())), 1, 3)
    set_random_seed(7)
    model, before = load_model(WHOLE), torch.get_rng_state()
    fit(model, 1)
    assert torch.get_rng_state().equal(before)
    torch.rand(3)
    assert kernel(fit(model, 2)) == kernel(whole)


class Summing(optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(weight) for weight in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self._get_variable_index(variable)]
        self.assign_add(total, gradient)
        self.assign_sub(variable, learning_rate * total)


def sparing(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


RUNS = {
    "rate": lambda model: Adam(0.01),
    "schedule": lambda model: Adam(schedules.CosineDecay(0.01, 3)),
    "averages": lambda model: SGD(0.01, 0.9, use_ema=True, gradient_accumulation_steps=2),
    "scale": lambda model: optimizers.LossScaleOptimizer(Adam(0.01), 2.0**10, 2),
    "torch": lambda model: torch.optim.Adam(model.parameters(), 0.01),
    "own": lambda model: Summing(0.01),
    "spared": lambda model: sparing(Adam(0.01, weight_decay=1)),
}
OTHERS = [
    ("rate", lambda model: Adam(1e-5)),
    ("rate", lambda model: optimizers.Adamax(0.01)),
    ("rate", lambda model: Adam(0.01, amsgrad=True)),
    ("rate", RUNS["schedule"]),
    ("schedule", lambda model: Adam(schedules.CosineDecay(0.02, 3))),
    ("torch", lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.5)),
    ("torch", lambda model: torch.optim.Adam(model.parameters(), 1e-5)),
]


def first_epoch(name):
    model = fit(made(RUNS[name]), 0, 1, *([] if name == "schedule" else [halving()]))
    model.save_weights(WEIGHTS)
    return model


@pytest.mark.parametrize(
    "name, optimizer, train",
    [
        *((name, optimizer, fit) for name, optimizer in RUNS.items()),
        ("schedule", RUNS["schedule"], steps),
        ("spared", lambda model: Adam(0.01, weight_decay=1), fit),
        *((*case, lambda model: fit(model, 1)) for case in OTHERS),
    ],
)
def test_a_new_run_trains_as_after_set_weights(name, optimizer, train):
    weights = first_epoch(name).get_weights()
    twin = made(optimizer, 3)
    twin.set_weights(weights)
    train(twin)
    model = train(loaded(made(optimizer, 3)))
    assert_equal([model.weights, model.optimizer.variables], [twin.weights, twin.optimizer.variables])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("passed_on", [lambda model: model, copy.deepcopy])
def test_initial_epoch_continues_the_run(name, passed_on):
    whole = fit(first_epoch(name), 1)
    assert kernel(fit(passed_on(loaded(made(RUNS[name], 3))), 1)) == kernel(whole)


@pytest.mark.parametrize("load", [lambda: load_model(WHOLE), lambda: loaded(made())])
def test_a_loop_of_single_batches_goes_on_exactly(load):
    model = steps(made())
    model.optimizer.learning_rate = 0.02
    whole = steps(saved(model))
    set_random_seed(0)
    assert kernel(steps(load())) == kernel(whole)


@pytest.mark.parametrize("name", ["rate", "torch", "scale"])
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("rate", [0.01, 0.005, 0.3])
def test_a_rate_that_is_assigned_after_loading_stays(name, start, rate):
    first_epoch(name)
    model = loaded(made(RUNS[name]))
    model.optimizer.learning_rate = rate
    assert float(fit(model, start).optimizer.learning_rate) == pytest.approx(rate)


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_going_back_to_the_best_checkpoint_keeps_a_rate_that_was_just_chosen(rate):
    model = fit(first_epoch("rate"), 1, 3, halving())
    model.optimizer.learning_rate = rate
    assert float(fit(loaded(model)).optimizer.learning_rate) == rate


@pytest.mark.parametrize("name", ["rate", "schedule", "torch"])
def test_initial_weights_start_each_fold_alike(name):
    model, results = made(RUNS[name], own_seed=None), []
    model.save_weights(WEIGHTS)
    for _ in range(2):
        set_random_seed(1)
        results.append(kernel(fit(loaded(model), 0, 1, *([] if name == "schedule" else [halving()]))))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", [SGD, Adam])
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_variable_holds_the_rate(kind, run_eagerly):
    def run(rate, assign):
        model = made(lambda model: kind(rate))
        model.run_eagerly = run_eagerly
        setter = callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: assign(model, 2.0 ** -(5 + epoch))
        )
        return saved(fit(model, 0, 3, setter))

    expected = run(0.5, lambda model, value: model.optimizer.learning_rate.assign(value))
    rate = Variable(0.5, trainable=False)
    model = run(rate, lambda model, value: rate.assign(value))
    assert kernel(model) == kernel(expected)
    model.optimizer.learning_rate = 0.25
    assert float(rate) == 0.25
    for start, wanted in [(0, 0.5), (3, 2.0**-7)]:
        rate.assign(0.5)
        fit(loaded(made(lambda model: kind(rate))), start)
        assert float(rate) == wanted


def test_a_callback_loads_only_weights():
    model = first_epoch("rate")
    best = kernel(model)
    back = callbacks.LambdaCallback(on_epoch_end=lambda *_: loaded(model))
    fit(model, 1, 3, halving(), back)
    assert kernel(model) == best
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (9, 0.01 / 8)


def test_old_averages_do_not_replace_loaded_weights():
    best = kernel(saved(fit(made(seed=5))))
    model = fit(made(lambda model: SGD(0.0, use_ema=True)))
    assert kernel(fit(loaded(model))) == best


def test_a_layer_keeps_its_own_seed():
    saved(fit(made()))
    assert len({kernel(fit(loaded(made(own_seed=seed)), 1)) for seed in (1, 2, 3)}) == 3


def test_torchs_optimizers_and_schedulers_in_attributes():
    def run(start, load):
        model, arrays = gan(1)
        if load:
            load(model)
        np.random.seed(0)
        model.fit(*arrays, 5, start + 1, 0, initial_epoch=start)
        return model

    first = run(0, None)
    first.save_weights(WEIGHTS)
    again, continued = run(0, loaded), run(1, loaded)
    assert (again.schedule.last_epoch, again.c_optimizer.param_groups[0]["lr"]) == (5, 0.001 / 2)
    assert (int(again.g_optimizer.iterations), int(continued.g_optimizer.iterations)) == (5, 10)
    assert (continued.schedule.last_epoch, continued.c_optimizer.param_groups[0]["lr"]) == (10, 0.001 / 8)


@pytest.mark.parametrize("resets", [False, True])
def test_carried_states_come_back_only_with_the_run(resets):
    def stateful():
        model = Sequential([Input((4, 1), batch_size=8), layers.SimpleRNN(1, stateful=True)])
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    x, y = data()[0][..., None], data()[1]
    whole, twin = stateful(), stateful()
    whole.fit(x, y, 8, verbose=0)
    twin.set_weights(saved(whole).get_weights())
    assert_equal(loaded(stateful()).predict(x, 8), twin.predict(x, 8))
    resumed = loaded(stateful())
    for model in (whole, resumed):
        if resets:
            model.layers[0].reset_state()
        model.fit(x, y, 8, 2, 0, initial_epoch=1)
    assert kernel(resumed) == kernel(whole)


def test_a_classic_network_follows_the_seed():
    def run(seed, path=None):
        set_random_seed(seed)
        network = classic.SOM((2, 2))
        if path:
            network.load_weights(path)
        network.fit(data()[0], verbose=0)
        return network

    whole = run(0)
    whole.save_weights(WEIGHTS)
    whole.fit(data()[0], verbose=0)
    results = [kernel(run(seed, WEIGHTS)) for seed in (0, 1, 2)]
    assert results[0] == kernel(whole) and len(set(results)) == 3


def test_a_continued_run_does_not_replace_a_better_checkpoint():
    def run(model, start, scores, path=WHOLE):
        scorer = callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(error=scores[e - start]))
        fit(model, start, start + len(scores), scorer, callbacks.ModelCheckpoint(path, "error", 0, True))
        return int(load_model(path).optimizer.iterations)

    assert run(made(), 0, [2, 1]) == run(load_model(WHOLE), 2, [3]) == 6
    assert run(load_model(WHOLE), 2, [3, 0]) == 12
    assert run(load_model(WHOLE), 0, [5]) == 15


@pytest.mark.parametrize("start, count", [(0, 3), (1, 6)])
def test_weights_from_keras_leave_the_rate(keras, start, count):
    fit(small_model(keras, optimizer=keras.optimizers.Adam(0.01))).save_weights(WEIGHTS)
    optimizer = fit(loaded(small_model(optimizer=Adam(1e-5))), start).optimizer
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (count, 1e-5)


def test_a_schedule_goes_on_where_the_slots_of_keras_do_not_fit(keras):
    theirs = fit(
        small_model(keras, optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9)))
    )
    theirs.layers[0].trainable = False
    theirs.save(WHOLE)
    with pytest.warns(UserWarning, match="apart from its step count"):
        ours = load_model(WHOLE)
    assert float(ours.optimizer.learning_rate) == pytest.approx(float(theirs.optimizer.learning_rate))


def test_weights_of_version_1():
    def model_with(rate):
        model = noisy_model()
        model.compile(Adam(rate), "sparse_categorical_crossentropy", run_eagerly=True)
        model.load_weights(FILES / "version_1.weights.h5")
        return model

    assert float(fit(model_with(0.5)).optimizer.learning_rate) == 0.5
    whole = load_model(FILES / "version_1.keras")
    whole.run_eagerly = True
    with pytest.warns(UserWarning, match="file's learning rate of 0.001"):
        assert kernel(fit(model_with(0.5), 1)) == kernel(fit(whole, 1))


@pytest.mark.parametrize("rate", [0.01, schedules.CosineDecay(0.01, 6)])
def test_each_fold_starts_alike_from_the_same_file(rate):
    x, y = data()[0], np.ones(len(data()[0]))
    first, model = (made(lambda model: Adam(rate), own_seed=None) for _ in range(2))
    first.fit(x, y, verbose=0)
    first.save_weights(WEIGHTS)
    folds = []
    halving = [callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)] if rate == 0.01 else []
    for _ in range(3):
        model.load_weights(WEIGHTS)
        set_random_seed(1)
        folds.append(model.fit(x, -y, epochs=4, callbacks=halving, verbose=0).history["loss"])
    assert folds[0] == folds[1] == folds[2]


def test_a_best_value_on_other_data_is_no_bar():
    x, y = data()[0], np.zeros(len(data()[0]))

    def fit(model, y, first):
        keeping = [callbacks.ModelCheckpoint(WHOLE, save_best_only=True)]
        options = {"initial_epoch": first, "epochs": first + 2, "callbacks": keeping, "verbose": 0}
        return model.fit(x, y, validation_data=(x, y), **options).history["val_loss"]

    fit(made(), y, 0)
    best = min(fit(load_model(WHOLE), y + 9, 2))
    assert load_model(WHOLE).evaluate(x, y + 9, verbose=0) == pytest.approx(best)


def test_a_step_back_to_the_runs_own_checkpoint_keeps_its_rate():
    model = fit(made(RUNS["rate"]), 0, 2, halving())
    model.save_weights(WEIGHTS)
    rate, steps = float(model.optimizer.learning_rate), int(model.optimizer.iterations)
    fit(loaded(fit(model, 0, 1, halving())), 0, 2)
    assert float(model.optimizer.learning_rate) == rate < 0.01
    assert int(model.optimizer.iterations) == 2 * steps
