from functools import partial

from kerasish.classic import BAM, ContinuousHopfield, Hopfield
from tests.classic.contract import Case


def pairs(rng):
    return rng.integers(2, size=(4, 60)), rng.choice([-1.0, 1.0], (4, 5, 8))


CASES = [
    Case("Hopfield", Hopfield, lambda rng: pairs(rng)[0], additive=True),
    Case("Hopfield-images", partial(Hopfield, "pseudo_inverse"), lambda rng: pairs(rng)[1], additive=True),
    Case(
        "ContinuousHopfield",
        partial(ContinuousHopfield, time_step=1, gain=2, tolerance=0.01),
        lambda rng: pairs(rng)[0],
        additive=True,
    ),
    Case("BAM", BAM, pairs, additive=True),
    Case("BAM-pseudo-inverse", partial(BAM, "pseudo_inverse"), pairs, additive=True),
]
