import numpy as np

from tests.layers.contract import Case

STEPS, IMAGES, VOLUMES = [(3, 7, 4)], [(3, 6, 5, 4)], [(3, 4, 5, 4, 2)]
FIRST = "channels_first"


def with_mask(layer, x, mask):
    return layer(x, mask=mask)


def holes(rng):
    return np.array([[1, 0, 1, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1, 1], [1] * 7], bool)


CASES = [
    Case(lambda L: L.Conv1D(6, 3, padding="causal", dilation_rate=2, groups=2), STEPS),
    Case(lambda L: L.Conv2D(3, 3, activation="relu", kernel_regularizer="l2"), IMAGES),
    Case(lambda L: L.Conv2D(3, (2, 3), 2, "same", FIRST, use_bias=False), IMAGES, label=FIRST),
    Case(lambda L: L.Conv3D(3, 2, padding="same"), VOLUMES),
    Case(lambda L: L.Conv1DTranspose(3, 2, 3, output_padding=1), STEPS),
    Case(lambda L: L.Conv2DTranspose(3, 3, 2, "same", activation="sigmoid"), IMAGES),
    Case(lambda L: L.Conv3DTranspose(2, 2, (1, 2, 1)), VOLUMES),
    Case(lambda L: L.DepthwiseConv1D(3, 2), STEPS),
    Case(lambda L: L.DepthwiseConv2D(3, padding="same", depth_multiplier=2), IMAGES),
    Case(lambda L: L.SeparableConv1D(3, 2, depth_multiplier=2), STEPS),
    Case(lambda L: L.SeparableConv2D(3, 3, 2, "same", activation="tanh"), IMAGES),
    Case(lambda L: L.MaxPooling1D(2, padding="same"), STEPS),
    Case(lambda L: L.MaxPooling2D(), IMAGES),
    Case(lambda L: L.MaxPooling3D(2, 1), VOLUMES),
    Case(lambda L: L.AveragePooling1D(3, 2), STEPS),
    Case(lambda L: L.AveragePooling2D(2, padding="same"), IMAGES),
    Case(lambda L: L.AveragePooling3D(2, data_format=FIRST), VOLUMES),
    Case(lambda L: L.GlobalMaxPooling1D(), STEPS),
    Case(
        lambda L: L.GlobalMaxPooling1D(),
        [*STEPS, holes],
        with_mask,
        label="masked",
        unlike_keras="Keras lets padding win.",
    ),
    Case(lambda L: L.GlobalMaxPooling2D(keepdims=True), IMAGES),
    Case(lambda L: L.GlobalMaxPooling3D(FIRST), VOLUMES),
    Case(lambda L: L.GlobalAveragePooling1D(), [*STEPS, holes], with_mask, label="masked"),
    Case(lambda L: L.GlobalAveragePooling2D(), IMAGES),
    Case(lambda L: L.GlobalAveragePooling3D(FIRST, keepdims=True), VOLUMES),
    Case(lambda L: L.UpSampling1D(3), STEPS),
    Case(lambda L: L.UpSampling2D((2, 3)), IMAGES),
    Case(lambda L: L.UpSampling2D(interpolation="bilinear"), IMAGES, label="bilinear"),
    Case(lambda L: L.UpSampling3D(), VOLUMES),
    Case(lambda L: L.ZeroPadding1D((1, 2)), STEPS),
    Case(lambda L: L.ZeroPadding2D(((0, 1), (2, 1))), IMAGES),
    Case(lambda L: L.ZeroPadding3D(), VOLUMES),
    Case(lambda L: L.Cropping1D(), STEPS),
    Case(lambda L: L.Cropping2D(((0, 1), (2, 1))), IMAGES),
    Case(lambda L: L.Cropping3D(), VOLUMES),
    Case(lambda L: L.Reshape((-1, 2, 2)), STEPS),
    Case(lambda L: L.Permute((3, 1, 2)), IMAGES),
    Case(lambda L: L.RepeatVector(3), [(3, 4)]),
]
