"""Helpers for data, files and models."""

from kerasish.data import (
    PyDataset,
    image_dataset_from_directory,
    pack_x_y_sample_weight,
    pad_sequences,
    text_dataset_from_directory,
    timeseries_dataset_from_array,
    unpack_x_y_sample_weight,
)
from kerasish.naming import reset_names as clear_session
from kerasish.random import set_random_seed
from kerasish.registry import (
    custom_object_scope,
    get_custom_objects,
    get_registered_name,
    register_keras_serializable,
)
from kerasish.utils.download import get_file
from kerasish.utils.numerical import normalize, to_categorical
