"""A backup is resumed by the run that made it, and by no other."""

import functools
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from kerasish import Input, Sequential, callbacks, classic, layers, losses, optimizers, regularizers, utils
from kerasish.models import load_model
from kerasish.preprocessing.image import ImageDataGenerator
from tests.saving.helpers import data

X, Y = data(24)
ROWS = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
# They begin alike, as most folds do.
FOLDS = np.arange(16), np.r_[:8, 16:24]
BACKUP = Path("b/latest.backup")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(optimizer="sgd", loss="mse", rate=0.1, loss_weights=None, **options):
    stack = [layers.Flatten(), layers.Dense(3, **options), layers.Dropout(rate), layers.Dense(1)]
    model = Sequential(stack)
    model.compile(optimizer, loss, loss_weights, run_eagerly=True)
    return model


def run(model, *args, stops=False, more=(), **options):
    """Return the epochs that ran. With `stops`, the third is interrupted."""
    ran = []

    def begin(epoch, logs):
        if stops and epoch == 2:
            raise KeyboardInterrupt
        ran.append(epoch)

    watchers = [*more, callbacks.BackupAndRestore("b"), callbacks.LambdaCallback(on_epoch_begin=begin)]
    try:
        model.fit(*args, epochs=3, verbose=0, callbacks=watchers, **options)
    except KeyboardInterrupt:
        assert stops
    return ran


def assert_refused(message, *args, **options):
    before = BACKUP.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(*args, **options)
    assert BACKUP.read_bytes() == before


class Augmented(utils.PyDataset):
    """It shuffles itself, draws from a generator of its own, counts, caches and resamples."""

    def __init__(self, rows):
        self.random, self.reads, self.cache = np.random.default_rng(), 0, {}
        order = self.random.permutation(rows)
        self.x, self.y = X[order], Y[order]
        self.on_epoch_end()

    def on_epoch_end(self):
        self.chosen = self.random.choice(16, 16)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        rows = self.cache[index] = self.chosen[4 * index :][:4]
        return self.x[rows] + self.random.random(), self.y[rows]


class Numbered(Dataset):
    def __init__(self, rows):
        self.first = int(rows[-1]) - 15

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return X[self.first + index], Y[self.first + index]


class OfFrame(Numbered):
    def __init__(self, rows):
        self.frame = pd.DataFrame({"row": rows, "name": list(map(str, rows))}).sample(frac=1)

    def __getitem__(self, index):
        return X[self.frame.row.iloc[index]], 0.0


def enclosing(rows):
    class Enclosed(utils.PyDataset):
        num_batches = 4

        def __getitem__(self, index):
            return X[rows[4 * index :][:4]], Y[rows[4 * index :][:4]]

    return Enclosed()


def endless(x, y):
    while True:
        rows = np.random.choice(len(x), 4)
        yield x[rows] + np.random.rand(), y[rows]


class Maker:
    def __init__(self, rows):
        self.rows, self.unreadable = rows, torch.ones(3, device="meta")

    def batches(self):
        yield from endless(X[self.rows], Y[self.rows])


def texts(rows):
    """The same names in another folder each time."""
    root = Path(os.urandom(4).hex()).absolute()
    for place, row in enumerate(rows):
        (root / str(place % 2)).mkdir(parents=True, exist_ok=True)
        (root / str(place % 2) / f"{place}.txt").write_text(str(row))
    dataset = utils.text_dataset_from_directory(root, batch_size=4, verbose=False)
    dataset.read = lambda path: X[int(Path(path).read_text())]
    return dataset


def shuffled(rows):
    order = np.random.permutation(rows)
    return X[order], Y[order]


def batches(rows):
    return [(X[part], Y[part]) for part in np.split(rows, 4)]


