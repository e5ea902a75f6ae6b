"""A Keras-style API on PyTorch."""

from kerasish import (
    activations,
    applications,
    backend,
    callbacks,
    classic,
    config,
    constraints,
    datasets,
    gradients,
    initializers,
    layers,
    losses,
    metrics,
    mixed_precision,
    models,
    ops,
    optimizers,
    preprocessing,
    processes,
    random,
    regularizers,
    saving,
    utils,
    wrappers,
)
from kerasish.core.variable import Variable
from kerasish.layers import Input, Layer
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.losses import Loss
from kerasish.metrics import Metric
from kerasish.mixed_precision import DTypePolicy
from kerasish.models import Model, Sequential
from kerasish.optimizers import Optimizer

__version__ = "0.1.0"
