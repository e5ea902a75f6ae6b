"""Where each data set's files come from: a verified copy on disk, or else a download."""

import os
from pathlib import Path
from typing import NamedTuple

from kerasish.core.files import PathLike
from kerasish.utils import download

BASE_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
SYSTEM_FOLDER = Path("/usr/share")


class Source(NamedTuple):
    """The hashes that a file may have, the download's first, and its folder and other names in a cache."""

    hashes: tuple[str, ...]
    folder: str = "datasets"
    keras_names: tuple[str, ...] = ()


def _fashion(published: str, recompressed_by_debian: str) -> Source:
    return Source((published, recompressed_by_debian), "datasets/fashion-mnist")


SOURCES = {
    "mnist.npz": Source(("731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",)),
    "train-images-idx3-ubyte.gz": _fashion(
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "b0564c3eedabfbf835052cff8503ea422014ce006caf5b757f851416ee8300c7",
    ),
    "train-labels-idx1-ubyte.gz": _fashion(
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "0ae29f65d86684f32d1b9c85147786c547b9c6aebcaf235f0400a0cce308b056",
    ),
    "t10k-images-idx3-ubyte.gz": _fashion(
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "cc1d090a38ace84dfa1aa66e3ada7c336ef481a96936906477e6dd344da56eaa",
    ),
    "t10k-labels-idx1-ubyte.gz": _fashion(
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        "8d3605d196f4be44669e46906da9733c8131fef761fdbfec72c424d5222f1a05",
    ),
    "cifar-10-python.tar.gz": Source(
        ("6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",),
        keras_names=("cifar-10-batches-py-target_archive", "cifar-10-batches-py.tar.gz"),
    ),
    "cifar-100-python.tar.gz": Source(
        ("85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",),
        keras_names=("cifar-100-python-target_archive",),
    ),
    "imdb.npz": Source(("69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f",)),
    "imdb_word_index.json": Source(("bfafd718b763782e994055a2d397834f",)),
    "reuters.npz": Source(("d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916",)),
    "reuters_word_index.json": Source(("4d44cc38712099c9e383dc6e5f11a921",)),
    "boston_housing.npz": Source(("f553886a1f8d56431e820c5b82552d9d95cfcb96d1e678153f8839538947dff5",)),
    "california_housing.npz": Source(("1a2e3a52e0398de6463aebe6f4a8da34fb21fbb6b934cf88c3425e766f2a1a6f",)),
}


def fetch(name: str, cached_as: PathLike | None = None) -> Path:
    """Return the path of a verified copy of one of the `SOURCES`. Only our own cache is ever written to."""
    source = SOURCES[name]
    ours = download.cache_path(cached_as or name, source.folder)
    homes = (os.environ.get("KERAS_HOME"), "~/.keras", SYSTEM_FOLDER)
    names = dict.fromkeys((ours.name, name, *source.keras_names))
    others = [Path(home, source.folder, other).expanduser() for home in homes if home for other in names]
    for path in (ours, *others):
        if download.has_hash(path, *source.hashes):
            return path
    try:
        download.get_file(ours.name, BASE_URL + name, file_hash=source.hashes[0], cache_subdir=source.folder)
    except ConnectionError as error:
        raise ConnectionError(
            f"{error} No intact copy is on this machine: fetch one elsewhere and put it at {ours}. For data "
            "that needs no network, `datasets.fashion_mnist.load_sample()` gives a small sample of images."
        ) from error
    return ours
