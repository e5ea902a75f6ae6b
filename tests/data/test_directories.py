import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from kerasish.data import image_dataset_from_directory, open_source, text_dataset_from_directory
from kerasish.data.images import resize
from kerasish.preprocessing.image import ImageDataGenerator, img_to_array, load_img
from tests.data.reading import joined

PIXELS = np.random.default_rng(0).integers(50, 200, (4, 6, 3), dtype="uint8")


@pytest.fixture
def pets(tmp_path):
    for label, name in enumerate(["cat", "dog", ".ipynb_checkpoints", "dog/.cache"]):
        (tmp_path / name).mkdir()
        for number in range(5):
            Image.new("L", (3, 2), 10 * label + number).save(tmp_path / name / f"{number}.PNG")
            (tmp_path / name / f"{number}.txt").write_bytes(f"{name}é\r\n{number}".encode("utf-8-sig"))
        (tmp_path / name / "._0.png").write_text("not an image")
    return tmp_path


def load(folder, image, name="a.png", save=None, **options):
    image.save(folder / name, **(save or {}))
    options = {"image_size": (4, 6), **options}
    return image_dataset_from_directory(folder, None, batch_size=None, **options)[0].numpy()


def test_labels(pets):
    def labels(**options):
        dataset = image_dataset_from_directory(pets, image_size=2, shuffle=False, batch_size=4, **options)
        return joined(open_source(dataset, shuffle=True), "y", seed=1)[4:6].tolist()

    assert labels() == [0, 1]
    assert labels(label_mode="binary") == [[0], [1]]
    assert labels(label_mode="categorical") == [[1, 0], [0, 1]]
    assert labels(labels=list(range(10, 20))) == [14, 15]
    dataset = image_dataset_from_directory(pets, class_names=["dog", "cat"], image_size=(2, 3), shuffle=False)
    images, numbers = dataset[0]
    assert images.shape == (10, 2, 3, 3) and (images[0] == 10).all() and numbers[0] == 0


def test_split_is_keras_split(pets, keras):
    from keras.src.utils.dataset_utils import index_directory

    for hidden in {*pets.rglob("._*"), *pets.glob("dog/.cache/*")}:
        hidden.unlink()
    paths, labels, names = index_directory(str(pets), "inferred", (".png",), seed=3)
    options = {"seed": 3, "validation_split": 0.35, "image_size": 1}
    training, validation = image_dataset_from_directory(pets, subset="both", **options)
    assert (training.file_paths, validation.file_paths, training.class_names) == (paths[:7], paths[7:], names)
    assert image_dataset_from_directory(pets, subset="validation", **options).file_paths == paths[7:]
    assert joined(open_source(training), "y").tolist() == labels[:7].tolist()
    in_order = image_dataset_from_directory(pets, subset="validation", shuffle=False, **options)
    assert in_order.file_paths == sorted(paths[7:])


def test_texts(pets):
    dataset = text_dataset_from_directory(pets, shuffle=False, batch_size=6)
    assert len(dataset) == 2 and open_source(dataset).read().x[-2:].tolist() == ["caté\r\n4", "dogé\r\n0"]
    assert text_dataset_from_directory(pets, shuffle=False, max_length=4)[0][0][0] == "caté"


@pytest.mark.parametrize("open_dataset", [image_dataset_from_directory, text_dataset_from_directory])
def test_a_broken_file_is_named(pets, open_dataset):
    for name in ("broken.jpg", "broken.txt"):
        (pets / "cat" / name).write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"broken\.(jpg|txt)"):
        open_source(open_dataset(pets)).read()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_split": 0.2}, "both or neither"),
        ({"validation_split": 0.2, "subset": "training"}, "overlap"),
        ({"validation_split": 0.01, "subset": "both"}, "none for validation"),
        ({"class_names": ["cow"]}, "cow"),
        ({"class_names": ["cat"], "label_mode": "binary"}, "two classes"),
        ({"labels": [0, 1]}, "10 files"),
        ({"labels": [1, 2] * 5, "label_mode": "categorical"}, "from 0 to 1"),
        ({"color_mode": "greyscale"}, "grayscale"),
        ({"labels": None, "class_names": ["cat"]}, "labels='inferred'"),
        ({"crop_to_aspect_ratio": True, "pad_to_aspect_ratio": True}, "not both"),
    ],
)
def test_bad_arguments(pets, options, message):
    with pytest.raises(ValueError, match=message):
        image_dataset_from_directory(pets, **options)


def test_a_folder_without_classes(pets):
    with pytest.raises(ValueError, match="labels=None"):
        image_dataset_from_directory(pets / "cat")


