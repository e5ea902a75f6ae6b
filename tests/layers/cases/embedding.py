from tests.layers.contract import Case


def ids(rng):
    return rng.integers(0, 7, (4, 5))


def padded(rng):
    return (rng.normal(size=(4, 5, 3)) * (rng.random((4, 5, 1)) > 0.3)).astype("float32")


CASES = [
    Case(lambda L: L.Embedding(7, 3), [ids]),
    Case(lambda L: L.Embedding(7, 3, embeddings_regularizer="l2", mask_zero=True), [ids], label="masked"),
    Case(lambda L: L.Masking(), [padded], label="raw"),
]
