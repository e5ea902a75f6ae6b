"""A small convolutional network that classifies more than 90% of Fashion-MNIST's test images."""

from kerasish import Input, Sequential, layers, optimizers, utils
from kerasish.datasets import fashion_mnist


def main(load=fashion_mnist.load_data, epochs=5, batch_size=64):
    utils.set_random_seed(0)
    (x, y), (x_test, y_test) = load()
    x, x_test = x[..., None], x_test[..., None]

    model = Sequential(
        [
            Input((28, 28, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.summary()
    schedule = optimizers.schedules.CosineDecay(0.003, epochs * len(x) // batch_size)
    model.compile(optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=batch_size, epochs=epochs, validation_split=0.05)

    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
