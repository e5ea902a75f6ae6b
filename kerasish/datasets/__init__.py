"""Keras's small public data sets. Each module's `load_data` gives `(x_train, y_train), (x_test, y_test)`."""

from kerasish.datasets import (
    boston_housing,
    california_housing,
    cifar10,
    cifar100,
    fashion_mnist,
    imdb,
    mnist,
    reuters,
)
