"""Small made-up files in the real formats, read by our loaders and by Keras's."""

import gzip
import hashlib
import importlib
import inspect
import io
import json
import os
import pickle
import tarfile

import numpy as np
import pytest

from kerasish import config, datasets
from kerasish.datasets import sources

DEBIAN = sources.SYSTEM_FOLDER / "datasets/fashion-mnist"


@pytest.fixture
def publish(server, monkeypatch):
    def publish(name, content):
        server.files[name] = content
        source = sources.SOURCES[name]._replace(hashes=(hashlib.sha256(content).hexdigest(),))
        monkeypatch.setitem(sources.SOURCES, name, source)

    return publish


@pytest.fixture
def theirs(keras, server, monkeypatch, tmp_path):
    """Keras's own module for a data set, sent to the loopback server, with its cache in the usual place."""

    def get_file(fname, origin, file_hash, **options):
        (home := tmp_path / "home/.keras").mkdir(parents=True, exist_ok=True)
        url = server.url + origin.rpartition("/")[2]
        return keras.utils.get_file(fname, url, cache_dir=str(home), **options)

    def theirs(name):
        module = importlib.import_module(f"keras.src.datasets.{name}")
        monkeypatch.setattr(module, "get_file", get_file)
        return module

    return theirs


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def pixels(*shape):
    return np.random.randint(0, 256, shape, "uint8")


def texts(count):
    lengths = np.random.randint(1, 12, count)
    return np.array([np.random.randint(1, 40, length).tolist() for length in lengths], object)


def small_mnist():
    return npz(x_train=pixels(6, 28, 28), y_train=pixels(6), x_test=pixels(2, 28, 28), y_test=pixels(2))


def cifar_archive(folder, names, label_keys):
    buffer, batches = io.BytesIO(), {}
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in names:
            batches[name] = {b"data": pixels(3, 3072)} | {key: pixels(3).tolist() for key in label_keys}
            content = pickle.dumps(batches[name], protocol=3)
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue(), batches


def assert_same(ours, expected):
    for our_pair, expected_pair in zip(ours, expected, strict=True):
        for array, other in zip(our_pair, expected_pair, strict=True):
            np.testing.assert_array_equal(array, other, strict=True)
            assert array.flags.writeable


def test_addresses_hashes_and_arguments_are_those_of_keras(keras, monkeypatch):
    from keras.src.datasets import boston_housing

    monkeypatch.undo()
    assert sources.BASE_URL in inspect.getsource(boston_housing)
    names = "mnist fashion_mnist cifar10 cifar100 imdb reuters boston_housing california_housing"
    modules = {name: importlib.import_module(f"keras.src.datasets.{name}") for name in names.split()}
    text = "".join(map(inspect.getsource, modules.values()))
    for name, source in sources.SOURCES.items():
        assert name in text and source.hashes[0] in text
    for name, module in modules.items():
        ours, expected = (inspect.getfullargspec(m.load_data) for m in (getattr(datasets, name), module))
        assert (ours.args, ours.defaults) == (expected.args, expected.defaults)


def test_mnist(publish, theirs):
    publish("mnist.npz", small_mnist())
    assert_same(datasets.mnist.load_data(), theirs("mnist").load_data())


