from functools import partial

from kerasish.classic import ART1, SOM, FuzzyART
from tests.classic.contract import Case

CASES = [
    Case("SOM", partial(SOM, (3, 4)), lambda rng: rng.random((30, 3))),
    Case("SOM-batch", partial(SOM, (3, 4), mode="batch"), lambda rng: rng.random((30, 2, 2))),
    Case(
        "ART1",
        partial(ART1, 0.7, complement_coding=True),
        lambda rng: rng.random((30, 8)) > 0.5,
        additive=True,
    ),
    Case("FuzzyART", partial(FuzzyART, learning_rate=0.5), lambda rng: rng.random((30, 3)), additive=True),
]
