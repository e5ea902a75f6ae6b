"""Writes the files in this folder with Keras 2. Needs `tensorflow` and `tf_keras`."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

HERE = Path(__file__).parent
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


def images():
    model = keras.Sequential(
        [
            layers.Conv2D(
                2, 2, padding="same", kernel_regularizer="l2", input_shape=(5, 5, 1), name="a/conv"
            ),
            layers.BatchNormalization(),
            layers.LeakyReLU(alpha=0.1),
            layers.DepthwiseConv2D(2),
            layers.SeparableConv2D(2, 2, activation="swish"),
            layers.Conv2DTranspose(2, 2, kernel_initializer="he_normal"),
            layers.MaxPooling2D(),
            layers.SpatialDropout2D(0.0),
            layers.Flatten(),
            layers.Dense(3, "softmax", kernel_constraint="max_norm"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, [rng.normal(size=(6, 5, 5, 1))], [np.arange(6) % 3]


def sequences():
    words = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 2, mask_zero=True, input_length=4)(words)
    x, *states = layers.LSTM(
        2, recurrent_activation="hard_sigmoid", return_sequences=True, return_state=True
    )(x)
    x = layers.LSTM(2, return_sequences=True)(layers.Add()([x, x * 0.5]), initial_state=states)
    x = layers.MultiHeadAttention(1, 2)(x, x)
    x = layers.Concatenate()([x, layers.SimpleRNN(1, return_sequences=True)(tf.tanh(x))])
    x = layers.TimeDistributed(layers.Dense(2))(layers.LayerNormalization()(x))
    x = layers.Bidirectional(layers.GRU(2, reset_after=False))(x)
    model = keras.Model(words, layers.Dense(1, "hard_sigmoid")(x))
    model.compile(
        keras.optimizers.legacy.Adam(0.01, decay=0.1),
        keras.losses.Huber(),
        [keras.metrics.MeanAbsoluteError()],
    )
    return model, [np.array([[1, 2, 3, 4], [4, 2, 0, 0], [3, 0, 0, 0]])], [rng.random((3, 1))]


def graph():
    inner = keras.Input((3,))
    x = layers.BatchNormalization()(layers.Dense(3, trainable=False)(inner))
    nested = keras.Model(inner, layers.Dense(3)(x))
    stack = keras.Sequential([layers.Dense(3, input_dim=3), layers.PReLU()])
    first, second = keras.Input((3,)), keras.Input((3,))
    shared = layers.Dense(3, "tanh")
    left, right = stack(nested(shared(first))), stack(nested(shared(second)))
    mixed = tf.nn.relu(layers.Concatenate()([left, right])[:, 1:] * 2.0) + tf.reduce_mean(
        left, 1, keepdims=True
    )
    model = keras.Model([first, second], [layers.Dense(1, name="score")(mixed), right])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), ["mse", "mae"], loss_weights=[1, 0.5])
    return model, list(rng.normal(size=(2, 6, 3))), [rng.random((6, 1)), rng.random((6, 3))]


expected = {}
for make in (images, sequences, graph):
    name, (model, x, y) = make.__name__, make()
    y = y[0] if len(y) == 1 else y
    model.set_weights([weight + rng.uniform(0.05, 0.3, weight.shape) for weight in model.get_weights()])
    model.fit(x, y, epochs=2, verbose=0)
    model.save(HERE / f"{name}.h5")
    if make is graph:
        model.save_weights(HERE / "graph_weights.h5")
        (HERE / "graph.json").write_text(model.to_json())
    results = {
        "x": x,
        "y": y,
        "outputs": model.predict(x, verbose=0),
        "loss": model.evaluate(x, y, verbose=0)[0],
    }
    model.train_on_batch(x, y)
    results["outputs_after_a_step"] = model.predict(x, verbose=0)
    for key, values in results.items():
        expected |= {f"{name}/{key}/{index}": value for index, value in enumerate(tf.nest.flatten(values))}
np.savez_compressed(HERE / "expected.npz", **expected)
