"""Layers: torch modules with Keras's names, arguments and numbers."""

from kerasish.layers.activation import Activation
from kerasish.layers.dense import Dense
from kerasish.layers.dropout import Dropout
from kerasish.layers.input import Input, InputLayer
from kerasish.layers.layer import Layer
from kerasish.layers.reshaping import Flatten
from kerasish.registry import deserialize, serialize
