"""Classes, splits and order, for every reader and flow."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kerasish
from kerasish import Input, Sequential, layers, utils
from kerasish.data.splits import held_out
from kerasish.preprocessing.image import ImageDataGenerator
from kerasish.preprocessing.sequence import TimeseriesGenerator

NAMES = ["ant", "bee", "cow"]


def folders(root, names, count=4):
    for name in names:
        (root / name).mkdir(parents=True)
        colour = tuple(250 * (name == each) for each in NAMES)
        for number in range(count):
            Image.new("RGB", (2, 2), colour).save(root / name / f"{number}.png")
    return root


def classifier(loss="sparse_categorical_crossentropy"):
    """It is right on every image, and does not learn."""
    model = Sequential([Input((2, 2, 3)), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")])
    model.set_weights([np.eye(3) * 0.05, np.zeros(3)])
    model.compile(kerasish.optimizers.SGD(0.0), loss, metrics=["accuracy"], run_eagerly=True)
    return model


def frame_of(root):
    paths = sorted(root.glob("*/*.png"))
    return pd.DataFrame({"filename": list(map(str, paths)), "class": [path.parent.name for path in paths]})


def dataset(root, one_hot=False, classes=None, **options):
    mode = "categorical" if one_hot else "int"
    return utils.image_dataset_from_directory(root, "inferred", mode, classes, image_size=2, **options)


def directory_flow(root, one_hot=False, validation_split=0, **options):
    generator, mode = (
        ImageDataGenerator(validation_split=validation_split),
        ("sparse", "categorical")[one_hot],
    )
    return generator.flow_from_directory(root, (2, 2), class_mode=mode, **options)


def frame_flow(root, one_hot=False, validation_split=0, **options):
    generator, mode = (
        ImageDataGenerator(validation_split=validation_split),
        ("sparse", "categorical")[one_hot],
    )
    return generator.flow_from_dataframe(frame_of(root), target_size=(2, 2), class_mode=mode, **options)


every_reader = pytest.mark.parametrize("read", [dataset, directory_flow, frame_flow])


@every_reader
@pytest.mark.parametrize("one_hot", [False, True])
def test_labels_follow_the_names_of_training(tmp_path, read, one_hot):
    train, fewer = (folders(tmp_path / str(len(names)), names) for names in (NAMES, NAMES[1:]))
    model = classifier("categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="only the classes.*model has 3"):
        model.evaluate(read(fewer, one_hot))
    assert model.evaluate(read(fewer, one_hot, classes=NAMES))[1] == 1
    history = model.fit(read(train, one_hot), validation_data=read(fewer, one_hot)).history
    assert history["val_accuracy"] == [1]
    model.save(tmp_path / "m.keras")
    for each in (model, kerasish.models.load_model(tmp_path / "m.keras")):
        assert each.evaluate(read(fewer, one_hot))[1] == 1
        assert each.evaluate(read(train, one_hot, classes=NAMES[::-1]))[1] == 1
    assert model.fit(read(fewer, one_hot)).history["accuracy"] == [1]


@every_reader
def test_an_unknown_class_is_refused_until_there_is_a_new_head(tmp_path, read):
    train, other = folders(tmp_path / "train", NAMES), folders(tmp_path / "other", ["bee", "cow", "dog"])
    model = classifier()
    with pytest.raises(ValueError, match=r"classes \['dog'\]"):
        model.fit(read(train), validation_data=read(other))
    assert len(model.predict(read(other))) == 12
    model.pop()
    model.add(layers.Dense(2, "softmax"))
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    model.fit(read(folders(tmp_path / "two", NAMES[1:])))


def test_texts_follow_the_names_too(tmp_path):
    for part, names in {"train": NAMES, "test": NAMES[2:]}.items():
        for name in names:
            (tmp_path / part / name).mkdir(parents=True)
            (tmp_path / part / name / "1.txt").write_text(name)
    model = Sequential([layers.TextVectorization(output_mode="count", vocabulary=NAMES)])
    model.add(layers.Dense(3, "softmax", kernel_initializer=lambda *_, **__: np.eye(4, 3, -1)))
    model.compile(kerasish.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=["accuracy"])
    train, test = (utils.text_dataset_from_directory(tmp_path / part) for part in ("train", "test"))
    assert model.fit(train, validation_data=test).history["val_accuracy"] == [1]


@pytest.mark.parametrize("read", [dataset, directory_flow])
def test_a_split_of_sorted_files_has_every_class_on_both_sides(tmp_path, read):
    folders(tmp_path, NAMES, 5)
    sides = [
        read(tmp_path, validation_split=0.4, subset=s, shuffle=False) for s in ("training", "validation")
    ]
    assert [np.bincount(side.labels).tolist() for side in sides] == [[3, 3, 3], [2, 2, 2]]
    classifier().fit(sides[0], validation_data=sides[1])


def test_a_frame_is_split_by_position_unless_that_leaves_a_class_untrained(tmp_path):
    frame = frame_of(folders(tmp_path, NAMES, 5))
    with pytest.raises(ValueError, match=r"classes \['ant'\].*Shuffle the frame"):
        frame_flow(tmp_path, validation_split=0.4, subset="training")
    assert frame_flow(tmp_path, validation_split=0.2, subset="training").filenames == list(
        frame["filename"][3:]
    )


def test_names_bind_only_a_classifier_of_those_classes(tmp_path):
    train, other = folders(tmp_path / "train", NAMES), folders(tmp_path / "other", ["dog", "eel", "fox"])
    embedder = Sequential([Input((2, 2, 3)), layers.Flatten(), layers.Dense(8)])
    embedder.compile("sgd", lambda labels, vectors: labels.mean() + 0 * vectors.sum(-1), run_eagerly=True)
    assert embedder.fit(dataset(train), validation_data=dataset(other)).history["val_loss"] == [1]
    model = classifier()
    model.fit(dataset(train))
    listed = dataset(other, classes=["dog", "eel", "fox"])
    expected = model.test_on_batch(*listed[0])
    assert model.evaluate(listed) == pytest.approx(expected)
    with pytest.raises(ValueError, match="`class_weight` could be keyed"):
        model.fit(dataset(folders(tmp_path / "fewer", NAMES[1:])), class_weight={0: 1, 1: 2})
    model.fit(*listed[0])
    assert model.evaluate(dataset(other)) == pytest.approx(expected)


def test_only_sorted_rows_are_split_by_class():
    rng = np.random.default_rng(0)
    for count, classes in [(30, 3), (200, 50), (5000, 1000)] * 5:
        labels = rng.zipf(1.5, count) % classes
        assert held_out(labels, count, 0.2).tolist() == [row < count // 5 for row in range(count)]
    nearly_sorted = np.r_[np.zeros(15), np.arange(85) % 2 + 1]
    assert np.bincount(nearly_sorted[held_out(nearly_sorted, 100, 0.2)].astype(int)).tolist() == [3, 8, 9]


def test_subsets_that_overlap_are_refused(tmp_path):
    root, model = folders(tmp_path, NAMES, 10), classifier()
    x, y, frame = np.zeros((20, 2, 2, 3)), np.arange(20) % 3, frame_of(root)
    training, validation = ({"validation_split": 0.3, "subset": side} for side in ("training", "validation"))
    whole, split = ImageDataGenerator(), ImageDataGenerator(validation_split=0.3)

    def sampled(seed):
        rows = frame.sample(20, random_state=seed)
        return whole.flow_from_dataframe(rows, target_size=(2, 2), class_mode="sparse")

    for first, second in [
        (dataset(root, seed=1, **training), dataset(root, seed=2, **validation)),
        (dataset(root, seed=1, **training), dataset(root, shuffle=False, **validation)),
        (dataset(root), dataset(root, seed=1, **validation)),
        (directory_flow(root, subset="training"), directory_flow(root, **validation)),
        (whole.flow(x, y, subset="training"), split.flow(x, y, subset="validation")),
        (sampled(0), sampled(1)),
    ]:
        with pytest.raises(ValueError, match="in the training data too"):
            model.fit(first, validation_data=second)
    model.fit(first := dataset(root, seed=1, **training), validation_data=first)
    model.evaluate(dataset(root, seed=1, shuffle=False, **validation))
    with pytest.raises(ValueError, match="in the training data too"):
        model.evaluate(dataset(root, seed=2, **validation))


@every_reader
def test_predictions_line_up_with_the_labels(tmp_path, read):
    data, model = read(folders(tmp_path, NAMES), batch_size=5), classifier()
    model.fit(data, steps_per_epoch=2)
    assert model.predict(data).argmax(1).tolist() == list(data.labels)
    assert model.predict(data, steps=1).argmax(1).tolist() == list(data.labels)[:5]


@pytest.mark.parametrize("windows", [TimeseriesGenerator, utils.timeseries_dataset_from_array])
def test_a_stateful_layer_gets_windows_in_order(windows):
    def run(shuffle):
        utils.set_random_seed(0)
        model = Sequential([Input((2, 1), batch_size=1), layers.SimpleRNN(2, stateful=True), layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        data = windows(series, series, 2, batch_size=1, shuffle=shuffle)
        return model.fit(data, epochs=2).history["loss"], model.evaluate(data), model.predict(data).tolist()

    series = np.sin(np.arange(12.0))[:, None]
    assert run(True) == run(False)


def test_predictions_of_a_shuffled_generator_are_in_the_order_of_time():
    series = np.arange(20.0)
    data = TimeseriesGenerator(series, series, 1, shuffle=True, batch_size=4)
    assert Sequential([layers.Identity()]).predict(data).ravel().tolist() == series[:-1].tolist()
