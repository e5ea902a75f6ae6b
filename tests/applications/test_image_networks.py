import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import applications, layers
from kerasish.applications import imagenet_utils
from tests.layers.contract import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")


def trainable_count(model):
    return sum(weight.numel() for weight in model.trainable_weights)


def randomized(model):
    """Weights with which the input still matters at the output, and every one differs from its default."""
    generator, values = torch.Generator().manual_seed(0), []
    for weight in model.weights:
        shape = tuple(weight.shape)
        noise = torch.rand(shape, generator=generator).sub_(0.5)
        fan_in = 9 if "depthwise" in weight.path else np.prod(shape[:-1])
        is_scale = weight.name in ("gamma", "moving_variance")
        values.append(
            noise.mul_((18 / fan_in) ** 0.5) if len(shape) > 1 else noise.mul_(0.2).add_(int(is_scale))
        )
    model.set_weights([value.numpy() for value in values])
    return model


def layout(model):
    return [
        (type(layer).__name__, layer.name.rstrip("_0123456789"), *layer.output.shape)
        for layer in model.layers
    ]


@pytest.mark.parametrize(
    "name, shape, options",
    [
        ("VGG16", (32, 40, 3), {"classes": 5, "classifier_activation": None}),
        ("ResNet50", (33, 40, 3), {"include_top": False, "pooling": "max"}),
        ("MobileNetV2", (35, 32, 1), {"alpha": 1.3, "classes": 5, "classifier_activation": None}),
    ],
)
def test_keras_networks_give_keras_outputs(keras, name, shape, options):
    ours, theirs = (
        getattr(library.applications, name)(weights=None, input_shape=shape, **options)
        for library in (kerasish, keras)
    )
    assert (ours.name, layout(ours)) == (theirs.name, layout(theirs))
    assert [w.path for w in ours.weights] == [w.path for w in theirs.weights]
    for setting in ("momentum", "epsilon"):
        assert [getattr(x, setting, 0) for x in ours.layers] == [
            getattr(x, setting, 0) for x in theirs.layers
        ]
    theirs.set_weights(randomized(ours).get_weights())
    x = np.random.normal(0, 3, (2, *shape)).astype("float32")
    expected = theirs.predict_on_batch(x)
    assert np.abs(expected[0] - expected[1]).max() > 1e-2 * np.abs(expected).max()
    assert_close(ours.predict_on_batch(x), expected, 1e-4)


def torch_twin(twin, model):
    """Give a torch network, whose modules are in the order of `model`'s own, the same weights."""
    values = [w.permute(3, 2, 0, 1) if w.ndim == 4 else w.t() for w in model.weights]
    keys = [key for key in twin.state_dict() if "num_batches" not in key]
    twin.load_state_dict(dict(zip(keys, values, strict=True)), strict=False)
    return twin.eval()


class BasicBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first = nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()
        self.second = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.skip_norm = nn.BatchNorm2d(after) if stride > 1 else nn.Identity()
        self.second_norm = nn.BatchNorm2d(after)

    def forward(self, x):
        return (self.skip_norm(self.skip(x)) + self.second_norm(self.second(self.first(x).relu()))).relu()


