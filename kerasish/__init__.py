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
    models,
    ops,
    optimizers,
    preprocessing,
    random,
    regularizers,
    saving,
    utils,
)
from kerasish.layers import Input, Layer
from kerasish.layers.symbolic import KerasTensor
from kerasish.losses import Loss
from kerasish.metrics import Metric
from kerasish.models import Model, Sequential
from kerasish.optimizers import Optimizer
from kerasish.variable import Variable

__version__ = "0.1.0"
