"""What a user might run with or without torchrun. `test_parallel.py` runs it both ways and compares."""

import contextlib
import io
import os
import pickle
import signal
import warnings
from pathlib import Path

import numpy as np
import torch

import kerasish
from kerasish import callbacks, layers, losses, metrics, ops, processes
from tests.devices.helpers import cpu_as_gpu
from tests.training.helpers import count_eager_steps

# Scenarios whose results must be those of one process, and others that are only run under torchrun.
SAME, OTHERS = {}, {}


def among(table):
    return lambda scenario: table.setdefault(scenario.__name__, scenario)


def table(rows=43, classes=3):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 5)).astype("float32"), rng.integers(0, classes, rows)


def network(
    *middle, loss="sparse_categorical_crossentropy", optimizer="sgd", metrics=("accuracy",), **options
):
    model = kerasish.Sequential(
        [kerasish.Input((5,)), layers.Dense(6, "tanh"), *middle, layers.Dense(3, "softmax")]
    )
    model.compile(optimizer, loss, metrics=list(metrics), **({"jit_compile": False} | options))
    return model


def outcome(model, *data, **options):
    with count_eager_steps() as eager:
        history = model.fit(*data, **({"epochs": 2, "verbose": 0} | options)).history
    return {"weights": model.get_weights(), "history": history, "eager steps": len(eager)}


@among(SAME)
def uneven_rows_down_to_one_in_generated_code():
    model = network(optimizer=kerasish.optimizers.Adam(0.01, global_clipnorm=0.5), jit_compile="auto")
    return outcome(model, *table(), batch_size=7, validation_data=table(12), validation_batch_size=11)


@among(SAME)
def eager_steps_with_class_weights():
    return outcome(network(run_eagerly=True), *table(), batch_size=7, class_weight={0: 3.0, 1: 0.5})


@among(SAME)
def masks_weights_penalties_and_two_outputs():
    rng, ids = np.random.default_rng(0), kerasish.Input((6,), dtype="int64")
    x = rng.integers(1, 9, (23, 6)) * (np.arange(6) < rng.integers(0, 7, (23, 1)))
    x[:2] = 0  # All of the first process's rows of one batch are padding.
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")(
        layers.Embedding(9, 4, mask_zero=True)(ids)
    )
    outputs = [layers.Dense(3, "softmax", name="tag")(hidden), layers.Dense(1, name="size")(hidden)]
    model = kerasish.Model(ids, outputs)
    model.compile(
        kerasish.optimizers.SGD(0.1),
        ["sparse_categorical_crossentropy", losses.MeanSquaredError(reduction="mean_with_sample_weight")],
        [1.0, 0.3],
        weighted_metrics=[["accuracy"], ["mae"]],
        jit_compile=False,
    )
    y = [rng.integers(0, 3, (23, 6)), rng.normal(size=(23, 6, 1))]
    weights = [rng.random(23), rng.random((23, 6))]
    return outcome(model, x, y, sample_weight=weights, batch_size=5, shuffle=False, validation_split=0.3)


@among(SAME)
def counting_metrics():
    x, y = table(classes=2)
    model = kerasish.Sequential([layers.Dense(1, "sigmoid")])
    counts = [metrics.TruePositives(name="tp"), metrics.AUC(name="auc"), metrics.F1Score(threshold=0.5)]
    model.compile("sgd", "binary_crossentropy", metrics=counts, jit_compile=False)
    return outcome(model, x, y[:, None], batch_size=7, validation_split=0.3)


