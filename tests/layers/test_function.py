import json

import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, layers
from kerasish.core import tags
from tests.layers.contract import assert_close


def doubled(x):
    return x * 2


def test_mask_and_training_reach_a_function_that_takes_them():
    x, mask = torch.ones(1, 2), torch.tensor([[True, False]])
    layer = layers.Lambda(lambda x, mask, *, training: x * mask + training, mask=lambda x, mask: ~mask)
    output = layer(tags.with_mask(x, mask), training=True)
    assert (output.tolist(), tags.get_mask(output).tolist()) == ([[2, 1]], [[False, True]])
    assert tags.get_mask(layers.Lambda(doubled, mask=lambda x, _: x > 0)(x)).all()
    assert tags.get_mask(layers.Lambda(torch.exp)(tags.with_mask(x, mask))).equal(mask)


@pytest.mark.parametrize("output_shape", [(3,), [3], lambda shape: (shape[0], 3)])
def test_output_shape_spares_the_run_on_zeros(output_shape):
    layer = layers.Lambda(lambda x: pytest.fail("ran"), output_shape)
    assert layer(Input((5,), batch_size=2)).shape == (2, 3)


def test_shapes_and_types_are_inferred():
    outputs = layers.Lambda(lambda xs: (xs[0].argmax(-1), xs[1][:, 0]))([Input((None, 3)), Input((4, 2))])
    assert [(x.shape, x.dtype) for x in outputs] == [((None, None), "int64"), ((None, 2), "float32")]


def test_the_config_holds_only_the_name_of_the_function():
    record = json.loads(json.dumps(layers.serialize(layers.Lambda(doubled, output_shape=(2,)))))
    with pytest.raises(ValueError, match="custom_objects"):
        layers.deserialize(record)
    assert layers.deserialize(record, {"doubled": doubled})(torch.ones(1, 2)).tolist() == [[2, 2]]


def test_weights_outside_the_model_are_refused_while_they_are_trainable():
    x, outside = torch.ones(4, 3), layers.Dense(2, trainable=False, name="outside")
    model = Sequential([Input((3,)), layers.Dense(3), layers.Lambda(lambda x: outside(x))])
    model.compile("sgd", "mse")
    model.fit(x, torch.ones(4, 2), verbose=0)
    outside.trainable = True
    with pytest.raises(ValueError, match="neither trained nor saved: outside/bias, outside/kernel"):
        model.fit(x, torch.ones(4, 2), verbose=0)
    with pytest.raises(ValueError, match="neither trained nor saved"):
        Sequential([Input((3,)), layers.Lambda(lambda x: nn.Linear(3, 2)(x))]).predict(x, verbose=0)


def test_weights_of_the_model_may_be_tied():
    inputs, dense, x = Input((3,)), layers.Dense(2, use_bias=False), torch.randn(4, 3)
    model = Model(inputs, layers.Lambda(lambda code: code @ dense.kernel.T)(dense(inputs)))
    model.compile("sgd", "mse")
    model.fit(x, x, verbose=0)
    assert_close(model.predict(x, verbose=0), x @ dense.kernel @ dense.kernel.T)


def test_a_layer_as_the_function_is_tracked():
    model = Sequential([Input((3,)), layers.Lambda(layers.Dense(2), output_shape=(2,))])
    assert len(model.trainable_weights) == 2
    assert model(torch.ones(1, 3)).shape == (1, 2)


def test_a_wrapped_module_follows_the_mode_and_freezes():
    module, x = nn.BatchNorm1d(3), torch.randn(8, 3) + 4
    layer = layers.TorchModuleWrapper(module)
    layer(x), layer(x, training=True)
    layer.trainable = False
    layer(x, training=True)
    assert module.num_batches_tracked == 1 and not layer.trainable_weights


def doubled_in_place(x):
    x *= 2
    return x


def test_code_that_works_in_place_leaves_the_callers_array_alone():
    array = np.ones((1, 2), "float32")
    for layer in (layers.Lambda(doubled_in_place), Sequential([layers.Identity(), nn.Threshold(5, 2, True)])):
        assert layer(array).tolist() == [[2, 2]]
        assert array.tolist() == [[1, 1]]


def test_code_that_works_in_place_leaves_a_skip_connection_alone():
    x = Input((2,))
    model = Model(x, layers.Add()([x, layers.Lambda(doubled_in_place)(layers.Reshape((2,))(x))]))
    assert [model(torch.ones(1, 2)).tolist() for _ in range(2)] == [[[3, 3]]] * 2
