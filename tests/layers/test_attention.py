import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import Input, layers
from kerasish.core import tags
from tests.layers.contract import Case, assert_close, assert_matches_keras

flags = st.booleans()


def holes(*shape):
    """A mask that keeps the first key, since Keras's two paths disagree on a query that sees nothing."""
    return lambda rng: (rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


@given(flags, flags, flags, flags, st.sampled_from([None, 3]), st.sampled_from([None, 2, (2, 3)]), st.data())
def test_multi_head_attention_matches_keras(keras, bias, gate, causal, scores, window, output_shape, data):
    mask = holes(
        *data.draw(st.sampled_from([(3, 5), (4, 3, 5), (4, 1, 5), (4, 2, 3, 5)][: 3 if window else 4]))
    )
    settings = {"use_bias": bias, "use_gate": gate, "sliding_window": window, "output_shape": output_shape}
    value_dim, fixed = data.draw(st.sampled_from([None, 4])), torch.tensor(mask(np.random.default_rng(0)))
    if fixed.ndim == 4:
        causal = False  # Keras lines its causal mask up with the wrong axes.

    def call(layer, query, value, key):
        return layer(
            query, value, key, attention_mask=fixed, use_causal_mask=causal, return_attention_scores=scores
        )

    shapes = [(4, 3, 6), (4, 5, 2), (4, 5, 7)]
    assert_matches_keras(
        Case(lambda L: L.MultiHeadAttention(2, 3, value_dim, **settings), shapes, call), keras
    )


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize(
    ("axes", "mask_shape"),
    [(None, (2, 3, 4, 3, 4)), ((2, 1), (2, 1, 3, 4, 3)), (1, (2, 4, 3, 3)), (-2, (2, 1, 4, 4))],
)
def test_attention_axes_match_keras(keras, axes, mask_shape, scores):
    case = Case(
        lambda L: L.MultiHeadAttention(2, 3, attention_axes=axes),
        [(2, 3, 4, 5), (2, 3, 4, 6), holes(*mask_shape)],
        lambda layer, q, v, mask: layer(q, v, attention_mask=mask, return_attention_scores=scores),
    )
    assert_matches_keras(case, keras)


@given(st.sampled_from(["dot", "concat", "additive"]), flags, flags, flags, flags)
def test_attention_matches_keras(keras, mode, scale, causal, scores, masked):
    def make(L):
        return L.AdditiveAttention(scale) if mode == "additive" else L.Attention(scale, mode)

    rng = np.random.default_rng(0)
    mask = [torch.tensor(rng.random((4, steps)) < 0.5) for steps in (3, 5)] if masked else None

    def call(layer, *inputs):
        return layer(list(inputs), mask=mask, use_causal_mask=causal, return_attention_scores=scores)

    assert_matches_keras(Case(make, [(4, 3, 6), (4, 5, 2), (4, 5, 6)], call), keras)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scores", [False, True])
def test_padding_changes_nothing_and_gives_zeros(causal, scores):
    layer, x = layers.MultiHeadAttention(2, 3), torch.randn(2, 5, 4, requires_grad=True)
    mask = torch.tensor([[0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]).bool()
    padded, real = tags.with_mask(x, mask), x[:1, mask[0]]
    result = layer(padded, padded, use_causal_mask=causal, return_attention_scores=scores)
    output = result[0] if scores else result
    assert tags.get_mask(output) is mask
    assert_close(output[mask], layer(real, real, use_causal_mask=causal)[0])
    assert_close(output, layer(x, x, query_mask=mask, key_mask=mask, use_causal_mask=causal))
    output.sum().backward()
    assert not output[~mask].any() and not x.grad[~mask].any()


def test_kernels_have_the_fans_of_a_matrix():
    layer = layers.MultiHeadAttention(8, 16)
    layer.build((None, 5, 128), (None, 5, 128))
    for kernel in layer.get_weights()[::2]:
        assert np.abs(kernel).max() == pytest.approx(np.sqrt(6 / 256), rel=0.01)


def test_penalties_match_keras(keras):
    x, settings = torch.randn(2, 3, 4), {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    ours, theirs = (L.MultiHeadAttention(2, 3, **settings) for L in (layers, keras.layers))
    ours(x, x), theirs(x, x)
    theirs.set_weights(ours.get_weights())
    ours(x, x), theirs(x, x)
    assert_close(sum(ours.losses), sum(theirs.losses))


def test_dropout_follows_its_seed_and_the_mode():
    x = torch.randn(2, 6, 4)
    first, second = (layers.Attention(dropout=0.5, seed=3) for _ in range(2))
    dropped = first([x, x], training=True)
    assert torch.equal(dropped, second([x, x], training=True))
    assert not torch.equal(dropped, first([x, x], training=True))
    assert_close(first([x, x]), (x @ x.mT).softmax(-1) @ x)


def test_symbolic_scores_have_the_length_of_the_value():
    outputs = layers.MultiHeadAttention(2, 3)(Input((None, 4)), Input((7, 5)), return_attention_scores=True)
    assert [output.shape for output in outputs] == [(None, None, 4), (None, 2, None, 7)]


def test_bad_calls_are_refused():
    x, image = torch.ones(2, 3, 4), torch.ones(2, 3, 3, 4)
    with pytest.raises(TypeError, match=r"layer\(x, x\)"):
        layers.MultiHeadAttention(2, 3)(x)
    with pytest.raises(ValueError, match="as many values as keys"):
        layers.MultiHeadAttention(2, 3)(x, x, x[:, :1])
    with pytest.raises(ValueError, match="`attention_mask` must broadcast"):
        layers.MultiHeadAttention(2, 3)(x, x, attention_mask=torch.ones(2, 3))
    with pytest.raises(ValueError, match="one attention axis"):
        layers.MultiHeadAttention(2, 3)(image, image, use_causal_mask=True)
    with pytest.raises(ValueError, match="Reshape a vector"):
        layers.Attention()([x[:, 0], x[:, 0]])
    with pytest.raises(ValueError, match="key features"):
        layers.AdditiveAttention()([x, x[..., :1]])
