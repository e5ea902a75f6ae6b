"""Whatever `Model.fit` accepts, as the whole tensors that a classic rule works on."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerasish.core import tree
from kerasish.core.tensors import to_numpy
from kerasish.data import BatchSource, Block, open_source
from kerasish.data.convert import is_array, is_instance_of, stack_rows
from kerasish.data.frames import Columns
from kerasish.data.labels import require_every_class_trained
from kerasish.data.samples import open_table

Pair = tuple[Tensor, Tensor | None]


class Data(NamedTuple):
    """All rows, and the column names of the frames that they came from. `y` may be an array of labels."""

    x: Tensor
    y: Any
    columns: Columns | None


def read_all(x: Any, y: Any, dtype: torch.dtype, columns: Columns | None, what: str, labelled: bool) -> Data:
    """Read and check the data. A stream is read to its end. With `labelled`, y may hold any labels."""
    # To a model, `[array]` is the list of its inputs. Here it is one row, as `[array, array]` is two.
    x, y = (stack_rows(part, name) if _lists_one_row(part) else part for part, name in ((x, "x"), (y, "y")))
    labels = None
    if labelled and y is not None:
        labels, y = _set_labels_aside(y)
    source = open_source(x, y, float_dtype=dtype, input_count=1, output_count=1, columns=columns)
    inputs: list[Tensor] = []
    targets: list[Tensor] = []
    rows = 0
    with contextlib.closing(source):
        if source.at_hand:
            source.batch_size = source.rows
        source.peek()  # Refuses an empty stream.
        source.start_pass(0)
        while (block := source.read()) is not None:
            _require_usable(source, block, rows, what)
            # A stream may reuse its memory for the next batch.
            for pieces, part in ((inputs, "x"), (targets, "y")):
                if (leaf := _only_leaf(getattr(block, part), part)) is not None:
                    pieces.append(leaf if source.at_hand else leaf.clone())
            rows += block.rows
    all_x, all_y = _joined(inputs, "x").to(dtype), _joined(targets, "y") if targets else None
    if all_y is not None and len(all_y) != len(all_x):
        raise ValueError(f"Some batches of the {what} have targets and others do not.")
    if labelled and all_y is not None:
        return Data(all_x, _one_a_row(to_numpy(all_y) if labels is None else labels), source.columns)
    return Data(all_x, None if all_y is None else all_y.to(dtype), source.columns)


def _lists_one_row(data: object) -> bool:
    return isinstance(data, (list, tuple)) and len(data) == 1 and is_array(data[0])


def _set_labels_aside(y: Any) -> tuple[np.ndarray, Any]:
    """Return the labels as they are, and numbers to be checked in their place, under the same index."""
    if is_instance_of(y, "pandas", "DataFrame") and y.shape[1] == 1:
        y = y.iloc[:, 0]
    table = open_table(y, "y")
    labels = to_numpy(table.select(slice(0, table.shape[0])))
    if not table.is_text:
        return labels, y
    blanks = np.zeros(len(labels))
    return labels.astype(str), type(y)(blanks, y.index) if is_instance_of(y, "pandas", "Series") else blanks


def _one_a_row(labels: np.ndarray) -> np.ndarray:
    if labels.size != len(labels):
        raise ValueError(
            f"y must hold one label for each row, but has shape {labels.shape}. "
            "If it is one-hot, pass `y.argmax(axis=1)`."
        )
    return labels.reshape(-1)


def _require_usable(source: BatchSource, block: Block, first_row: int, what: str) -> None:
    if block.sample_weight is not None:
        raise ValueError(f"A classic network takes no sample weights, but the {what} has them.")
    for part in ("x", "y"):
        if (fault := source.find_non_finite(block, part, first_row)) is not None:
            raise ValueError(
                f"The {what} has {fault}. Drop or fill in such values, for example with `np.nan_to_num`."
            )


def _only_leaf(part: Any, name: str) -> Tensor | None:
    if part is None:
        return None
    leaves = tree.flatten(part)
    if len(leaves) != 1:
        raise ValueError(
            f"{name} must be one array, but holds {len(leaves)}. Join them with `np.column_stack`."
        )
    if not isinstance(leaves[0], Tensor):
        raise TypeError(f"{name} must hold numbers, but holds text. Encode it as numbers first.")
    return leaves[0].detach()


def _joined(pieces: list[Tensor], name: str) -> Tensor:
    if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
        raise ValueError(
            f"The batches of {name} have rows of different shapes, {sorted(shapes)[:4]}. Pad them to one "
            "shape, or pass them one at a time."
        )
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def split(x: Tensor, y: Tensor | None, fraction: float, labelled: bool) -> tuple[Pair, Pair]:
    """Return the pair (x, y) for training, and that of the last `fraction` of the rows, as a model would."""
    with contextlib.closing(open_source(torch.empty(len(x)), None)) as source:
        cut = source.split(fraction)[0].rows or 0
    if labelled and y is not None:
        require_every_class_trained([y], "y", cut)
    return (x[:cut], None if y is None else y[:cut]), (x[cut:], None if y is None else y[cut:])


def classes_in(labels: np.ndarray) -> list[Any]:
    """Return the distinct labels in order, unless they look like quantities."""
    found = np.unique(labels)
    if found.dtype.kind == "f" and len(found) > max(10, len(labels) / 2) and (found != found.round()).any():
        raise ValueError(
            f"y must hold class labels, but its {len(labels)} rows have {len(found)} different values, with "
            "fractions. To fit quantities use an Adaline or an RBFNetwork. If they are labels, pass `classes=`."
        )
    return found.tolist()


def class_numbers(labels: np.ndarray, classes: list[Any]) -> Tensor:
    """Return the place of each label among `classes`."""
    found, inverse = np.unique(labels, return_inverse=True)
    places = {label: place for place, label in enumerate(classes)}
    if unknown := [label for label in found.tolist() if label not in places]:
        raise ValueError(
            f"y has the label {unknown[0]!r}, but the network's classes are {classes!r:.200}. They are fixed "
            "by the first data it sees: name them all with `classes=` if later data brings more."
        )
    return torch.tensor([places[label] for label in found.tolist()], device="cpu")[torch.from_numpy(inverse)]


def numbers(name: str, value: Any) -> Any:
    """Return a setting that is a number or an array as plain floats, which fit in a config. None stays."""
    if value is None:
        return None
    array = to_numpy(value)
    if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must hold finite numbers, but got {value!r:.80}.")
    return array.astype(float).tolist()
