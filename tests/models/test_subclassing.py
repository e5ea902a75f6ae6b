"""What people write in their subclasses, whether they come from Keras or from torch."""

import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, Variable, layers
from kerasish.core import tags
from kerasish.models import clone_model
from tests.layers.contract import assert_close

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
TOKENS = np.array([[1, 2, 3, 0, 0], [4, 5, 0, 0, 0]])


class Holder(Model):
    """Applies the attribute with this name, or multiplies by it."""

    def __init__(self, key, value):
        super().__init__()
        self.key, self.head = key, layers.Dense(1, kernel_initializer="ones")
        setattr(self, key, value)

    def call(self, inputs):
        value = getattr(self, self.key)
        return self.head(value(inputs) if callable(value) else inputs * value)


@pytest.mark.parametrize("key", ["graph", "infer", "inputs", "output", "input_shape", "output_shape", "loss"])
@pytest.mark.parametrize("is_layer", [False, True])
def test_common_attribute_names_are_the_users(key, is_layer):
    model = Holder(key, layers.Rescaling(3) if is_layer else 3)
    model.compile("sgd")
    stack = Sequential([Input((4,)), model])
    stack.summary(print_fn=len, expand_nested=True)
    assert_close(stack.predict(X), 3 * X.sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [("layers", nn.ModuleList()), ("weights", Variable([1.0])), ("type", nn.ReLU()), ("train", True)],
)
def test_an_attribute_that_would_be_hidden_is_refused(key, value):
    with pytest.raises(AttributeError, match=f"`{key}` already has a meaning"):
        Holder(key, value)


def test_assigning_the_device_moves_the_model_and_keeps_types():
    model = Holder("device", "meta")
    model.extra = layers.Dense(1, dtype="float64")
    assert (model.head.device.type, model.extra.device.type, model.extra.dtype) == ("meta", "meta", "float64")


def test_a_child_cannot_hold_its_parent():
    model = Holder("scale", 1)
    with pytest.raises(ValueError, match="holds it in turn"):
        model.head.parent = model


def test_an_error_in_a_property_is_not_hidden():
    class Misspelt(Model):
        metrics = property(lambda self: [self.trackr])

    with pytest.raises(AttributeError, match="trackr"):
        Misspelt().reset_metrics()
    assert not hasattr(layers.Dense(1), "output")
    assert not hasattr(Misspelt(), "inputs")


def test_keywords_of_an_overridden_call_are_handed_down():
    def wrapped(kind):
        class Wrapped(kind):
            def call(self, inputs, **kwargs):
                return super().call(inputs, **kwargs)

        return Wrapped

    embedding, lstm = layers.Embedding(6, 3, mask_zero=True), wrapped(layers.LSTM)(2)
    assert_close(lstm(embedding(TOKENS[:1])), lstm(embedding(TOKENS[:1, :3])), 1e-6)
    assert (wrapped(layers.Dropout)(0.9)(X, training=True) == 0).any()


def test_a_models_call_takes_the_mode_as_in_keras():
    class Noisy(Sequential):
        def call(self, inputs, training=None, mask=None):
            return super().call(inputs, training=True, mask=mask)

    assert (Noisy([layers.Dropout(0.9)])(X) == 0).any()
    assert (Sequential([layers.Dropout(0.9)])(X, True) == 0).any()


def test_an_assigned_call_is_used():
    layer = layers.Identity()
    layer.call = lambda inputs: inputs * 2
    assert_close(layer(X), X * 2, 0)


class Residual(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    def call(self, inputs):
        return inputs + self.dense(inputs)


@pytest.mark.parametrize("make", [Residual, lambda: nn.Linear(3, 3)])
def test_a_mask_passes_code_that_knows_nothing_of_it(make):
    outputs = Sequential([layers.Embedding(6, 3, mask_zero=True), make()])(TOKENS)
    assert tags.get_mask(outputs).tolist() == (TOKENS > 0).tolist()


def test_a_mask_made_by_a_child_is_kept():
    class Twice(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking, self.join = True, layers.Concatenate(axis=1)

        def call(self, inputs):
            return self.join([inputs, inputs])

    outputs = Twice()(layers.Embedding(6, 3, mask_zero=True)(TOKENS))
    assert tags.get_mask(outputs).tolist() == np.tile(TOKENS > 0, 2).tolist()


def test_a_layer_inserted_into_a_list_is_tracked():
    model = Holder("blocks", [nn.Linear(1, 1)])
    model.blocks.insert(0, nn.Linear(2, 2))
    assert model.layers == [model.head, *model.blocks]


def test_a_variable_from_an_initializer():
    assert Variable("ones", shape=(2,), trainable=False).tolist() == [1, 1]


def test_loading_state():
    def make(*first):
        return Sequential([*first, layers.Dense(2, kernel_regularizer="l2"), layers.BatchNormalization()])

    source, twin = make(Input((4,))), make(Input((4,)))
    twin.load_state_dict(source.state_dict(), assign=True)
    assert_close(twin.losses, source.losses, 0)
    assert (len(twin.losses), len(list(twin.buffers()))) == (1, 2)
    with pytest.raises(RuntimeError, match="not built"):
        make().load_state_dict(source.state_dict(), strict=False)


def test_a_clone_draws_the_weights_of_torch_modules_again():
    mixed = nn.Sequential(nn.Linear(4, 4), layers.Dense(4, use_bias=False))
    model = Holder("inner", Sequential([Input((4,)), mixed]))
    pairs = zip(model.get_weights(), clone_model(model).get_weights(), strict=True)
    assert [np.array_equal(*pair) for pair in pairs] == [False] * 3


def test_a_part_of_a_double_model_stays_double():
    model = Sequential([Input((4,)), nn.Linear(4, 2), layers.Dense(2)]).double()
    x = torch.randn(3, 4, dtype=torch.float64)
    assert_close(Model(model.input, model.output)(x), model(x), 0)


def test_the_summary_of_a_subclass():
    model, lines = Holder("inner", Sequential([Input((4,)), layers.Dense(3)])), []
    model.parts = nn.ModuleList([nn.LazyLinear(2)])
    model.summary(print_fn=lines.append)
    assert "(None, 3)" in lines[4]
    assert lines[5].startswith("lazy_linear")
    assert lines[5].endswith("0 (unbuilt)")
