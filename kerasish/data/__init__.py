"""Every kind of input becomes one `BatchSource`, through `open_source`."""

from kerasish.data.block import Block, pack_x_y_sample_weight, unpack_x_y_sample_weight
from kerasish.data.directories import image_dataset_from_directory, text_dataset_from_directory
from kerasish.data.opening import open_source
from kerasish.data.py_dataset import PyDataset
from kerasish.data.sequences import pad_sequences, timeseries_dataset_from_array
from kerasish.data.source import BatchSource
