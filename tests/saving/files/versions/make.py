"""Writes a folder of files with the Keras that is installed, on TensorFlow: 2.2.4, 2.13, 2.15 or 3.3."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

VERSION = ".".join(keras.__version__.split(".")[:2])
FOLDER = Path(__file__).parent / VERSION
rng = np.random.RandomState(0)


def early():
    model = keras.Sequential(
        [
            layers.UpSampling2D((3, 2), interpolation="bilinear", input_shape=(2, 3, 1)),
            layers.Dropout(1.0),
            layers.Reshape((6, 6)),
            layers.LSTM(2, dropout=1.0, activity_regularizer=keras.regularizers.l1(0.1)),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1, clipnorm=0.05), "logcosh")
    return model, [rng.normal(size=(4, 2, 3, 1))], rng.rand(4, 2)


def graph():
    words, numbers = keras.Input((1,), dtype="int64", name="a/id"), keras.Input((3, 2))
    lookup = layers.IntegerLookup()
    lookup.adapt([7, 7, 3])
    x = layers.Embedding(3, 2)(lookup(words)) + tf.nn.gelu(numbers)
    x = layers.GRU(2, recurrent_activation="hard_sigmoid")(layers.MultiHeadAttention(1, 2)(x, x))
    x = keras.Sequential([layers.Dense(2, "tanh"), layers.Dense(2)])(layers.Dense(2)(x))
    model = keras.Model([words, numbers], layers.Dense(2)(layers.Attention()([x, x])))
    model.compile(keras.optimizers.Adam(0.05), keras.losses.Huber(0.5), ["mae"])
    return model, [np.array([[3], [7], [9], [3]]), rng.normal(size=(4, 3, 2))], rng.rand(4, 2)


def subclass():
    class Stack(keras.Model):
        def __init__(self):
            super().__init__()
            self.top, self.first, self.middle = layers.Dense(2), layers.Dense(2), layers.Dense(2)
            self.tracker = keras.metrics.Mean()

        def call(self, x):
            return self.top(self.middle(self.first(x)))

    model = Stack()
    model.compile("sgd", "mse")
    return model, [rng.normal(size=(4, 2))], rng.rand(4, 2)


def added_loss():
    inputs = keras.Input((6, 6))
    x = layers.Normalization()(layers.Flatten()(layers.RandomFlip()(inputs)))
    model = keras.Model(inputs, layers.Dense(1, "softmax")(x) + layers.Dense(2)(x))
    model.add_loss(tf.reduce_logsumexp(model.output))
    model.compile("sgd", "mse")
    return model, [rng.normal(size=(4, 6, 6))], rng.rand(4, 2)


def stack():
    inputs = keras.Input((4,))
    nested = keras.Model(inputs, layers.Dense(2)(inputs))
    front = [
        keras.Input((2, 2, 1)),
        layers.RandomRotation(0.0),
        layers.Conv2D(1, 1, activity_regularizer="l2"),
    ]
    model = keras.Sequential([*front, layers.Flatten(), nested, layers.Dense(2)])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05)), "mse")
    return model, [rng.normal(size=(4, 2, 2, 1))], rng.rand(4, 2)


FILES = {
    "2.2": [(early, ".h5")],
    "2.13": [(graph, ".keras"), (subclass, ".weights.h5")],
    "2.15": [(graph, ".keras"), (subclass, ".weights.h5"), (added_loss, ".keras")],
    "3.3": [(stack, ".keras")],
}
FOLDER.mkdir(exist_ok=True)
expected = {}
for make, suffix in FILES[VERSION]:
    name, (model, x, y) = make.__name__, make()
    inputs = x if len(x) > 1 else x[0]
    for _ in range(3):
        model.train_on_batch(inputs, y)
    (model.save_weights if "weights" in suffix else model.save)(str(FOLDER / (name + suffix)))
    results = {"y": y, "outputs": model.predict(inputs), "loss": np.ravel(model.evaluate(inputs, y))[0]}
    model.train_on_batch(inputs, y)
    results["outputs_after_a_step"] = model.predict(inputs)
    results.update({f"x{index}": value for index, value in enumerate(x)})
    expected.update({f"{name}/{key}": value for key, value in results.items()})
np.savez_compressed(FOLDER / "expected.npz", **expected)
