"""Real Keras opens our files and we open its."""

import inspect

import numpy as np
import pytest
import torch

import kerasish
from kerasish.core import tree
from tests.layers import contract
from tests.layers.cases.elementwise import stretched
from tests.saving.helpers import assert_equal, data, small_model, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword"),
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
    pytest.mark.filterwarnings("ignore:Tensor.T is deprecated on 0-D tensors"),
    pytest.mark.filterwarnings("error:.*(Skipping variable|was not loaded)"),
]
CASES = contract.all_cases()
CUSTOM = {"stretched": stretched, "Linear": lambda: torch.nn.Linear(5, 3)}


def outputs_of(model, inputs):
    with torch.no_grad():
        return model(inputs if len(inputs) > 1 else inputs[0], training=False)


def slots(optimizer):
    return [np.asarray(variable.numpy()) for variable in optimizer.variables]


def with_random_state(model, library):
    """Weights and slots that all differ, so that any two that were swapped would show."""
    rng = np.random.default_rng(0)
    model.set_weights(
        [w + rng.uniform(0, 0.1, w.shape) if w.dtype.kind == "f" else w for w in model.get_weights()]
    )
    if model.trainable_weights:
        model.compile(library.optimizers.Adam(0.5), "mse")
        model.optimizer.build(model.trainable_weights)
        _, rate, *rest = slots(model.optimizer)
        model.optimizer.set_weights([np.array(3), rate, *(rng.random(s.shape, "float32") for s in rest)])
    return model


def assert_same_state(saved, loaded):
    assert_equal(saved.get_weights(), loaded.get_weights())
    assert len(saved.trainable_weights) == len(loaded.trainable_weights)
    if saved.trainable_weights:
        assert_equal(slots(saved.optimizer), slots(loaded.optimizer))


@pytest.mark.parametrize("case", CASES, ids=[case.id for case in CASES])
def test_every_layer(case, keras, tmp_path):
    path, inputs = tmp_path / "model.keras", contract.as_tensors(case.data())
    ours = with_random_state(case.model(), kerasish)
    ours.save(path)
    loaded = [kerasish.models.load_model(path, CUSTOM)]
    if not case.unlike_keras:
        loaded.append(keras.models.load_model(path, CUSTOM))
        loaded[-1].save(path)
        loaded.append(kerasish.models.load_model(path, CUSTOM))
    expected = outputs_of(ours, inputs)
    for model in loaded:
        assert_same_state(ours, model)
        contract.assert_close(outputs_of(model, inputs), expected)


def shared_and_nested(library):
    L = library.layers
    inner_input = library.Input((4,))
    inner = library.Model(inner_input, L.Dense(4)(L.BatchNormalization()(inner_input)))
    stack, first, second = library.Sequential([L.Dense(4), L.Dropout(0.5)]), L.Dense(4), L.Dense(4, "tanh")
    x = library.Input((4,))
    mixed = L.Add()([first(second(first(second(x)))), inner(inner(x)), stack(x)])
    return library.Model(x, [inner(mixed), stack(mixed)])


def operators(library):
    x, ops = library.Input((4,)), library.ops
    h = library.layers.Dense(4)(x)
    h = (2 * h - x / 3 + (x > 0) * 1.5 * -h) ** 2
    parts = ops.split(ops.concatenate([h[:, :2], h[..., ::2], h[:, 0][:, None] + x[:, 1:3]], axis=1), 3, 1)
    h = ops.einsum("bi,bj->bij", parts[2], ops.softmax(parts[0])) + np.array([1.0, 2.0], "float32")
    h = ops.pad(ops.clip(ops.reshape(h, (-1, 4)), 0.0, 2.0), [[0, 0], [1, 0]], constant_values=1.0)
    return library.Model(x, ops.mean(ops.cast(library.activations.relu(h), "float32"), axis=1, keepdims=True))


def keyed(library):
    x = library.Input((4,), name="x")
    return library.Model({"x": x}, {"z": library.layers.Dense(1)(x), "a": library.layers.Dense(2)(x)})


def partly_frozen(library):
    base = library.Sequential([library.Input((4,)), library.layers.Dense(3), library.layers.Dense(3)])
    base.layers[0].trainable = False
    x = library.Input((4,))
    return library.Model(x, library.layers.Dense(2, trainable=False)(library.layers.Dense(2)(base(x))))


