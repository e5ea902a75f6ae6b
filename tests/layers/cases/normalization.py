from tests.layers.contract import Case

CASES = [
    Case(lambda L: L.BatchNormalization(), [(4, 3, 2, 5)]),
    Case(lambda L: L.BatchNormalization(momentum=0.7, scale=False), [(2, 5)], label="last_batch_of_one-raw"),
    Case(
        lambda L: L.BatchNormalization(momentum=0.7),
        [(4, 3, 5), lambda rng: rng.random((4, 3)) < 0.7],
        lambda layer, x, mask: layer(x, mask=mask),
        label="masked",
    ),
    Case(lambda L: L.LayerNormalization(), [(4, 3, 5)]),
    Case(lambda L: L.GroupNormalization(2), [(4, 3, 2, 6)]),
    Case(lambda L: L.RMSNormalization(), [(4, 3, 5)]),
    Case(lambda L: L.UnitNormalization([1, 2]), [(4, 3, 5)]),
]
