import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from PIL import Image

import kerasish
from kerasish import layers, utils
from kerasish.preprocessing import image
from kerasish.preprocessing.image import ImageDataGenerator

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = np.random.default_rng(0).uniform(0, 255, (30, 8, 8, 3)).astype("float32")
Y = np.arange(30) % 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for number in range(12):
        (root / "abc"[Y[number]]).mkdir(exist_ok=True)
        utils.save_img(root / "abc"[Y[number]] / f"{number}.png", X[number, :, :6])
    return root


def assert_same_batches(ours, keras, steps):
    for _ in range(steps):
        for a, b in zip(
            kerasish.core.tree.flatten(next(ours)), kerasish.core.tree.flatten(next(keras)), strict=True
        ):
            assert a.dtype == b.dtype
            assert_allclose(a, b, atol=2e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:This ImageDataGenerator specifies")
@pytest.mark.parametrize(
    "options",
    [
        {"rotation_range": 40, "shear_range": 20, "zoom_range": 0.3, "horizontal_flip": True, "rescale": 0.1},
        {"rotation_range": 40, "fill_mode": "reflect", "vertical_flip": True, "channel_shift_range": 30},
        {"zoom_range": [0.7, 1.4], "data_format": "channels_first", "interpolation_order": 0},
        {"featurewise_std_normalization": True, "rescale": 2},
        {"samplewise_std_normalization": True, "preprocessing_function": np.sqrt},
        {"zca_whitening": True, "zca_epsilon": 10.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_seed_gives_keras_s_batches(theirs, options):
    x = X.transpose(0, 3, 1, 2) if "data_format" in options else X
    flows = []
    for module in (image, theirs("image")):
        generator = module.ImageDataGenerator(**options)
        generator.fit(x)
        flows.append(generator.flow((x, Y), Y, batch_size=16, sample_weight=Y / 2, seed=3))
    assert_same_batches(*flows, steps=3)


def test_single_images(theirs):
    keras, picture = theirs("image"), X[0].transpose(2, 0, 1)
    move = {"theta": 20, "tx": 1.5, "ty": -2, "shear": 10, "zx": 0.9, "zy": 1.2}
    assert_allclose(*(m.apply_affine_transform(picture, **move) for m in (image, keras)), atol=1e-3)
    draws = {"rotation": 30, "shear": 30, "zoom": (0.5, 2), "channel_shift": 50}
    for name, limit in draws.items():
        results = []
        for module in (image, keras):
            np.random.seed(1)
            results.append(getattr(module, f"random_{name}")(picture, limit))
        assert_allclose(*results, atol=1e-3)
    for scale in (True, False):  # Keras cuts to whole numbers twice.
        assert_allclose(*(m.apply_brightness_shift(X[0], 1.3, scale) for m in (image, keras)), atol=2.5)
    assert_allclose(image.apply_brightness_shift(X[0] / 255, 0.5, False), X[0] / 510, rtol=1e-6)


@pytest.mark.parametrize("limit", [0.4, 3, [2.0], 2.5])
def test_a_width_shift_is_along_the_width(limit):
    stripes = np.broadcast_to(np.arange(5.0)[:, None, None], (6, 5, 9, 1))
    assert_allclose(next(ImageDataGenerator(width_shift_range=limit).flow(stripes)), stripes, atol=1e-5)
    assert np.abs(next(ImageDataGenerator(height_shift_range=limit).flow(stripes)) - stripes).max() > 0.5
    assert_allclose(image.random_shift(stripes[0], 0.4, 0, 0, 1, 2), stripes[0], atol=1e-5)


def test_an_oblong_image_turns_about_its_centre():
    oblong = X[0, :3]
    assert_allclose(
        ImageDataGenerator().apply_transform(oblong, {"theta": 180}), oblong[::-1, ::-1], atol=1e-3
    )


def test_a_seed_pairs_images_with_masks_and_leaves_numpy_alone():
    generator, before = ImageDataGenerator(rotation_range=30, horizontal_flip=True), X.copy()
    pictures, masks = generator.flow(X, seed=1), generator.flow(X[..., :1], seed=1)
    for _ in range(2):
        assert_allclose(next(pictures)[..., :1], next(masks), atol=1e-3)
    assert np.random.random() == np.random.RandomState(0).random()
    assert_equal(X, before)


def test_statistics_are_those_of_what_is_standardized():
    generator = ImageDataGenerator(featurewise_std_normalization=True, preprocessing_function=np.sqrt)
    with pytest.raises(ValueError, match="needs statistics"):
        next(generator.flow(X))
    generator.fit(X)
    batch = next(generator.flow(X))
    assert_allclose([batch.mean(), batch.std()], [0, 1], atol=1e-4)


def test_a_subclass_sees_single_images():
    class Mine(ImageDataGenerator):
        def apply_transform(self, x, transform_parameters):
            return super().apply_transform(x, transform_parameters)[:4]

        def standardize(self, x):
            return x / x.max()

    assert_allclose(next(Mine().flow(X, shuffle=False))[5], X[5, :4] / X[5, :4].max())


def test_subsets_keep_their_weights_and_classes():
    generator = ImageDataGenerator(validation_split=0.2)
    _, y, weights = next(generator.flow(X, Y, sample_weight=np.arange(30), subset="training", shuffle=False))
    assert_equal([y, weights], [Y[6:], np.arange(6, 30)])
    for labels in (np.sort(Y), np.eye(3)[np.sort(Y)]):
        with pytest.raises(ValueError, match="lacks some of the classes"):
            generator.flow(X, labels, subset="validation")


@pytest.mark.parametrize(
    "options",
    [
        {"subset": "training", "interpolation": "bicubic", "keep_aspect_ratio": True},
        {"subset": "validation", "class_mode": "sparse", "color_mode": "grayscale"},
        {"classes": ["c", "a"], "class_mode": "binary", "color_mode": "rgba"},
        {"class_mode": "input"},
        {"class_mode": None},
    ],
)
def test_folders(theirs, folder, options):
    ours, keras = (
        module.ImageDataGenerator(validation_split=0.25).flow_from_directory(
            folder, (5, 7), seed=1, **options
        )
        for module in (image, theirs("image"))
    )
    for name in ("filenames", "classes", "class_indices", "num_classes", "samples", "image_shape"):
        assert_equal(getattr(ours, name), getattr(keras, name))
    assert_same_batches(ours, keras, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_col": "size", "subset": "training"},
        {"y_col": "tags"},
        {"classes": ["c", "a"], "class_mode": "binary"},
        {"y_col": ["size", "size"], "class_mode": "raw"},
        {"y_col": ["size", "size"], "class_mode": "multi_output"},
    ],
)
def test_frames(theirs, folder, options):
    rows = [(f"{'abc'[Y[n]]}/{n}.png", "abc"[Y[n]], n / 2, ["x", "y"][: n % 2 + 1]) for n in range(13)]
    frame = pd.DataFrame(rows, columns=["filename", "class", "size", "tags"])
    flows = []
    for module in (image, theirs("image")):
        generator = module.ImageDataGenerator(validation_split=0.25)
        flows.append(generator.flow_from_dataframe(frame[:12], folder, target_size=(4, 4), seed=2, **options))
    assert_same_batches(*flows, 2)
    with pytest.raises(ValueError, match=r"1 of the \d+ rows name no file.*12.png' at index 12"):
        ImageDataGenerator().flow_from_dataframe(frame, folder, **options)


def test_mistakes(folder):
    def from_frame(labels, **options):
        frame = pd.DataFrame({"filename": [str(next(folder.glob("a/*")))], "class": labels})
        return generator.flow_from_dataframe(frame, **options)

    generator = ImageDataGenerator()
    for call, message in [
        (lambda: generator.flow(X[..., 0]), "channel axis"),
        (lambda: generator.flow(X, Y[1:]), "29 rows"),
        (lambda: generator.flow(X, subset="validation"), "validation_split"),
        (lambda: generator.flow_from_directory(folder, class_mode="binary"), "two classes"),
        (lambda: generator.flow_from_directory(folder / "a"), "folder for each"),
        (lambda: ImageDataGenerator(interpolation_order=3), "interpolation_order"),
        (lambda: ImageDataGenerator(brightness_range=(1, 2, 3)), "two numbers"),
        (lambda: generator.flow(X[:0]), "no images"),
        (lambda: generator.flow(X, sample_weight=np.ones(len(X))), "needs `y`"),
        (lambda: generator.flow_from_directory(folder, classes=["a", "a"]), "must be different"),
        (lambda: from_frame([None]), "missing labels"),
        (lambda: from_frame([["a", "b"]], class_mode="sparse"), "Several labels"),
        (lambda: image.apply_affine_transform(X), "three axes"),
        (lambda: utils.img_to_array(X), "2 or 3 axes"),
        (lambda: utils.array_to_img(X), "one image"),
        (lambda: utils.save_img(io.BytesIO(), X[0]), "file_format"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_in_fit_and_predict(tmp_path):
    x = (X / 255 + Y[:, None, None, None]).astype("float32")
    model = kerasish.Sequential([layers.GlobalAveragePooling2D(), layers.Dense(1)])
    model.compile(kerasish.optimizers.Adam(0.05), "mse")
    generator = ImageDataGenerator(rotation_range=10)
    flow = generator.flow(x, Y, batch_size=8)
    history = model.fit(flow, steps_per_epoch=3, epochs=20, validation_data=flow, verbose=0).history
    assert history["val_loss"][-1] < 0.05
    assert_equal(model.predict(flow)[:, 0].round(), Y)
    predictions = model.predict(generator.flow(x, shuffle=False, batch_size=8))
    assert_equal(predictions[:, 0].round(), Y)
    next(generator.flow(x, batch_size=4, save_to_dir=tmp_path, save_format="jpg"))
    assert len(list(tmp_path.glob("*.jpg"))) == 4


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pictures_and_arrays(keras, tmp_path, channels):
    array = np.random.normal(size=(5, 7, channels))
    assert_equal(np.array(utils.array_to_img(array)), np.array(keras.utils.array_to_img(array)))
    utils.save_img(tmp_path / "a.png", array)
    for options in ({}, {"color_mode": "grayscale", "target_size": (3, 3, 1), "interpolation": "lanczos"}):
        ours = utils.load_img(io.BytesIO((tmp_path / "a.png").read_bytes()), **options)
        expected = keras.utils.img_to_array(
            keras.utils.load_img(tmp_path / "a.png", **options), "channels_first"
        )
        assert_equal(utils.img_to_array(ours, "channels_first"), expected)


def test_values_beyond_a_byte_do_not_wrap_round():
    assert np.array(utils.array_to_img([[[-5, 100, 300]]], scale=False)).tolist() == [[[0, 100, 255]]]


def test_smart_resize(keras):
    expected = keras.preprocessing.image.smart_resize(X[0], (3, 6))
    assert_allclose(image.smart_resize(X[0], (3, 6)), expected, atol=1e-3)


def test_every_reader_turns_a_photo_upright(tmp_path):
    pixels, exif = X[0, :4].astype("uint8"), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).rotate(90, expand=True).save(tmp_path / "photo.png", exif=exif)
    assert_equal(np.asarray(utils.load_img(tmp_path / "photo.png")), pixels)
    assert_equal(ImageDataGenerator().flow_from_directory(tmp_path, (4, 8), classes=["."])[0][0][0], pixels)
    assert_equal(utils.image_dataset_from_directory(tmp_path, None, image_size=(4, 8))[0][0].numpy(), pixels)


def test_channels_last_and_a_constant_margin(theirs):
    options = {"row_axis": 0, "col_axis": 1, "channel_axis": 2, "fill_mode": "constant", "cval": 9}
    moved = [m.apply_affine_transform(X[0], tx=2, ty=-1, **options) for m in (image, theirs("image"))]
    assert_allclose(*moved, atol=1e-3)


def test_statistics_of_augmented_images():
    generator = ImageDataGenerator(featurewise_center=True, brightness_range=(0.5, 0.5))
    generator.fit(X, augment=True, rounds=2)
    assert_allclose(generator.mean.ravel(), X.mean((0, 1, 2)) / 2, rtol=1e-4)


def test_wide_grey_values_and_a_jpeg_in_memory():
    assert np.array(utils.array_to_img([[[1000]]], scale=False)).tolist() == [[1000]]
    with pytest.warns(UserWarning, match="no transparency"):
        utils.save_img(file := io.BytesIO(), np.full((2, 2, 4), 128), file_format="jpg", scale=False)
    assert_equal(np.array(Image.open(file)), np.full((2, 2, 3), 128))


def test_one_image_of_bytes():
    one = np.full((2, 2, 3), 101, "uint8")
    assert_allclose(ImageDataGenerator(rescale=0.5).standardize(one), 50.5)
    assert_allclose(image.random_brightness(one, (2, 2), scale=False), 202)
    assert_allclose(ImageDataGenerator(brightness_range=(2, 2)).random_transform(one), 202)


def test_a_flow_of_quantities_splits_and_starts_again():
    flow = ImageDataGenerator(validation_split=0.5).flow(
        X[:4], [0.1, 0.2, 0.3, 0.4], 1, False, subset="training"
    )
    first = next(iter(flow))[1]
    flow.reset()
    assert_allclose([first, next(flow)[1], next(flow)[1]], [[0.3], [0.3], [0.4]])


def test_what_never_varied_in_fit_is_not_magnified():
    x = X[:, :2, :2].copy()
    x[..., 0] = 0.1
    later = x + np.float32([1, 0, 0])
    generator = ImageDataGenerator(featurewise_std_normalization=True)
    generator.fit(x)
    assert_allclose(generator.standardize(later.copy())[..., 0], 1, rtol=1e-5)
    generator = ImageDataGenerator(zca_whitening=True)
    generator.fit(x)
    moved = generator.standardize(later.copy()) - generator.standardize(x.copy())
    assert_allclose(moved, later - x, atol=1e-3)
    blank = np.full((50, 50, 3), 200.1, "float32")
    assert not ImageDataGenerator(samplewise_std_normalization=True).standardize(blank).any()


def test_a_row_without_tags_is_kept_and_a_misspelt_class_drops_none(folder):
    frame = pd.DataFrame({"filename": ["a/0.png", "b/1.png", "c/2.png"], "class": [["x"], [], ["y"]]})
    flow = ImageDataGenerator().flow_from_dataframe(frame, folder, shuffle=False)
    assert flow[0][1].tolist() == [[1, 0], [0, 0], [0, 1]]
    with pytest.raises(ValueError, match="spelling"):
        ImageDataGenerator().flow_from_dataframe(frame, folder, classes=["x", "Y"])


def test_flows_leave_the_arrays_alone():
    def halve(one):
        one /= 2
        return one

    x = X.copy()
    generator = ImageDataGenerator(featurewise_center=True, rescale=2, preprocessing_function=halve)
    generator.fit(x)
    next(generator.flow(x, shuffle=False))
    generator.random_transform(x[0])[:] = 0
    assert_equal(x, X)
