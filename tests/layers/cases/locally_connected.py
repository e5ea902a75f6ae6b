from tests.layers.contract import Case

CASES = [
    Case(
        lambda L: L.LocallyConnected2D(3, (3, 2), (2, 1), activation="tanh"),
        [(3, 6, 5, 4)],
        unlike_keras="Keras 3 has no such layer.",
    ),
]
