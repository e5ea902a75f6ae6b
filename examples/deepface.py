"""DeepFace's method (Taigman and others, 2014): do two images show the same identity?

A network with locally connected layers first learns to name the training identities. Two copies of it, which
share their weights, then learn to compare. The paper also aligns each face: crop and align yours beforehand.
"""

import argparse

import numpy as np

from kerasish import Input, Model, Sequential, layers, ops, optimizers, utils
from kerasish.datasets import fashion_mnist


def read_folder(folder, size):
    """Return training and test images. The test identities, a fifth of all, are never trained on."""
    dataset = utils.image_dataset_from_directory(folder, color_mode="grayscale", image_size=size, seed=0)
    x, y = (np.concatenate(part) for part in zip(*dataset, strict=True))
    identities = np.random.permutation(np.flatnonzero(np.bincount(y) >= 2))
    if len(identities) < 4:
        raise SystemExit(f"{folder} needs 4 sub-folders with two images or more, but has {len(identities)}.")
    is_test = np.isin(y, identities[: max(2, len(identities) // 5)])
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])


def make_pairs(x, y, count):
    """Return `[first, second], same`: different images of one identity in half the pairs, of two in the rest."""
    groups = [np.flatnonzero(y == identity) for identity in np.flatnonzero(np.bincount(y) >= 2)]
    rows, same = [], np.arange(count) % 2
    for is_same in same:
        one, other = (groups[number] for number in np.random.choice(len(groups), 2, replace=False))
        first, second = np.random.choice(one, 2, replace=False)
        rows.append((first, second if is_same else np.random.choice(other)))
    return list(x[np.transpose(rows)]), same


def build_features(shape):
    """The paper's order of layers, scaled down. Each region of an aligned image gets filters of its own."""
    return Sequential(
        [
            Input(shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(3, strides=2),
            layers.Conv2D(16, 3, activation="relu"),
            layers.LocallyConnected2D(16, 3, activation="relu"),
            layers.LocallyConnected2D(16, 3, strides=2, activation="relu"),
            layers.LocallyConnected2D(16, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
        ]
    )


def main(folder=None, size=48, epochs=10, pairs=20_000, load=fashion_mnist.load_data):
    utils.set_random_seed(0)
    if folder:
        (x, y), (x_test, y_test) = read_folder(folder, size)
        tested_on = f"{len(set(y_test))} identities that were not trained on"
    else:
        print("No folder was named, so Fashion-MNIST's ten classes stand in for identities.")
        (x, y), (x_test, y_test) = ((images[..., None], labels) for images, labels in load())
        tested_on = "Fashion-MNIST's test images (clothes: this says nothing about faces)"

    features = build_features(x.shape[1:])
    classifier = Sequential([features, layers.Dropout(0.3), layers.Dense(y.max() + 1, activation="softmax")])
    classifier.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    classifier.fit(x, y, epochs=epochs)

    # Only the comparison learns from pairs. The paper retrains the top layer too, but with few identities
    # that memorizes them, and then all strangers look alike.
    features.trainable = False
    describe = Sequential([features, layers.UnitNormalization()])
    first, second = Input(x.shape[1:]), Input(x.shape[1:])
    same = layers.Dense(1, activation="sigmoid")(ops.abs(describe(first) - describe(second)))
    verifier = Model([first, second], same)
    verifier.compile(optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    verifier.fit(*make_pairs(x, y, pairs), epochs=3)

    _, accuracy = verifier.evaluate(*make_pairs(x_test, y_test, pairs // 4), verbose=0)
    print(f"Same or different: {accuracy:.1%} right, where chance is 50%, on {tested_on}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="a folder with a sub-folder of images for each identity")
    parser.add_argument("--size", type=int, default=48, help="the side that they are resized to, 27 or more")
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
