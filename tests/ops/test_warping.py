import numpy as np
import pytest
import scipy.ndimage
import torch

from kerasish import Input
from kerasish.ops.image import affine_transform

SCIPY_MODES = {"constant": "grid-constant", "wrap": "grid-wrap"}


@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "wrap", "reflect", "mirror"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("shape", [(5, 8), (1, 4)])
def test_matches_scipy(fill_mode, interpolation, shape):
    images = np.random.normal(size=(3, *shape, 1))
    transforms = np.random.normal(size=(3, 8)) * [1, 1, 6, 1, 1, 6, 0.01, 0.01]
    result = affine_transform(torch.tensor(images), transforms, interpolation, fill_mode, 3)
    y, x = np.indices(shape)
    for image, (a0, a1, a2, b0, b1, b2, c0, c1), ours in zip(images, transforms, result, strict=True):
        places = np.array([b0 * x + b1 * y + b2, a0 * x + a1 * y + a2]) / (c0 * x + c1 * y + 1)
        options = {"order": int(interpolation == "bilinear"), "mode": SCIPY_MODES.get(fill_mode, fill_mode)}
        expected = scipy.ndimage.map_coordinates(image[..., 0], places, cval=3, **options)
        np.testing.assert_allclose(ours[..., 0], expected, atol=1e-9)


def test_types_symbols_and_wrong_transforms():
    image, shift = np.array([[[0], [101]]], "uint8"), [1, 0, 0.25, 0, 1, 0, 0, 0]
    result = affine_transform(image, shift)
    assert result.dtype is torch.uint8 and result.flatten().tolist() == [25, 76]
    assert affine_transform(Input((None, 4, 3)), shift).shape == (None, None, 4, 3)
    for wrong in (shift[:7], [shift, shift]):
        with pytest.raises(ValueError, match="8 numbers"):
            affine_transform(image, wrong)
