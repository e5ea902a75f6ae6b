"""CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton: small colour photographs."""

from kerasish.core import arguments
from kerasish.datasets import arrays, sources


def load_data(label_mode: str = "fine") -> arrays.Splits:
    """Return 50,000 training and 10,000 test images, uint8 of shape (32, 32, 3), and a column of labels.

    There are 100 "fine" classes, in 20 "coarse" ones.
    """
    arguments.one_of("label_mode", label_mode, ("fine", "coarse"))
    path = sources.fetch("cifar-100-python.tar.gz")
    return arrays.read_cifar(path, ["train"], ["test"], f"{label_mode}_labels", "int64")
