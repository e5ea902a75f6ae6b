"""Checks that read the values of targets and outputs. They run outside the recorded step."""

import torch
from torch import Tensor

from kerasish import tags, torch_private
from kerasish.losses.weighting import blanked


def can_read(*tensors: Tensor) -> bool:
    """Whether Python may look at these tensors' values here."""
    if torch.compiler.is_compiling() or torch_private.operations_are_intercepted():
        return False
    return not any(tensor.is_meta for tensor in tensors)


def first_outside(
    values: Tensor, low: float, high: float, first_row: int = 0, whole: bool = False
) -> str | None:
    """Describe the first value that is NaN, outside [low, high] or, if `whole`, fractional."""
    if values.numel() == 0:
        return None
    values = torch.atleast_1d(values.detach())
    whole = whole and values.is_floating_point()
    smallest, largest = (float(bound) for bound in torch.aminmax(values))
    if low <= smallest and largest <= high and not (whole and values.frac().any()):
        return None
    exact = values.double()
    fine = (exact >= low) & (exact <= high)
    place = tuple((~(fine & (exact.frac() == 0) if whole else fine)).nonzero()[0].tolist())
    return f"row {first_row + place[0]} holds {float(exact[place]):.7g}"


def check_labels(labels: Tensor, classes: int, owner: str, first_row: int = 0) -> None:
    """Require whole numbers from 0 to `classes` - 1."""
    if found := first_outside(labels, 0, classes - 1, first_row, whole=True):
        raise ValueError(
            f"'{owner}' needs labels that are whole numbers from 0 to {classes - 1}, for {classes} classes, "
            f"but {found}. Number the classes from 0 and give the last layer one unit for each, name a label "
            "to leave out in `ignore_class`, or use a regression loss such as 'mse' for quantities."
        )


def first_improbable(y_pred: Tensor) -> str | None:
    """Describe the first output, padding aside, that is below 0 or above 1 by more than rounding."""
    slack = 8 * torch.finfo(y_pred.dtype if y_pred.itemsize < 4 else torch.float32).eps
    # A NaN is a sign of diverged training, which is reported as such, and not of a missing activation.
    values = blanked(y_pred.detach(), tags.get_mask(y_pred)).nan_to_num(0.0)
    return first_outside(values, -slack, 1 + max(slack, 1e-4))


def final_activation(y_pred: Tensor) -> str | None:
    """Return "softmax" or "sigmoid" if the outputs are known to come straight from one, ours or torch's."""
    if (logits := tags.get_logits(y_pred)) is not None:
        return logits.activation
    made_by = y_pred.grad_fn.name() if y_pred.grad_fn else ""
    return {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}.get(made_by)


def are_distributions(y_pred: Tensor, axis: int) -> bool:
    """Whether several different rows are all positive and add up to 1, which raw scores do not by chance."""
    rows = y_pred.detach().movedim(axis, -1).flatten(end_dim=-2) if y_pred.ndim > 1 else y_pred[:0]
    if len(rows) < 4 or (rows == rows[0]).all():
        return False
    return bool((rows > 0).all() and ((rows.sum(-1) - 1).abs() < 1e-5).all())


def check_softmax_width(y_pred: Tensor) -> None:
    """Refuse a softmax over one unit."""
    if y_pred.shape[-1:] == (1,) and final_activation(y_pred) == "softmax" and (y_pred == 1).all():
        raise ValueError(
            "The output is a softmax over one unit, which is always 1 and cannot learn. For two classes use "
            "'sigmoid' with 'binary_crossentropy'; for more, give the layer one unit for each class."
        )


def check_raw_scores(y_pred: Tensor, owner: str, mend: str, axis: int | None = None) -> None:
    """Refuse probabilities where logits are due. With an `axis`, they are also recognised by their sums."""
    activation = final_activation(y_pred)
    if activation is None and axis is not None and are_distributions(y_pred, axis):
        activation = "softmax"
    if activation is not None:
        raise ValueError(
            f"'{owner}' expects logits, but the output has been through a {activation} already. "
            f"Remove that activation, or {mend}."
        )
