"""What a model remembers of its data: the columns of frames, and where a loader's own generator stood."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

from kerasish import Input, Sequential, callbacks, layers, models, utils

X = np.random.default_rng(0).random((12, 3), "float32") * np.float32([1, 10, 100])
Y = X[:, :1].copy()
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
ROWS = TensorDataset(torch.tensor(X / 100), torch.tensor(Y))


def compiled(*first):
    utils.set_random_seed(0)
    model = Sequential([Input((3,)), *first, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_a_frame_is_put_in_the_order_of_adapt():
    scale, reordered = layers.Normalization(), FRAME[["c", "a", "b"]]
    scale.adapt(FRAME)
    expected = scale(X)
    assert scale(reordered).equal(expected)
    assert np.array_equal(Sequential([scale]).predict(reordered, verbose=0), expected)
    runs = [compiled(scale).fit(x, Y, verbose=0).history for x in (X, reordered)]
    assert runs[0] == runs[1]
    scale.adapt(reordered)
    assert scale(X).equal(expected)
    assert scale(FRAME.set_axis(["d", "e", "f"], axis=1)).equal(expected)


def test_a_frame_is_put_in_the_order_of_a_trained_model_inside():
    inner = compiled()
    inner.fit(FRAME, Y, verbose=0)
    found = Sequential([inner]).predict(FRAME[["c", "a", "b"]], verbose=0)
    assert np.array_equal(found, inner.predict(X, verbose=0))


LOADERS = {
    "loader": lambda g: DataLoader(ROWS, 3, shuffle=True, generator=g),
    "sampler": lambda g: DataLoader(ROWS, 3, sampler=WeightedRandomSampler([1] * 12, 12, generator=g)),
    "batches": lambda g: DataLoader(
        ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS, generator=g), 3, False)
    ),
}


def loader(kind="loader", seed=1):
    return LOADERS[kind](torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("save_freq, steps", [("epoch", None), (2, None), (4, None), ("epoch", 3)])
def test_a_backup_resumes_a_loader_with_its_own_generator(tmp_path, kind, save_freq, steps):
    def weights(stop_at):
        def count(batch, logs):
            seen.append(batch)
            if len(seen) == stop_at:
                raise KeyboardInterrupt

        model, seen = compiled(), []
        hooks = [
            callbacks.LambdaCallback(on_batch_end=count),
            callbacks.BackupAndRestore(tmp_path, save_freq),
        ]
        model.fit(loader(kind), epochs=4, steps_per_epoch=steps, callbacks=hooks, verbose=0)
        return model.get_weights()[0]

    unbroken = weights(None)
    with pytest.raises(KeyboardInterrupt):
        weights(11)
    assert np.array_equal(weights(None), unbroken)


def test_a_loader_keeps_the_order_of_a_plain_loop_and_a_new_seed_counts(tmp_path):
    def trained(model, data, epochs):
        model.fit(data, epochs=epochs, verbose=0)
        return model.get_weights()[0]

    plain, model = loader(), compiled()
    expected = trained(compiled(), [*plain, *plain], 1)
    trained(model, loader(), 1)
    model.save(tmp_path / "model.keras")
    assert np.array_equal(trained(models.load_model(tmp_path / "model.keras"), loader(), 1), expected)
    assert not np.allclose(trained(models.load_model(tmp_path / "model.keras"), loader(seed=2), 1), expected)
