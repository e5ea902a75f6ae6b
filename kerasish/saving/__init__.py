"""Keras's `.keras` and `.weights.h5` files, and the configs inside them."""

from kerasish.core.registry import (
    custom_object_scope,
    get_custom_objects,
    get_registered_name,
    register_keras_serializable,
)
from kerasish.saving.api import load_model, load_weights, save_model, save_weights
from kerasish.saving.limits import DamagedFileError
from kerasish.saving.objects import deserialize_keras_object, serialize_keras_object
