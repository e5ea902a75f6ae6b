import json
import os
import pickle
import signal
import traceback
import zipfile

import numpy as np
import pytest
import torch

import kerasish
from kerasish import layers
from kerasish.core import tree


def data(rows=24, features=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)).astype("float32")
    return x, (x[:, 0] + x[:, 1] > 0).astype("int64")


def small_model(library=kerasish, units=5, optimizer="adam"):
    L = library.layers
    model = library.Sequential(
        [library.Input((4,)), L.Dense(units, "tanh"), L.BatchNormalization(), L.Dense(2, "softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def trained(model, epochs=1):
    model.fit(*data(), batch_size=8, epochs=epochs, verbose=0)
    return model


def noisy_model():
    """Draws from the global stream and from one of its own."""
    stack = [layers.Dense(8, "relu"), layers.Dropout(0.3), layers.BatchNormalization()]
    return kerasish.Sequential(
        [layers.Input((4,)), *stack, layers.Dropout(0.2, seed=1), layers.Dense(2, "softmax")]
    )


def reloaded(model, folder, **options):
    model.save(folder / "model.keras")
    return kerasish.models.load_model(folder / "model.keras", **options)


def assert_equal(first, second):
    for one, other in zip(tree.flatten(first), tree.flatten(second), strict=True):
        np.testing.assert_array_equal(
            kerasish.core.tensors.to_numpy(one), kerasish.core.tensors.to_numpy(other)
        )


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return path


def with_json_edited(path, edit, member="config.json"):
    """A copy of an archive, with right checksums, after `edit` has changed one of its JSON members."""
    members = members_of(path)
    value = json.loads(members[member])
    edit(value)
    return write_members(path.with_name("edited.keras"), members | {member: json.dumps(value)})


def start_child(function):
    """Run a function in a forked process. Returns its id, and a file with its pickled result or traceback."""
    if not hasattr(os, "fork"):
        pytest.skip("Windows has no fork.")
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            try:
                outcome = None, function()
            except BaseException:
                outcome = traceback.format_exc(), None
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    return child, open(reader, "rb")


def in_child(function, is_killed=False):
    child, pipe = start_child(function)
    with pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    failure, result = pickle.loads(answer) if answer else (None, None)
    assert failure is None, failure
    assert status == (-signal.SIGKILL if is_killed else 0)
    return result
