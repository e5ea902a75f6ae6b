"""Optimizers with Keras's arguments and numbers, on torch's fused and foreach kernels."""

from collections.abc import Mapping
from typing import Any

import torch

from kerasish.core import registry
from kerasish.core.registry import serialize
from kerasish.optimizers import schedules
from kerasish.optimizers.adagrad import Adadelta, Adagrad
from kerasish.optimizers.adam import Adam, Adamax, AdamW, Nadam
from kerasish.optimizers.loss_scale import LossScaleOptimizer
from kerasish.optimizers.minimize import minimize
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.rmsprop import RMSprop
from kerasish.optimizers.second_order import LevenbergMarquardt, Newton
from kerasish.optimizers.sgd import SGD
from kerasish.optimizers.torch_optimizer import TorchOptimizer


def get(identifier: Any) -> Optimizer:
    """Return the optimizer for a name, a record, a class, an instance or a `torch.optim.Optimizer`."""
    if isinstance(identifier, type) and issubclass(identifier, torch.optim.Optimizer):
        raise TypeError(
            "A torch optimizer is made from the weights, so its class is not enough. Build the model, and pass "
            f"`{identifier.__name__}(model.parameters())`."
        )
    found = registry.get("optimizers", identifier)
    if isinstance(found, Optimizer):
        return found
    if isinstance(found, torch.optim.Optimizer):
        return TorchOptimizer(found)
    raise ValueError(
        "Expected an optimizer: a name such as 'adam', a `kerasish.optimizers.Optimizer` or a "
        f"`torch.optim.Optimizer`, but got {identifier!r}."
    )


def deserialize(config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Optimizer:
    """Rebuild the optimizer that `serialize` described."""
    return registry.deserialize(config, custom_objects, "optimizers")
