"""Global settings reach the layers that are made afterwards."""

import numpy as np

from kerasish import config, layers


def test_floatx(request):
    request.addfinalizer(lambda: config.set_floatx("float32"))
    config.set_floatx("float64")
    layer = layers.Dense(1, kernel_initializer="ones")
    assert layer(np.array([[1, 1e-12]])).item() == 1 + 1e-12


def test_image_data_format(request):
    request.addfinalizer(lambda: config.set_image_data_format("channels_last"))
    config.set_image_data_format("channels_first")
    assert layers.Conv2D(5, 2)(np.ones((1, 3, 4, 4))).shape == (1, 5, 3, 3)
