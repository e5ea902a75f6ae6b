"""Callbacks in the real training loop."""

import csv

import numpy as np
import pytest

from kerasish import callbacks, layers, models, optimizers

X = np.random.default_rng(0).random((24, 3), "float32")
Y = X.sum(axis=1, keepdims=True)


def compiled(rate=0.1, layers=layers, models=models, optimizers=optimizers):
    model = models.Sequential([layers.Input((3,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizers.SGD(rate), "mse", metrics=["mae"])
    return model


@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")
def test_a_run_with_several_callbacks_equals_that_of_keras(keras):
    def run(model, module):
        chosen = [
            module.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            module.ReduceLROnPlateau("val_mae", factor=0.5, patience=1),
            module.EarlyStopping(patience=3, restore_best_weights=True),
        ]
        options = {"validation_data": (X, -Y), "shuffle": False, "verbose": 0, "callbacks": chosen}
        history = model.fit(X, Y, batch_size=12, epochs=9, **options)
        return history.history | dict(enumerate(model.get_weights()))

    ours = run(compiled(), callbacks)
    theirs = run(compiled(0.1, keras.layers, keras.models, keras.optimizers), keras.callbacks)
    assert ours.keys() == theirs.keys() and len(ours["loss"]) == 4
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-4)


def test_validation_freq(tmp_path, capsys):
    chosen = [callbacks.EarlyStopping(patience=1), callbacks.CSVLogger(tmp_path / "log")]
    compiled(0.01).fit(
        X, Y, batch_size=8, epochs=9, validation_data=(X, -Y), validation_freq=2, callbacks=chosen
    )
    rows = csv.DictReader((tmp_path / "log").read_text().splitlines())
    assert [row["val_loss"] == "NA" for row in rows] == [True, False, True, False]
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" - ")[:2] for line in lines] == [[f"Epoch {n}/9", "3 steps"] for n in range(1, 5)]


def test_a_wrong_monitor():
    with pytest.raises(ValueError, match="Did you mean 'mae'"):
        compiled().fit(X, Y, verbose=0, callbacks=[callbacks.EarlyStopping("maee")])


def test_batch_hooks_see_every_step():
    seen = []
    hook = callbacks.LambdaCallback(on_batch_end=lambda batch, logs: seen.append((batch, logs["loss"])))
    history = compiled().fit(X, Y, batch_size=10, epochs=2, verbose=0, callbacks=[hook])
    assert [batch for batch, _ in seen] == [0, 1, 2] * 2
    assert [loss for _, loss in seen[2::3]] == history.history["loss"]


def test_terminate_on_nan():
    model = compiled(1e12)
    history = model.fit(X, Y, batch_size=4, epochs=5, verbose=0, callbacks=[callbacks.TerminateOnNaN()])
    assert len(history.epoch) < 5
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_save_freq_counts_batches_not_executions(tmp_path, monkeypatch):
    model, saved = compiled(), []
    model.compile("sgd", "mse", steps_per_execution=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(model), "save", lambda self, path: saved.append(path), raising=False)
    checkpoint = callbacks.ModelCheckpoint("{epoch}-{batch}.keras", save_freq=4)
    model.fit(X, Y, batch_size=4, epochs=2, verbose=0, callbacks=[checkpoint])
    assert saved == ["1-4.keras", "2-2.keras", "2-6.keras"]
    saved.clear()
    model.fit(
        X, Y, batch_size=4, verbose=0, callbacks=[callbacks.ModelCheckpoint("{batch}.keras", save_freq=3)]
    )
    assert saved == ["4.keras", "6.keras"]
