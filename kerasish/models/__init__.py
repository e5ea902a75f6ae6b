"""Models: stacks and graphs of layers that can be trained."""

from kerasish.models.cloning import clone_model
from kerasish.models.model import Functional, Model
from kerasish.models.sequential import Sequential
from kerasish.saving import load_model, save_model
from kerasish.saving.objects import model_from_json
