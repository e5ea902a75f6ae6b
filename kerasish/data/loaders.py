"""Data that shuffles itself, put back in order, so that predictions line up with its labels."""

import copy
from typing import Any

from torch.utils import data

from kerasish.data.py_dataset import PyDataset


def in_own_order(x: Any) -> Any:
    """Return a DataLoader or a flow that reads its data set from first to last. Anything else comes back as it is."""
    if isinstance(x, PyDataset):
        return x.in_order() if x.shuffles_rows else x
    if not isinstance(x, data.DataLoader):
        return x
    holder: Any = x.batch_sampler if isinstance(x.batch_sampler, data.BatchSampler) else x
    if x.batch_sampler is None and isinstance(x.sampler, data.BatchSampler):
        holder = x.sampler  # The data set takes whole batches.
    if (rows := _rows_in_order(holder.sampler)) is None:
        return x
    twin = copy.copy(x)
    # A loader refuses assignments to its samplers. Its persistent workers serve the old one.
    vars(twin).update(_iterator=None, persistent_workers=False)
    if holder is x:
        vars(twin)["sampler"] = rows
    else:
        batches = data.BatchSampler(rows, holder.batch_size, drop_last=False)
        vars(twin)["sampler" if holder is x.sampler else "batch_sampler"] = batches
    return twin


def _rows_in_order(sampler: Any) -> Any:
    """Return the rows that one of torch's random samplers draws from, or None for any other sampler."""
    if isinstance(sampler, data.SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, data.WeightedRandomSampler):
        return range(len(sampler.weights))
    if isinstance(sampler, data.RandomSampler):
        return range(len(sampler.data_source))
    return None
