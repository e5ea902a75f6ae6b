"""A variational autoencoder (Kingma and Welling, 2013) with a plane for its latent space."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish import Input, Layer, Model, Sequential, layers, losses, ops, random, utils
from kerasish.datasets import fashion_mnist


class Sampling(Layer):
    """Draw from N(mean, variance), and add that distribution's KL divergence from N(0, 1) to the loss."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = random.SeedGenerator()

    def call(self, inputs):
        mean, log_variance = inputs
        divergence = ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=1) / 2
        self.add_loss(ops.mean(divergence))
        return mean + ops.exp(log_variance / 2) * random.normal(ops.shape(mean), seed=self.seed_generator)


def reconstruction(images, decoded):
    """Summed over the pixels, to be on the scale of the divergence."""
    return 784 * losses.binary_crossentropy(images, decoded)


def main(load=fashion_mnist.load_data, epochs=15, batch_size=128):
    utils.set_random_seed(0)
    (x, _), (x_test, y_test) = load()
    x, x_test = (images.reshape(-1, 784).astype("float32") / 255 for images in (x, x_test))

    inputs = Input((784,))
    hidden = layers.Dense(256, activation="relu")(inputs)
    mean, log_variance = layers.Dense(2)(hidden), layers.Dense(2)(hidden)
    decoder = Sequential([layers.Dense(256, activation="relu"), layers.Dense(784, activation="sigmoid")])
    vae = Model(inputs, decoder(Sampling()([mean, log_variance])))
    # `jit_compile` promises that our own layer and loss are pure tensor code, so the step can be recorded.
    vae.compile("adam", reconstruction, metrics=[reconstruction], jit_compile=True)
    vae.fit(x, x, batch_size=batch_size, epochs=epochs)

    logs = vae.evaluate(x_test, x_test, verbose=0, return_dict=True)
    loss, divergence = logs["loss"], logs["loss"] - logs["reconstruction"]
    print(f"Negative ELBO on the test images: {loss:.1f} nats, of which {divergence:.1f} are KL divergence")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5.5), layout="constrained")
    left.scatter(*Model(inputs, mean).predict(x_test, verbose=0).T, c=y_test, s=3, cmap="tab10")
    left.set(title="Test images in the latent space, coloured by class")
    ticks = np.linspace(-2, 2, 12)
    images = decoder.predict(np.array([(a, b) for b in ticks[::-1] for a in ticks]), verbose=0)
    sheet = images.reshape(12, 12, 28, 28).swapaxes(1, 2).reshape(336, 336)
    right.imshow(sheet, cmap="gray", extent=(-24 / 11, 24 / 11) * 2)
    right.set(title="What the decoder makes of each point")
    figure.savefig("vae.png")
    plt.close(figure)
    print("Saved vae.png")
    return loss, divergence


if __name__ == "__main__":
    main()
