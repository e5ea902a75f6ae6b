"""A callback made of plain functions."""

from collections.abc import Callable
from typing import TypeAlias

from kerasish.callbacks.base import Callback
from kerasish.core.names import suggestion

Hook: TypeAlias = Callable[..., object] | None


class LambdaCallback(Callback):
    """Use functions as hooks. Any hook of `Callback` can be given by its name.

    Those of epochs take `(epoch, logs)`, those of batches `(batch, logs)`, and the others `(logs)`.
    """

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **hooks: Hook,
    ) -> None:
        hooks |= {name: function for name, function in locals().copy().items() if name.startswith("on_")}
        known = [name for name in vars(Callback) if name.startswith("on_")]
        for name, function in hooks.items():
            if name not in known:
                raise TypeError(f"LambdaCallback has no hook {name!r}. {suggestion(name, known)}")
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise TypeError(f"`{name}` must be a function, but got {function!r}.")

    def added_logs(self) -> None:
        return None
