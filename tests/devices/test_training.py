"""Training by the GPU's paths. Each test runs on the CPU posing as a GPU, and under `-m cuda` on a real one."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import torch

import kerasish
from kerasish import callbacks, layers, ops, optimizers
from kerasish.core import gpu
from kerasish.data import open_source, resident
from kerasish.ops import windows
from kerasish.training.guards import FiniteGuard
from tests.devices.helpers import HostReads
from tests.layers.contract import assert_close
from tests.training.helpers import count_eager_steps

with_and_without_graphs = pytest.mark.parametrize("graphs", [False, True])


def data(rows=75):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, x[:, :3].argmax(1)


def network(*middle, graphs=True):
    kerasish.utils.set_random_seed(0)
    model = kerasish.Sequential([kerasish.Input((4,)), layers.Dense(6), *middle, layers.Dense(3, "softmax")])
    rng = np.random.default_rng(1)  # Each device has generators of its own.
    model.set_weights([rng.uniform(0.1, 0.5, weight.shape) for weight in model.weights])
    optimizer = optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 50), momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["acc"], run_eagerly=not graphs)
    torch.manual_seed(0)
    return model


@with_and_without_graphs
@pytest.mark.parametrize("fits", [True, False])
def test_training_gives_the_cpu_result(gpu_mode, fits, graphs, monkeypatch):
    def trained():
        model, (x, y) = network(layers.BatchNormalization(), graphs=graphs), data()
        options = {"validation_split": 0.2, "class_weight": {0: 2.0}, "sample_weight": 1 + x[:, 0] ** 2}
        history = model.fit(x, y, 8, 3, verbose=0, **options).history
        return model.get_weights(), history, model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)

    expected = trained()
    monkeypatch.setattr(resident, "SHARE_OF_MEMORY", 0.25 if fits else 1e-12)
    with gpu_mode(), count_eager_steps() as eager:
        assert_close(trained(), expected, 1e-4)
    assert len(eager) == (0 if graphs else 24)


@pytest.mark.parametrize("shuffle", [False, True])
def test_resident_arrays_give_the_same_batches(gpu_mode, shuffle):
    def batches(source):
        source.start_pass(7, skip=1)
        return [block[:2] for block in iter(source.read, None)]

    with gpu_mode():
        for part in open_source(*data(), batch_size=8, shuffle=shuffle).split(0.3):
            kept = resident.kept_on(kerasish.config.default_device(), part)
            assert kept is not part
            assert_close(batches(kept), batches(part), 0)
        text = open_source(np.array(["a", "b"]))
        assert resident.kept_on(kerasish.config.default_device(), text) is text


@with_and_without_graphs
@pytest.mark.parametrize("fits", [True, False])
def test_no_step_waits_and_only_large_arrays_are_uploaded(gpu_mode, fits, graphs, monkeypatch):
    monkeypatch.setattr(resident, "SHARE_OF_MEMORY", 0.25 if fits else 1e-12)
    monkeypatch.setattr(FiniteGuard, "INTERVAL", 20)
    with gpu_mode(), mock.patch.object(gpu, "upload", wraps=gpu.upload) as upload:
        model, counts = network(graphs=graphs), []
        model.fit(*data(16), 8, verbose=0)
        for steps in (10, 50):
            upload.reset_mock()
            with HostReads() as reads:
                model.fit(*data(8 * steps), 8, verbose=0)
            counts.append(reads.count)
        assert counts[1] - counts[0] <= 2  # One for each `INTERVAL`.
        if not fits:
            assert sum(len(call.args[0][0]) for call in upload.call_args_list) == 8 * 50
        elif model.device.type == "cuda":
            assert upload.call_count == 0


@with_and_without_graphs
def test_dropout_draws_anew_and_resumes_exactly(gpu_mode, graphs, tmp_path):
    with gpu_mode():
        model = network(layers.Dropout(0.5), layers.Dropout(0.5, seed=1), graphs=graphs)
        model.fit(*data(), 8, 2, verbose=0)
        model.save(tmp_path / "model.keras")
        model.fit(*data(), 8, 4, initial_epoch=2, verbose=0)
        resumed = kerasish.models.load_model(tmp_path / "model.keras")
        resumed.fit(*data(), 8, 4, initial_epoch=2, verbose=0)
        assert_close(resumed.get_weights(), model.get_weights(), 0)
        model.optimizer.learning_rate = lambda: 0.0
        model.optimizer.momentum = 0.0
        assert len({model.train_on_batch(*data(8))[0] for _ in range(4)}) == 4


@with_and_without_graphs
@pytest.mark.parametrize("is_watched", [False, True])
def test_divergence_stops_with_finite_weights(gpu_mode, is_watched, graphs):
    with gpu_mode():
        model, (x, y), seen = kerasish.Sequential([layers.Dense(1)]), data(), []
        model.compile("sgd", "mse", run_eagerly=not graphs)
        x[30] *= 1e30
        hooks = [callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: seen.append(step))]
        with pytest.raises(FloatingPointError, match="The loss"):
            model.fit(x, y, 8, shuffle=False, callbacks=hooks * is_watched, verbose=0)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        assert seen == [0, 1, 2] * is_watched


@with_and_without_graphs
def test_a_last_update_that_overflows_is_undone(gpu_mode, graphs):
    with gpu_mode():
        model, (x, y) = kerasish.Sequential([kerasish.Input((4,)), layers.Dense(1)]), data(8)
        model.compile(optimizers.SGD(1e38), "mse", run_eagerly=not graphs)
        before = model.get_weights()
        with pytest.raises(FloatingPointError, match="Weight"):
            model.fit(x, y * 1e3, verbose=0)
        assert_close(model.get_weights(), before, 0)


@with_and_without_graphs
@pytest.mark.parametrize(
    ("lookup", "bad", "message"),
    [
        (lambda: layers.Embedding(5, 2), 9, "got the id 10"),
        (lambda: layers.Embedding(5, 2), -3, "got the id -2"),
        (lambda: layers.Embedding(5, 2), 0.5, "got the id 1.5"),
        (lambda: layers.CategoryEncoding(5, "count"), 9, "but got 10"),
    ],
)
def test_a_bad_id_in_the_middle_of_a_graph_gets_our_error(gpu_mode, lookup, bad, message, graphs):
    with gpu_mode():
        ids = kerasish.Input((2,))
        model = kerasish.Model(ids, layers.Dense(1)(layers.Flatten()(lookup()(ids + 1))))
        model.compile("sgd", "mse", run_eagerly=not graphs)
        x, y, before = np.ones((40, 2)), np.ones(40), model.get_weights()
        x[30, 1] = bad
        for call in (
            lambda: model(x),
            lambda: model.predict(x, 4),
            lambda: model.fit(x, y, 4, shuffle=False),
        ):
            with pytest.raises(ValueError, match=message):
                call()
        assert_close(model.get_weights(), before, 0)
        assert np.isfinite(model.fit(x[:30], y[:30], verbose=0).history["loss"][0])


def test_a_bad_label_gets_our_error_also_in_a_loss_of_the_users(gpu_mode):
    class OwnLoss(kerasish.Sequential):
        def compute_loss(self, **batch):
            return 2 * super().compute_loss(**batch)

    class OwnStep(kerasish.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    x, y = data()
    y[70] = 3
    with gpu_mode():
        for kind in (kerasish.Sequential, OwnLoss, OwnStep):
            model = kind([layers.Dense(3, "softmax")])
            model.compile("sgd", "sparse_categorical_crossentropy")
            with pytest.raises(ValueError, match="from 0 to 2"):
                model.fit(x, y, verbose=0)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("window", "size", "channels"), [((7, 7), (12, 13), 3), ((5, 6), (9, 8), 1), ((6, 5), (7, 5), 4)]
)
def test_a_stem_in_16_bits_gives_the_plain_convolution(gpu_mode, window, size, channels, padding):
    def results(dtype):
        x, kernel = (ops.convert_to_tensor(values, dtype).requires_grad_() for values in arrays)
        y = ops.conv(x, kernel, 2, padding)
        return [value.float() for value in (y, *torch.autograd.grad(y.sum(), [x, kernel]))]

    rng = np.random.default_rng(0)  # Small whole numbers, which 16 bits hold exactly.
    arrays = rng.integers(-1, 2, (2, *size, channels)), rng.integers(-1, 2, (*window, channels, 8))
    expected = results("float32")
    with (
        gpu_mode(),
        mock.patch.object(windows, "_convolve_blocks", wraps=windows._convolve_blocks) as in_blocks,
    ):
        assert_close(results("bfloat16"), expected, 1e-6)
    assert in_blocks.called


def test_code_that_a_graph_would_freeze_runs_eagerly(gpu_mode):
    with gpu_mode(), count_eager_steps() as eager:
        network(layers.Lambda(lambda x: x / max(1.0, x.max().item())), graphs=True).fit(*data(), verbose=0)
    assert len(eager) == 3


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_running_out_of_memory_says_what_to_change(method):
    model = network()

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model.layers[0].register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError, match=f"`{method}` ran out of memory.*batch_size"):
        getattr(model, method)(*data()[: 1 if method == "predict" else 2], verbose=0)


def test_a_file_with_the_state_of_a_gpu_loads_and_trains_on_the_cpu(tmp_path):
    model = network(layers.Dropout(0.5, seed=1))
    model.fit(*data(), verbose=0)
    of_a_gpu = torch.arange(16, dtype=torch.uint8)  # A seed and an offset.
    model.kerasish_trainer.run.random_state["cuda"] = of_a_gpu
    model.layers[1].seed_generator.set_state({"cuda": of_a_gpu})
    model.save(tmp_path / "model.keras")
    loaded = kerasish.models.load_model(tmp_path / "model.keras")
    assert torch.equal(loaded.kerasish_trainer.run.random_state["cuda"], of_a_gpu)
    assert np.isfinite(loaded.fit(*data(), verbose=0).history["loss"][0])
    assert torch.equal(loaded.layers[1].seed_generator.get_state()["cuda"], of_a_gpu)


def test_uploads_run_beside_the_gpu_and_only_a_few_ahead(monkeypatch):
    cuda = mock.MagicMock()
    cuda.stream.side_effect = contextlib.nullcontext
    marks = cuda.current_stream().record_event.side_effect = [mock.Mock() for _ in range(5)]
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(gpu, "_stream", functools.cache(gpu._stream.__wrapped__))
    monkeypatch.setattr(gpu, "_pinned_copy", lambda tensor: tensor.pinned)
    for tensor in [mock.Mock() for _ in marks]:
        (moved,) = gpu.upload([tensor], "GPU")
        tensor.pinned.to.assert_called_once_with("GPU", non_blocking=True)
        moved.record_stream.assert_called_once_with(cuda.current_stream())
    assert cuda.current_stream().wait_stream.call_args_list == [mock.call(cuda.Stream())] * 5
    assert [mark.synchronize.called for mark in marks] == [True, True, False, False, False]
