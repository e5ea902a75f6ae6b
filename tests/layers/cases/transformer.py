from tests.layers.contract import Case

NOT_IN_KERAS = "Keras has no such layer."


def real_steps(rng):
    return rng.random((4, 5)) < 0.7


CASES = [
    Case(lambda L: L.TransformerBlock(2, 5, causal=True), [(4, 3, 6)], unlike_keras=NOT_IN_KERAS),
    Case(
        lambda L: L.TransformerBlock(
            2, 4, 0.2, "gelu_tanh", normalize_first=False, attention_dropout=0.1, seed=1
        ),
        [(4, 3, 6), (4, 5, 2), real_steps],
        lambda layer, x, context, mask: layer(x, context, context_mask=mask),
        label="cross",
        is_random=True,
        unlike_keras=NOT_IN_KERAS,
    ),
    Case(lambda L: L.AddPositionEmbedding(7), [(4, 5, 3)], unlike_keras=NOT_IN_KERAS),
    Case(lambda L: L.AddPositionEncoding(), [(4, 5, 3)], unlike_keras=NOT_IN_KERAS),
]
