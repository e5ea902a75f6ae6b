"""Helpers for data, files and models."""

from kerasish.utils.download import get_file
from kerasish.utils.numerical import normalize, to_categorical
