"""Helpers for data, files and models."""

from kerasish.core.registry import (
    custom_object_scope,
    get_custom_objects,
    get_registered_name,
    register_keras_serializable,
)
from kerasish.core.registry import custom_object_scope as CustomObjectScope
from kerasish.core.session import clear_session
from kerasish.data import (
    PyDataset,
    image_dataset_from_directory,
    pack_x_y_sample_weight,
    pad_sequences,
    text_dataset_from_directory,
    timeseries_dataset_from_array,
    unpack_x_y_sample_weight,
)
from kerasish.data import PyDataset as Sequence
from kerasish.data.pictures import array_to_img, img_to_array, load_img, save_img
from kerasish.random import set_random_seed
from kerasish.saving import deserialize_keras_object, serialize_keras_object
from kerasish.utils.download import get_file
from kerasish.utils.numerical import normalize, to_categorical
from kerasish.utils.plotting import plot_model
from kerasish.utils.progbar import Progbar
