"""Keras's tensor functions. They take tensors, arrays, Python numbers and symbolic tensors."""

from kerasish.ops.nonlinear import *
