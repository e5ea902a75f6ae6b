"""What the base class does for every rule, shown on a few."""

import json
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kerasish import callbacks, saving
from kerasish.classic import SOM, Adaline, FuzzyART, Hopfield, Network, Perceptron

X = np.random.default_rng(0).normal(size=(50, 3))
Y = X @ [1, 2, 3]


class Mean(Network):
    remembered = ("rows",)
    rows, step_rows = 0, 20

    def build(self):
        self.mean = self.add_weight((self.features,), "zeros")

    def learn(self, x, y):
        self.rows += len(x)
        self.mean += (x - self.mean).sum(0) / self.rows
        return {"first": x[:, 0].mean()}

    def call(self, x):
        return x - self.mean


def test_a_rule_of_ones_own(tmp_path):
    network, heard = Mean(), []
    listener = callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: heard.append(logs["first"]))
    network.fit(X, verbose=0, callbacks=[listener])
    assert_allclose(heard, [X[:rows, 0].mean() for rows in (20, 40, 50)], atol=1e-6)
    network.save(tmp_path / "mean.keras")
    loaded = saving.load_model(tmp_path / "mean.keras", {"Mean": Mean})
    loaded.partial_fit(X + 2)
    assert_allclose(loaded.predict(X), X - X.mean(0) - 1, atol=1e-6)


def test_validation_and_the_callbacks_that_need_it(tmp_path):
    network = Adaline(0.1)
    helpers = [
        callbacks.EarlyStopping(min_delta=1e-3),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = network.fit(
        X, Y, epochs=30, verbose=0, callbacks=helpers, validation_data=(X[:9], Y[:9])
    ).history
    assert 1 < len(history["loss"]) < 30 and history["learning_rate"][:2] == [0.05, 0.025]
    assert history["val_loss"][-1] == pytest.approx(np.mean((network.predict(X[:9]) - Y[:9]) ** 2), abs=1e-7)
    assert "val_loss" in (tmp_path / "log.csv").read_text()


def test_callbacks_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(ValueError, match="only at the end of an epoch"):
        Adaline().fit(X, Y, callbacks=[callbacks.BackupAndRestore(tmp_path, save_freq=5)])
    with pytest.raises(ValueError, match=r"`learning_rate` must be .* 1], but got 1.5"):
        SOM((2, 2)).fit(X, callbacks=[callbacks.LearningRateScheduler(lambda epoch: 1.5)])
    with pytest.raises(ValueError, match="no learning rate"):
        Hopfield().fit(X > 0, callbacks=[callbacks.ReduceLROnPlateau()])


def test_validation_without_a_measure_is_refused_before_anything_is_learnt():
    network = Hopfield()
    with pytest.raises(ValueError, match="takes no validation data"):
        network.fit(X > 0, validation_split=0.2)
    assert not network.built


def test_a_rate_that_was_scheduled_down_to_zero_can_be_saved(tmp_path):
    helpers = [
        callbacks.LearningRateScheduler(lambda epoch: 0.0),
        callbacks.ModelCheckpoint(tmp_path / "a.keras"),
    ]
    Adaline().fit(X, Y, verbose=0, callbacks=helpers)
    assert saving.load_model(tmp_path / "a.keras").learning_rate == 0


def test_a_backup_keeps_the_best_checkpoint_and_belongs_to_its_data(tmp_path):
    def fit(rows, epochs, rate):
        helpers = [
            callbacks.LearningRateScheduler(lambda epoch: rate),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
            callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False),
        ]
        data = X[:rows], Y[:rows]
        return Adaline().fit(*data, epochs=epochs, verbose=0, callbacks=helpers, validation_data=(X, -Y))

    fit(50, 1, 0.001)
    losses = fit(50, 2, 0.1).history["val_loss"]
    assert saving.load_model(tmp_path / "best.keras").evaluate(X, -Y)["loss"] == losses[0] < losses[1]
    with pytest.raises(ValueError, match="another run, which had rows=50"):
        fit(40, 3, 0.1)


