"""The NumPy helpers of `tensorflow.keras.preprocessing`, for text, images and sequences."""

from kerasish.data import (
    image_dataset_from_directory,
    text_dataset_from_directory,
    timeseries_dataset_from_array,
)
from kerasish.preprocessing import image, sequence, text