def test_resnet18_is_the_published_network():
    model = randomized(applications.ResNet18(input_shape=(None, None, 3), classifier_activation=None))
    assert trainable_count(model) == 11_689_512
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    twin = nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(BasicBlock, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
    x = torch.randn(2, 40, 33, 3)
    assert_close(model(x), torch_twin(twin, model)(x.permute(0, 3, 1, 2)))


def test_alexnet_is_the_published_network():
    assert applications.AlexNet().count_params() == 61_100_840
    model, x = randomized(applications.AlexNet(include_top=False)), torch.randn(1, 63, 100, 3)
    twin = nn.Sequential(
        *(nn.Conv2d(3, 64, 11, 4, 2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, 1, 2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, 1, 1), nn.ReLU(), nn.Conv2d(384, 256, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    assert_close(model(x), torch_twin(twin, model)(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def test_lenet_learns_and_its_file_can_be_the_weights(tmp_path):
    (x, y), (x_test, y_test) = kerasish.datasets.fashion_mnist.load_sample()
    model = applications.LeNet5()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x[:1600] / 255, y[:1600], verbose=0)
    assert model.evaluate(x_test / 255, y_test, verbose=0)[1] > 0.55
    model.save(tmp_path / "lenet.keras")
    assert_close(applications.LeNet5(weights=tmp_path / "lenet.keras").get_weights(), model.get_weights(), 0)


def test_channels_first_is_the_same_network(monkeypatch):
    def make():
        return randomized(applications.MobileNetV2(alpha=0.35, weights=None, include_top=False))

    x = torch.randn(1, 32, 64, 3)
    expected = make()(x).permute(0, 3, 1, 2)
    monkeypatch.setattr(kerasish.config, "_image_data_format", "channels_first")
    assert_close(make()(x.permute(0, 3, 1, 2)), expected, 1e-4)


def test_an_input_tensor_brings_the_layers_before_it():
    images = kerasish.Input((28, 28, 1))
    model = applications.LeNet5(
        False, input_tensor=layers.Rescaling(0.5, name="halve")(images), pooling="avg"
    )
    assert model.input is images and model.get_layer("halve") and model.output_shape == (None, 16)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("VGG16", {"weights": "imagnet"}, "None, 'imagenet' or a file"),
        ("AlexNet", {"weights": "imagenet"}, "no ImageNet weights"),
        ("VGG16", {"classes": 10}, "include_top=False"),
        ("VGG16", {"classifier_activation": "sigmoid"}, "'softmax' or None"),
        ("VGG16", {"pooling": "average"}, "Unsupported `pooling`"),
        ("ResNet50", {"input_shape": (64, 64, 3)}, "trained on 224x224"),
        ("ResNet50", {"input_shape": (224, 224, 1)}, "need 3 channels"),
        ("ResNet50", {"input_shape": (28, 28, 3), "weights": None}, "at least 32x32"),
        ("LeNet5", {"input_shape": (28, 28)}, "a height, a width and channels"),
        ("LeNet5", {"input_tensor": np.ones((1, 28, 28, 1))}, "stem from `Input`"),
        ("LeNet5", {"input_tensor": kerasish.Input((28, 28, 1)), "input_shape": (32, 32, 1)}, "contradicts"),
        ("MobileNetV2", {"alpha": 0.6}, "Unsupported `alpha`"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(name, options, message, monkeypatch):
    monkeypatch.delattr(applications.assembly, "get_file")
    with pytest.raises(ValueError, match=message):
        getattr(applications, name)(**options)


@pytest.mark.parametrize("mode", ["caffe", "torch", "tf"])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_preprocessing_equals_keras_on_arrays_tensors_and_saved_graphs(keras, mode, data_format, tmp_path):
    def ours(x):
        return imagenet_utils.preprocess_input(x, data_format, mode)

    pixels = np.random.randint(0, 256, (2, 3, 4, 3), "uint8")
    floats = pixels.astype("float32")
    expected = keras.applications.imagenet_utils.preprocess_input(pixels, data_format, mode)
    inputs = kerasish.Input(pixels.shape[1:], dtype="uint8")
    kerasish.Model(inputs, ours(inputs)).save(tmp_path / "model.keras")
    results = ours(pixels), ours(floats), ours(torch.tensor(pixels))
    assert [str(result.dtype) for result in results] == ["float32", "float32", "torch.float32"]
    assert_close([*results, kerasish.saving.load_model(tmp_path / "model.keras")(pixels)], [expected] * 4)
    assert_close([ours(pixels[0]), floats], [expected[0], pixels])


@pytest.mark.parametrize("module", ["vgg16", "resnet", "resnet50", "mobilenet_v2"])
def test_each_module_has_its_own_preprocessing(keras, module):
    pixels = np.random.randint(0, 256, (2, 2, 3), "uint8")
    assert_close(
        *[getattr(library.applications, module).preprocess_input(pixels) for library in (kerasish, keras)]
    )


def test_grey_images_do_not_broadcast_to_colour():
    with pytest.raises(ValueError, match="3 channels on axis -1"):
        applications.vgg16.preprocess_input(np.ones((2, 4, 4, 1)))
