"""The models and data that are timed. `layers` is `kerasish.layers` or `keras.layers`."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class Workload:
    build: Callable  # (layers, inputs) -> outputs
    data: Callable  # () -> (x, y)
    optimizer: str = "adam"
    batch_size: int = 32
    # The multiply-adds of one row's forward pass, and how many of them need no gradient for their input.
    products: tuple[int, int] | None = None
    # How `fit` is reached: "arrays", "validated", "watched", "loader", "train_on_batch" or "call".
    interface: str = "arrays"
    policy: str = "float32"

    @property
    def flops_per_step(self):
        forward, first_layer = self.products
        return 2 * self.batch_size * (3 * forward - first_layer)


def require(device):
    """Stop unless the device is there, since every library would quietly use the CPU instead."""
    if device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise SystemExit("--device cuda needs a CUDA GPU, and torch sees none.")


def fashion(rows, shape=(784,)):
    def load():
        from kerasish.datasets import fashion_mnist

        (x, y), _ = fashion_mnist.load_data()
        return x[:rows].reshape(-1, *shape).astype("float32") / 255, y[:rows].astype("int64")

    return load


def table(rows, columns):
    def make():
        rng = np.random.default_rng(0)
        x = rng.normal(size=(rows, columns)).astype("float32")
        score = x @ rng.normal(size=columns) / columns**0.5 + x[:, 0] * x[:, 1] + rng.normal(0, 0.5, rows)
        return x, (score > 0).astype("float32")[:, None]

    return make


def tokens(rows, length, vocabulary=5000, padded=False):
    """Texts whose last words lean to the odd or the even tokens, by class."""

    def make():
        rng = np.random.default_rng(0)
        y = rng.integers(0, 2, (rows, 1))
        x = 2 * (1 + rng.zipf(1.2, (rows, length)) % (vocabulary // 2 - 1)) + (
            rng.random((rows, length)) < 0.4 + 0.2 * y
        )
        if padded:
            x[np.arange(length) >= rng.integers(length // 4, length + 1, (rows, 1))] = 0
        return x.astype("int32"), y.astype("float32")

    return make


def stack(make_layers):
    def build(layers, features):
        for layer in make_layers(layers):
            features = layer(features)
        return features

    return build


def text_model(make_layers, vocabulary=5000, width=32, **options):
    return stack(
        lambda L: [L.Embedding(vocabulary, width, **options), *make_layers(L), L.Dense(1, "sigmoid")]
    )


def transformer(L, inputs, width=32, heads=2, hidden=64):
    x = L.Embedding(5000, width)(inputs)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(heads, 32)(x, x))
    x = L.LayerNormalization()(x + L.Dense(width)(L.Dense(hidden, "relu")(x)))
    return L.Dense(1, "sigmoid")(L.GlobalAveragePooling1D()(x))


seed = stack(lambda L: [L.Dense(32), L.Activation("sigmoid"), L.Dense(10), L.Activation("softmax")])
tabular = stack(lambda L: [L.Dense(64, "relu"), L.Dense(64, "relu"), L.Dense(1, "sigmoid")])
mlp = stack(
    lambda L: [
        L.Dense(512, "relu"),
        L.Dropout(0.2),
        L.Dense(512, "relu"),
        L.Dropout(0.2),
        L.Dense(10, "softmax"),
    ]
)
cnn = stack(
    lambda L: [
        L.Conv2D(32, 3, activation="relu"),
        L.MaxPooling2D(),
        L.Conv2D(64, 3, activation="relu"),
        L.MaxPooling2D(),
        L.Flatten(),
        L.Dropout(0.5),
        L.Dense(10, "softmax"),
    ]
)

MAIN = {
    "seed": Workload(seed, fashion(60_000), "sgd", 32, (784 * 32 + 320, 784 * 32)),
    "tabular": Workload(tabular, table(40_000, 20), "adam", 32, (20 * 64 + 64 * 64 + 64, 20 * 64)),
    "mlp": Workload(mlp, fashion(20_000), "rmsprop", 128, (784 * 512 + 512 * 512 + 5120, 784 * 512)),
    "cnn": Workload(
        cnn, fashion(6400, (28, 28, 1)), "adam", 128, (676 * 288 + 121 * 288 * 64 + 16_000, 676 * 288)
    ),
    "lstm": Workload(text_model(lambda L: [L.LSTM(64)]), tokens(3200, 80), products=(80 * 96 * 256, 0)),
    "gru": Workload(text_model(lambda L: [L.GRU(64)]), tokens(3200, 80), products=(80 * 96 * 192, 0)),
    "transformer": Workload(transformer, tokens(3200, 100), products=(100 * (6 * 2048 + 2 * 6400), 0)),
}


def residual(L, inputs):
    x = L.Conv2D(16, 3, padding="same")(inputs)
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        inner = L.ReLU()(L.BatchNormalization()(L.Conv2D(filters, 3, strides, "same", use_bias=False)(x)))
        inner = L.BatchNormalization()(L.Conv2D(filters, 3, padding="same", use_bias=False)(inner))
        x = L.ReLU()(inner + (x if strides == 1 else L.Conv2D(filters, 1, strides)(x)))
    return L.Dense(10, "softmax")(L.GlobalAveragePooling2D()(x))


def custom_layer(L, inputs):
    class Gate(L.Layer):
        def build(self, input_shape):
            self.gain = self.add_weight(shape=input_shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.gain + 0.1 * x * x

    return L.Dense(1, "sigmoid")(Gate()(L.Dense(48, "relu")(Gate()(L.Dense(48, "relu")(inputs)))))


def dense(widths, *between, classes=10, **options):
    def make(L):
        hidden = [
            [L.Dense(width, "relu", **options), *(getattr(L, name)() for name in between)] for width in widths
        ]
        return [*sum(hidden, []), L.Dense(classes, "softmax" if classes > 1 else "sigmoid")]

    return stack(make)


# Shapes, settings and interfaces that no tuning has aimed at.
WIDTH = {
    "deep narrow": Workload(dense([24] * 12, classes=1), table(16_000, 30)),
    "wide": Workload(dense([2000, 1000]), fashion(6000), batch_size=200),
    "batch 1": Workload(dense([100]), fashion(1500), batch_size=1),
    "batch 2048": Workload(dense([300, 100]), fashion(60_000), batch_size=2048),
    **{
        name: Workload(dense([200, 50]), fashion(19_200), name, 64)
        for name in ("adamw", "adagrad", "adadelta", "adamax", "nadam")
    },
    "batch norm": Workload(dense([300, 100], "BatchNormalization"), fashion(19_200), batch_size=64),
    "layer norm, l2": Workload(
        dense([300, 100], "LayerNormalization", kernel_regularizer="l2"), fashion(19_200), batch_size=64
    ),
    "conv1d": Workload(
        text_model(lambda L: [L.Conv1D(96, 5, activation="relu"), L.GlobalMaxPooling1D()], width=50),
        tokens(3200, 200),
    ),
    "large embedding": Workload(
        text_model(lambda L: [L.GlobalAveragePooling1D()], 100_000, 64),
        tokens(6400, 50, 100_000),
        batch_size=64,
    ),
    "masked lstm": Workload(
        text_model(lambda L: [L.LSTM(48)], mask_zero=True), tokens(1920, 120, padded=True)
    ),
    "bidirectional gru": Workload(
        text_model(lambda L: [L.Bidirectional(L.GRU(32))]), tokens(1920, 50), batch_size=64
    ),
    "stacked lstm": Workload(
        text_model(lambda L: [L.LSTM(128, return_sequences=True), L.LSTM(128)]), tokens(1280, 40)
    ),
    "simple rnn": Workload(text_model(lambda L: [L.SimpleRNN(32)]), tokens(3200, 100)),
    "wide transformer": Workload(lambda L, x: transformer(L, x, 128, 4, 256), tokens(1280, 64)),
    "residual": Workload(residual, fashion(1920, (28, 28, 1)), batch_size=64),
    "custom layer": Workload(custom_layer, table(16_000, 30)),
    **{
        interface: Workload(dense([128]), fashion(16_000), interface=interface)
        for interface in ("validated", "watched", "loader", "train_on_batch")
    },
    "call": Workload(dense([128]), fashion(16_000), interface="call"),
}


def resnet18(L, inputs):
    def convolved(x, filters, size, strides=1):
        return L.BatchNormalization()(L.Conv2D(filters, size, strides, "same", use_bias=False)(x))

    x = L.MaxPooling2D(3, 2, "same")(L.ReLU()(convolved(inputs, 64, 7, 2)))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        strides = 1 if filters == x.shape[-1] else 2
        inner = convolved(L.ReLU()(convolved(x, filters, 3, strides)), filters, 3)
        x = L.ReLU()(L.Add()([inner, x if strides == 1 else convolved(x, filters, 1, 2)]))
    return L.Activation("softmax", dtype="float32")(L.Dense(10)(L.GlobalAveragePooling2D()(x)))


def enlarged_fashion(rows, factor):
    def load():
        x, y = fashion(rows, (28, 28, 1))()
        return x.repeat(factor, 1).repeat(factor, 2).repeat(3, 3), y

    return load


# Too heavy for a CPU, so `--device cuda` adds it to the main ones.
GPU = {"resnet18": Workload(resnet18, enlarged_fashion(4096, 8), batch_size=128, policy="mixed_bfloat16")}

ALL = MAIN | WIDTH | GPU
