"""Downloads, of files that real Keras writes in the published format, from a server on loopback."""

import hashlib
import inspect
import io
import json

import h5py
import numpy as np
import pytest

from kerasish import applications
from kerasish.applications import assembly, imagenet_utils, resnet, vgg16
from tests.applications.test_image_networks import randomized
from tests.layers.contract import assert_close
from tests.utils.loopback import server  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")


@pytest.fixture
def served(server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(assembly, "BASE_URL", server.url)
    monkeypatch.setattr(imagenet_utils, "CLASS_INDEX_URL", f"{server.url}imagenet_class_index.json")
    return server


def legacy_file(model):
    from keras.src.legacy.saving import legacy_h5_format

    with h5py.File(buffer := io.BytesIO(), "w") as file:
        legacy_h5_format.save_weights_to_hdf5_group(file, model)
    return buffer.getvalue()


def test_addresses_and_hashes_are_those_of_keras(keras):
    theirs = keras.src.applications
    urls = [theirs.vgg16.WEIGHTS_PATH, theirs.vgg16.WEIGHTS_PATH_NO_TOP]
    assert [assembly.BASE_URL + path for path, _ in vgg16.PUBLISHED.values()] == urls
    source = inspect.getsource(theirs.vgg16)
    assert source.index(vgg16.PUBLISHED[True][1]) < source.index(vgg16.PUBLISHED[False][1])
    for (path, digest), expected in zip(
        resnet.PUBLISHED.values(), theirs.resnet.WEIGHTS_HASHES["resnet50"], strict=True
    ):
        assert (assembly.BASE_URL + path).startswith(theirs.resnet.BASE_WEIGHTS_PATH) and digest == expected
    assert imagenet_utils.CLASS_INDEX_URL == theirs.imagenet_utils.CLASS_INDEX_PATH
    assert imagenet_utils.CLASS_INDEX_HASH in inspect.getsource(theirs.imagenet_utils)


@pytest.mark.parametrize(
    "name, options",
    [
        ("MobileNetV2", {"alpha": 0.35, "input_shape": (96, 96, 3), "classifier_activation": None}),
        ("ResNet50", {"include_top": False, "input_shape": (32, 32, 3)}),
    ],
)
def test_imagenet_weights_come_from_where_keras_looks(keras, served, monkeypatch, name, options):
    asked = []
    monkeypatch.setattr(keras.src.utils.file_utils, "get_file", lambda _, origin, **__: asked.append(origin))
    monkeypatch.setattr(keras.Model, "load_weights", lambda *_: None)
    theirs = randomized(getattr(keras.applications, name)(**options))
    path = asked[0].partition("/keras-applications/")[2]
    served.files[path] = legacy_file(theirs)
    if name == "ResNet50":
        digest = hashlib.md5(served.files[path]).hexdigest()
        monkeypatch.setitem(resnet.PUBLISHED, False, (resnet.PUBLISHED[False][0], digest))
    ours = getattr(applications, name)(**options)
    x = np.random.normal(0, 3, (2, *options["input_shape"])).astype("float32")
    assert_close(ours.get_weights(), theirs.get_weights(), 0)
    assert_close(ours.predict_on_batch(x), theirs.predict_on_batch(x), 1e-4)


def test_a_file_with_another_hash_is_refused(served):
    served.files[vgg16.PUBLISHED[False][0]] = b"something else"
    with pytest.raises(ValueError, match="does not have the hash"):
        applications.VGG16(include_top=False)


def test_an_unpublished_size_gets_the_weights_for_224(served):
    with pytest.warns(UserWarning, match="get those for 224"), pytest.raises(ConnectionError):
        applications.MobileNetV2((64, 64, 3), 0.5, include_top=False)
    assert served.requests == [
        "mobilenet_v2/mobilenet_v2_weights_tf_dim_ordering_tf_kernels_0.5_224_no_top.h5"
    ]


def test_predictions_decode_as_in_keras(keras, served, monkeypatch):
    names = {str(index): [f"n{index:08}", f"class {index}"] for index in range(1000)}
    data = served.files["imagenet_class_index.json"] = json.dumps(names).encode()
    monkeypatch.setattr(imagenet_utils, "CLASS_INDEX_HASH", hashlib.md5(data).hexdigest())
    monkeypatch.setattr(keras.src.applications.imagenet_utils, "CLASS_INDEX", names)
    scores = np.random.random((2, 1000)).astype("float32")
    for top in (1, 5):
        assert vgg16.decode_predictions(scores, top) == keras.applications.vgg16.decode_predictions(
            scores, top
        )
    assert len(served.requests) == 1
    with pytest.raises(ValueError, match=r"shape \(rows, 1000\)"):
        vgg16.decode_predictions(scores[0])
