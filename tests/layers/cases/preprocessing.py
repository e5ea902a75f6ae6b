import numpy as np

from tests.layers.contract import Case

IMAGES = [(4, 6, 7, 3)]
NEEDS_TENSORFLOW = "Keras needs TensorFlow for it"


def words(*shape):
    return lambda rng: rng.choice(["a", "b", "A c!", "b a b"], shape)


def indices(rng):
    return rng.integers(0, 5, (4, 3))


def random_case(make, **options):
    return Case(make, IMAGES, is_random=True, **options)


CASES = [
    Case(lambda L: L.Rescaling(0.5, -1), [(4, 5)]),
    Case(lambda L: L.Rescaling([1.0, 2.0, 3.0], np.array([0.5, 0, 1])), IMAGES, label="channels"),
    Case(lambda L: L.Normalization(), [(4, 2, 5)]),
    Case(lambda L: L.Normalization(1, [1.0, 2.0], [4.0, 0.5], invert=True), [(4, 2, 5)], label="given"),
    Case(lambda L: L.Resizing(4, 9), IMAGES),
    Case(lambda L: L.CenterCrop(3, 4), IMAGES),
    random_case(lambda L: L.RandomCrop(3, 4), unlike_keras="Keras does not crop outside training"),
    random_case(lambda L: L.RandomFlip()),
    random_case(lambda L: L.RandomRotation(0.2, seed=1)),
    random_case(lambda L: L.RandomZoom(0.2, fill_mode="wrap")),
    random_case(lambda L: L.RandomTranslation(0.2, [0, 0.3], "constant", "nearest", fill_value=2)),
    random_case(lambda L: L.RandomShear(0.2, 0.1, data_format="channels_first")),
    random_case(lambda L: L.RandomContrast(0.5, (-2, 2))),
    random_case(lambda L: L.RandomBrightness(0.2, (-2, 2))),
    Case(lambda L: L.CategoryEncoding(5), [indices]),
    Case(
        lambda L: L.IntegerLookup(num_oov_indices=2, mask_token=0, vocabulary=[4, 1], output_mode="count"),
        [indices],
        unlike_keras=NEEDS_TENSORFLOW,
    ),
    Case(
        lambda L: L.StringLookup(vocabulary=["b", "a"], output_mode="one_hot"),
        [words(4, 2)],
        unlike_keras=NEEDS_TENSORFLOW,
        runs_eagerly="text is no tensor",
    ),
    Case(
        lambda L: L.TextVectorization(output_mode="tf_idf", vocabulary=["b", "a"], idf_weights=[0.5, 2]),
        [words(4, 1)],
        unlike_keras=NEEDS_TENSORFLOW,
        runs_eagerly="text is no tensor",
    ),
]
