"""The functions of `tensorflow.keras.backend`, which programs import as `K`. New code should use `ops`."""

from kerasish.backend.functions import *
from kerasish.config import (
    backend,
    epsilon,
    floatx,
    image_data_format,
    set_epsilon,
    set_floatx,
    set_image_data_format,
)
from kerasish.core.session import clear_session
from kerasish.core.tensors import dtype_name as standardize_dtype
from kerasish.layers.base.symbolic import is_symbolic as is_keras_tensor
from kerasish.ops import (
    abs,
    all,
    any,
    arange,
    cast,
    cos,
    dot,
    dtype,
    elu,
    equal,
    exp,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    max,
    maximum,
    mean,
    min,
    minimum,
    ndim,
    not_equal,
    one_hot,
    ones_like,
    prod,
    round,
    shape,
    sigmoid,
    sign,
    sin,
    softmax,
    softplus,
    softsign,
    square,
    squeeze,
    stack,
    std,
    stop_gradient,
    sum,
    tanh,
    transpose,
    var,
    zeros_like,
)
from kerasish.ops import ravel as flatten
from kerasish.ops import shape as int_shape
