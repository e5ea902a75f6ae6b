import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, layers
from kerasish.core import tags

X = torch.randn(4, 5, 3)


class Halves(layers.Layer):
    def call(self, inputs):
        return inputs[..., :1], inputs[..., 1:]


class Narrow(Model):
    def call(self, inputs):
        return inputs[..., :2]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Halves, [(None, None, 1), (None, None, 2)]),
        (Narrow, (None, None, 2)),
        (lambda: Sequential([Input((None, 3)), layers.Dense(2)]), (None, None, 2)),
        (lambda: layers.Lambda(lambda x: x.sum(1)), (None, 3)),
        (lambda: layers.TorchModuleWrapper(nn.Linear(3, 7)), (None, None, 7)),
    ],
)
def test_an_output_shape_that_is_not_stated_is_found(make, expected):
    assert make().compute_output_shape((None, None, 3)) == expected


def test_symbolic_outputs_of_subclasses_text_and_masks():
    class FirstOfSum(layers.Add):
        def call(self, inputs):
            return sum(inputs)[:, :1]

    assert FirstOfSum()([Input((3,)), Input((3,))]).shape == (None, 1)
    text = layers.Identity()(Input((1,), dtype="string"))
    assert (text.shape, text.dtype) == ((None, 1), "string")
    steps = layers.TimeDistributed(layers.Dense(2))(Input((5, 3)), mask=Input((5,), dtype="bool"))
    assert steps.shape == (None, 5, 2)
    x = Input((2,))
    assert Model(x, ~(x > 0))(torch.tensor([[1.0, -1.0]])).tolist() == [[False, True]]


def test_a_constructor_without_trainable_comes_back_frozen():
    class Plain(layers.Layer):
        def __init__(self):
            super().__init__()

    layer = Plain()
    layer.trainable = False
    assert Plain.from_config(layer.get_config()).trainable is False


def test_numbers_held_as_objects_and_single_numbers_a_row():
    assert layers.Flatten()(np.array([1, 2.5], object)).tolist() == [[1], [2.5]]


@pytest.mark.parametrize("mask", [np.array([[1, 0]]), [[True, False]]])
def test_a_lambda_takes_a_constant_mask(mask):
    assert tags.get_mask(layers.Lambda(torch.abs, mask=mask)(X[:1, :2])).tolist() == [[True, False]]


class Hasty(layers.Layer):
    def __init__(self):
        self.add_weight((1,))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (Input, "either `shape`"),
        (lambda: Input(3), r"such as \(3,\)"),
        (Hasty, r"super\(\).__init__\(\)` first"),
        (lambda: layers.Dense(2, name="a/b"), "without '/'"),
        (lambda: layers.Dense(2, input_shape=(3,), input_dim=3), "not both"),
        (lambda: layers.Dense(2).count_params(), "not built"),
        (lambda: [(layer := layers.Dense(2))(X), layer.build((None, 4))], "already built"),
        (lambda: layers.Dense(2).add_loss(Input((2,))), "real tensors"),
        (lambda: Input((2,)) * layers.Dense(2)(X)[0, 0], "computed from weights"),
        (lambda: layers.Lambda("abs"), "must be callable"),
        (lambda: layers.Lambda(lambda x: x @ torch.ones(7, 2))(Input((3,))), "ran on zeros"),
        (lambda: layers.TorchModuleWrapper(torch.abs), "torch.nn.Module"),
        (lambda: layers.TimeDistributed(torch.abs), "a layer or a torch module"),
        (lambda: layers.TimeDistributed(layers.Dense(2))(X, mask=X[:, :2, 0] > 0), "starts with"),
        (lambda: layers.Embedding(5, 2, input_length=3, input_shape=(4,)), "contradicts"),
        (lambda: layers.Embedding(5, 2)(["a"]), "got text"),
        (lambda: layers.Masking([[0.0]]), "one for each feature"),
        (lambda: layers.Dot((1, 1, 1)), "one axis or a pair"),
        (lambda: layers.Attention()([X, X], mask=X[..., 0] > 0), "query_mask, value_mask"),
        (lambda: layers.Attention()([X, X[:, None]]), "equal batches"),
        (lambda: layers.MultiHeadAttention(1, 2, attention_axes=0)(X, X), "between the batch"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()
