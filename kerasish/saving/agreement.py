"""Refuse weights that were trained in layers with other settings, or other connections, than the model's."""

from kerasish.saving.containers import Contents
from kerasish.saving.layout import Layout
from kerasish.saving.weights import Assignment


def require(layout: Layout, contents: Contents, assignment: Assignment) -> None:
    """Compare each layer that takes weights with the one that the file describes."""
