"""Leaky integrate-and-fire neurons classify clothes, and the class that fires most wins."""

import matplotlib.pyplot as plt

from kerasish import Input, Model, Sequential, layers, utils
from kerasish.datasets import fashion_mnist


def main(units=128, steps=25, epochs=10):
    utils.set_random_seed(0)
    (x, y), (x_test, y_test) = fashion_mnist.load_sample()
    model = Sequential(
        [
            Input((28, 28)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(units),
            layers.LIF(steps=steps, name="hidden"),
            layers.Dense(10),
            layers.LIF(name="output"),
            layers.SpikeCount(),
            layers.Softmax(),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=2)
    accuracy = model.evaluate(x_test, y_test)[1]

    trains = Model(model.inputs, {name: model.get_layer(name).output for name in ("hidden", "output")})
    figure, (picture, *rasters) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    picture.imshow(x_test[0], "gray_r")
    picture.set(title=f"Class {y_test[0]}", xticks=[], yticks=[])
    for axes, (name, spikes) in zip(rasters, trains.predict(x_test[:1]).items(), strict=True):
        axes.plot(*spikes[0].nonzero(), "k|", markersize=min(20, 300 / spikes.shape[2]))
        axes.set(
            title=f"Spikes of the {name} layer", xlabel="Step", ylabel="Neuron", ylim=(-1, spikes.shape[2])
        )
    figure.savefig("spiking.png")
    plt.close(figure)
    return accuracy


if __name__ == "__main__":
    main()
