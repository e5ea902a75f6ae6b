import pytest
import torch

import kerasish
from kerasish import layers
from kerasish.core import tags
from kerasish.layers import TimeDistributed
from tests.layers.contract import Case, assert_close, assert_matches_keras

MASK = torch.tensor([[True, True, False], [True, False, False]])


def test_a_nested_model_matches_keras(keras):
    def make(L):
        library = kerasish if L is layers else keras
        return L.TimeDistributed(library.Sequential([L.Conv2D(2, 2), L.BatchNormalization(), L.Flatten()]))

    assert_matches_keras(Case(make, [(2, 3, 4, 4, 2)]), keras)


def test_a_torch_module_over_steps_of_unknown_number():
    module, x = torch.nn.Linear(4, 2), torch.randn(2, 3, 4)
    model = kerasish.Sequential([kerasish.Input((None, 4)), TimeDistributed(module)])
    assert model.output_shape == (None, None, 2)
    assert_close(model(x), module(x))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("penalty", [None, "l2"])
def test_logits_and_the_mask_survive(activation, penalty):
    dense, x = layers.Dense(2, activation, activity_regularizer=penalty), torch.randn(2, 3, 4)
    layer = TimeDistributed(dense)
    outputs = layer(tags.with_mask(x, MASK))
    losses = sum(layer.losses, torch.zeros(()))
    assert torch.equal(tags.get_mask(outputs), MASK)
    assert_close(tags.get_logits(outputs).scores, tags.get_logits(dense(tags.with_mask(x, MASK))).scores)
    assert_close(losses, sum(dense.losses, torch.zeros(())))


def test_padding_stays_out_of_batch_statistics():
    wrapped, plain = TimeDistributed(layers.BatchNormalization()), layers.BatchNormalization()
    x = torch.randn(2, 3, 4)
    assert_close(wrapped(x, mask=MASK, training=True)[MASK], plain(x[MASK], training=True))
    assert_close(wrapped.get_weights(), plain.get_weights())


def test_a_mask_of_words_becomes_a_mask_of_sentences():
    ids = torch.tensor([[[1, 2, 0], [0, 0, 0]], [[3, 0, 0], [0, 4, 1]]])
    embedding, encoder = layers.Embedding(5, 2, mask_zero=True), layers.GRU(2)
    model = kerasish.Sequential(
        [kerasish.Input((2, 3)), TimeDistributed(embedding), TimeDistributed(encoder)]
    )
    outputs = model(ids)
    assert model.output.mask_rank == 2
    assert tags.get_mask(outputs).tolist() == [[True, False], [True, True]]
    assert_close(outputs[1, 1], encoder(embedding(ids[1:, 1, 1:]))[0])
    with pytest.raises(ValueError, match="the id 5"):
        model.check_values(ids + 1)


def test_a_mask_of_steps_passes_around_a_layer_that_reads_sequences():
    layer, x = TimeDistributed(layers.GRU(2)), torch.randn(2, 3, 4, 2)
    outputs = layer(x, mask=MASK)
    assert torch.equal(tags.get_mask(outputs), MASK)
    assert_close(outputs, layer(x), 0)


def test_inputs_need_steps():
    with pytest.raises(ValueError, match="at least 3 axes"):
        TimeDistributed(layers.Dense(2))(kerasish.Input((4,)))
