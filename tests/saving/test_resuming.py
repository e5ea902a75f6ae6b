"""A run that is interrupted and taken up again equals an unbroken one to the bit."""

import os
import random
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, callbacks, layers, optimizers
from kerasish.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint
from kerasish.models import load_model
from kerasish.utils import set_random_seed
from tests.saving.helpers import assert_equal, data, in_child, noisy_model, reloaded, small_model, trained

OPTIONS = {"batch_size": 5, "verbose": 0}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noisy(seed, optimizer="adam"):
    set_random_seed(seed)
    model = noisy_model()
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize("path", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_saving_and_loading_in_another_process(path, steps_per_epoch):
    options = OPTIONS | {"steps_per_epoch": steps_per_epoch}

    def first_half():
        model = noisy(0)
        model.fit(*data(), epochs=2, **options)
        (model.save if path.endswith(".keras") else model.save_weights)(path)

    in_child(first_half)
    whole = noisy(0)
    history = whole.fit(*data(), epochs=4, **options).history
    resumed = noisy(1)
    if path.endswith(".keras"):
        resumed = load_model(path)
    else:
        resumed.load_weights(path)
    rest = resumed.fit(*data(), epochs=4, initial_epoch=2, **options).history
    assert_equal(resumed.get_weights(), whole.get_weights())
    assert rest == {name: values[2:] for name, values in history.items()}


def test_a_seed_that_is_set_after_loading_wins():
    trained(noisy(0)).save("model.keras")
    results = []
    for seed in (1, 1, 2):
        model = load_model("model.keras")
        set_random_seed(seed)
        results.append(trained(model).get_weights()[0])
    assert (results[0] == results[1]).all() and (results[0] != results[2]).any()


def test_loading_draws_no_random_numbers():
    noisy(0).save("model.keras")
    before = torch.get_rng_state()
    load_model("model.keras")
    assert torch.get_rng_state().equal(before)


class Gan(Model):
    """No `call`, children that are built by the first step, and two kinds of optimizer."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = Sequential([layers.Dense(4)]), nn.Linear(4, 1)
        self.tracker = kerasish.metrics.Mean(name="score")

    def compile(self):
        super().compile(None)
        self.g_optimizer, self.c_optimizer = optimizers.Adam(), torch.optim.Adam(self.critic.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.c_optimizer, 3, 0.5)

    def train_step(self, data):
        score = (self.critic(self.generator(torch.randn(5, 2))).mean() - self.critic(data[0]).mean()) ** 2
        self.zero_grad()
        (score * np.random.rand()).backward()
        weights = self.generator.trainable_weights
        self.g_optimizer.apply([weight.grad for weight in weights], weights)
        self.c_optimizer.step()
        self.schedule.step()
        return {"loss": self.tracker(score)}


def gan(seed):
    set_random_seed(seed)
    model = Gan()
    model.compile()
    return model, data()


def unsavable(seed):
    set_random_seed(seed)
    model = Sequential([Input((4,)), layers.Lambda(lambda x: 2 * x), nn.Linear(4, 2), nn.Dropout(0.2)])
    model.compile(torch.optim.AdamW(model.parameters()), lambda y, p: (p[:, 0] - y) ** 2)
    return model, data()


def two_outputs(seed):
    set_random_seed(seed)
    hidden = layers.LSTM(3, stateful=True)(x := Input((4, 1), batch_size=5))
    model = Model(x, [layers.Dense(2, "softmax", name="a")(hidden), layers.Dense(1, name="b")(hidden)])
    optimizer = optimizers.SGD(0.1, 0.9, use_ema=True, gradient_accumulation_steps=2)
    model.compile(optimizer, ["categorical_crossentropy", "mse"], metrics=[["f1_score"], ["r2_score"]])
    x, y = data(25)
    return model, (x[..., None], [np.eye(2)[y], x[:, 0]])


class Kill(callbacks.Callback):
    order = 3

    def __init__(self, after_steps):
        self.left = after_steps

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), signal.SIGKILL)


class Remembering(nn.Module):
    """State that the first batch makes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("last", None, persistent=False)

    def forward(self, x):
        result = x if self.last is None else x + self.last
        if self.training:
            self.last = x.detach().mean(0)
        return result


class Spread(kerasish.metrics.Metric):
    def __init__(self):
        super().__init__(name="spread")

    def update_state(self, y_true, y_pred):
        if not self.variables:
            self.add_variable(y_pred.shape[1:])
        self.variables[0].assign_add(y_pred.abs().sum(0))

    def result(self):
        return self.variables[0].sum() if self.variables else torch.zeros(())


def late_state(seed):
    set_random_seed(seed)
    model = Sequential([Input((4,)), Remembering(), layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[Spread()])
    return model, data()


def backed_up_run(make, seed, name, save_freq, kill_after=-1):
    model, arrays = make(seed)
    watchers = [
        BackupAndRestore(name, save_freq),
        callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
        ModelCheckpoint(f"{name}.weights.h5", "loss", save_best_only=True, save_weights_only=True),
        Kill(kill_after),
    ]
    if model.optimizer is not None:
        watchers.append(callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=10))
    history = model.fit(*arrays, epochs=4, callbacks=watchers, **OPTIONS)
    assert os.listdir(name) == []
    last = model.get_weights()
    model.load_weights(f"{name}.weights.h5")
    return last, model.get_weights(), history.history, history.epoch


@pytest.mark.parametrize(
    "make", [lambda seed: (noisy(seed), data()), gan, unsavable, two_outputs, late_state]
)
@pytest.mark.parametrize("save_freq, kill_after", [("epoch", 13), (2, 13), (1, 10)])
def test_a_backup_after_a_kill(make, save_freq, kill_after):
    whole = backed_up_run(make, 0, "whole", save_freq)
    in_child(lambda: backed_up_run(make, 0, "broken", save_freq, kill_after), is_killed=True)
    assert_equal(backed_up_run(make, 1, "broken", save_freq), whole)


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.rand(), y


def reviews():
    for number in range(20):
        os.makedirs(f"texts/{number % 2}", exist_ok=True)
        with open(f"texts/{number % 2}/{number}.txt", "w") as file:
            file.write("a" * (number + 1))
    dataset = kerasish.utils.text_dataset_from_directory("texts", batch_size=5, verbose=False)
    dataset.read = lambda path: np.full(4, os.path.getsize(path), "float32")
    return dataset


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.utils.data.DataLoader(Jittered(*map(torch.from_numpy, data())), 5, shuffle=True),
        lambda: kerasish.utils.timeseries_dataset_from_array(
            data()[0][:, 0], data()[1], 4, batch_size=5, shuffle=True
        ),
        reviews,
    ],
)
def test_a_backup_with_data_that_draws_its_own_numbers(make):
    def run(seed, *watchers):
        model = noisy(seed)
        model.fit(make(), epochs=3, callbacks=watchers, **OPTIONS)
        return model.get_weights()

    in_child(lambda: run(0, BackupAndRestore("backup", 1), Kill(7)), is_killed=True)
    assert_equal(run(1, BackupAndRestore("backup", 1)), run(0))