SOURCES = {
    "arrays": shuffled,
    "targets": lambda rows: (X[:16], Y[rows]),
    "paired otherwise": lambda rows: (X[:16], np.roll(Y[:16], rows[-1] - 15)),
    "frame": lambda rows: (pd.DataFrame(X[rows]), Y[rows]),
    "loader": lambda rows: [DataLoader(TensorDataset(*map(torch.from_numpy, shuffled(rows))), 4, True)],
    "loader paired otherwise": lambda rows: [
        DataLoader(TensorDataset(ROWS.tensors[0], ROWS.tensors[1].roll(int(rows[-1]))), 4)
    ],
    "subset": lambda rows: [Subset(ROWS, rows.tolist())],
    "sampler": lambda rows: [DataLoader(ROWS, 4, sampler=SubsetRandomSampler(rows))],
    "augmented": lambda rows: [Augmented(rows)],
    "numbered": lambda rows: [Numbered(rows)],
    "of a frame": lambda rows: [OfFrame(rows)],
    "enclosing": lambda rows: [enclosing(rows)],
    "generator": lambda rows: [endless(X[rows], Y[rows])],
    "cycle": lambda rows: [itertools.cycle(batches(rows))],
    "cycle of a loader": lambda rows: [itertools.cycle(DataLoader(Subset(ROWS, rows), 4, True))],
    "method": lambda rows: [Maker(rows).batches()],
    "files": lambda rows: [texts(rows)],
    "flow": lambda rows: [
        ImageDataGenerator(rotation_range=9).flow(X[rows].reshape(-1, 2, 2, 1), Y[rows], 4)
    ],
    "windows": lambda rows: [
        utils.timeseries_dataset_from_array(X[rows], Y[rows], 2, batch_size=4, shuffle=True)
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_only_the_same_data_resumes(kind):
    options = {"steps_per_epoch": 4} if kind.startswith(("generator", "cycle", "method")) else {}
    assert run(made(), *SOURCES[kind](FOLDS[0]), stops=True, **options) == [0, 1]
    assert_refused("other data", made(), *SOURCES[kind](FOLDS[1]), **options)
    assert run(made(), *SOURCES[kind](FOLDS[0]), **options) == [2]


def test_any_changed_number_is_noticed():
    run(made(), X, Y, stops=True, shuffle=False)
    rng = np.random.default_rng(0)
    for _ in range(8):
        x = X.copy()
        x.view("uint32")[rng.integers(24), rng.integers(4)] ^= np.uint32(1 << rng.choice([0, 11, 23, 31]))
        assert_refused("other data", made(), x, Y, shuffle=False)
    assert_refused("other data", made(), X[::-1], Y[::-1], shuffle=False)
    assert_refused("other data", made(), X, Y, shuffle=False, sample_weight=X[:, 0] ** 2)
    assert_refused("class_weight", made(), X, Y, shuffle=False, class_weight={0: 1, 1: 2})


def decaying(steps):
    return {"optimizer": optimizers.SGD(optimizers.schedules.CosineDecay(0.1, steps))}


@pytest.mark.parametrize(
    "message, settings",
    [
        ("learning_rate=0.1, not 0.2", lambda n: {"optimizer": optimizers.SGD(n / 10)}),
        ("momentum=0.1, not 0.2", lambda n: {"optimizer": optimizers.SGD(momentum=n / 10)}),
        ("decay_steps=1, not 2", decaying),
        ("rate=0.1, not 0.2", lambda n: {"rate": n / 10}),
        ("activation=relu, not tanh", lambda n: {"activation": ["relu", "tanh"][n - 1]}),
        ("l2=1.0, not 2.0", lambda n: {"kernel_regularizer": regularizers.L2(n)}),
        ("delta=1.0, not 2.0", lambda n: {"loss": losses.Huber(n)}),
        ("loss_weights", lambda n: {"loss_weights": [n]}),
        ("trainable|frozen", lambda n: {"trainable": n == 1}),
    ],
)
def test_only_the_same_settings_resume(message, settings):
    run(made(**settings(1)), X, Y, stops=True)
    assert_refused(message, made(**settings(2)), X, Y)
    assert run(made(**settings(1)), X, Y) == [2]


def test_what_callbacks_changed_is_no_other_setting():
    def change(epoch, logs):
        model.optimizer.momentum = model.layers[2].rate = (epoch + 2) / 10

    more = [
        callbacks.LambdaCallback(on_epoch_begin=change),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        callbacks.ModelCheckpoint("a.keras"),
    ]
    model = made()
    run(model, X, Y, stops=True, more=more)
    assert run(model, X, Y, stops=True, more=more) == []
    assert run(model, X, Y, more=more) == [2]
    run(made(), X, Y, stops=True, more=more[1:])
    assert run(load_model("a.keras"), X, Y, more=more[1:]) == [2]


def test_a_rate_that_is_assigned_after_an_interruption_is_not_overridden():
    run(model := made(), X, Y, stops=True)
    model.optimizer.learning_rate = 0.5
    assert_refused("learning_rate", model, X, Y)


def test_a_classic_network():
    run(classic.Adaline(0.01), X, Y, stops=True)
    assert_refused("other data", classic.Adaline(0.01), X, 1 - Y)
    assert_refused("learning_rate", classic.Adaline(0.02), X, Y)
    assert run(classic.Adaline(0.01), X, Y) == [2]


def test_a_backup_of_version_1():
    BACKUP.parent.mkdir()
    shutil.copy(Path(__file__).parent / "files/version_1.backup", BACKUP)
    model = Sequential([Input((4,)), layers.Dropout(0.3), layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=True)
    assert run(model, X, Y, batch_size=8) == [2]
    np.testing.assert_allclose(
        model.get_weights()[0].ravel(), [-1.0801473, -0.8559916, -0.464008, -1.0278291], atol=1e-6
    )


def by_number(fold):
    while True:
        yield from ((X[FOLDS[fold]][part], Y[FOLDS[fold]][part]) for part in (slice(8), slice(8, 16)))


def by_file(path):
    while True:
        yield from ((X[rows], Y[rows]) for rows in np.load(path).reshape(2, 8))


def by_archive(fold):
    class Archived(Dataset):
        def __init__(self):
            np.savez("rows.npz", x=X[FOLDS[fold]])
            self.archive = np.load("rows.npz")

        def __len__(self):
            return 16

        def __getitem__(self, row):
            return self.archive["x"][row], 0.0

    return DataLoader(Archived(), 8)


def with_file(fold):
    np.save("rows.npy", FOLDS[fold])
    return by_file("rows.npy")


@pytest.mark.parametrize("stream", [by_number, with_file, by_archive])
def test_a_fold_is_known_by_what_its_stream_was_given(stream):
    run(made(), stream(0), steps_per_epoch=2, stops=True)
    with pytest.raises(ValueError, match="other data"):
        run(made(), stream(1), steps_per_epoch=2)
    assert run(made(), stream(0), steps_per_epoch=2)[0] == 2


def test_a_global_array_counts_inside_a_comprehension(monkeypatch):
    """Before Python 3.12, a comprehension is a function of its own."""

    def batches():
        while True:
            yield np.stack([X[row] for row in range(8)]), Y[:8]

    run(made(), batches(), steps_per_epoch=1, stops=True)
    monkeypatch.setitem(globals(), "X", np.r_[X[:8], -X[8:]])
    assert_refused("other data: x.X differs", made(), batches(), steps_per_epoch=1)


def test_a_partial_as_a_setting():
    activation = functools.partial(torch.clamp, min=0)
    run(made(activation=activation), X, Y, stops=True)
    assert run(made(activation=activation), X, Y) == [2]
