from torch import nn

from kerasish import ops
from tests.layers.contract import Case


def stretched(x, factor):
    return x[:, 1:] * factor


CASES = [
    Case(lambda L: L.ReLU(), [(4, 5)]),
    Case(lambda L: L.ReLU(1.0, 0.1, 0.2), [(4, 5)], label="capped"),
    Case(lambda L: L.LeakyReLU(), [(4, 5)]),
    Case(lambda L: L.ELU(0.7), [(4, 5)]),
    Case(lambda L: L.PReLU(shared_axes=[1]), [(4, 3, 5)]),
    Case(lambda L: L.Softmax(), [(4, 3, 5)]),
    Case(
        lambda L: L.Softmax([1, 2]),
        [(4, 3, 5), lambda rng: rng.random((4, 1, 5)) < 0.6],
        lambda layer, x, mask: layer(x, mask=mask),
        label="masked",
    ),
    Case(
        lambda L: L.Dense(3, L.PReLU()),
        [(4, 5)],
        label="layer_as_activation",
        unlike_keras="Keras leaves it unbuilt.",
    ),
    Case(lambda L: L.SpatialDropout1D(0.4), [(4, 3, 5)], is_random=True),
    Case(lambda L: L.SpatialDropout2D(0.4, "channels_first", seed=1), [(4, 3, 2, 2)], is_random=True),
    Case(lambda L: L.SpatialDropout3D(0.4), [(4, 2, 2, 2, 3)], is_random=True),
    Case(lambda L: L.AlphaDropout(0.2), [(4, 5)], is_random=True),
    Case(lambda L: L.GaussianNoise(0.3, seed=2), [(4, 5)], is_random=True),
    Case(lambda L: L.GaussianDropout(0.3), [(4, 5)], is_random=True),
    Case(lambda L: L.ActivityRegularization(0.1, 0.2), [(4, 5)]),
    Case(lambda L: L.Identity(), [(4, 5)]),
    Case(
        lambda L: L.Lambda(stretched, arguments={"factor": 3.0}),
        [(4, 5)],
    ),
    Case(lambda L: L.Lambda(ops.square), [(4, 5)], label="operation", unlike_keras="The function is ours."),
    Case(
        lambda L: L.TorchModuleWrapper(nn.Linear(5, 3)),
        [(4, 5)],
        unlike_keras="Keras cannot infer its shape.",
    ),
]
