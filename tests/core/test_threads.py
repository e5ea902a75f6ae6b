"""Threads that share models and a process get what each would get alone."""

import concurrent.futures
import contextlib
import copy
import gc
import multiprocessing
import os
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

import kerasish as k
from kerasish import config, fusion, layers
from kerasish.core import threads
from kerasish.layers.base.shape_inference import leaving_no_trace

WORDS = ["red", "green", "blue", "cyan"]
X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
IDS = np.random.default_rng(1).integers(1, 5, (40, 3)) * (np.arange(40)[:, None] % 3 >= np.arange(3))
TEXT = np.array([" ".join(WORDS[i - 1] for i in row if i) for row in IDS])
Y = X[:, :1] * 2
PATIENCE = 60


def settings():
    return (
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cudnn.deterministic,
        _python_dispatch.is_in_torch_dispatch_mode(),
        together(torch.get_num_threads),
        torch.initial_seed(),
        gc.isenabled(),
        list(warnings.filters),
    )


def start(job):
    """Run in a daemon thread, so that a deadlock fails the test and does not hang the suite."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(*jobs):
    gate = threading.Barrier(len(jobs))
    futures = [start(lambda job=job: (gate.wait(), job())[1]) for job in jobs]
    return [future.result(PATIENCE) for future in futures]


@pytest.fixture
def busy():
    before, interval = settings(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert settings() == before


def dense(units, seed=0, **options):
    return layers.Dense(units, kernel_initializer=k.initializers.GlorotUniform(seed), **options)


class Attending(k.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(5, 4, mask_zero=True)
        self.attention, self.gru, self.head = layers.MultiHeadAttention(1, 4), layers.GRU(2), layers.Dense(1)

    def call(self, ids):
        steps = self.embedding(ids)
        return self.head(self.gru(self.attention(steps, steps)))


def served_models():
    """Each with its data: one that was left in training mode, one for text, and two that are not built yet."""
    noisy = [k.Input((4,)), dense(4), layers.BatchNormalization(), nn.Dropout(0.5), nn.Linear(4, 1)]
    words = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=3)
    text = [k.Input((), dtype="string"), words, layers.Embedding(6, 2, mask_zero=True), layers.LSTM(1)]
    lazy = [dense(3, activity_regularizer="l2"), layers.Dropout(0.5), dense(1)]
    attending = Attending()
    attending(IDS)
    models = [
        (k.Sequential(noisy).train(), X),
        (k.Sequential(text), TEXT),
        (k.Sequential(lazy), X),
        (attending, IDS),
    ]
    for model, _ in models:
        model.compile("sgd", "mse", metrics=["mae"])
    return models


REQUESTS = [
    lambda model, x, y: model.predict(x, verbose=0),
    lambda model, x, y: model.predict(x, batch_size=4, verbose=0),
    lambda model, x, y: model.predict_on_batch(x),
    lambda model, x, y: model(x, training=False).detach().numpy(),
    lambda model, x, y: model.evaluate(x, y, batch_size=4, verbose=0),
    lambda model, x, y: model.test_on_batch(x, y),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERASISH_STRESS_SEEDS", 1))))
def test_a_server_answers_as_one_thread_would(busy, seed, tmp_path):
    models, chance = served_models(), random.Random(seed)
    twins = copy.deepcopy(models)
    twins[1][0].save(path := tmp_path / "text.keras")
    # Every thread begins with the same models, so that their first calls meet.
    plans = [
        [(index % 4, chance.choice(REQUESTS), chance.choice([1, 1, 5, 40])) for index in range(12)]
        for _ in range(4)
    ]

    def serve(models, plan):
        answers = [request(models[i][0], models[i][1][:rows], Y[:rows]) for i, request, rows in plan]
        return [*answers, k.models.load_model(path).predict(TEXT, verbose=0)]

    found = together(*(lambda plan=plan: serve(models, plan) for plan in plans))
    for plan, answers in zip(plans, found, strict=True):
        for answer, expected in zip(answers, serve(twins, plan), strict=True):
            np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-6)
    for (model, _), (twin, _) in zip(models, twins, strict=True):
        assert [part.training for part in model.modules()] == [part.training for part in twin.modules()]
        np.testing.assert_equal(model.get_weights(), twin.get_weights())


def test_a_search_trains_as_one_thread_would(busy, tmp_path):
    def trial(seed):
        k.backend.clear_session()
        model = k.Sequential([dense(4, seed), layers.Dropout(0.2, seed=seed), dense(4, seed), dense(1, seed)])
        model.compile("adam", "mse")
        model.fit(X, Y, 8, epochs=2, shuffle=False, validation_split=0.2, verbose=0)
        model.save(path := tmp_path / f"{seed}.keras")
        return k.models.load_model(path).get_weights()

    found = together(*(lambda seed=seed: trial(seed) for seed in range(3)))
    np.testing.assert_equal(found, [trial(seed) for seed in range(3)])


def test_unseeded_runs_side_by_side_raise_no_alarm_and_share_no_numbers(busy, monkeypatch):
    monkeypatch.setattr(k.compiler, "warn_of_fallback", pytest.fail)

    def trial():
        model = k.Sequential([k.Input((4,)), layers.Dense(4), layers.Dropout(0.2), layers.Dense(1)])
        start = model.get_weights()[0].tobytes()
        model.compile("adam", "mse")
        model.fit(X, Y, 8, verbose=0)
        return start

    assert len(set(together(trial, trial, trial))) == 3


@contextlib.contextmanager
def inside_another_thread(block):
    """Run a `with` block while another thread is inside `block()`."""
    entered, may_leave = threading.Event(), threading.Event()

    def stay():
        with block():
            entered.set()
            may_leave.wait(PATIENCE)

    future = start(stay)
    assert entered.wait(PATIENCE)
    try:
        yield
    finally:
        may_leave.set()
        future.result(PATIENCE)


def test_a_training_call_does_not_reach_a_model_that_shares_its_layers():
    inner = k.Sequential([k.Input((4,)), nn.Dropout(0.5)])
    outer = k.Sequential([inner, dense(1)])
    with inside_another_thread(lambda: outer.in_mode(True)):
        answer = start(lambda: inner(X))
        assert not concurrent.futures.wait([answer], 0.05).done
    np.testing.assert_equal(answer.result(PATIENCE).numpy(), X)


def test_predictions_of_one_model_overlap():
    gate = threading.Barrier(2)
    model = k.Sequential([k.Input((4,)), dense(1)])
    model.layers[0].register_forward_hook(lambda *_: gate.wait(PATIENCE) * 0 or None)
    together(*[lambda: model.predict(X, verbose=0)] * 2)


def test_a_call_may_hand_its_children_to_threads():
    class Ensemble(k.Model):
        def __init__(self):
            super().__init__()
            self.members = [k.Sequential([dense(1, seed)]) for seed in range(2)]

        def call(self, x):
            return sum(together(*(lambda member=member: member(x) for member in self.members)))

    model = Ensemble()
    model.compile("sgd", "mse")
    first, second = model.fit(X, Y, epochs=2, verbose=0).history["loss"]
    assert second < first


def test_a_callback_stops_only_its_own_prediction():
    model = k.Sequential([k.Input((4,)), dense(1)])
    stop = k.callbacks.Callback()
    stop.on_predict_batch_end = lambda *_: setattr(model, "stop_predicting", True)

    def batches():
        yield X
        yield X
        assert len(together(lambda: model.predict(X, 4, 0, callbacks=[stop]))[0]) == 4
        yield X
        yield X

    assert len(model.predict(batches(), verbose=0)) == 4 * len(X)


def test_a_trial_run_gives_no_thread_its_numbers_twice():
    model = k.Sequential([k.Input((4,)), dense(1)])
    for draw in (torch.rand, k.random.uniform):
        with inside_another_thread(lambda: leaving_no_trace(model)):
            first = draw(3)
        assert not first.equal(draw(3))


def test_first_calls_leave_the_generators_to_others(busy, tmp_path, monkeypatch):
    monkeypatch.setattr(k.core.registry, "_registered_by_users", {})
    k.Sequential([k.Input((3, 4)), layers.GRU(1)]).save(path := tmp_path / "model.keras")
    serving, drawn = start(lambda: k.models.load_model(path).predict(np.ones((1, 3, 4)), verbose=0)), []
    while not serving.done():
        drawn.append((torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()))
    serving.result()
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [len(drawn)] * 3


def test_blocks_that_cross_put_a_setting_back(busy):
    with contextlib.ExitStack() as mine:
        with inside_another_thread(fusion.unfused):
            mine.enter_context(fusion.unfused())
        assert not torch.backends.cuda.flash_sdp_enabled()


def test_a_new_thread_does_not_inherit_a_passing_thread_count():
    with config.threads(2):
        assert (torch.get_num_threads(), together(torch.get_num_threads)) == (2, [1])
    assert torch.get_num_threads() == 1


def test_warnings_are_hidden_in_one_thread_only():
    with warnings.catch_warnings(record=True, action="always") as seen, threads.ignoring_warnings():
        warnings.warn("mine", stacklevel=1)
        together(lambda: warnings.warn("theirs", stacklevel=1))
    assert [str(warning.message) for warning in seen] == ["theirs"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_child_can_use_the_model():
    model, x = k.Sequential([k.Input((256,)), dense(256, activation="relu")]), np.ones((512, 256), "float32")
    model.compile("sgd", "mse")

    @contextlib.contextmanager
    def holding_everything():
        with model.kerasish_trainer._one_pass, model.in_mode(True), fusion.unfused():
            yield

    def serve():
        assert model.evaluate(x, x, 512, verbose=0) == expected
        assert torch.backends.cuda.flash_sdp_enabled()

    with config.threads(2):  # OpenMP's threads do not survive a fork either.
        expected = model.evaluate(x, x, 512, verbose=0)
        with inside_another_thread(holding_everything):
            child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
            child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
