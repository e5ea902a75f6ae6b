"""Resuming where nothing is inherited: no random state, default names, hashes or generated code."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from kerasish import callbacks, utils
from kerasish.models import load_model
from tests.saving.helpers import assert_equal, data, noisy_model

X, Y = data(23)


class Batches(utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[5 * index :][:5], Y[5 * index :][:5]


def loader():
    return [DataLoader(TensorDataset(torch.from_numpy(X), torch.from_numpy(Y)), 5, shuffle=True)]


SOURCES = {"arrays": lambda: [X, Y], "loader": loader, "dataset": lambda: [Batches()]}


def started(seed):
    utils.set_random_seed(seed)
    model = noisy_model()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def fitted(model, source, *watchers, epochs=3, **options):
    model.fit(*SOURCES[source](), batch_size=5, epochs=epochs, verbose=0, callbacks=watchers, **options)
    return model


def begin():
    """Save each run after an epoch. Then stop it in the second: the last by a sudden death, the others by Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    endings = [partial(signal.raise_signal, signal.SIGINT)] * 2 + [partial(os._exit, 9)]
    for source, ending in zip(SOURCES, endings, strict=True):
        fitted(started(0), source, epochs=1).save(f"{source}.keras")
        model = started(0)

        def stop(batch, logs, model=model, ending=ending):
            if int(model.optimizer.iterations) == 9:
                ending()

        try:
            fitted(
                model,
                source,
                callbacks.BackupAndRestore(source, 2),
                callbacks.LambdaCallback(on_train_batch_end=stop),
            )
        except KeyboardInterrupt:
            assert len(model.history.epoch) == 1 and np.isfinite(model.predict(X)).all()


def test_runs_go_on_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    child = subprocess.run([sys.executable, "-c", f"import {__name__} as t; t.begin()"], env=environment)
    assert child.returncode == 9
    for source in SOURCES:
        whole = fitted(started(0), source)
        loaded = fitted(load_model(f"{source}.keras"), source, initial_epoch=1)
        restored = fitted(started(1), source, callbacks.BackupAndRestore(source, 2))
        assert_equal(loaded.get_weights(), whole.get_weights())
        assert_equal(restored.get_weights(), whole.get_weights())
        assert restored.history.history == whole.history.history