def test_a_checkpoint_younger_than_the_backup_survives_a_kill():
    def run(scores, kill_after=-1):
        scorer = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))
        keeper = ModelCheckpoint("best.keras", "score", mode="min", save_best_only=True)
        watchers = [scorer, keeper, BackupAndRestore("backup", 7), Kill(kill_after)]
        noisy(0).fit(*data(), epochs=3, callbacks=watchers, **OPTIONS)

    in_child(lambda: run([3, 1, 1], 11), is_killed=True)
    best = os.stat("best.keras").st_ino, load_model("best.keras").get_weights()
    run([3, 2, 2])
    assert_equal((os.stat("best.keras").st_ino, load_model("best.keras").get_weights()), best)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"batch_size": 6}, "another run, which had batch_size=5, not 6"),
        ({"shuffle": False}, "another run, which had shuffle=True"),
        ({"units": 6}, "another model"),
        ({"optimizer": "sgd"}, "saved with Adam, but the model has SGD"),
    ],
)
def test_the_backup_of_another_run_is_refused(change, message):
    backup = BackupAndRestore("backup", delete_checkpoint=False)
    small_model().fit(*data(), callbacks=[backup], **OPTIONS)
    of_model = {key: change[key] for key in change.keys() & {"units", "optimizer"}}
    model = small_model(**of_model)
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"{message}.*delete it"):
        model.fit(*data(), callbacks=[backup], **OPTIONS | ({} if of_model else change))
    assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("delay", [0.0, 0.003, 0.011])
