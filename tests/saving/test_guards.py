"""Files survive a failed save, and a bad file harms nothing."""

import io
import json
import os
import random
import signal
import sys
import time
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from kerasish.models import load_model
from kerasish.saving import DamagedFileError, limits
from tests.saving.helpers import (
    assert_equal,
    in_child,
    members_of,
    noisy_model,
    small_model,
    start_child,
    trained,
    with_json_edited,
    write_members,
)

if sys.platform != "win32":
    import resource

NAMES = ["model.keras", "model.weights.h5"]
KERNEL = "layers/dense_1/vars/0"


def save(model, path):
    (model.save if path.suffix == ".keras" else model.save_weights)(path)
    return path


@pytest.fixture
def archive(tmp_path):
    return save(trained(small_model()), tmp_path / "model.keras")


def with_hdf5_edited(path, edit):
    members = members_of(path)
    with h5py.File(buffer := io.BytesIO(members["model.weights.h5"]), "r+") as file:
        edit(file)
    return write_members(path.with_name("edited.keras"), members | {"model.weights.h5": buffer.getvalue()})


def cap_memory(spare=2**30):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="The memory cap reads /proc.")


@pytest.mark.parametrize("name", NAMES)
def test_a_kill_at_any_moment_leaves_a_whole_file(name, tmp_path):
    model, path = Sequential([Input((400,)), layers.Dense(400), layers.Dense(400)]), tmp_path / name

    def save_for_ever():
        for value in range(10**6):
            model.set_weights([np.full(weight.shape, value) for weight in model.weights])
            save(model, path)

    model.set_weights([np.zeros(weight.shape) for weight in model.weights])
    save(model, path)
    for delay in (0, 0.0005, 0.001, 0.002, 0.004, 0.02):
        known = set(tmp_path.iterdir())
        child, pipe = start_child(save_for_ever)
        deadline = time.monotonic() + 60
        while set(tmp_path.iterdir()) == known and time.monotonic() < deadline:  # Until it is writing.
            time.sleep(0.0002)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        pipe.close()
        model.load_weights(path)
        assert len({float(bound) for w in model.get_weights() for bound in (w.min(), w.max())}) == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_the_earlier_file(name, tmp_path):
    model = Sequential([Input((400,)), layers.Dense(400), layers.Dense(400)])
    earlier = (path := save(model, tmp_path / name)).read_bytes()

    def fail_to_save():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for room in (len(earlier) - 1, len(earlier) // 2, 100, 0):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            with pytest.raises(OSError, match="too large"):
                save(model, path)

    in_child(fail_to_save)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]


def test_mistaken_calls(archive, tmp_path):
    model = small_model()
    with pytest.raises(ValueError, match="must end in '.keras'"):
        model.save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match="must end in '.weights.h5'"):
        model.save_weights(tmp_path / "model.h5")
    with pytest.raises(FileExistsError):
        model.save(archive, overwrite=False)
    with pytest.raises(FileNotFoundError):
        load_model(tmp_path / "absent.keras")
    with pytest.raises(ValueError, match="only weights.*load_weights"):
        load_model(save(model, tmp_path / NAMES[1]))
    with pytest.raises(ValueError, match="no weights yet"):
        Sequential([layers.Dense(1)]).save_weights(tmp_path / NAMES[1])


