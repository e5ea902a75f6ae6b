"""Gradients: checked, derived by hand, watched as they flow, and handed over in one call."""

from kerasish.gradients.backpropagation import backpropagate
from kerasish.gradients.checking import GradientReport, check_gradients
from kerasish.gradients.functions import SigmoidFunction, TanhFunction
