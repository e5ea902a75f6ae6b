"""A deep stack of sigmoids does not learn, and stacks of ReLUs or of residual blocks do. See why."""

import matplotlib.pyplot as plt

from kerasish import Input, Model, layers, utils
from kerasish.datasets import fashion_mnist
from kerasish.gradients import GradientFlowHistory
from kerasish.optimizers import SGD


def sigmoid_block(x, width, name):
    return layers.Dense(width, "sigmoid", name=name)(x)


def relu_block(x, width, name):
    return layers.Dense(width, "relu", kernel_initializer="he_normal", name=name)(x)


def residual_block(x, width, name):
    """The same sigmoids, with a path around them. Centring keeps their sum from growing with the depth."""
    return x + (sigmoid_block(x, width, name) - 0.5)


def build(block, depth, width):
    inputs = Input((28, 28))
    x = layers.Dense(width, name="first")(layers.Flatten()(inputs))
    for number in range(1, depth + 1):
        x = block(x, width, str(number))
    model = Model(inputs, layers.Dense(10, "softmax", name="last")(x))
    model.compile(SGD(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(depth=12, width=64, epochs=15, rows=None):
    (x, y), (x_test, y_test) = fashion_mnist.load_sample()
    x, y, x_test = x[:rows] / 255, y[:rows], x_test / 255
    figure, (flow_axes, accuracy_axes) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    results = {}
    for name, block in {"sigmoid": sigmoid_block, "ReLU": relu_block, "residual": residual_block}.items():
        utils.set_random_seed(0)
        model, watcher = build(block, depth, width), GradientFlowHistory(x, y, every=epochs)
        history = model.fit(
            x, y, epochs=epochs, validation_data=(x_test, y_test), callbacks=[watcher], verbose=0
        )
        flow, accuracies = watcher.flows[0], history.history["val_accuracy"]
        print(f"\n{name}, before training:\n{flow}\nTest accuracy after training: {accuracies[-1]:.1%}")
        flow.plot(flow_axes, label=f"{name}: {flow.verdict}")
        accuracy_axes.plot(range(1, epochs + 1), accuracies, "o-")
        results[name] = flow.verdict, accuracies[-1]
    flow_axes.set(title="What reaches each layer before training", xlabel="Layer")
    flow_axes.legend()
    accuracy_axes.set(title="What is learned", xlabel="Epoch", ylabel="Test accuracy", ylim=(0, 1))
    figure.savefig("vanishing_gradients.png")
    plt.close(figure)
    print("\nSaved vanishing_gradients.png")
    return results


if __name__ == "__main__":
    main()