@pytest.mark.parametrize("name", NAMES)
def test_damage_is_called_damage(name, tmp_path):
    model = trained(small_model())
    whole = (path := save(model, tmp_path / name)).read_bytes()
    place = whole.index(model.get_weights()[0].tobytes())
    flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for contents in (flipped, whole[: len(whole) // 2], whole[:-30], b"", b"<html>"):
        path.write_bytes(contents)
        with pytest.raises(DamagedFileError, match=f"{name}' is damaged"):
            model.load_weights(path)


def test_a_file_of_weights_may_be_edited_with_h5py(tmp_path):
    model = small_model()
    with h5py.File(path := save(model, tmp_path / NAMES[1]), "r+") as file:
        file[KERNEL][...] = 7
    model.load_weights(path)
    assert (model.layers[2].kernel == 7).all()


def test_a_failed_load_changes_nothing(tmp_path):
    def make(words, units):
        lookup = layers.IntegerLookup(vocabulary=words, output_mode="multi_hot")
        return Sequential(
            [Input((2,), dtype="int64"), lookup, nn.Linear(3, 2), layers.Dense(2), layers.Dense(units)]
        )

    saved, model = make([1, 2], 3), make([3, 4], 4)
    path, before = save(saved, tmp_path / NAMES[1]), model.get_weights()
    with pytest.raises(ValueError, match=rf"'{model.layers[3].name}'.*\(2, 4\).*\(2, 3\)"):
        model.load_weights(path)
    with pytest.raises(ValueError, match="weights at 'layers/dense_1', where the model has none"):
        Sequential([Input((2,), dtype="int64"), *model.layers[:3]]).load_weights(path)
    hook = model.layers[1].register_load_state_dict_post_hook(lambda *_: hook.remove() or 1 / 0)
    with pytest.raises(ValueError, match="ZeroDivisionError"), pytest.warns(UserWarning):
        model.load_weights(path, skip_mismatch=True)
    assert_equal(model.get_weights(), before)
    assert model.layers[0].get_vocabulary() == [-1, 3, 4]
    with pytest.warns(UserWarning, match=f"skipped.*'{model.layers[3].name}'"):
        model.load_weights(path, skip_mismatch=True)
    assert_equal(model.get_weights(), saved.get_weights()[:4] + before[4:])
    assert model.layers[0].get_vocabulary() == [-1, 1, 2]


def external_link(file, other):
    file[KERNEL] = h5py.ExternalLink(other, KERNEL)


def soft_link(file, other):
    file[KERNEL] = h5py.SoftLink("/layers/dense/vars/0")


def external_data(file, other):
    file.create_dataset(KERNEL, (5, 2), "f4", external=[(other, 0, 40)])


def virtual_data(file, other):
    layout = h5py.VirtualLayout((5, 2), "f4")
    layout[:] = h5py.VirtualSource(other, KERNEL, (5, 2))
    file.create_virtual_dataset(KERNEL, layout)


def filtered_data(file, other):
    file.create_dataset(KERNEL, data=np.zeros((5, 2), "f4"), compression="gzip")


def declared_data(file, other):
    file.create_dataset(KERNEL, (10**6, 10**6), "f4")


@pytest.mark.parametrize(
    "replace, message",
    [
        (external_link, "never followed"),
        (soft_link, "never followed"),
        (external_data, "only plain arrays"),
        (virtual_data, "only plain arrays"),
        (filtered_data, "only plain arrays"),
        (declared_data, "cannot hold"),
    ],
)
def test_only_arrays_that_lie_in_the_file_are_read(replace, message, archive, tmp_path):
    other = str(save(small_model(), tmp_path / NAMES[1]))

    def edit(file):
        del file[KERNEL]
        replace(file, other)

    with pytest.raises(ValueError, match=message):
        load_model(with_hdf5_edited(archive, edit))


def layer_record(class_name, config, module="keras.layers"):
    return {"module": module, "class_name": class_name, "config": config, "registered_name": None}


def test_loading_imports_and_opens_nothing_that_a_file_names(archive, tmp_path):
    words = str(tmp_path / "words.txt")
    Path(words).write_text("a\nb\n")
    (tmp_path / "plugin.py").write_text("def act(x): return x\nclass Act: pass")
    lookup = layer_record("function", "StringLookup")
    records = [
        layer_record("Act", {}, "plugin"),
        layer_record("Lambda", {"function": layer_record("function", "act", "plugin")}),
        layer_record("Lambda", {"function": layer_record("function", "torch.load", "torch")}),
        layer_record("Lambda", {"function": lookup, "arguments": {"vocabulary": words}}),
        layer_record("StringLookup", {"vocabulary": words}),
        layer_record("TextVectorization", {"vocabulary": layer_record("DTypePolicy", {"name": words})}),
        layer_record("TorchModuleWrapper", {"module": layer_record("__bytes__", {"value": "pickled"})}),
    ]

    def load_each():
        sys.path.insert(0, str(tmp_path))
        load_model(archive)
        events = []
        sys.addaudithook(lambda name, args: events.append((name, args[0])) if args else None)
        for record in records:
            path = with_json_edited(archive, lambda model, r=record: model["config"]["layers"].append(r))
            events.clear()
            with pytest.raises(ValueError, match="Cannot load"):
                load_model(path)
            assert {event for event in events if event[0] in ("open", "import", "exec")} == {
                ("open", str(path))
            }

    in_child(load_each)


def test_members_are_never_unpacked(archive, tmp_path):
    (folder := tmp_path / "inner").mkdir()
    path = write_members(folder / "a.keras", members_of(archive) | {"assets/../../escaped": b"x"})
    assert_equal(load_model(path).get_weights(), load_model(archive).get_weights())
    assert set(tmp_path.rglob("*")) == {archive, folder, path}


def test_compression_has_a_limit(archive, tmp_path):
    members = members_of(archive)
    packed = write_members(tmp_path / "packed.keras", members, zipfile.ZIP_DEFLATED)
    assert_equal(load_model(packed).get_weights(), load_model(archive).get_weights())
    with pytest.raises(DamagedFileError, match="too few for the"):
        load_model(write_members(packed, members | {"padding": bytes(2**25)}, zipfile.ZIP_DEFLATED))


def test_configs_have_limits(archive, monkeypatch):
    def load(config):
        load_model(write_members(archive.with_name("a.keras"), members_of(archive) | {"config.json": config}))

    for depth in (101, 10**5):
        with pytest.raises(ValueError, match="more than 100 levels"):
            load("[" * depth + "]" * depth)
    with pytest.raises(ValueError, match="lists and dicts"):
        load("[" + "[]," * 2**21 + "0]")
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 10**4)
    with pytest.raises(ValueError, match="limit is 10,000"):
        load(" " * 10**5)


def test_a_newer_format_is_refused(archive):
    with pytest.raises(ValueError, match="format version 3.*Upgrade"):
        load_model(with_json_edited(archive, lambda extra: extra.update(format_version=3), "kerasish.json"))


def varied_model():
    ids, image = Input((3,), dtype="int32"), Input((4, 4, 1))
    words = layers.Bidirectional(layers.GRU(2))(layers.Embedding(5, 2, mask_zero=True)(ids))
    pixels = layers.Flatten()(layers.UpSampling2D(2)(layers.Conv2D(1, 3)(image + 1.0)))
    joined = layers.Concatenate()([words, ops.tile(pixels[:, :2], (1, 2))])
    model = Model([ids, image], Sequential([layers.Dropout(0.1, seed=1), layers.Dense(1, "sigmoid")])(joined))
    model.compile("adam", "binary_crossentropy", metrics=[kerasish.metrics.AUC(8)])
    model.train_on_batch([np.ones((2, 3)), np.ones((2, 4, 4, 1))], np.array([0, 1]))
    return model


def places_in(value):
    """Each (container, key) in some JSON."""
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@needs_linux
@pytest.mark.parametrize(
    "key, value",
    [
        ("filters", 10**8),
        ("input_dim", 2**40),
        ("batch_shape", [None, 10**5, 10**4, 1]),
        ("repeats", [10**5, 10**4]),
        ("num_thresholds", 10**9),
    ],
)
def test_declared_sizes_are_refused_before_allocating(key, value, tmp_path):
    def edit(config):
        next(holder for holder, name in places_in(config)[::-1] if name == key)[key] = value
        if key == "batch_shape":
            next(holder for holder, name in places_in(config) if name == key and len(holder[key]) == 4)[
                key
            ] = value

    path = with_json_edited(save(varied_model(), tmp_path / NAMES[0]), edit)

    def load():
        cap_memory(2**28)
        with pytest.raises(ValueError, match="which the file cannot hold|the limit is"):
            load_model(path)

    in_child(load)


ODD_VALUES = [None, True, -1, 0, 3, 10**5, 10**9, 2**70, float("nan"), "", "Dense", [], [10**9] * 2, {}]


def mutated_bytes(whole, rng):
    # Half of the changes go to the ends, where the headers and the directory are.
    place = rng.choice([rng.randrange(len(whole)), rng.randrange(-400, 200) % len(whole)])
    patch = rng.randbytes(rng.choice([1, 1, 4, 64]))
    return rng.choice([whole[:place] + patch + whole[place + len(patch) :]] * 4 + [whole[:place]])


def mutated_json(text, rng):
    places = places_in(value := json.loads(text))
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice([*ODD_VALUES, json.loads(json.dumps(other[other_key]))])
    return json.dumps(value)


def fuzz(folder, seed, rounds):
    """Changed bytes are noticed or harmless. Changed JSON, under a right checksum, loads or is refused."""
    rng, model = random.Random(seed), varied_model()
    paths, expected = [save(model, folder / name) for name in NAMES], model.get_weights()
    wholes, members = [path.read_bytes() for path in paths], members_of(paths[0])
    cap_memory()
    warnings.simplefilter("ignore")
    refusals = 0
    for _ in range(rounds):
        for path, whole in zip(paths, wholes, strict=True):
            path.write_bytes(mutated_bytes(whole, rng))
            try:
                model.load_weights(path)
            except DamagedFileError:
                refusals += 1
            assert_equal(model.get_weights(), expected)
        name = rng.choice(["config.json", "kerasish.json"])
        try:
            load_model(write_members(paths[0], members | {name: mutated_json(members[name], rng)}))
        except ValueError as error:
            assert "MemoryError" not in str(error) and "allocate" not in str(error)
            refusals += 1
    return refusals


@needs_linux
def test_seeded_mutations_under_a_memory_cap(tmp_path):
    assert in_child(lambda: fuzz(tmp_path, 0, 100)) > 200


def test_the_files_of_format_version_1():
    folder = Path(__file__).parent / "files"
    whole, twin = load_model(folder / "version_1.keras"), noisy_model()
    twin.compile("adam", "sparse_categorical_crossentropy")
    twin.load_weights(folder / "version_1.weights.h5")
    for model in (whole, twin):
        np.testing.assert_allclose(model.predict(np.ones((1, 4))), [[0.584708, 0.415292]], atol=1e-5)
        assert int(model.optimizer.iterations) == 3
        assert model.kerasish_trainer.run.position.epoch == 1
    assert torch.equal(whole.optimizer.variables[2], twin.optimizer.variables[2])
