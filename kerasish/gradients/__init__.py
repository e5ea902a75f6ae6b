"""Gradients: checked, derived by hand, watched as they flow, and handed over in one call."""

from kerasish.gradients.attribution import integrated_gradients, saliency
from kerasish.gradients.backpropagation import backpropagate
from kerasish.gradients.checking import GradientReport, check_gradients
from kerasish.gradients.flow import GradientFlow, GradientFlowHistory, gradient_flow
from kerasish.gradients.functions import SigmoidFunction, TanhFunction
from kerasish.gradients.queries import hessian, input_gradients, per_sample_gradients, weight_gradients
