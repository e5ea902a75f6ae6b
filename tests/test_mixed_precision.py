import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import kerasish
from kerasish import layers, mixed_precision, ops, optimizers
from kerasish.core import tags
from kerasish.core.torch_private import DispatchMode
from tests.layers.contract import all_cases, assert_close, outputs_and_gradients
from tests.training.helpers import count_eager_steps

POLICIES = ["mixed_bfloat16", "mixed_float16"]
each_policy = pytest.mark.parametrize("policy", POLICIES)


@pytest.fixture(autouse=True)
def plain_policy_afterwards():
    yield
    kerasish.utils.clear_session()


def classifier(library=kerasish, optimizer="adam", **options):
    library.utils.set_random_seed(0)
    inputs, L = library.Input((4,)), library.layers
    hidden = L.BatchNormalization()(L.Dense(8, "tanh")(inputs))
    model = library.Model(inputs, L.Activation("softmax", dtype="float32")(L.Dense(3)(hidden)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def data(rows=96):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, x[:, :3].argmax(1)


class ProductTypes(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in op.__name__:
            self.seen.append(args[-1].dtype)
        return op(*args, **(kwargs or {}))


def test_policies():
    assert mixed_precision.global_policy().name == "float32"
    mixed_precision.set_global_policy("mixed_float16")
    layer = layers.Dense(2)
    assert (layer.dtype, layer.variable_dtype, layer.compute_dtype) == ("float32", "float32", "float16")
    assert layer.dtype_policy == mixed_precision.global_policy() == mixed_precision.Policy("mixed_float16")
    assert layer.double().compute_dtype == "float64"
    mixed_precision.set_global_policy(mixed_precision.Policy("float64"))
    assert layers.Dense(2)(np.ones((1, 2))).dtype is torch.float64
    kerasish.utils.clear_session()
    assert layers.Dense(2).compute_dtype == "float32"
    for name in ("mixed_float8", "int32"):
        with pytest.raises(ValueError, match="mixed_bfloat16"):
            mixed_precision.set_global_policy(name)


@pytest.mark.parametrize("default", ["float32", "mixed_float16"])
def test_each_layer_computes_in_its_own_type(default):
    mixed_precision.set_global_policy(default)
    own = [layers.Dense(2, dtype=dtype) for dtype in ("mixed_bfloat16", "float32", "mixed_float16")]
    model = kerasish.Sequential([kerasish.Input((2,)), *own, layers.Dense(2, dtype="float32")])
    with ProductTypes() as products:
        model(torch.ones(1, 2))
    assert products.seen == [torch.bfloat16, torch.float32, torch.float16, torch.float32]
    assert {weight.dtype for weight in model.weights} == {torch.float32}
    assert not torch.is_autocast_enabled("cpu")


@each_policy
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_every_layer_is_near_its_float32_self(case, policy):
    exact = case.model()
    mixed_precision.set_global_policy(policy)
    model = case.model()
    model.set_weights(exact.get_weights())
    training = not (case.is_random or case.unlike_keras)  # What is drawn depends on the type.
    outputs, gradients = outputs_and_gradients(model, case.data(), training)
    expected_outputs, expected_gradients = outputs_and_gradients(exact, case.data(), training)
    assert [str(out.dtype) for out in outputs] == [f"torch.{out.dtype}" for out in model.outputs]
    assert_close(outputs, expected_outputs, 0.05 if policy == "mixed_bfloat16" else 0.01)
    if policy == "mixed_float16":  # bfloat16 is coarse enough to move a value across a kink or a maximum.
        assert_close(gradients, expected_gradients, 0.02)
    mixed_precision.set_global_policy(None)
    twin = kerasish.models.clone_model(model)
    twin.set_weights(model.get_weights())
    assert [layer.compute_dtype for layer in twin.layers[len(twin.inputs) :]] == [
        layer.compute_dtype for layer in model.layers[len(twin.inputs) :]
    ]


def test_raw_data_losses_and_metrics_are_not_rounded():
    mixed_precision.set_global_policy("mixed_bfloat16")
    model = kerasish.Sequential([layers.Rescaling(1, offset=-1000), layers.Dense(1, use_bias=False)])
    model.build((None, 1))
    model.set_weights([np.ones((1, 1))])
    model.compile("sgd", "mse", metrics=[lambda y_true, y_pred: y_true - y_pred])
    assert model.evaluate(np.full((4, 1), 1001.0), np.full((4, 1), 1002.0), verbose=0) == [1001**2, 1001]


@each_policy
def test_torch_modules_and_own_layers_follow_the_policy(policy):
    class Gate(layers.Layer):
        def build(self, input_shape):
            self.kernel = self.add_weight((input_shape[-1], 3))

        def call(self, inputs):
            return inputs @ self.kernel

    mixed_precision.set_global_policy(policy)
    model = kerasish.Sequential([layers.Dense(3), torch.nn.Linear(3, 3), Gate()])
    model.compile("sgd", "mse")
    assert np.isfinite(model.fit(*[np.ones((8, 3))] * 2, verbose=0).history["loss"][0])
    assert model(np.ones((1, 3))).dtype is mixed_precision.MIXED[policy]


@each_policy
def test_training_is_recorded_and_near_float32(policy):
    def trained(**options):
        model = classifier(optimizer=optimizers.SGD(0.1), **options)
        with count_eager_steps() as eager:
            loss = model.fit(*data(), epochs=4, verbose=0).history["loss"]
        return (model.get_weights(), loss), len(eager)

    exact, _ = trained(run_eagerly=True)
    mixed_precision.set_global_policy(policy)
    (eager, _), (replayed, steps), (generated, more) = (
        trained(**options) for options in ({"run_eagerly": True}, {"jit_compile": False}, {})
    )
    assert steps == more == 0
    assert_close(replayed[0], eager[0], 0)
    assert_close([eager, generated], [exact, exact], 0.01)


def test_scaling_rescues_gradients_that_float16_rounds_to_zero():
    def change(**options):
        model = kerasish.Sequential([kerasish.Input((1,)), layers.Dense(1, dtype="mixed_float16")])
        model.set_weights([np.zeros((1, 1)), np.zeros(1)])
        model.compile(optimizers.SGD(1.0), "mse", loss_weights=1e-8, **options)
        model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
        return model.get_weights()[1][0]

    assert change(auto_scale_loss=False) == 0
    assert change() == pytest.approx(2e-8, rel=1e-3)


def test_the_scale_moves_as_in_keras(keras):
    weight, theirs_weight = kerasish.Variable([1.0, 2.0]), keras.Variable([1.0, 2.0])
    ours = optimizers.LossScaleOptimizer(optimizers.Adam(0.1, clipvalue=2.0), 8, 2)
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1, clipvalue=2.0), 8, 2)
    for size in (1, np.inf, 3, 1, 2, np.nan, np.inf, 1):
        gradient = ours.scale_loss(torch.tensor([size, -1.0]))
        ours.apply([gradient], [weight])
        theirs.apply([gradient], [theirs_weight])
        assert_close([weight, *ours.variables], [v.numpy() for v in (theirs_weight, *theirs.variables)])
    ours.learning_rate, ours.clipvalue = 0.5, 1.0
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert (float(twin.inner_optimizer.learning_rate), twin.inner_optimizer.clipvalue) == (0.5, 1.0)
        assert float(twin.dynamic_scale) == float(ours.dynamic_scale) == 2


def test_a_step_that_never_scales_its_loss_is_not_unscaled():
    weight = kerasish.Variable([1.0])
    optimizers.LossScaleOptimizer(optimizers.SGD(1.0)).apply([torch.ones(1)], [weight])
    assert weight.tolist() == [0]


@pytest.mark.parametrize("eagerly", [False, True])
def test_overflow_skips_steps_and_real_divergence_still_stops(eagerly):
    mixed_precision.set_global_policy("mixed_float16")
    model = classifier(optimizer=optimizers.LossScaleOptimizer("adam", 2.0**24), run_eagerly=eagerly)
    loss = model.fit(*data(), epochs=8, verbose=0).history["loss"]
    skipped = 24 - int(model.optimizer.iterations)
    assert (
        skipped > 0 and float(model.optimizer.dynamic_scale) == 2.0 ** (24 - skipped) and loss[-1] < loss[0]
    )

    model = kerasish.Sequential([layers.Dense(1), layers.Lambda(lambda x: (x * 0).sqrt())])
    model.compile("sgd", "mse", run_eagerly=eagerly)
    with pytest.raises(FloatingPointError):
        model.fit(*data(), batch_size=2, verbose=0)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_resuming_is_exact(name, tmp_path):
    mixed_precision.set_global_policy("mixed_float16")
    model, twin = (classifier(optimizer=optimizers.LossScaleOptimizer("adam", 2.0**21, 2)) for _ in range(2))
    model.fit(*data(), epochs=3, verbose=0)
    (model.save if name == "model.keras" else model.save_weights)(tmp_path / name)
    model.fit(*data(), epochs=5, initial_epoch=3, verbose=0)
    mixed_precision.set_global_policy(None)
    if name == "model.keras":
        twin = kerasish.models.load_model(tmp_path / name)
    else:
        twin.load_weights(tmp_path / name)
    twin.fit(*data(), epochs=5, initial_epoch=3, verbose=0)
    assert_close([twin.weights, twin.optimizer.variables], [model.weights, model.optimizer.variables], 0)


@each_policy
@pytest.mark.parametrize("epochs", [0, 2])
@pytest.mark.parametrize("writer", ["kerasish", "keras"])
def test_files_go_both_ways(writer, policy, epochs, keras, tmp_path, recwarn):
    first, second = (kerasish, keras) if writer == "kerasish" else (keras, kerasish)
    first.mixed_precision.set_global_policy(policy)
    try:
        model = classifier(first)
    finally:
        first.mixed_precision.set_global_policy("float32")
    if epochs:
        model.fit(*data(), epochs=epochs, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = second.models.load_model(tmp_path / "model.keras")
    assert [layer.dtype_policy.name for layer in loaded.layers[1:]] == [policy] * 3 + ["float32"]
    assert_close(loaded.predict(data()[0], verbose=0), model.predict(data()[0], verbose=0), 0.02)
    assert type(loaded.optimizer).__name__ == type(model.optimizer).__name__
    if epochs:
        assert_close(*([v.numpy() for v in m.optimizer.variables] for m in (loaded, model)), 1e-7)
    if epochs or second is kerasish:
        assert [w for w in recwarn if w.category is UserWarning] == []


def test_config_sets_the_same_policy():
    kerasish.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert layers.Dense(1).compute_dtype == kerasish.config.dtype_policy().compute_dtype == "bfloat16"
    finally:
        kerasish.config.set_dtype_policy(None)


each_16_bits = pytest.mark.parametrize("policy", [*POLICIES, "float16", "bfloat16"])


def far_from_zero(*shape):
    """Beyond float16's range, and with differences that bfloat16 would swallow."""
    return np.random.normal(2e5, 400, shape).astype("float32")


@each_16_bits
@pytest.mark.parametrize(
    ("kind", "options", "axes"),
    [
        ("LayerNormalization", {}, 2),
        ("LayerNormalization", {"axis": 1, "scale": False}, 1),
        ("GroupNormalization", {"groups": 1}, (1, 2)),
        ("BatchNormalization", {}, (0, 1)),
        ("RMSNormalization", {}, 2),
        ("UnitNormalization", {}, 2),
    ],
)
def test_normalization_rounds_only_its_result(policy, kind, options, axes):
    layer, wide = getattr(layers, kind)(**options, dtype=policy), far_from_zero(4, 5, 6)
    narrow = torch.tensor(np.random.normal(0, 1e4, wide.shape)).to(getattr(torch, layer.compute_dtype))
    masked = tags.with_mask(torch.tensor(wide), torch.ones(4, 5, dtype=torch.bool))
    for given in (wide, wide.astype("int32"), masked, narrow.requires_grad_()):
        x = kerasish.ops.convert_to_numpy(given).astype(float)
        x = x if kind.startswith(("RMS", "Unit")) else x - x.mean(axes, keepdims=True)
        expected = x / np.sqrt((np.sum if "Unit" in kind else np.mean)(x**2, axes, keepdims=True))
        outputs = layer(given, training=True)
        assert outputs.dtype is narrow.dtype
        np.testing.assert_allclose(outputs.detach().float(), expected, atol=0.02)
    assert torch.autograd.grad(outputs[..., 0].sum(), narrow)[0].isfinite().all()


@pytest.mark.parametrize("policy", [*POLICIES, "float16", "bfloat16", "converted"])
def test_moving_statistics_keep_32_bits(policy, tmp_path):
    x = np.random.normal(1000, 400, (64, 1)).astype("float16").astype("float32")
    layer = layers.BatchNormalization(dtype=None if policy == "converted" else policy)
    model = kerasish.Sequential([kerasish.Input((1,)), layer])
    for _ in range(300):
        layer(x, training=True)
    (model.half() if policy == "converted" else model).save(tmp_path / "a.keras")
    share, loaded = 1 - 0.99**300, kerasish.models.load_model(tmp_path / "a.keras")
    np.testing.assert_allclose(loaded.get_weights()[2:], [[share * x.mean()], [share * x.var()]], rtol=1e-4)
    np.testing.assert_allclose(
        loaded.predict(x), (x - share * x.mean()) / np.sqrt(share * x.var()), atol=0.02
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        ops.normalize,
        ops.layer_normalization,
        ops.rms_normalization,
        kerasish.backend.l2_normalize,
        lambda x: ops.moments(x, -1)[1],
        lambda x: ops.batch_normalization(x, np.full(50, 1e5), np.full(50, 1e9), -1),
        lambda x: ops.average_pool(x.view(2, 2, 5, 5, 1), 2, padding="same"),
    ],
)
def test_functions_take_their_statistics_in_32_bits(function, dtype):
    x = (torch.rand(2, 50) * 6e4).to(dtype)
    np.testing.assert_allclose(function(x).float(), function(x.double()), rtol=0.01)


@each_policy
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: layers.RBF(8, width=0.1, **options),
        lambda **options: layers.LIF(0.999, steps=600, reset="none", return_potential=True, **options),
        lambda **options: layers.RateEncoder(3000, **options),
        lambda **options: layers.LatencyEncoder(3000, **options),
    ],
)
def test_distances_and_long_spike_trains_are_not_rounded(make, policy):
    x, exact, mixed = torch.rand(50, 2).bfloat16().float(), make(), make(dtype=policy)
    expected, _ = exact(x), mixed(x)
    mixed.set_weights(exact.get_weights())
    assert_close(mixed(x).float(), expected, 1e-4)


def test_16_bit_statistics_of_format_version_1_predict_and_train_as_they_did():
    model = kerasish.models.load_model(Path(__file__).parent / "saving/files/float16_statistics_v1.keras")
    x = np.arange(8.0).reshape(4, 2)
    assert model.predict(x)[-1].tolist() == [2.66015625, 2.962890625]
    model.fit(x, x, shuffle=False, verbose=0)
    assert model.predict(x)[-1].tolist() == [1.982421875, 2.130859375]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_raw_features_reach_a_normalization_unrounded(policy):
    mixed_precision.set_global_policy(policy)
    x = np.random.default_rng(0).normal(size=(16, 2)) + [2000, 1e5]
    inputs = [kerasish.Input((1,)), kerasish.Input((1,))]
    joined = layers.Flatten()(layers.Reshape((2, 1))(layers.Concatenate()(inputs)))
    model = kerasish.Model(inputs, layers.Normalization(mean=[2000, 1e5], variance=[1, 1])(joined))
    np.testing.assert_allclose(model.predict([x[:, :1], x[:, 1:]], verbose=0), x - [2000, 1e5], atol=0.01)
