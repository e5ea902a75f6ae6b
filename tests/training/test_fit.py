"""What `fit`, `evaluate` and `predict` do, and what they refuse."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import kerasish
from kerasish import Input, Sequential, callbacks, layers, losses, optimizers
from tests.layers.contract import assert_close

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 4)).astype("float32")
LABELS = (X[:, 0] > 0).astype("int64") + (X[:, 1] > 0)
VALUES = X @ np.array([1, -2, 0.5, 0], "float32")
SPARSE = "sparse_categorical_crossentropy"


def model_with(units=1, activation=None, loss="mse", optimizer="sgd", **options):
    kerasish.utils.set_random_seed(0)
    model = Sequential([Input((4,)), layers.Dense(8, "tanh", name="hidden"), layers.Dense(units, activation)])
    model.compile(optimizer, loss, **options)
    return model


def with_value(array, index, value):
    array = array.astype("float32")
    array[index] = value
    return array


def test_the_first_snippet_learns_the_sample():
    model = Sequential()
    model.add(layers.Dense(32, input_dim=784))
    model.add(layers.Activation("sigmoid"))
    model.add(layers.Dense(10))
    model.add(layers.Activation("softmax"))
    assert isinstance(model, torch.nn.Module)
    assert sum(weight.numel() for weight in model.parameters()) == 25_450
    (x, y), (x_test, y_test) = kerasish.datasets.fashion_mnist.load_sample()
    model.compile("adam", SPARSE, metrics=["accuracy"])
    model.fit(x.reshape(-1, 784) / 255, y, epochs=10, verbose=0)
    predicted = model.predict(x_test.reshape(-1, 784) / 255).argmax(1)
    assert model.evaluate(x_test.reshape(-1, 784) / 255, y_test, verbose=0)[1] == pytest.approx(
        (predicted == y_test).mean()
    )
    assert (predicted == y_test).mean() > 0.8


MISTAKES = {
    "NaN in x": (
        lambda: model_with(),
        with_value(X, (391, 2), np.nan),
        VALUES,
        {},
        "NaN in x at row 391, column 2",
    ),
    "infinity in y": (
        lambda: model_with(),
        X,
        with_value(VALUES, 399, np.inf),
        {},
        "infinity in y at row 399",
    ),
    "NaN in validation": (
        lambda: model_with(),
        X,
        VALUES,
        {"validation_data": (X, with_value(VALUES, 7, np.nan))},
        "validation data has NaN",
    ),
    "lengths": (lambda: model_with(), X, VALUES[:-1], {}, "399"),
    "width": (lambda: model_with(), X[:, :3], VALUES, {}, r"\(None, 4\).*'hidden'.*, 3\)"),
    "no targets": (lambda: model_with(), X, None, {}, "no targets"),
    "broadcast": (lambda: model_with(3), X, VALUES, {}, "shape"),
    "label too large": (lambda: model_with(3, "softmax", SPARSE), X, with_value(LABELS, 398, 3), {}, "398"),
    "fractional label": (
        lambda: model_with(3, "softmax", SPARSE),
        X,
        with_value(LABELS, 398, 0.5),
        {},
        "0.5",
    ),
    "labels for one-hot": (
        lambda: model_with(3, "softmax", "categorical_crossentropy", metrics=["accuracy"]),
        X,
        LABELS,
        {},
        "sparse_categorical",
    ),
    "one-hot for labels": (
        lambda: model_with(3, "softmax", SPARSE),
        X,
        np.eye(3)[LABELS],
        {},
        "categorical_crossentropy",
    ),
    "softmax of one": (lambda: model_with(1, "softmax", "binary_crossentropy"), X, LABELS > 0, {}, "sigmoid"),
    "softmax as logits": (
        lambda: model_with(3, "softmax", losses.SparseCategoricalCrossentropy(from_logits=True)),
        X,
        LABELS,
        {},
        "from_logits",
    ),
    "raw scores": (lambda: model_with(3, None, SPARSE), X, LABELS, {}, "from_logits"),
    "class weight": (lambda: model_with(3, "softmax", SPARSE), X, LABELS, {"class_weight": {7: 2.0}}, "7"),
    "sorted classes": (
        lambda: model_with(3, "softmax", SPARSE),
        X,
        np.sort(LABELS),
        {"validation_split": 0.4},
        "[Ss]huffle",
    ),
    "text column": (lambda: model_with(), pd.DataFrame(X[:, :3]).assign(city="Oslo"), VALUES, {}, "city"),
    "spent generator": (lambda: model_with(), iter([(X, VALUES)]), None, {"epochs": 2}, "run dry"),
    "monitor": (
        lambda: model_with(),
        X,
        VALUES,
        {"callbacks": [callbacks.EarlyStopping("val_loss")]},
        "validation_data",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_before_any_weight_changes(name):
    make, x, y, options, message = MISTAKES[name]
    model = make()
    before = model.get_weights()
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(x, y, verbose=0, **options)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch", "test_on_batch"])
def test_training_before_compile(method):
    with pytest.raises(ValueError, match=f"compiled before `{method}`"):
        getattr(Sequential([layers.Dense(1)]), method)(X, VALUES)


@pytest.mark.parametrize(
    ("argument", "name", "nearest"),
    [
        ("optimizer", "adm", "Adam"),
        ("loss", "mean_square_error", "mean_squared_error"),
        ("metrics", ["acuracy"], "ccuracy"),
    ],
)
def test_unknown_names_get_the_nearest(argument, name, nearest):
    with pytest.raises(ValueError, match=f"Did you mean '.?{nearest}'"):
        model_with(**{argument: name})


def test_a_generator_that_runs_dry_in_mid_run():
    with pytest.raises(ValueError, match="ran dry after 1 of 2 steps in epoch 2"):
        model_with().fit(iter([(X, VALUES)] * 3), steps_per_epoch=2, epochs=2, verbose=0)


def test_a_stream_is_checked_batch_by_batch():
    with pytest.raises(ValueError, match="NaN in x at row 5"):
        model_with().fit([(X, VALUES), (with_value(X, (5, 0), np.nan), VALUES)], verbose=0)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_divergence_stops_training_and_leaves_finite_weights(run_eagerly):
    model = model_with(optimizer=optimizers.SGD(50.0, momentum=0.9), run_eagerly=run_eagerly)
    with pytest.raises(FloatingPointError, match="learning rate"):
        model.fit(X, VALUES, epochs=20, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert all(variable.isfinite().all() for variable in model.optimizer.variables)
    model.fit(X, VALUES, epochs=20, verbose=0, callbacks=[callbacks.TerminateOnNaN()])
    assert len(model.history.epoch) < 20


def test_a_last_update_that_overflows_is_undone():
    model = model_with(optimizer=optimizers.SGD(1e38))
    before = model.get_weights()
    with pytest.raises(FloatingPointError):
        model.train_on_batch(X, VALUES * 1e3)
    assert_close(model.get_weights(), before, 0)


def test_divergence_takes_back_the_moving_statistics_too():
    model = Sequential([Input((4,)), layers.BatchNormalization(), layers.Dense(1)])
    model.compile(optimizers.SGD(1e38), "mse")
    before = model.get_weights()
    with pytest.raises(FloatingPointError):
        model.fit(X, VALUES * 1e3, verbose=0)
    assert_close(model.get_weights(), before, 0)


def test_nan_that_the_users_loss_reads_as_missing_is_accepted():
    model = model_with(
        loss=lambda y_true, y_pred: torch.where(y_true.isnan(), 0, y_true.nan_to_num() - y_pred) ** 2
    )
    history = model.fit(X, with_value(VALUES, slice(0, None, 3), np.nan), epochs=5, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] / 2


def test_predict_refuses_nan():
    for rows in (X[:3], X):
        with pytest.raises(ValueError, match="row 2, column 1"):
            model_with().predict(with_value(rows, (2, 1), np.nan))


def test_predict_counts_rows_across_batches():
    with pytest.raises(ValueError, match="row 25, column 1"):
        model_with().predict(with_value(X[:40], (25, 1), np.nan), 10)


def test_a_confidently_wrong_unit_still_learns():
    model = Sequential([Input((1,)), layers.Dense(2), layers.Activation("softmax")])
    model.set_weights([np.array([[0.0, 40.0]]), np.zeros(2)])
    model.compile(optimizers.SGD(1.0), SPARSE)
    assert model.train_on_batch(np.ones((1, 1)), np.zeros(1)) == pytest.approx(40)
    assert_close(model.get_weights()[0], np.array([[1.0, 39.0]]))


KINDS = {
    "lists": lambda: (X.tolist(), LABELS.tolist()),
    "float64, Fortran": lambda: (np.asfortranarray(X, "float64"), LABELS.astype("float64")[:, None]),
    "tensors": lambda: (torch.tensor(X), torch.tensor(LABELS)),
    "frames": lambda: (
        pd.DataFrame(X, index=range(400, 0, -1)),
        pd.Series(LABELS, index=range(400, 0, -1), dtype="Int64"),
    ),
    "loader": lambda: (torch.utils.data.DataLoader(list(zip(X, LABELS, strict=True)), 32), None),
    "batches": lambda: ([(X[i : i + 32], LABELS[i : i + 32]) for i in range(0, 400, 32)], None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_trains_alike(kind):
    def run(x, y):
        model = model_with(3, "softmax", SPARSE, metrics=["accuracy"])
        history = model.fit(x, y, epochs=2, shuffle=False, verbose=0).history
        return model.get_weights(), history, model.evaluate(x, y, verbose=0), model.predict(x)

    assert_close(run(*KINDS[kind]()), run(X, LABELS), 1e-6)


def test_bytes_do_not_wrap_around():
    class Centred(kerasish.Model):
        def call(self, inputs):
            return inputs - 128

    inputs = Input((1,))
    for model in (Centred(), kerasish.Model(inputs, inputs - 128)):
        assert model.predict(np.array([[3]], "uint8")).item() == -125


def test_reordered_columns_are_matched_by_name():
    frame, model = pd.DataFrame(X, columns=list("abcd")), model_with()
    model.fit(frame, VALUES, verbose=0)
    assert_close(model.predict(frame[list("dcba")]), model.predict(X), 0)


def test_user_code_cannot_change_the_users_array():
    x, model = X.copy(), Sequential([torch.nn.ReLU(inplace=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, VALUES, shuffle=False, validation_data=(x, VALUES), verbose=0)
    model.predict(x)
    assert_close(x, X, 0)


def test_results_do_not_depend_on_the_batch_size():
    model = model_with(3, "softmax", SPARSE, metrics=["accuracy"])
    for batch_size in (7, 400):
        assert_close(
            model.evaluate(X, LABELS, batch_size, verbose=0), model.evaluate(X, LABELS, verbose=0), 1e-6
        )
        assert_close(model.predict(X, batch_size), model.predict(X), 1e-6)


def test_steps_per_epoch_goes_on_through_the_data():
    whole, cut = model_with(), model_with()
    whole.fit(X, VALUES, 40, epochs=2, shuffle=False, verbose=0)
    cut.fit(X, VALUES, 40, epochs=5, steps_per_epoch=4, shuffle=False, verbose=0)
    assert_close(cut.get_weights(), whole.get_weights(), 0)


def test_watching_batches_does_not_change_the_run():
    seen, plain, watched = [], model_with(), model_with(steps_per_execution=5)
    for model, hooks in (
        (plain, []),
        (watched, [callbacks.LambdaCallback(on_batch_end=lambda step, logs: seen.append(step))]),
    ):
        kerasish.utils.set_random_seed(1)
        model.fit(X, VALUES, verbose=0, callbacks=hooks)
    assert seen == [4, 9, 12]
    assert_close(watched.get_weights(), plain.get_weights(), 0)


def test_a_callback_may_evaluate_and_predict_in_mid_epoch():
    def run(action):
        model = model_with(metrics=["mae"])
        hook = callbacks.LambdaCallback(on_batch_end=lambda *_: action(model))
        return model.fit(X, VALUES, verbose=0, callbacks=[hook]).history

    assert run(lambda model: (model.evaluate(X, -VALUES, verbose=0), model.predict(X))) == run(
        lambda model: None
    )


def test_an_interrupt_leaves_a_usable_model_and_its_history():
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    model = model_with()
    with pytest.raises(KeyboardInterrupt):
        model.fit(
            X, VALUES, epochs=5, verbose=0, callbacks=[callbacks.LambdaCallback(on_epoch_begin=interrupt)]
        )
    assert not model.training and len(model.history.history["loss"]) == 2
    assert model.fit(X, VALUES, verbose=0).history["loss"][0] < 1


def test_a_layer_unfrozen_between_two_fits_trains():
    model = model_with(optimizer="adam")
    hidden = model.get_layer("hidden")
    before, hidden.trainable = hidden.get_weights(), False
    model.fit(X, VALUES, verbose=0)
    assert_close(hidden.get_weights(), before, 0)
    hidden.trainable = True
    model.fit(X, VALUES, verbose=0)
    assert not np.allclose(hidden.get_weights()[0], before[0])


def test_nothing_to_train_is_refused():
    model = model_with()
    model.trainable = False
    with pytest.raises(ValueError, match="no trainable weights"):
        model.fit(X, VALUES)


def test_each_part_of_a_gan_trains_in_its_own_call():
    discriminator, generator = (
        model_with(1, "sigmoid", "binary_crossentropy"),
        Sequential([Input((4,)), layers.Dense(4)]),
    )
    discriminator.trainable = False
    stacked = Sequential([generator, discriminator])
    stacked.compile("adam", "binary_crossentropy")
    for model, moved in [(discriminator, [True, False]), (stacked, [False, True])] * 2:
        before = discriminator.get_weights()[0], generator.get_weights()[0]
        model.train_on_batch(X, LABELS > 0)
        after = discriminator.get_weights()[0], generator.get_weights()[0]
        assert [not np.array_equal(*pair) for pair in zip(before, after, strict=True)] == moved
    assert not discriminator.trainable


def test_a_torch_optimizer_gives_the_torch_loops_weights():
    ours, plain = model_with(), model_with()
    ours.compile(torch.optim.Adam(ours.parameters(), 0.01), torch.nn.MSELoss())
    ours.fit(X, VALUES, 100, shuffle=False, verbose=0)
    optimizer = torch.optim.Adam(plain.parameters(), 0.01)
    for x, y in zip(torch.tensor(X).split(100), torch.tensor(VALUES).split(100), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(plain(x)[:, 0], y).backward()
        optimizer.step()
    assert_close(ours.get_weights(), plain.get_weights(), 1e-6)


def test_fit_makes_no_copy_of_a_float32_array():
    x, model = np.ones((2_000_000, 4), "float32"), model_with()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        model.fit(x, x[:, :1].copy(), batch_size=50_000, shuffle=False, verbose=0)
        numpy_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(numpy_peak, *(event.cpu_memory_usage for event in profile.events())) < x.nbytes / 2


def test_predicting_on_ever_new_batch_sizes_keeps_nothing():
    def live_objects(sizes):
        for rows in sizes:
            model.predict(X[:rows])
        gc.collect()
        return len(gc.get_objects())

    model = model_with()
    assert -live_objects([1, 40, 400]) + live_objects(range(1, 400)) < 50


def test_a_second_call_goes_on_inside_the_pass_where_the_first_stopped():
    x = np.random.default_rng(0).normal(size=(28, 3))

    def trained(*ends):
        kerasish.utils.set_random_seed(0)
        model = kerasish.Sequential([kerasish.Input((3,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        for start, end in zip((0, *ends), ends, strict=False):
            model.fit(x, x[:, 0], 4, epochs=end, initial_epoch=start, steps_per_epoch=5, verbose=0)
        return model.get_weights()[0]

    assert np.array_equal(trained(2, 4), trained(4))


@pytest.mark.parametrize(("rows", "batch_size"), [(32, 4), (28, 2)])
def test_a_second_call_with_other_batches_starts_a_new_pass(rows, batch_size):
    model, fresh = model_with(), model_with()
    model.fit(X[:28], VALUES[:28], 4, steps_per_epoch=3, shuffle=False, verbose=0)
    fresh.set_weights(model.get_weights())
    for each in (model, fresh):
        each.fit(X[:rows], VALUES[:rows], batch_size, 2, initial_epoch=1, shuffle=False, verbose=0)
    assert_close(model.get_weights(), fresh.get_weights(), 1e-6)
