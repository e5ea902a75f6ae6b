"""Models: stacks and graphs of layers that can be trained."""

from kerasish.models.cloning import clone_model
from kerasish.models.model import Functional, Model
from kerasish.models.sequential import Sequential