def long_stack(library):
    model = library.Sequential([library.layers.Dense(4) for _ in range(12)])
    model.build((None, 4))
    return model


def subclassed(library):
    class Net(library.Model):
        def __init__(self, width, **kwargs):
            super().__init__(**kwargs)
            self.width = width
            self.out = library.layers.Dense(2)
            self.blocks = [library.layers.Dense(width), [library.layers.Dense(width)]]
            self.head = library.layers.Dense(width)

        def call(self, x):
            return self.out(self.head(self.blocks[1][0](self.blocks[0](x))))

        def get_config(self):
            return super().get_config() | {"width": self.width}

    model = Net(3)
    model(data()[0])
    return model


def predictions(model):
    x = data()[0]
    outputs = model.predict({"x": x} if isinstance(getattr(model, "output", None), dict) else x, verbose=0)
    return [outputs[key] for key in sorted(outputs)] if isinstance(outputs, dict) else outputs


@pytest.mark.parametrize("make", [shared_and_nested, operators, keyed, partly_frozen, long_stack, subclassed])
@pytest.mark.parametrize("we_write", [True, False])
def test_architectures(make, we_write, keras, tmp_path):
    writer, reader = (kerasish, keras) if we_write else (keras, kerasish)
    saved, twin = with_random_state(make(writer), writer), with_random_state(make(reader), reader)
    saved.save(tmp_path / "model.keras")
    saved.save_weights(tmp_path / "model.weights.h5")
    twin.set_weights([0 * weight for weight in twin.get_weights()])
    twin.load_weights(tmp_path / "model.weights.h5")
    for loaded in (twin, reader.models.load_model(tmp_path / "model.keras", {"Net": type(twin)})):
        assert_same_state(saved, loaded)
        if make is subclassed:
            contract.assert_close(loaded(data()[0]), saved(data()[0]))
        else:
            contract.assert_close(predictions(loaded), predictions(saved))


@pytest.mark.parametrize(
    "make",
    [
        lambda kinds: kinds.SGD(0.1, momentum=0.9),
        lambda kinds: kinds.RMSprop(momentum=0.5, centered=True),
        lambda kinds: kinds.Nadam(0.01),
        lambda kinds: kinds.AdamW(kinds.schedules.ExponentialDecay(0.1, 2, 0.5), amsgrad=True),
    ],
)
@pytest.mark.parametrize("we_write", [True, False])
def test_training_goes_on_in_the_other_library(make, we_write, keras, tmp_path):
    writer, reader = (kerasish, keras) if we_write else (keras, kerasish)
    saved = trained(small_model(writer, optimizer=make(writer.optimizers)))
    saved.save(tmp_path / "model.keras")
    loaded = reader.models.load_model(tmp_path / "model.keras")
    logs = [model.fit(*data(), batch_size=12, shuffle=False, verbose=0).history for model in (saved, loaded)]
    assert logs[0] == {name: pytest.approx(values, rel=1e-4) for name, values in logs[1].items()}
    contract.assert_close(loaded.get_weights(), saved.get_weights(), 1e-4)


def test_dropout_in_a_keras_graph_still_drops(keras, tmp_path):
    x = keras.Input((4,))
    keras.Model(x, keras.layers.Dropout(0.5)(x)).save(tmp_path / "model.keras")
    assert (kerasish.models.load_model(tmp_path / "model.keras")(torch.ones(9, 4), training=True) == 0).any()


@pytest.mark.parametrize("mode", ["int", "multi_hot", "tf_idf"])
@pytest.mark.parametrize("we_write", [True, False])
def test_adapted_vocabularies(mode, we_write, keras, tmp_path):
    pytest.importorskip("tensorflow", reason="Keras's TextVectorization needs TensorFlow")
    writer, reader = (kerasish, keras) if we_write else (keras, kerasish)
    texts = np.array(["the cat sat", "the dog", "a cat and the dog"])
    layer = writer.layers.TextVectorization(output_mode=mode)
    layer.adapt(texts)
    writer.Sequential([writer.Input((), dtype="string"), layer]).save(tmp_path / "model.keras")
    loaded = reader.models.load_model(tmp_path / "model.keras").layers[0]
    assert loaded.get_vocabulary() == layer.get_vocabulary()
    contract.assert_close(loaded(texts), layer(texts))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_float_types_from_keras(dtype, keras, tmp_path):
    saved = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype=dtype)])
    saved.save(tmp_path / "model.keras")
    kernel = kerasish.models.load_model(tmp_path / "model.keras").layers[0].kernel
    assert kernel.dtype == saved.layers[0].kernel.value.dtype
    assert torch.equal(kernel, saved.layers[0].kernel.value)


