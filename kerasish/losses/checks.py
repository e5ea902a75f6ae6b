"""Checks that read the values of targets and outputs. They run outside the recorded step."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasish.core import tags, torch_private
from kerasish.core.tensors import as_float64
from kerasish.losses.weighting import blanked

_REARRANGING = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Clone", "ToCopy")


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
    exact = as_float64(values)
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
    return {"Softmax": "softmax", "Sigmoid": "sigmoid"}.get(_last_step(y_pred)[0])


def _last_step(y_pred: Tensor, skipped: tuple[str, ...] = ()) -> tuple[str, list[Any]]:
    """The name and the operands of the last operation that autograd has seen change the values."""
    node: Any = y_pred.grad_fn
    while node is not None:
        name, operands = node.name().partition("Backward")[0], [part for part, _ in node.next_functions]
        if name not in _REARRANGING + skipped:
            return name, operands
        node = operands[0]
    return "", []


def are_unbounded(y_pred: Tensor) -> bool:
    """Whether the outputs end in a trained bias, which nothing keeps from taking them out of [0, 1]."""
    name, operands = _last_step(y_pred, ("Relu", "Tanh"))
    weights = [operand.variable for operand in operands if hasattr(operand, "variable")]
    return name in ("Add", "Addmm", "Convolution") and any(
        isinstance(weight, torch.nn.Parameter) and weight.ndim == 1 for weight in weights
    )


class BroadcastError(ValueError):
    """A user's loss pairs each target with the outputs of other rows."""


class RefusingBroadcast(TorchFunctionMode):
    """Watches for arithmetic between whole targets and whole outputs whose rows do not line up."""

    def __init__(self, targets: list[Any], outputs: list[Any]) -> None:
        super().__init__()
        self.targets, self.outputs = ({id(tensor): tensor for tensor in part} for part in (targets, outputs))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("sub", "subtract", "mul", "multiply", "mse_loss", "l1_loss"):
            for target, output in (args[:2], args[1::-1]) if len(args) > 1 else ():
                if id(target) in self.targets and id(output) in self.outputs and target.ndim != output.ndim:
                    raise BroadcastError(
                        f"The loss combines targets of shape {tuple(target.shape)} with outputs of shape "
                        f"{tuple(output.shape)}, which broadcasts each target against other rows' outputs. "
                        "Give both the same number of axes, in the data, the model or the loss."
                    )
        result = function(*args, **(kwargs or {}))
        for whole in (self.targets, self.outputs) if function.__name__ in ("clone", "view_as") else ():
            if id(args[0]) in whole:
                whole[id(result)] = result
        return result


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


def check_raw_scores(y_pred: Tensor, owner: str, hint: str, axis: int | None = None) -> None:
    """Refuse probabilities where logits are due. With an `axis`, they are also recognised by their sums."""
    activation = final_activation(y_pred)
    if activation is None and axis is not None and are_distributions(y_pred, axis):
        activation = "softmax"
    if activation is not None:
        raise ValueError(
            f"'{owner}' expects logits, but the output has been through a {activation} already. "
            f"Remove that activation, or {hint}."
        )