def test_file_variants(tmp_path):
    image, grey = Image.fromarray(PIXELS), PIXELS[..., :1]
    exif = Image.Exif()
    exif[0x0112] = 6
    palette = image.quantize(8)
    for loaded, expected in [
        (load(tmp_path, image.rotate(90, expand=True), save={"exif": exif}), PIXELS),
        (load(tmp_path, Image.fromarray(grey[..., 0].astype("uint16") * 257)), grey.repeat(3, 2)),
        (load(tmp_path, Image.fromarray(grey[..., 0]), color_mode="grayscale"), grey),
        (load(tmp_path, palette, save={"transparency": 0}), palette.convert("RGB")),
        (load(tmp_path, image.convert("RGBA"), data_format="channels_first"), PIXELS.transpose(2, 0, 1)),
        (load(tmp_path, image, color_mode="rgba"), image.convert("RGBA")),
        (load(tmp_path, image, image_size=4, crop_to_aspect_ratio=True), PIXELS[:, 1:5]),
        (
            load(tmp_path, image, image_size=6, pad_to_aspect_ratio=True),
            np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)]),
        ),
    ]:
        np.testing.assert_array_equal(loaded, np.asarray(expected, "float32"), strict=True)


@pytest.mark.parametrize(
    ("ours", "mode", "size"),
    [("bilinear", "bilinear", (3, 11)), ("nearest", "nearest-exact", (7, 5)), ("area", "area", (2, 2))],
)
def test_resize_equals_torch(ours, mode, size):
    expected = torch.nn.functional.interpolate(
        torch.tensor(PIXELS).float().permute(2, 0, 1)[None], size, mode=mode
    )
    np.testing.assert_allclose(resize(PIXELS, *size, ours), expected[0].permute(1, 2, 0), atol=1e-3)


@pytest.mark.parametrize(("ours", "theirs"), [("bicubic", "BICUBIC"), ("lanczos3", "LANCZOS")])
def test_enlarging_equals_pillow(ours, theirs):
    expected = Image.fromarray(PIXELS[..., 0].astype("float32")).resize((13, 9), Image.Resampling[theirs])
    np.testing.assert_allclose(resize(PIXELS, 9, 13, ours)[..., 0], expected, atol=1e-3)


def test_every_image_that_pillow_opens_is_used(tmp_path):
    names = ["a.webp", "b.JFIF", "c.tif", "d.gif", "e.pgm", "f.tga", "g.jp2", "h", "i.jpg_large"]
    (folder := tmp_path / "cat").mkdir()
    for name in names:
        Image.new("L", (3, 2)).save(folder / name, "PNG" if name[0] in "hi" else None)
    for name in ("Thumbs.db", "boxes.xml", "model.h5", "LICENSE", "paper.pdf"):
        (folder / name).write_text("no image")
    dataset = image_dataset_from_directory(tmp_path, shuffle=False, image_size=2)
    flows = [
        ImageDataGenerator().flow_from_directory(tmp_path, (2, 2)),
        ImageDataGenerator().flow_from_dataframe(pd.DataFrame({"filename": names, "class": "cat"}), folder),
    ]
    for paths in (dataset.file_paths, *(flow.filepaths for flow in flows)):
        assert paths == [str(folder / name) for name in names]
    assert [len(each[0][0]) for each in (dataset, *flows)] == [len(names)] * 3
    (folder / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match="phone.heic.*plugin"):
        image_dataset_from_directory(tmp_path)


@pytest.mark.parametrize("color_mode", ["grayscale", "rgb", "rgba"])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("<u2", [0, 1, 255, 256, 4095, 65535]),
        (">u2", [0, 1, 255, 256, 4095, 65535]),
        ("int32", [-1000, -1, 300, 65535, 65536, 2**30]),
        ("float32", [-2, 0.25, 0.5, 255, 300, 1e6]),
    ],
)
def test_wide_values_are_kept(tmp_path, dtype, values, color_mode):
    Image.fromarray(np.array([values] * 2, dtype)).save(tmp_path / "scan.tif")
    scaled = np.divide(values, 1 if dtype == "float32" else 257)
    dataset = image_dataset_from_directory(tmp_path, None, image_size=(1, 6), color_mode=color_mode)
    np.testing.assert_allclose(dataset[0][0, 0, :, 0], scaled, rtol=1e-6)
    for interpolation in ("nearest", "bilinear"):
        flow = ImageDataGenerator().flow_from_directory(
            tmp_path, (1, 6), color_mode, ["."], None, interpolation=interpolation
        )
        assert flow[0].shape == dataset[0].shape
        np.testing.assert_allclose(flow[0][0, 0, :, 0], values if color_mode == "grayscale" else scaled, 1e-6)
    if color_mode == "grayscale":
        assert img_to_array(load_img(tmp_path / "scan.tif", color_mode))[0, :, 0].tolist() == values
    elif dtype.endswith("32"):
        with pytest.raises(ValueError, match="color_mode='grayscale'"):
            load_img(tmp_path / "scan.tif", color_mode)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_text_in_another_encoding_is_named_at_once(pets, encoding):
    (pets / "dog" / "odd.txt").write_text("café" if encoding == "cp1252" else "tea", encoding)
    with pytest.raises(ValueError, match="odd.txt is not UTF-8"):
        text_dataset_from_directory(pets)


def test_linked_folders_within_a_class(pets):
    (pets / "cat" / "more").symlink_to(pets / "dog")
    for make in (image_dataset_from_directory, text_dataset_from_directory):
        assert [len(make(pets, follow_links=follow).file_paths) for follow in (False, True)] == [10, 15]


def test_the_methods_of_tf_data_get_a_way_out(pets):
    with pytest.raises(AttributeError, match="not a tf.data dataset: leave the call out"):
        image_dataset_from_directory(pets).prefetch(2)