def test_a_setting_that_only_keras_has_is_refused(keras, tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, lora_rank=2)]).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="Dense does not support Keras's `lora_rank=2`"):
        kerasish.models.load_model(tmp_path / "model.keras")


def test_bytecode_is_refused(keras, tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x)]).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="bytecode, which is never run"):
        kerasish.models.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="safe_mode=False"):
        kerasish.models.load_model(tmp_path / "model.keras", safe_mode=False)


def test_json_and_configs_cross_over(keras):
    theirs = shared_and_nested(keras)
    ours = kerasish.models.model_from_json(theirs.to_json())
    back = keras.models.model_from_json(ours.to_json())
    direct = kerasish.Model.from_config(theirs.get_config())
    for model in (ours, back, direct):
        model.set_weights(theirs.get_weights())
        contract.assert_close(predictions(model), predictions(theirs))


ARGUMENTS = {
    "axis": 1,
    "axes": (1, 0),
    "axis1": 0,
    "axis2": 1,
    "dtype": "float32",
    "fill_value": 2.0,
    "k": 2,
    "newshape": (-1, 2),
    "num_classes": 3,
    "repeats": 2,
    "shift": 1,
    "threshold": 0.5,
    "default_value": 0.0,
    "x_min": 0.0,
    "x_max": 0.5,
}
NOT_PLAIN = """
    cholesky convert_to_numpy convert_to_tensor dtype fft fft2 ifft2 inv is_tensor meshgrid ndim nonzero
    shape size solve stack
"""


def plain_calls():
    """Each operation whose required arguments are plain tensors or are listed above."""
    for function in kerasish.core.registry.members("ops"):
        required = [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        tensors = [name for name in required if name in ("x", "x1", "x2", "a", "b", "variable")]
        if tensors and set(required) <= {*tensors, *ARGUMENTS} and function.__name__ not in NOT_PLAIN.split():
            yield (
                function.__name__,
                len(tensors),
                {key: ARGUMENTS[key] for key in required if key in ARGUMENTS},
            )


@pytest.mark.parametrize("we_write", [True, False])
def test_operations_keep_their_meaning(we_write, keras):
    writer, reader = (kerasish, keras) if we_write else (keras, kerasish)
    x, symbol = torch.eye(4) / 2 + 0.125, writer.Input(batch_shape=(4, 4))
    outputs = [getattr(writer.ops, name)(*[symbol] * count, **more) for name, count, more in plain_calls()]
    ops, kernel, image = writer.ops, np.ones((2, 1, 3), "float32"), writer.ops.expand_dims(symbol, -1)
    outputs += [
        ops.conv(image, kernel, padding="same"),
        ops.conv_transpose(image, kernel.transpose(0, 2, 1), 1),
        ops.separable_conv(image, kernel, np.ones((1, 3, 2), "float32")),
        ops.max_pool(image, 2),
        ops.take(symbol, np.array([2, 0]), axis=1),
        ops.where(symbol > 0.5, symbol, 2.0),
        ops.stack([symbol, -symbol], axis=1),
        ops.average(symbol, axis=1, weights=symbol),
        ops.layer_normalization(symbol, symbol[0], symbol[1], axis=1),
        ops.rms_normalization(symbol, symbol[0], axis=1),
        ops.image.resize(ops.expand_dims(image, 0), (2, 2)),
    ]
    model = writer.Model(symbol, tree.flatten(outputs))
    for found, expected in zip(reader.models.model_from_json(model.to_json())(x), model(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_base_that_keras_calls_with_training_false_keeps_its_statistics(keras, tmp_path):
    inputs, base = keras.Input((4,)), keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    theirs = keras.Model(inputs, keras.layers.BatchNormalization()(base(inputs, training=False)))
    theirs.compile("sgd", "mse")
    theirs.save(tmp_path / "a.keras")
    ours, x = kerasish.models.load_model(tmp_path / "a.keras"), np.arange(32.0).reshape(8, 4)
    for model in (ours, theirs):
        model.fit(x, x, verbose=0)
        assert not model.layers[1].get_weights()[2].any()
    np.testing.assert_allclose(ours.layers[2].get_weights()[2], x.mean(0) / 100, rtol=1e-3)
