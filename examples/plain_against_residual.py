"""More layers make a plain network worse, even on its training data. Shortcuts cure that (He and others, 2015)."""

import matplotlib.pyplot as plt

from kerasish import Input, Model, layers, optimizers, utils
from kerasish.datasets import fashion_mnist


def convolution(x, filters, size=3, strides=1):
    x = layers.Conv2D(filters, size, strides, "same", use_bias=False, kernel_initializer="he_normal")(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def block(x, filters, strides, residual):
    y = convolution(layers.ReLU()(convolution(x, filters, strides=strides)), filters)
    if residual:
        y = y + (x if strides == 1 else convolution(x, filters, 1, strides))
    return layers.ReLU()(y)


def build(depth, residual):
    """The paper's network for small images, of 6n + 2 layers, at half the width and half the resolution."""
    inputs = Input((28, 28, 1))
    x = layers.ReLU()(convolution(layers.Rescaling(1 / 255)(inputs), 8, strides=2))
    for filters in (8, 16, 32):
        for _ in range((depth - 2) // 6):
            x = block(x, filters, 1 if x.shape[-1] == filters else 2, residual)
    return Model(inputs, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x)))


def main(load=fashion_mnist.load_data, depths=(8, 56), rows=12_800, epochs=5, batch_size=64):
    (x, y), (x_test, y_test) = load()
    x, y, x_test = x[:rows, ..., None], y[:rows], x_test[..., None]
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    results = {}
    for axes, kind in zip(panels, ("plain", "residual"), strict=True):
        for depth in depths:
            utils.set_random_seed(0)
            model = build(depth, residual=kind == "residual")
            schedule = optimizers.schedules.CosineDecay(0.01, epochs * len(x) // batch_size)
            model.compile(optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"])
            accuracies = model.fit(x, y, batch_size=batch_size, epochs=epochs, verbose=0).history["accuracy"]
            _, test = model.evaluate(x_test, y_test, verbose=0)
            print(f"{kind:>8}, {depth:2} layers: training accuracy {accuracies[-1]:.1%}, test {test:.1%}")
            axes.plot(range(1, epochs + 1), accuracies, "o-", label=f"{depth} layers")
            results[kind, depth] = accuracies[-1]
        axes.set(title=kind.title(), xlabel="Epoch", ylabel="Training accuracy", xticks=range(1, epochs + 1))
        axes.legend()
    figure.savefig("plain_against_residual.png")
    plt.close(figure)
    print("Saved plain_against_residual.png")
    return results


if __name__ == "__main__":
    main()
