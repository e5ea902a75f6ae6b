"""A generative adversarial network (Goodfellow and others, 2014) learns to draw clothes."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish import Input, Sequential, layers, optimizers, utils
from kerasish.datasets import fashion_mnist

NOISE_SIZE = 64


def build(width):
    generator = Sequential(
        [
            Input((NOISE_SIZE,)),
            layers.Dense(width // 2, activation="leaky_relu"),
            layers.Dense(width, activation="leaky_relu"),
            layers.Dense(784, activation="tanh"),
        ]
    )
    discriminator = Sequential(
        [
            Input((784,)),
            layers.Dense(width, activation="leaky_relu"),
            layers.Dropout(0.3),
            layers.Dense(width // 2, activation="leaky_relu"),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    discriminator.compile(optimizers.Adam(4e-4, beta_1=0.5), "binary_crossentropy")
    # Frozen in the stacked model only: its own `train_on_batch` still trains it, as it was compiled.
    discriminator.trainable = False
    stacked = Sequential([generator, discriminator])
    stacked.compile(optimizers.Adam(4e-4, beta_1=0.5), "binary_crossentropy")
    return generator, discriminator, stacked


def noise(rows):
    return np.random.normal(size=(rows, NOISE_SIZE)).astype("float32")


def distance(images, real):
    """How far the mean and the spread of each pixel are from the real ones. A collapse to one image shows."""
    return np.abs(images.mean(0) - real.mean(0)).mean() + np.abs(images.std(0) - real.std(0)).mean()


def main(load=fashion_mnist.load_data, steps=12_000, batch_size=64, width=256):
    utils.set_random_seed(0)
    (x, _), (x_test, _) = load()
    x, x_test = (images.reshape(-1, 784).astype("float32") / 127.5 - 1 for images in (x, x_test))
    generator, discriminator, stacked = build(width)
    before = distance(generator.predict(noise(1000), verbose=0), x_test)

    is_real = np.repeat([1.0, 0.0], batch_size)
    for step in range(1, steps + 1):
        real, fake = (
            x[np.random.randint(len(x), size=batch_size)],
            generator.predict_on_batch(noise(batch_size)),
        )
        discriminator_loss = discriminator.train_on_batch(np.concatenate([real, fake]), is_real)
        generator_loss = stacked.train_on_batch(noise(batch_size), np.ones(batch_size))
        if step % 1000 == 0:
            print(f"Step {step}: discriminator {discriminator_loss:.3f}, generator {generator_loss:.3f}")

    images = generator.predict(noise(1000), verbose=0)
    after = distance(images, x_test)
    print(f"Distance from the test images' pixel statistics: {before:.3f} at first, {after:.3f} now")
    sheet = images[:200].reshape(10, 20, 28, 28).swapaxes(1, 2).reshape(280, 560)
    plt.imsave("gan.png", sheet, cmap="gray")
    print("Saved gan.png")
    return before, after


if __name__ == "__main__":
    main()
