"""From whatever names a loss to the loss itself."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kerasish.core import registry
from kerasish.losses.builtin import CLASS_OF_FUNCTION
from kerasish.losses.loss import Loss
from kerasish.losses.wrappers import LossFunctionWrapper, TorchLoss, takes_outputs_first


def get(identifier: registry.Identifier) -> Callable[..., Tensor] | None:
    """Return the loss function or object for a name, a config, a class or a callable."""
    found = registry.get("losses", identifier)
    if found is not None and not callable(found):
        raise ValueError(
            f"A loss must be a name, a `Loss` or a function of (y_true, y_pred), but got {identifier!r}."
        )
    return found


def as_loss(identifier: registry.Identifier) -> Loss:
    """Return a `Loss` object for anything that `get` takes."""
    found = get(identifier)
    if found is None:
        raise ValueError("Expected a loss, such as 'mse', but got None.")
    if isinstance(found, Loss):
        return found
    if inspect.isfunction(found) and found in CLASS_OF_FUNCTION:
        return CLASS_OF_FUNCTION[found]()
    return TorchLoss(found) if takes_outputs_first(found) else LossFunctionWrapper(found)


def serialize(loss: registry.Identifier) -> Any:
    """Describe a loss with plain data."""
    return registry.serialize(loss)


def deserialize(name: Any, custom_objects: Mapping[str, Any] | None = None) -> Callable[..., Tensor] | None:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(name)
