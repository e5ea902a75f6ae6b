import numpy as np
import pytest
import torch

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from kerasish.core import tree
from tests.layers.contract import assert_close


def dense():
    stack = [
        layers.Dense(4, "relu"),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(2, "softmax"),
    ]
    return Sequential([Input((3,)), *stack]), lambda rng, n, t: rng.normal(size=(n, 3))


def convolutional():
    stack = [
        layers.Conv2D(4, 3, 2, "same", name="first"),
        layers.AveragePooling2D(2, padding="same"),
        layers.SeparableConv2D(3, 2, padding="same"),
        layers.Conv2DTranspose(2, 3, 2, "same"),
        layers.MaxPooling2D(2),
        layers.Conv2D(1, 1, name="conv2d"),
    ]
    return Sequential([Input((None, None, 2)), *stack]), lambda rng, n, t: rng.normal(size=(n, t, t + 3, 2))


def recurrent():
    x = Input((None, 2))
    steps, *states = layers.LSTM(3, return_sequences=True, return_state=True)(
        layers.Conv1D(2, 2, padding="causal")(x)
    )
    return Model(x, [layers.SimpleRNN(2, "relu")(steps), *states]), lambda rng, n, t: rng.normal(
        size=(n, t, 2)
    )


def masked_recurrent():
    stack = [
        layers.IntegerLookup(vocabulary=[3, 10**6], mask_token=0),
        layers.Embedding(4, 3, mask_zero=True),
        layers.Bidirectional(layers.GRU(2, return_sequences=True)),
        layers.TimeDistributed(layers.Dense(2)),
        layers.GlobalAveragePooling1D(),
    ]
    return Sequential([Input((None,), dtype="int32"), *stack]), lambda rng, n, t: rng.integers(4, size=(n, t))


def attention():
    inputs = {"query": Input((None, 4)), "words": Input((None,), dtype="int64")}
    x = layers.MultiHeadAttention(2, 2)(inputs["query"], inputs["query"], use_causal_mask=True)
    x = layers.MultiHeadAttention(2, 2)(x, layers.Embedding(4, 3, mask_zero=True)(inputs["words"]))
    model = Model(inputs, {"result": layers.LayerNormalization()(x + inputs["query"])})
    return model, lambda rng, n, t: {
        "query": rng.normal(size=(n, t, 4)),
        "words": rng.integers(4, size=(n, t + 2)),
    }


def own_cell():
    class Leaky(layers.Layer):
        state_size = 2

        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2, "tanh")

        def call(self, inputs, states):
            state = 0.5 * states[0] + self.dense(inputs)
            return state, [state]

    return Sequential([Input((None, 3)), layers.RNN(Leaky())]), lambda rng, n, t: rng.normal(size=(n, t, 3))


def batches(make_data, model):
    rng = np.random.default_rng(0)
    for rows, steps in ((1, 9), (7, 14), (3, 1)):
        data = make_data(rng, rows, steps)
        arrays = [x.astype(spec.dtype) for x, spec in zip(tree.flatten(data), model.inputs, strict=True)]
        yield arrays, model.predict(data)


def run_onnx(path, arrays):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), arrays, strict=True)})


@pytest.mark.parametrize("make", [dense, convolutional, recurrent, masked_recurrent, attention, own_cell])
def test_onnx_matches_predict_at_unseen_sizes(make, tmp_path):
    pytest.importorskip("onnxscript")
    model, make_data = make()
    model.train()
    model.export(tmp_path / "model.onnx", format="onnx")
    assert model.training and b"test_exporting" not in (tmp_path / "model.onnx").read_bytes()
    for arrays, expected in batches(make_data, model):
        assert_close(run_onnx(tmp_path / "model.onnx", arrays), expected)


@pytest.mark.parametrize("make", [dense, recurrent])
def test_a_torch_program_matches_predict_without_kerasish(make, tmp_path):
    model, make_data = make()
    model.export(tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    for arrays, expected in batches(make_data, model):
        assert_close(module(*map(torch.tensor, arrays)), expected)
    assert {type(weight) for weight in module.state_dict(keep_vars=True).values()} <= {
        torch.nn.Parameter,
        torch.Tensor,
    }
    assert all(isinstance(weight, kerasish.Variable) for weight in model.weights) and model.trainable_weights


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_a_mixed_model_is_exported_in_float32(name, tmp_path):
    pytest.importorskip("onnxscript")
    mixed, plain = (
        Sequential([Input((3,)), layers.Dense(4, dtype=dtype), layers.BatchNormalization(dtype=dtype)])
        for dtype in ("mixed_bfloat16", "float32")
    )
    plain.set_weights(mixed.get_weights())
    mixed.export(path := tmp_path / name)
    x = torch.randn(5, 3)
    found = run_onnx(path, [x.numpy()]) if name == "model.onnx" else torch.export.load(path).module()(x)
    assert_close(found, plain(x))
    assert mixed(x).dtype is torch.bfloat16


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_onnx_keeps_the_order_of_ties(dtype, tmp_path):
    pytest.importorskip("onnxscript")
    inputs = Input((None,), dtype=dtype)
    Model(inputs, [*ops.top_k(inputs, 3), ops.argsort(inputs, axis=0)]).export(tmp_path / "model.onnx")
    x = np.random.default_rng(0).integers(9, size=(40, 25)).astype(dtype)
    best = np.argsort(-x, kind="stable")[:, :3]
    expected = [np.take_along_axis(x, best, 1), best, np.argsort(x, 0, kind="stable")]
    assert_close(run_onnx(tmp_path / "model.onnx", [x]), expected)


class Custom(Model):
    def __init__(self, function):
        super().__init__()
        self.dense, self.function = layers.Dense(2), function
        self.build((None, 3))

    def call(self, x):
        return self.function(self.dense(x))


def test_a_subclass_needs_a_signature(tmp_path):
    model, x = Custom(ops.tanh), np.ones((4, 3))
    with pytest.raises(ValueError, match="input_signature"):
        model.export(tmp_path / "model.pt2")
    model.export(tmp_path / "model.pt2", input_signature=x[:1])
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(torch.ones(4, 3)), model.predict(x))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot export"),
        (lambda x: x + 1 if x.shape[0] < 4 else x, "would not compute"),
        (lambda x: x + 1 if torch.compiler.is_exporting() else x, "would not compute"),
    ],
)
def test_a_wrong_file_is_not_written(function, message, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=message):
        Custom(function).export(path, input_signature=[Input((3,))])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_what_cannot_be_exported(tmp_path):
    text = [Input((), dtype="string"), layers.TextVectorization(vocabulary=["a"])]
    for stack, name, message in [
        ([Input((3,)), layers.Dense(1)], "saved_model", "`format` must be"),
        ([Input((2, 3), batch_size=1), layers.GRU(1, stateful=True)], "a.pt2", "stateful"),
        (text, "a.pt2", "takes text"),
    ]:
        with pytest.raises(ValueError, match=message):
            Sequential(stack).export(tmp_path / name)
