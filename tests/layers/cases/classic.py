from tests.layers.contract import Case

OURS = "Keras has no such layer"


def shares(rng):
    return rng.uniform(size=(4, 3)).astype("float32")


CASES = [
    Case(lambda L: L.LIF(threshold=0.5), [(4, 5, 3)], unlike_keras=OURS),
    Case(
        lambda L: L.LIF(0.5, 0.5, 4, "zero", "fast_sigmoid", 2, learn_beta=True),
        [(4, 3)],
        label="held",
        unlike_keras=OURS,
    ),
    Case(lambda L: L.RateEncoder(4, seed=1), [shares], label="raw", unlike_keras=OURS, is_random=True),
    Case(lambda L: L.LatencyEncoder(4), [shares], label="raw", unlike_keras=OURS),
    Case(lambda L: L.SpikeCount(), [(4, 5, 3)], unlike_keras=OURS),
    Case(lambda L: L.RBF(3), [(4, 2, 5)], unlike_keras=OURS),
]