class LargestError(metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.largest = self.add_variable()

    def update_state(self, y_true, y_pred):
        self.largest.assign(torch.maximum(self.largest, (y_true - y_pred).abs().max()))

    def result(self):
        return self.largest


@among(SAME)
def losses_and_metrics_that_relate_rows():
    def correlation(y_true, y_pred):
        return -ops.mean(y_true * (y_pred - ops.mean(y_pred, 0))) / (0.1 + ops.sum(y_pred * y_pred))

    (x, y), results = table(), []
    for loss, metric in (
        (correlation, "mae"),
        (losses.Dice(), "mae"),
        (losses.MeanSquaredError(reduction="sum"), "mae"),
        ("categorical_crossentropy", LargestError()),
        ("mse", metrics.R2Score()),
    ):
        model = network(loss=loss, metrics=[metric], optimizer=kerasish.optimizers.SGD(0.1))
        results.append(outcome(model, x, np.eye(3)[y], batch_size=7, validation_split=0.2))
    return results


class Penalized(layers.Layer):
    def call(self, inputs):
        self.add_loss(0.05 * ops.sum(inputs**2))
        self.add_loss(ops.mean(inputs**4))
        return inputs


class OwnLoss(kerasish.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return ops.std(y_pred[:, 0] - x[:, 0]) + ops.sum(self.weights[0] ** 2) + sum(self.losses)


@among(SAME)
def added_losses_that_are_sums_or_means():
    own = OwnLoss([layers.Dense(4, "tanh"), Penalized(), layers.Dense(3)])
    own.compile("sgd")
    return [outcome(model, *table(40), batch_size=7) for model in (network(Penalized()), own)]


@among(SAME)
def synchronized_batch_normalization():
    return [
        outcome(network(layers.BatchNormalization(synchronized=True), **options), *table(), batch_size=7)
        for options in ({"jit_compile": "auto"}, {"run_eagerly": True})
    ]


class Branching(layers.Layer):
    def build(self, input_shape):
        self.rare, self.unused = self.add_weight((), "ones"), self.add_weight((), "ones")

    def call(self, inputs):
        is_rare = inputs[:, :1] > 0.8
        return torch.where(is_rare, inputs * self.rare, inputs) if is_rare.any() else inputs


@among(SAME)
def a_weight_that_only_some_rows_reach():
    return outcome(
        network(Branching(), optimizer=kerasish.optimizers.AdamW(0.01, 0.5)), *table(), batch_size=7
    )


@among(SAME)
def streams():
    x, y = table()

    def batches():
        while True:
            rows = np.random.permutation(len(x))[: np.random.randint(1, 6)]
            yield x[rows], y[rows]

    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = torch.utils.data.DataLoader(rows, 7, shuffle=True)
    return outcome(network(run_eagerly=True), batches(), steps_per_epoch=6), outcome(network(), loader)


class OwnStep(kerasish.Sequential):
    def train_step(self, data):
        loss = self.compute_loss(data[0], data[1], self(data[0]))
        self.optimizer.apply(torch.autograd.grad(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Tally(layers.Layer):
    def __init__(self, combine):
        super().__init__()
        self.combine, self.seen = combine, self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.seen.assign(self.combine(self.seen, inputs.detach()))
        return inputs


class Mixed(layers.Layer):
    def call(self, inputs):
        self.add_loss(ops.mean(inputs**2) + 0.01 * ops.sum(inputs**2))
        return inputs


@among(SAME)
def statistics_that_cannot_be_split():
    tallies = (lambda seen, x: seen + len(x), lambda seen, x: seen.maximum(x.max()), lambda seen, x: seen + 1)
    return [outcome(network(layer), *table(20), batch_size=7) for layer in (*map(Tally, tallies), Mixed())]


@among(SAME)
def batches_that_cannot_be_split():
    own = OwnStep([layers.Dense(3, "softmax")])
    own.compile("sgd", "sparse_categorical_crossentropy")
    mixing = network(layers.Lambda(lambda x: x - ops.mean(x, 0)))
    stateful = kerasish.Sequential([kerasish.Input((5, 1), batch_size=4), layers.SimpleRNN(1, stateful=True)])
    stateful.compile("sgd", "mse", run_eagerly=True)
    x, y = table(12)
    return outcome(own, x, y), outcome(mixing, x, y), outcome(stateful, x[..., None], y, batch_size=4)


@among(SAME)
def evaluating_predicting_and_single_batches():
    model, (x, y) = network(), table()
    results = [model.train_on_batch(x[:5], y[:5]), model.test_on_batch(x, y)]
    results += [model.evaluate(x, y, size, verbose=0) for size in (None, 7)]
    return results + [model.predict(x, size, verbose=0) for size in (None, 7, 64)]


@among(SAME)
def callbacks_and_files():
    model, (x, y), seen = network(), table(), []
    hooks = [
        callbacks.ModelCheckpoint("best.keras", save_best_only=True, verbose=1),
        callbacks.CSVLogger("log.csv"),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=9, verbose=1),
        callbacks.EarlyStopping(patience=2, min_delta=9, verbose=1, restore_best_weights=True),
        callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: seen.append(logs["loss"]),
            on_epoch_end=lambda epoch, logs: seen.append(model.evaluate(x, y, 7, verbose=0)),
        ),
    ]
    model.summary()
    result = outcome(model, x, y, batch_size=7, epochs=9, validation_split=0.2, callbacks=hooks, verbose=2)
    model.save("last.keras")
    loaded = [kerasish.models.load_model(name).get_weights() for name in ("best.keras", "last.keras")]
    return result, seen, loaded, np.loadtxt("log.csv", delimiter=",", skiprows=1)


@among(SAME)
def errors_that_every_process_raises():
    x, y = table()
    x[40] *= 1e30  # Only the last process gets this row.
    model, messages = kerasish.Sequential([layers.Dense(1)]), []
    model.compile("sgd", "mse", jit_compile=False)
    try:
        model.fit(x, y, batch_size=7, shuffle=False, verbose=0)
    except FloatingPointError as error:
        messages.append(str(error).split(",")[0])
    x[8] = np.nan
    try:
        model.predict(x, batch_size=7, verbose=0)
    except ValueError as error:
        messages.append(str(error))
    assert len(messages) == 2
    return messages, model.get_weights()


@among(SAME)
def the_paths_of_a_gpu():
    with cpu_as_gpu() if kerasish.config.default_device().type == "cpu" else contextlib.nullcontext():
        model = network(run_eagerly=True)  # As several processes do on GPUs.
        return outcome(model, *table(), batch_size=7, validation_split=0.2)


@among(OTHERS)
def loss_scaling():
    model = network(
        layers.Dense(6, dtype="mixed_float16"), optimizer=kerasish.optimizers.LossScaleOptimizer("sgd", 2**20)
    )
    return outcome(model, *table(), batch_size=7), int(model.optimizer.iterations)


@among(OTHERS)
def one_process_stops_all():
    model, steps = network(), []

    def stop(step, logs):
        model.stop_training = step == 2

    hooks = [callbacks.LambdaCallback(on_train_batch_end=stop)] * processes.rank()
    steps.append(outcome(model, *table(), batch_size=7, callbacks=hooks))
    return steps, int(model.optimizer.iterations)


@among(OTHERS)
def unseeded_weights_and_data():
    kerasish.utils.set_random_seed(processes.rank())
    model, x, y = network(), np.random.normal(size=(20, 5)), np.random.randint(3, size=20)
    twin = network()
    twin.set_weights(model.get_weights())
    together = outcome(model, x, y, batch_size=7, shuffle=False)
    with processes.alone():
        return together, outcome(twin, x, y, batch_size=7, shuffle=False)


@among(OTHERS)
def noise_and_local_statistics():
    masks, (x, y) = [], table(16)
    dropouts = layers.Dropout(0.5), layers.Dropout(0.5, seed=1)
    normalization = layers.BatchNormalization(momentum=0.0)
    model = kerasish.Sequential([kerasish.Input((5,)), normalization, *dropouts, layers.Dense(1)])
    for dropout in dropouts:
        dropout.register_forward_hook(
            lambda layer, _, out: masks.append(out.numpy(force=True) == 0) if layer.training else None
        )
    model.compile("sgd", "mse")
    return outcome(model, x, y, batch_size=16, shuffle=False), masks[-4:]


@among(OTHERS)
def refusals():
    (x, y), messages = table(), []
    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    sharded = torch.utils.data.DataLoader(rows, 4, sampler=torch.utils.data.DistributedSampler(rows))
    for action in (
        lambda: network().fit(sharded),
        lambda: network().fit(x[processes.rank() :], y[processes.rank() :]),
        lambda: network(*[layers.Dense(6)] * processes.rank()).fit(x, y),
        lambda: network().save("no such folder/model.keras"),
    ):
        try:
            action()
        except (ValueError, OSError) as error:
            messages.append(str(error))
    return messages


def resumable(folder, dies):
    model = network(layers.Dropout(0.3), layers.Dropout(0.2, seed=3), optimizer="adam")

    def die(step, logs):
        if dies and processes.rank() == 1 and model.optimizer.iterations == 11:
            os.kill(os.getpid(), signal.SIGKILL)

    hooks = [callbacks.BackupAndRestore(folder, 3), callbacks.LambdaCallback(on_train_batch_begin=die)]
    return outcome(model, *table(), batch_size=7, epochs=3, callbacks=hooks)


@among(OTHERS)
def restart():
    had_backup = Path("backup/latest.backup").exists()
    resumed = resumable("backup", dies=os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    kerasish.utils.set_random_seed(0)
    return had_backup, resumed, resumable("other backup", dies=False), os.listdir("backup")


def run(scenario):
    """Return a scenario's result, what it printed, and its warnings."""
    kerasish.utils.set_random_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        return scenario(), printed.getvalue(), [str(warning.message) for warning in warned]


if __name__ == "__main__":
    results = {name: run(scenario) for name, scenario in ({"restart": restart} | SAME | OTHERS).items()}
    Path(f"results_{processes.rank()}.pickle").write_bytes(pickle.dumps(results))
