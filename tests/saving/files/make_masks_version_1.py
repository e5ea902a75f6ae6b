"""Writes the masks_version_1 files. Run it from this folder with the last release that had format version 1."""

import numpy as np
import torch

import kerasish
from kerasish import layers, ops

IDS = np.array([[1, 2, 0, 0, 0], [0, 3, 4, 1, 0], [1, 2, 3, 4, 2]])


class Residual(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(2)

    def call(self, inputs):
        return inputs + self.dense(inputs)


def custom_objects():
    return {"Residual": Residual, "Hardswish": torch.nn.Hardswish}


def model():
    ids = kerasish.Input((5,), dtype="int32")
    x = layers.Embedding(5, 2, kerasish.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    plain = layers.Embedding(5, 2)(ids)
    sequences = [
        x * 2 + plain,
        x[:, 1:],
        ops.softmax(x, 1),
        layers.Add()([x, plain]),
        layers.Concatenate()([x, plain]),
        layers.Dot(2)([x, x]),
        layers.Conv1D(2, 3, padding="same")(x),
        layers.GroupNormalization(1)(x),
        layers.Dense(2, activity_regularizer="l2")(x),
        Residual()(x),
        kerasish.Sequential([torch.nn.Hardswish()])(x),
    ]
    pooled = [layers.GlobalAveragePooling1D()(sequence) for sequence in sequences]
    return kerasish.Model(ids, layers.concatenate(pooled))


if __name__ == "__main__":
    old = model()
    old.compile(kerasish.optimizers.SGD(0.1), "mse")
    old.save("masks_version_1.keras")
    old.save_weights("masks_version_1.weights.h5")
    before = old.predict(IDS)
    old.train_on_batch(IDS, np.zeros_like(before))
    np.save("masks_version_1.npy", [before, old.predict(IDS)])
