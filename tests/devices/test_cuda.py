"""What only a real GPU can show. Run these with `pytest -m cuda`."""

import numpy as np
import pytest
import torch

import kerasish
from kerasish import layers, losses, mixed_precision
from kerasish.core import gpu
from tests.devices.helpers import default_device
from tests.devices.test_training import data, network
from tests.gradients.helpers import check
from tests.layers.contract import all_cases, assert_close, outputs_and_gradients
from tests.losses.cases import draw, each_case
from tests.optimizers import cases as optimizer_cases
from tests.training.distributed import test_parallel

pytestmark = pytest.mark.cuda
CUDA = "cuda"
each_layer = pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)


@pytest.fixture(autouse=True)
def full_precision():
    """cuDNN rounds float32 to TF32 by default, which would hide real faults behind a wide tolerance."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    kerasish.utils.clear_session()


def on_both(make):
    """A model on the CPU, and one with the same weights that was made on the GPU."""
    with default_device("cpu"):
        host = make()
    on_gpu = make()
    on_gpu.set_weights(host.get_weights())
    assert on_gpu.device.type == CUDA
    return host, on_gpu


@each_layer
def test_layer_gives_the_cpu_result(case):
    host, on_gpu = on_both(case.model)
    for training in (False,) if case.is_random or case.unlike_keras else (False, True):
        with default_device("cpu"):
            expected = outputs_and_gradients(host, case.data(), training)
        assert_close(outputs_and_gradients(on_gpu, case.data(), training), expected, 1e-4)
        assert_close(on_gpu.get_weights(), host.get_weights(), 1e-4)


@each_layer
@pytest.mark.parametrize("policy", mixed_precision.MIXED)
def test_layer_in_mixed_precision(case, policy):
    exact = case.model()
    mixed_precision.set_global_policy(policy)
    model = case.model()
    model.set_weights(exact.get_weights())
    assert_close(*(outputs_and_gradients(m, case.data(), False)[0] for m in (model, exact)), 0.05)


@each_layer
def test_layer_passes_the_gradient_check(case):
    model, inputs = case.model(), case.data()
    if not model.trainable_weights and all(x.dtype.kind != "f" for x in inputs):
        pytest.skip("nothing to differentiate")
    assert (report := check(model, inputs)).ok, report


@each_case
def test_loss_gives_the_cpu_result(name, form, settings):
    loss, (y_true, y_pred) = (
        getattr(losses, name)(**settings),
        draw(form, (6, 4), settings.get("from_logits")),
    )
    assert_close(loss(y_true.to(CUDA), y_pred.to(CUDA)), loss(y_true, y_pred))


@pytest.mark.parametrize(("name", "settings"), optimizer_cases.RULES)
def test_optimizer_gives_the_cpu_result(name, settings):
    host, on_gpu = optimizer_cases.make_weights(), optimizer_cases.make_weights()
    for weight in on_gpu:
        weight.data = weight.data.to(CUDA)
    for weights in (host, on_gpu):
        optimizer_cases.train(getattr(kerasish.optimizers, name)(**settings), weights, range(5))
    assert_close(on_gpu, host)


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda x: layers.LSTM(8)(x), "cudnn_rnn"),
        (lambda x: layers.GRU(8)(x), "cudnn_rnn"),
        (lambda x: layers.MultiHeadAttention(2, 8)(x, x), "efficient_attention"),
    ],
)
def test_fused_kernels_are_used(make, kernel):
    x = torch.randn(4, 6, 8, device=CUDA)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        make(x)
    assert any(kernel in event.name for event in profile.events())


@pytest.mark.parametrize("policy", mixed_precision.MIXED)
def test_mixed_precision_learns(policy):
    mixed_precision.set_global_policy(policy)
    loss = network(layers.BatchNormalization()).fit(*data(), 8, 5, verbose=0).history["loss"]
    assert loss[-1] < 0.8 * loss[0]


@pytest.mark.parametrize(
    "kind", [layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization]
)
@pytest.mark.parametrize("shape", [(6, 32), (2, 3, 3, 32)])
@pytest.mark.parametrize("left_out", [["scale"], ["center"], ["scale", "center"]])
def test_normalization_without_a_weight_gives_the_cpu_result(kind, shape, left_out):
    settings = dict.fromkeys(left_out, False) | ({"groups": 4} if kind is layers.GroupNormalization else {})
    host, on_gpu = on_both(lambda: kerasish.Sequential([kerasish.Input(shape[1:]), kind(**settings)]))
    x = [np.random.default_rng(0).normal(size=shape).astype("float32")]
    with default_device("cpu"):
        expected = outputs_and_gradients(host, x, True)
    assert_close(outputs_and_gradients(on_gpu, x, True), expected, 1e-4)


def test_one_seed_gives_one_convolutional_network():
    def weights(**options):
        kerasish.utils.set_random_seed(0)
        stages = [
            layer
            for n in (32, 64)
            for layer in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())
        ]
        model = kerasish.Sequential([kerasish.Input((28, 28, 1)), *stages, layers.Flatten(), layers.Dense(1)])
        model.compile("adam", "mse", **options)
        model.fit(x, x.mean((1, 2)), 128, verbose=0)
        return model.get_weights()

    x = np.random.default_rng(0).normal(size=(1024, 28, 28, 1))
    with torch.backends.cudnn.flags(enabled=True):
        assert_close(weights(), weights(run_eagerly=True), 0)
        assert not torch.backends.cudnn.deterministic


def test_files_move_between_the_gpu_and_the_cpu(tmp_path):
    model, path = network(layers.Dropout(0.5, seed=1)), tmp_path / "model.keras"
    for device in ("cpu", CUDA):
        model.fit(*data(), verbose=0)
        model.save(path)
        with default_device(device):
            loaded = kerasish.models.load_model(path)
        assert {v.device.type for v in (*loaded.weights, *loaded.optimizer.variables[1:])} == {device}
        assert_close(loaded.predict(data()[0], verbose=0), model.predict(data()[0], verbose=0))
        model = loaded


def test_a_real_lack_of_memory_says_what_to_change():
    model = kerasish.Sequential([layers.RepeatVector(2**16), layers.Dense(2**16)])
    with pytest.raises(torch.OutOfMemoryError, match="batch_size"):
        model.predict(np.ones((128, 1)), batch_size=64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ torch.linalg.inv(x.T @ x + torch.eye(6, device=x.device)),
        lambda x: x * torch.linalg.svdvals(x)[0],
        lambda x: x + torch.linalg.eigh(x.T @ x)[0].sum(),
        lambda x: x + torch.linalg.qr(x)[1].sum(),
        lambda x: x + torch.multinomial(x.softmax(1), 1),
        lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6]).to(x.device),
        lambda x: x.cpu().tanh().to(x.device),
        lambda x: torch.fft.irfft(torch.fft.rfft(x)),
        lambda x: x.sort(1).values.cumsum(1),
    ],
)
def test_kernels_that_may_wait_for_the_gpu_train_as_they_do_eagerly(function):
    def weights(**options):
        model = network(layers.Lambda(function), layers.Dropout(0.1))
        model.compile("adam", "sparse_categorical_crossentropy", **options)
        model.fit(*data(72), 8, verbose=0)
        return model.get_weights()

    assert_close(weights(jit_compile=True), weights(run_eagerly=True), 1e-6)


def test_cuda_works_on_after_a_capture_has_failed():
    device, generator = torch.device(CUDA, 0), torch.Generator(CUDA)

    def draw():
        return (torch.rand(1, device=device) + torch.rand(1, device=device, generator=generator)).item()

    assert gpu.waits_for_gpu(draw, device)
    assert gpu.capture(draw, [generator], device) is None
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert draw() != draw()


def test_two_gpus_give_the_result_of_one(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, _ = test_parallel.launch(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, scenario in test_parallel.script.SAME.items():
        test_parallel.assert_same(first[name][0], test_parallel.script.run(scenario)[0], 1e-4)
