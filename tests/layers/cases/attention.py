import numpy as np

from tests.layers.contract import Case


def with_first_key(rng):
    return (rng.random((4, 3, 5)) < 0.6) | (np.arange(5) == 0)


CASES = [
    Case(
        lambda L: L.MultiHeadAttention(2, 3),
        [(4, 3, 6), (4, 5, 4), with_first_key],
        lambda layer, query, value, mask: layer(query, value, attention_mask=mask),
    ),
    Case(
        lambda L: L.MultiHeadAttention(2, 3, 4, dropout=0.3, output_shape=5, seed=1),
        [(4, 3, 6)],
        lambda layer, x: layer(x, x, use_causal_mask=True, return_attention_scores=True),
        label="scores",
        is_random=True,
    ),
    Case(lambda L: L.Attention(use_scale=True), [(4, 3, 6), (4, 5, 6)]),
    Case(lambda L: L.AdditiveAttention(), [(4, 3, 6), (4, 5, 2), (4, 5, 6)]),
]
