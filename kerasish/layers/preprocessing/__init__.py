"""Layers that turn raw numbers, images and text into a network's inputs."""

from kerasish.layers.preprocessing.augmentation import (
    RandomBrightness,
    RandomContrast,
    RandomFlip,
    RandomRotation,
    RandomShear,
    RandomTranslation,
    RandomZoom,
)
from kerasish.layers.preprocessing.categories import CategoryEncoding, IntegerLookup, StringLookup
from kerasish.layers.preprocessing.resizing import CenterCrop, RandomCrop, Resizing
from kerasish.layers.preprocessing.scaling import Normalization, Rescaling
from kerasish.layers.preprocessing.text import TextVectorization

__all__ = [
    "CategoryEncoding", "CenterCrop", "IntegerLookup", "Normalization", "RandomBrightness", "RandomContrast",
    "RandomCrop", "RandomFlip", "RandomRotation", "RandomShear", "RandomTranslation", "RandomZoom",
    "Rescaling", "Resizing", "StringLookup", "TextVectorization",
]  # fmt: skip
