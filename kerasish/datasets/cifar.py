"""The archive format that CIFAR-10 and CIFAR-100 share."""

from pathlib import Path

import numpy as np

from kerasish import config
from kerasish.datasets import arrays


def read_archive(path: Path, train: list[str], test: list[str], label_key: str, dtype: str) -> arrays.Splits:
    """Join the named batches into a training and a test set, without unpacking them to disk."""
    import tarfile

    batches = {}
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in train + test and (file := archive.extractfile(member)):
                # Python 2 wrote these, and its strings are bytes.
                batches[name] = arrays.ArrayUnpickler(file, encoding="bytes").load()

    def join(names: list[str]) -> arrays.Pair:
        images = np.concatenate([batches[name][b"data"] for name in names]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batches.pop(name)[label_key.encode()] for name in names])
        if config.image_data_format() == "channels_last":
            images = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        return images, labels.astype(dtype)[:, None]

    return join(train), join(test)
