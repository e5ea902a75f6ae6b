"""An autoencoder squeezes each image into 16 numbers, and is compared with the best linear code (PCA)."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish import Input, Model, layers, utils
from kerasish.datasets import fashion_mnist


def main(load=fashion_mnist.load_data, code_size=16, epochs=15, batch_size=128):
    utils.set_random_seed(0)
    (x, _), (x_test, _) = load()
    x, x_test = (images.reshape(-1, 784).astype("float32") / 255 for images in (x, x_test))

    inputs = Input((784,))
    code = layers.Dense(code_size, name="code")(layers.Dense(256, activation="relu")(inputs))
    outputs = layers.Dense(784, activation="sigmoid")(layers.Dense(256, activation="relu")(code))
    autoencoder = Model(inputs, outputs)
    autoencoder.compile("adam", "binary_crossentropy", metrics=["mse"])
    autoencoder.fit(x, x, batch_size=batch_size, epochs=epochs)

    # Both halves share their weights with the whole.
    encoder, decoder = Model(inputs, code), Model(code, outputs)
    decoded = decoder.predict(encoder.predict(x_test, verbose=0), verbose=0)

    mean = x.mean(axis=0)
    components = np.linalg.eigh((x - mean).T @ (x - mean)).eigenvectors[:, -code_size:]
    projected = (x_test - mean) @ components @ components.T + mean
    error, pca_error = np.mean((decoded - x_test) ** 2), np.mean((projected - x_test) ** 2)
    print(f"Mean squared test error from {code_size} numbers: autoencoder {error:.4f}, PCA {pca_error:.4f}")

    figure, rows = plt.subplots(3, figsize=(10, 3.6), layout="constrained")
    pictures = {"Test images": x_test, "Autoencoder": decoded, "PCA": projected}
    for axes, (title, images) in zip(rows, pictures.items(), strict=True):
        axes.imshow(np.hstack(images[:12].reshape(-1, 28, 28)), cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("autoencoder.png")
    plt.close(figure)
    print("Saved autoencoder.png")
    return error, pca_error


if __name__ == "__main__":
    main()