def test_fashion_mnist(publish, theirs):
    for part, count in ("train", 5), ("t10k", 2):
        for kind, array in ("images-idx3", pixels(count, 28, 28)), ("labels-idx1", pixels(count)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            publish(f"{part}-{kind}-ubyte.gz", gzip.compress(header + array.tobytes()))
    assert_same(datasets.fashion_mnist.load_data(), theirs("fashion_mnist").load_data())


@pytest.mark.parametrize("label_mode", ["fine", "coarse"])
def test_cifar100_from_the_cache_of_keras(server, publish, theirs, label_mode):
    content, _ = cifar_archive("cifar-100-python", ["test", "train"], [b"fine_labels", b"coarse_labels"])
    publish("cifar-100-python.tar.gz", content)
    expected = theirs("cifar100").load_data(label_mode)
    assert_same(datasets.cifar100.load_data(label_mode), expected)
    assert len(server.requests) == 1


def test_cifar10_joins_its_batches_in_order(publish, monkeypatch):
    # Keras's loader takes only batches of the full size.
    names = ["data_batch_4", "test_batch", "data_batch_3", "data_batch_2", "data_batch_5", "data_batch_1"]
    content, batches = cifar_archive("cifar-10-batches-py", names, [b"labels"])
    publish("cifar-10-python.tar.gz", content)
    (x, y), (x_test, y_test) = datasets.cifar10.load_data()
    assert (x.shape, y.shape, x.dtype, y.dtype) == ((15, 32, 32, 3), (15, 1), "uint8", "uint8")
    assert y[:, 0].tolist() == [label for name in sorted(names)[:5] for label in batches[name][b"labels"]]
    assert y_test[:, 0].tolist() == batches["test_batch"][b"labels"]
    assert x[4, 5, 6, 2] == batches["data_batch_2"][b"data"][1, 2 * 1024 + 5 * 32 + 6]
    monkeypatch.setattr(config, "_image_data_format", "channels_first")
    np.testing.assert_array_equal(datasets.cifar10.load_data()[1][0], x_test.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("name", ["imdb", "reuters"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_words": 20, "skip_top": 5, "seed": 1},
        {"maxlen": 8, "oov_char": None, "num_words": 30},
        {"start_char": None, "index_from": 0, "maxlen": 6},
        {"start_char": 7, "oov_char": 0, "index_from": 10},
    ],
)
def test_texts(publish, theirs, name, options):
    labels = np.arange(40)
    publish("imdb.npz", npz(x_train=texts(40), y_train=labels, x_test=texts(40), y_test=labels + 40))
    publish("reuters.npz", npz(x=texts(40), y=labels))
    assert_same(getattr(datasets, name).load_data(**options), theirs(name).load_data(**options))


def test_words_and_topics(publish, theirs):
    for name in "imdb", "reuters":
        publish(f"{name}_word_index.json", json.dumps({name: 1}).encode())
        assert getattr(datasets, name).get_word_index() == {name: 1}
    assert datasets.reuters.get_label_names() == theirs("reuters").get_label_names()


@pytest.mark.parametrize(
    "name, options",
    [
        ("boston_housing", {}),
        ("boston_housing", {"test_split": 0, "seed": 3}),
        ("california_housing", {"test_split": 0.33}),
        ("california_housing", {"version": "small"}),
    ],
)
def test_housing(publish, theirs, name, options):
    publish(f"{name}.npz", npz(x=np.random.rand(707, 8), y=np.random.rand(707)))
    assert_same(getattr(datasets, name).load_data(**options), theirs(name).load_data(**options))


def test_bad_arguments(server, publish):
    with pytest.raises(ValueError, match="test_split"):
        datasets.boston_housing.load_data(test_split=20)
    with pytest.raises(ValueError, match="Did you mean 'coarse'"):
        datasets.cifar100.load_data("course")
    assert not server.requests
    publish("reuters.npz", npz(x=texts(9), y=np.arange(9)))
    with pytest.raises(ValueError, match="No text is shorter"):
        datasets.reuters.load_data(maxlen=2)


def test_a_pickle_cannot_call_a_function(publish, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    publish("reuters.npz", npz(x=np.array([MakesFolder()]), y=np.arange(1)))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        datasets.reuters.load_data()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("intact", [True, False])
def test_a_copy_in_keras_home_is_verified_and_never_changed(server, publish, tmp_path, monkeypatch, intact):
    publish("mnist.npz", small_mnist())
    content = server.files["mnist.npz"] if intact else b"damaged"
    (copy := tmp_path / "elsewhere/datasets/mnist.npz").parent.mkdir(parents=True)
    copy.write_bytes(content)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "elsewhere"))
    for _ in range(2):
        assert datasets.mnist.load_data()[0][0].shape == (6, 28, 28)
    assert server.requests == ([] if intact else ["mnist.npz"])
    assert copy.read_bytes() == content


def test_the_sample_is_mentioned_but_never_passed_off_as_the_full_set(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SYSTEM_FOLDER", tmp_path)
    with pytest.raises(ConnectionError, match=r"put it at .*fashion-mnist.*load_sample\(\)"):
        datasets.fashion_mnist.load_data()


def test_the_sample_is_balanced_and_mixed():
    for (x, y), count in zip(datasets.fashion_mnist.load_sample(), (500, 100), strict=True):
        assert (x.shape, x.dtype, y.dtype) == ((10 * count, 28, 28), "uint8", "uint8")
        assert np.bincount(y).tolist() == [count] * 10
        assert len(set(y[-50:])) >= 9


@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_sample_comes_from_the_full_set(server):
    full = datasets.fashion_mnist.load_data()
    assert [len(x) for x, _ in full] == [60_000, 10_000] and not server.requests
    for (x, y), (sample_x, sample_y) in zip(full, datasets.fashion_mnist.load_sample(), strict=True):
        for label in range(10):
            chosen = sample_x[sample_y == label]
            assert sorted(map(bytes, chosen)) == sorted(map(bytes, x[y == label][: len(chosen)]))