def test_ctrl_c_leaves_a_usable_model_and_its_history(delay):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, timer = noisy(0), threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        starter = LambdaCallback(on_epoch_begin=lambda epoch, logs: timer.start() if epoch == 2 else None)
        with pytest.raises(KeyboardInterrupt):
            model.fit(*data(), epochs=10**6, callbacks=[starter], **OPTIONS)
        assert len(model.history.history["loss"]) >= 2
        assert not model.training and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        model.save("model.keras")
        assert_equal(load_model("model.keras").predict(data()[0]), model.predict(data()[0]))
        return model.fit(*data(), **OPTIONS).history["loss"]

    assert np.isfinite(in_child(interrupted)).all()


def test_a_frozen_discriminator_still_trains_in_its_own_calls(tmp_path):
    critic = trained(small_model())
    critic.trainable = False
    combined = Sequential([Input((4,)), layers.Dense(4), critic])
    combined.compile("sgd", "sparse_categorical_crossentropy")
    twins = [reloaded(critic, tmp_path), reloaded(combined, tmp_path).layers[1]]
    for model in (critic, *twins):
        model.train_on_batch(*data())
    for twin in twins:
        assert_equal(twin.get_weights(), critic.get_weights())


def test_a_discriminator_left_trainable_is_not_trained_by_a_loaded_stack(tmp_path):
    critic = small_model()
    critic.trainable = False
    combined = Sequential([Input((4,)), layers.Dense(4), critic])
    combined.compile("sgd", "sparse_categorical_crossentropy")
    critic.trainable = True
    critic.train_on_batch(*data())
    twin = reloaded(combined, tmp_path)
    twin.train_on_batch(*data())
    assert_equal(twin.layers[1].get_weights(), critic.get_weights())


def test_columns_are_matched_by_name_after_a_reload(tmp_path):
    frame, model, twin = pd.DataFrame(data()[0], columns=list("abcd")), small_model(), small_model()
    model.fit(frame, data()[1], verbose=0)
    model.save_weights("model.weights.h5")
    twin.load_weights("model.weights.h5")
    for loaded in (twin, reloaded(model, tmp_path)):
        assert_equal(loaded.predict(frame[list("dcba")]), model.predict(frame))


def test_a_backup_keeps_the_second_of_pythons_pair_of_normal_draws():
    def run(seed, *watchers):
        draws = []
        drawer = LambdaCallback(on_epoch_begin=lambda *_: draws.append(random.gauss()))
        noisy(seed).fit(*data(), epochs=2, callbacks=[drawer, *watchers], **OPTIONS)
        return draws[-1]

    in_child(lambda: run(0, BackupAndRestore("backup"), Kill(7)), is_killed=True)
    assert run(1, BackupAndRestore("backup")) == run(0)


@pytest.mark.parametrize(("is_loaded", "rows"), [(False, 40), (True, 40), (True, 8)])
def test_an_epoch_without_steps_per_epoch_is_a_whole_pass(is_loaded, rows, tmp_path):
    model, x = kerasish.Sequential([kerasish.layers.Dense(1)]), np.ones((40, 2))
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], 4, steps_per_epoch=9, verbose=0)
    if is_loaded:
        model.save(tmp_path / "model.keras")
        model = kerasish.models.load_model(tmp_path / "model.keras")
    model.fit(x[:rows], x[:rows, 0], 4, 2, initial_epoch=1, verbose=0)
    assert model.optimizer.iterations == 9 + rows // 4
