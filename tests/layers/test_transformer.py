import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerasish
from kerasish import layers
from kerasish.core import tags
from tests.layers.contract import assert_close


def disturbed(layer, *inputs):
    layer(*inputs)
    layer.set_weights([weight + np.random.normal(0, 0.2, weight.shape) for weight in layer.get_weights()])
    return layer


def copy_into_torch(block, twin):
    """torch's layers list the attentions, then the linear maps, then the normalizations."""
    values = []
    for attention in (block.attention, getattr(block, "cross_attention", None)):
        if attention is not None:
            parts, last = (
                (attention.query_dense, attention.key_dense, attention.value_dense),
                attention.output_dense,
            )
            values += (
                torch.cat([p.kernel.flatten(1).T for p in parts]),
                torch.cat([p.bias.flatten() for p in parts]),
            )
            values += last.kernel.flatten(0, 1).T, last.bias
    values += block.expansion.kernel.T, block.expansion.bias, block.projection.kernel.T, block.projection.bias
    values += [
        w for child in block.children() if isinstance(child, layers.LayerNormalization) for w in child.weights
    ]
    twin.load_state_dict(dict(zip(twin.state_dict(), values, strict=True)))


@pytest.mark.parametrize("first, causal, cross", list(itertools.product([False, True], repeat=3)))
def test_block_equals_torchs_encoder_and_decoder_layers(first, causal, cross):
    inputs = [torch.randn(3, steps, 8, requires_grad=True) for steps in (5, 4)[: 1 + cross]]
    masks = [torch.arange(x.shape[1]) < torch.tensor([[4], [2], [1]]) for x in inputs]
    block = disturbed(layers.TransformerBlock(2, 6, causal=causal, normalize_first=first), *inputs)
    kind = torch.nn.TransformerDecoderLayer if cross else torch.nn.TransformerEncoderLayer
    twin = kind(8, 2, 6, 0.0, batch_first=True, norm_first=first)
    copy_into_torch(block, twin)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) & causal
    ours = block(*map(tags.with_mask, inputs, masks))
    theirs = twin(*inputs, future, *[None] * cross, *[~mask for mask in masks])
    direction = torch.randn(ours.shape)
    assert_close(*[(out, torch.autograd.grad(out, inputs, direction)) for out in (ours, theirs)])
    assert torch.equal(tags.get_mask(ours), masks[0])


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.booleans(), st.sampled_from([None, 2]))
def test_cached_pieces_equal_the_whole(pieces, padded, window):
    x, context = torch.randn(2, sum(pieces), 4), torch.randn(2, 3, 5)
    mask = (torch.rand(x.shape[:2]) < 0.7) | (not padded)
    block, cache = layers.TransformerBlock(2, causal=True), layers.KeyValueCache()
    disturbed(block, x, context).attention.sliding_window = window
    outputs = [
        block(part, context, mask=None if real.all() else real, cache=cache)
        for part, real in zip(x.split(pieces, 1), mask.split(pieces, 1), strict=True)
    ]
    assert_close(torch.cat(outputs, 1), block(x, context, mask=mask))


def test_a_cache_serves_one_layer_and_one_batch():
    block, cache, x = layers.TransformerBlock(2), layers.KeyValueCache(), torch.ones(2, 1, 4)
    block(x, cache=cache)
    with pytest.raises(ValueError, match="another layer"):
        layers.TransformerBlock(2)(x, cache=cache)
    with pytest.raises(ValueError, match="batch of 2, but got 1"):
        block(x[:1], cache=cache)


def test_block_refuses_what_it_was_not_built_for():
    x, encoder, decoder = torch.ones(1, 3, 4), layers.TransformerBlock(2), layers.TransformerBlock(2)
    encoder(x), decoder(x, x)
    for call, message in [
        (lambda: encoder(x, x), "built without a `context`"),
        (lambda: decoder(x), "built with a `context`"),
        (lambda: encoder(kerasish.Input((3, 6))), "expects size 4"),
        (lambda: encoder(x[..., :1]), "was built for shape"),
        (lambda: layers.TransformerBlock(3)(x), "multiple of num_heads=3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("rates", [{"dropout": 0.5}, {"attention_dropout": 0.5}])
def test_dropout_acts_in_training_only(rates):
    block, x = layers.TransformerBlock(2, **rates), torch.randn(2, 5, 4)
    assert torch.equal(block(x), block(x)) and not torch.allclose(block(x), block(x, training=True))


@given(st.integers(1, 7), st.integers(0, 50))
def test_waves_follow_the_formula(features, start):
    index = np.arange(features)
    angles = np.arange(start, start + 3)[:, None] / 100 ** (index // 2 * 2 / features)
    expected = 1 + np.where(index % 2, np.cos(angles), np.sin(angles))
    assert_close(layers.AddPositionEncoding(100)(torch.ones(1, 3, features), start=start)[0], expected)


@pytest.mark.parametrize("make", [lambda: layers.AddPositionEmbedding(6), layers.AddPositionEncoding])
def test_each_row_may_have_its_own_start(make):
    layer, x = make(), torch.zeros(2, 6, 4)
    table = layer(x)[0]
    assert_close(layer(x[:, :3], start=torch.tensor([3, -1])), table[torch.tensor([[3, 4, 5], [0, 0, 1]])])
    for start in (-1, torch.zeros(3, dtype=torch.int64), torch.zeros(2)):
        with pytest.raises(ValueError, match="`start` must be an integer"):
            layer(x, start=start)


def test_embedding_adds_its_rows_and_refuses_to_run_out():
    layer, x = layers.AddPositionEmbedding(4), torch.randn(2, 3, 5)
    assert_close(layer(x, start=1), x + layer.embeddings[1:])
    for start in (2, torch.tensor([0, 2])):
        with pytest.raises(ValueError, match="has 4 positions, but needs 5"):
            layer(x, start=start)
    with pytest.raises(ValueError, match="expects size 5"):
        layer(x[..., :1])


def test_padding_changes_nothing_in_a_saved_model_of_any_length(tmp_path):
    tokens = [kerasish.Input((None,), dtype="int64") for _ in range(2)]
    embed = layers.Embedding(9, 4, mask_zero=True)
    context = layers.TransformerBlock(2)(layers.AddPositionEncoding()(embed(tokens[0])))
    outputs = layers.TransformerBlock(2, causal=True)(
        layers.AddPositionEmbedding(8)(embed(tokens[1])), context
    )
    model = kerasish.Model(tokens, outputs)
    model.save(tmp_path / "model.keras")
    padded = kerasish.saving.load_model(tmp_path / "model.keras")(
        [np.array([[3, 4, 0]]), np.array([[5, 6, 0]])]
    )
    assert_close(padded[:, :2], model([np.array([[3, 4]]), np.array([[5, 6]])]))
