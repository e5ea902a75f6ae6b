"""Files of earlier versions of Keras give the numbers that those versions gave."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import kerasish
from kerasish import layers
from kerasish.models import clone_model, load_model
from tests.layers.contract import assert_close
from tests.saving.helpers import assert_equal, members_of, reloaded, with_json_edited, write_members

pytestmark = pytest.mark.filterwarnings("error:.*(was not loaded|uncompiled)")
FILES = Path(__file__).parents[1] / "files" / "versions"


def recorded(version, name):
    with np.load(FILES / version / "expected.npz") as expected:
        found = {key.partition("/")[2]: expected[key] for key in expected if key.startswith(f"{name}/")}
    return found | {"x": [found["x0"], found["x1"]] if "x1" in found else found["x0"]}


def copied(path, folder):
    return write_members(folder / "copy.keras", members_of(FILES / path))


def write_keras_2(path, records, weights, version="2.2.4", optimizer=None, slots=()):
    """A Sequential of (class, config) records, or without any, a file of weights. Those are by layer and name."""
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=version, backend="tensorflow")
        root = file.create_group("model_weights") if records else file
        root.attrs["layer_names"] = list(weights)
        groups = [(root.create_group(name), arrays) for name, arrays in weights.items()]
        if records:
            config = [{"class_name": kind, "config": config} for kind, config in records]
            file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": config})
        if optimizer:
            record = {"class_name": optimizer[0], "config": optimizer[1]}
            file.attrs["training_config"] = json.dumps({"optimizer_config": record, "loss": "mse"})
            groups.append(
                (file.create_group("optimizer_weights"), dict(zip("abcdefgh", slots, strict=False)))
            )
        for group, arrays in groups:
            group.attrs["weight_names"] = list(arrays)
            group.update(arrays)
    return path


@pytest.mark.parametrize("path", ["2.2/early.h5", "2.13/graph.keras", "2.15/graph.keras", "3.3/stack.keras"])
def test_a_model_predicts_and_trains_on_as_it_did(path, tmp_path):
    model, then = load_model(FILES / path), recorded(Path(path).parent, Path(path).stem)
    assert_close(model.predict(then["x"]), then["outputs"])
    clone_model(model).load_weights(FILES / path)
    model = reloaded(model, tmp_path)
    assert_close(np.ravel(model.evaluate(then["x"], then["y"], verbose=0))[0], then["loss"])
    model.train_on_batch(then["x"], then["y"])
    assert_close(model.predict(then["x"]), then["outputs_after_a_step"], 1e-4)


class Stack(kerasish.Model):
    def __init__(self):
        super().__init__()
        self.top, self.first, self.middle = layers.Dense(2), layers.Dense(2), layers.Dense(2)
        self.tracker = kerasish.metrics.Mean()

    def call(self, x):
        return self.top(self.middle(self.first(x)))


@pytest.mark.parametrize("version", ["2.13", "2.15"])
def test_the_weights_of_a_subclass(version):
    model, then = Stack(), recorded(version, "subclass")
    model.build((None, 2))
    model.load_weights(FILES / version / "subclass.weights.h5")
    assert_close(model.predict(then["x"]), then["outputs"])


def test_paths_that_were_joined_on_windows(tmp_path):
    path = copied("2.15/graph.keras", tmp_path)
    (tmp_path / "old.h5").write_bytes(members_of(path)["model.weights.h5"])
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"layers\\{name}")
    write_members(path, members_of(path) | {"model.weights.h5": (tmp_path / "old.h5").read_bytes()})
    then = recorded("2.15", "graph")
    assert_close(load_model(path).predict(then["x"]), then["outputs"])


def test_what_only_training_needs_is_refused_only_in_training(tmp_path):
    then = recorded("2.15", "added_loss")
    model = reloaded(load_model(FILES / "2.15" / "added_loss.keras"), tmp_path)
    assert_close(model.predict(then["x"]), then["outputs"])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="can predict, but not train. .*`add_loss`"):
        model.fit(then["x"], then["y"], verbose=0)


@pytest.mark.parametrize(
    "make, shape, reason",
    [
        (lambda keras: keras.layers.Dropout(1.0), (5,), "`rate`"),
        (lambda keras: keras.layers.RandomRotation(0.1), (6, 6), "channel axis"),
        (lambda keras: keras.layers.RandomHue(0.1), (2, 2, 3), "RandomHue"),
        (
            lambda keras: keras.layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(-1)),
            (5,),
            "`kernel_constraint`",
        ),
    ],
)
def test_settings_that_we_would_refuse(keras, tmp_path, make, shape, reason):
    theirs = keras.Sequential(
        [keras.Input(shape), make(keras), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    theirs.save(tmp_path / "model.keras")
    ours, x = load_model(tmp_path / "model.keras"), np.random.rand(3, *shape).astype("float32")
    assert_close(ours.predict(x), theirs(x, training=False))
    ours.compile("sgd", "mse")
    with pytest.raises(ValueError, match=f"but not train.*{reason}"):
        ours.train_on_batch(x, np.ones(3))


def test_attention_across_the_rows_of_a_batch_keeps_the_batch_size():
    model, x = load_model(FILES / "2.15" / "graph.keras"), recorded("2.15", "graph")["x"]
    x = [np.resize(x[0], (100, 1)), np.random.rand(100, 3, 2)]
    assert_equal(model.predict(x), model.predict(x, batch_size=32))


def test_a_model_that_cannot_be_compiled_still_predicts(tmp_path):
    path, then = copied("3.3/stack.keras", tmp_path), recorded("3.3", "stack")
    edited = with_json_edited(
        path, lambda record: record["compile_config"]["optimizer"].update(class_name="Ftrl")
    )
    with pytest.warns(UserWarning, match="uncompiled.*Ftrl"):
        model = load_model(edited)
    assert_close(model.predict(then["x"]), then["outputs"])
    with pytest.raises(ValueError, match="must be compiled"):
        model.fit(then["x"], then["y"])
    model = load_model(with_json_edited(path, lambda record: record["compile_config"].pop("optimizer")))
    assert model.optimizer is None
    assert_close(model.evaluate(then["x"], then["y"], verbose=0), then["loss"])


KERNEL, BIAS = np.array([[0.5], [-1.0]], "float32"), np.array([0.25], "float32")
DENSE = (
    [("Dense", {"name": "d", "units": 1, "batch_input_shape": [None, 2]})],
    {"d": {"d/kernel": KERNEL, "d/bias": BIAS}},
)
FIRST, SECOND, SPARE = [KERNEL**2, BIAS**2], [KERNEL**4, BIAS**4], [np.zeros(1, "float32")] * 2
INTERLEAVED = [FIRST[0], SECOND[0], FIRST[1], SECOND[1]]


@pytest.mark.parametrize(
    "optimizer, stored, steps, slots",
    [
        (("Adam", {}), [np.float32(7), *FIRST, *SECOND], 7, INTERLEAVED),
        (("Adam", {"amsgrad": False}), [np.int64(7), *FIRST, *SECOND, *SPARE], 7, INTERLEAVED),
        (("Adam", {"amsgrad": True}), [np.int64(7), *FIRST, *SECOND, *FIRST], 7, INTERLEAVED + FIRST),
        (("Nadam", {"schedule_decay": 0.004}), [np.int64(7), *FIRST, *SECOND], 7, INTERLEAVED),
        (("Nadam", {}), [np.int64(7), np.float32(0.1), *FIRST, *SECOND], 7, INTERLEAVED),
        (("Adadelta", {}), [*FIRST, *SECOND], 0, INTERLEAVED),
        (("RMSprop", {}), FIRST, 0, FIRST),
        (("SGD", {"momentum": 0.0}), [np.int64(7), *FIRST], 7, []),
    ],
)
def test_the_state_of_early_optimizers(tmp_path, optimizer, stored, steps, slots):
    model = load_model(write_keras_2(tmp_path / "m.h5", *DENSE, optimizer=optimizer, slots=stored))
    count, _, *loaded = model.optimizer.variables
    assert int(count) == steps
    assert_equal(loaded[: len(slots)], slots)


@pytest.mark.parametrize("kind, kept, added", [("RMSprop", 0.9, 0.1), ("Adagrad", 1, 1)])
def test_early_optimizers_added_epsilon_to_the_root(tmp_path, kind, kept, added):
    small = [slot * 1e-8 for slot in FIRST]
    optimizer = kind, {"lr": 0.1, "epsilon": 1e-7}
    model = load_model(write_keras_2(tmp_path / "m.h5", *DENSE, optimizer=optimizer, slots=small))
    x = np.array([[1e-4, 2e-4]])
    model.train_on_batch(x, np.zeros(1))
    gradient = 2 * (x @ KERNEL + BIAS) * x.T
    step = 0.1 * gradient / (np.sqrt(kept * small[0] + added * gradient**2) + 1e-7)
    assert_close(model.get_weights()[0], KERNEL - step, 1e-3)


def test_a_model_without_an_input_shape_does_not_lose_its_weights(tmp_path):
    with pytest.raises(ValueError, match=r"no place for the weights of \['d'\]"):
        load_model(write_keras_2(tmp_path / "m.h5", [("Dense", {"name": "d", "units": 1})], DENSE[1]))


def test_a_nameless_sequential_inside_another(tmp_path):
    first = ("InputLayer", {"name": "i", "batch_input_shape": [None, 2]})
    inner = ("Sequential", [{"class_name": "Dense", "config": DENSE[0][0][1]}])
    model = load_model(write_keras_2(tmp_path / "m.h5", [first, inner], {"inner": DENSE[1]["d"]}, "2.1.6"))
    assert_equal(model.get_weights(), [KERNEL, BIAS])


@pytest.mark.parametrize("names", [("dense_9", "dense_10"), ("low", "high")])
def test_a_base_that_was_partly_frozen_and_has_other_names(tmp_path, names):
    arrays = np.random.rand(2, 2, 2).astype("float32")
    inner = [{"class_name": "Dense", "config": {"name": name, "units": 2}} for name in names]
    records = [] if "dense" in names[0] else [("Sequential", {"name": "base", "layers": inner})]
    trainable_first = {f"{names[index]}/kernel": arrays[index] for index in (1, 0)}
    base = kerasish.Sequential([layers.Dense(2, use_bias=False), layers.Dense(2, use_bias=False)])
    model = kerasish.Sequential([kerasish.Input((2,)), base])
    model.load_weights(write_keras_2(tmp_path / "m.h5", records, {"base": trainable_first}))
    assert_equal(model.get_weights(), list(arrays))


def test_the_bicubic_kernel_of_tensorflow_is_refused(tmp_path):
    config = {"name": "up", "interpolation": "bicubic", "batch_input_shape": [None, 2, 2, 1]}
    with pytest.raises(ValueError, match="'up' was trained with another bicubic kernel"):
        load_model(write_keras_2(tmp_path / "m.h5", [("UpSampling2D", config)], {}, "2.12.0"))
