"""What the layers share that learn their state from data with `adapt`."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.owned import names_known_to, remember_names
from kerasish.data import PyDataset, open_source
from kerasish.data.convert import is_array
from kerasish.data.frames import in_order_of
from kerasish.layers.base.context import context, is_trial
from kerasish.layers.base.layer import Layer


class Adaptable(Layer):
    """A layer that is useless until it has state. Only the call that builds a model may run it so."""

    may_mix = False

    _lacks: ClassVar[str]

    def kerasish_convert_input(self, value: Any) -> Any:
        """A DataFrame with the columns that `adapt` was given is put in their order."""
        return super().kerasish_convert_input(in_order_of(names_known_to(self).get("adapted_columns"), value))

    def kerasish_has_state(self) -> bool:
        raise NotImplementedError

    def _complaint(self) -> str:
        return f"Layer '{self.name}' ({type(self).__name__}) has no {self._lacks}"

    def check_ready(self) -> None:
        if not self.kerasish_has_state():
            raise ValueError(self._complaint())

    def _require_ready(self) -> None:
        if not is_trial() and not self.kerasish_has_state():
            if not context.builds:  # Such a model's weights may be loaded next.
                raise ValueError(self._complaint())
            warnings.warn(self._complaint(), stacklevel=1)

    def lists_batches(self, shapes: list[tuple[int, ...]]) -> bool:
        """Internal. Whether a list of arrays with these shapes holds batches. Otherwise it holds the rows of one."""
        return len(set(shapes)) > 1 and (len(shapes[0]) > 1 or len(set(shapes[:-1])) == 1)


def inputs_in(
    layer: Adaptable, data: Any, batch_size: int | None, steps: int | None
) -> Iterator[Tensor | np.ndarray]:
    """Yield the inputs of anything that `fit` takes, piece by piece, with floats as float64."""
    steps = None if steps is None else arguments.integer("steps", steps)
    if isinstance(data, PyDataset) and data.num_batches is None and steps is None:
        raise ValueError(f"This {type(data).__name__} has no end, so `adapt` needs `steps`.")
    is_list = isinstance(data, (list, tuple)) and len(data) > 1 and all(map(is_array, data))
    if is_list and layer.lists_batches([tuple(np.shape(item)) for item in data]):
        data = iter(data)
    if isinstance(data, Iterator):  # Such as the lines of a file.
        data = ([item] if isinstance(item, (str, bytes)) else item for item in data)
    known = {"x before": names} if (names := names_known_to(layer).get("adapted_columns")) else None
    source = open_source(data, batch_size=batch_size, float_dtype=torch.float64, input_count=1, columns=known)
    with contextlib.closing(source):
        source.peek()  # Refuses an empty stream.
        remember_names(layer, adapted_columns=(source.columns or {}).get("x"))
        source.start_pass(0)
        if source.at_hand and steps is None:
            blocks = (block for _, block in source.scan())
        else:
            blocks = (block for block in itertools.islice(iter(source.read, None), steps))
        first_row = 0
        for block in blocks:
            if not isinstance(block.x, (Tensor, np.ndarray)):
                raise TypeError(
                    f"`adapt` takes the data of one input, but got a {type(block.x).__name__} of them. "
                    "Pass the one that goes to this layer."
                )
            if (fault := source.find_non_finite(block, "x", first_row)) is not None:
                raise ValueError(f"The data for `adapt` has {fault}. Drop or fill in such values.")
            first_row += block.rows
            yield block.x