def test_terminate_on_nan_turns_the_error_into_a_message(capsys):
    network = Adaline(50)
    assert network.fit(X, Y, verbose=0, callbacks=[callbacks.TerminateOnNaN()]).epoch == []
    assert "unstable" in capsys.readouterr().out and network.kernel.isfinite().all()


def test_shuffling_keeps_rows_with_their_targets():
    shuffled, ordered = Adaline(0.1), Adaline(0.1)
    shuffled.fit(X, Y, shuffle=True, verbose=0)
    ordered.fit(X, Y, verbose=0)
    assert not torch.equal(shuffled.kernel, ordered.kernel)
    assert_allclose(shuffled.kernel.numpy()[:, 0], [1, 2, 3], atol=0.2)


def test_an_unseeded_network_resumes_exactly(tmp_path):
    network = SOM((2, 2))
    network.fit(X, verbose=0)
    network.save(tmp_path / "map.keras")
    network.fit(X, verbose=0)
    loaded = saving.load_model(tmp_path / "map.keras")
    loaded.fit(X, verbose=0)
    assert_array_equal(loaded.kernel.numpy(), network.kernel.numpy())


def test_a_generator_may_reuse_its_memory():
    def batches():
        buffer = np.empty((10, 3), "float32")
        for piece in np.split(X, 5):
            buffer[:] = piece
            yield buffer

    network = Mean()
    network.fit(batches(), verbose=0)
    assert_allclose(network.mean.numpy(), X.mean(0), atol=1e-6)


def test_data_that_no_rule_can_take():
    with pytest.raises(ValueError, match="no sample weights"):
        Adaline().fit(iter([(X, Y, np.ones(50))]))
    with pytest.raises(TypeError, match="holds text"):
        Mean().fit(["a", "b"])
    with pytest.raises(ValueError, match="one array, but holds 2"):
        Mean().fit({"a": X, "b": X})
    with pytest.raises(ValueError, match="different shapes"):
        Mean().fit(iter([X, X[:, :2]]))


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    wide, narrow = FuzzyART(), FuzzyART()
    wide.fit(np.random.rand(30, 3), verbose=0)
    narrow.fit(np.random.rand(30, 2), verbose=0)
    wide.save_weights(tmp_path / "wide.weights.h5")
    before = narrow.templates.numpy()
    with pytest.raises(ValueError, match="do not fit"):
        narrow.load_weights(tmp_path / "wide.weights.h5")
    with pytest.raises(ValueError, match="has 1 weights"):
        narrow.set_weights([np.ones((1, 4))] * 2)
    assert_array_equal(narrow.templates.numpy(), before)


def test_a_file_cannot_declare_more_templates_than_it_holds(tmp_path):
    network = FuzzyART()
    network.fit([[0.5, 0.5]], verbose=0)
    network.save(tmp_path / "honest.keras")
    with (
        zipfile.ZipFile(tmp_path / "honest.keras") as old,
        zipfile.ZipFile(tmp_path / "huge.keras", "w") as new,
    ):
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".json"):
                data = json.dumps(json.loads(data)).replace("[1, 4]", f"[{10**12}, 4]")
            new.writestr(name, data)
    with pytest.raises(ValueError, match="the file cannot hold"):
        saving.load_model(tmp_path / "huge.keras")


def test_a_validation_split_keeps_the_last_rows_out_of_everything():
    for make, data in [(Adaline, (X, Y)), (lambda: SOM((7, 7), seed=0), (X,))]:
        head, tail = [part[:40] for part in data], [part[40:] for part in data]
        expected = make().fit(*head, validation_data=tuple(tail), verbose=0).history
        assert make().fit(*data, validation_split=0.2, verbose=0).history == expected
    network = Adaline()
    logs = network.fit(X, Y, validation_data=[X, Y], verbose=0).history
    assert logs["val_loss"] == [network.evaluate(X, Y, verbose=0)["loss"]]
    with pytest.raises(ValueError, match="sorted by class"):
        Perceptron().fit(X, np.arange(50) // 10, validation_split=0.2)
    with pytest.raises(ValueError, match="not both"):
        Adaline().fit(X, Y, validation_split=0.2, validation_data=(X, Y))
