"""A deep belief network learns clothes without labels, draws new ones, and is fine-tuned on a few labels."""

import matplotlib.pyplot as plt

from kerasish import layers, models, utils
from kerasish.classic import DBN
from kerasish.datasets import fashion_mnist


def main(units=(256, 256), rows=5000, epochs=15, labelled=500, gibbs_steps=500):
    utils.set_random_seed(0)
    (x, y), (x_test, y_test) = fashion_mnist.load_sample()
    x, x_test = x[:rows] / 255, x_test / 255
    network = DBN(units, learning_rate=0.05, batch_size=20)
    network.fit(x, epochs=epochs, verbose=2)

    pretrained, accuracies = network.to_sequential(layers.Dense(10, "softmax")), {}
    for name, model in {"pre-trained": pretrained, "from scratch": models.clone_model(pretrained)}.items():
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x[:labelled], y[:labelled], epochs=epochs, verbose=0)
        accuracies[name] = model.evaluate(x_test, y_test, verbose=0)[1]
        print(f"Test accuracy from {labelled} labels, {name}: {accuracies[name]:.3f}")

    strips = {
        "Test images": x_test[:12],
        "Reconstructions": network.reconstruct(x_test[:12]),
        "Samples": network.sample(12, gibbs_steps, start=x, binary=False),
        "First features": network.kernel.numpy().T[:12].reshape(12, 28, 28),
    }
    figure, panels = plt.subplots(4, figsize=(11, 5), layout="constrained")
    for axes, (title, images) in zip(panels, strips.items(), strict=True):
        axes.imshow(images.swapaxes(0, 1).reshape(28, -1), "gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("deep_belief.png")
    plt.close(figure)
    return accuracies


if __name__ == "__main__":
    main()
