from tests.layers.contract import Case

CASES = [
    Case(lambda L: L.Dense(3), [(4, 5)]),
    Case(lambda L: L.Dense(3, "tanh", use_bias=False), [(4, 2, 5)], label="sequence"),
    Case(
        lambda L: L.Dense(
            3, "softmax", kernel_regularizer="l2", activity_regularizer="l1", bias_constraint="non_neg"
        ),
        [(4, 2, 5)],
        label="regularized",
    ),
    Case(lambda L: L.Activation("sigmoid"), [(4, 5)]),
    Case(lambda L: L.Dropout(0.3), [(4, 5)], is_random=True),
    Case(
        lambda L: L.Dropout(0.5, noise_shape=(None, 1, 5), seed=3),
        [(4, 3, 5)],
        label="seeded",
        is_random=True,
    ),
    Case(lambda L: L.Flatten(), [(4, 2, 3)]),
    Case(lambda L: L.Flatten("channels_first"), [(4, 2, 3, 2)], label="channels_first"),
]
