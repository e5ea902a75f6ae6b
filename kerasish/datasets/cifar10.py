"""CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton: small colour photographs.

The labels 0 to 9 mean airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck.
"""

from kerasish.datasets import arrays, sources


def load_data() -> arrays.Splits:
    """Return 50,000 training and 10,000 test images of shape (32, 32, 3), and label columns, as uint8."""
    path = sources.fetch("cifar-10-python.tar.gz")
    train = [f"data_batch_{number}" for number in range(1, 6)]
    return arrays.read_cifar(path, train, ["test_batch"], "labels", "uint8")
