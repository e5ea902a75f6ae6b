"""Numbers that were given as a Variable, and follow it."""

from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

_MOST_IN_A_LIST = 64  # Longer lists are data, such as a vocabulary.


class Reading(float):
    """The value that a variable had when it was read."""

    variable: Tensor

    @classmethod
    def of(cls, variable: Tensor) -> Self:
        reading = cls(variable.item())  # That also keeps a recording from taking the value for a constant.
        reading.variable = variable
        return reading


class FollowsVariables:
    """An attribute that is assigned a `Reading`, or a list of numbers with one, is read afresh at each use."""

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            numbers = value[:_MOST_IN_A_LIST] if type(value) in (list, tuple) else (value,)
            if Reading in map(type, numbers):
                vars(self).pop(name, None)
                vars(self)["_followed"] = followed(self) | {name: value}
                return
            if name in followed(self):
                vars(self)["_followed"] = {key: old for key, old in followed(self).items() if key != name}
            super().__setattr__(name, value)

        def __getattr__(self, name: str) -> Any:
            if name in (settings := vars(self).get("_followed", ())):
                return _afresh(settings[name])
            # The second asks again, for Python's own error or that of a property.
            return super().__getattr__(name) if isinstance(self, nn.Module) else self.__getattribute__(name)


def followed(owner: object) -> dict[str, Any]:
    """Return the attributes of an object that follow variables, as they were assigned."""
    return vars(owner).get("_followed", {})


def _afresh(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_afresh, value))
    return Reading.of(value.variable) if isinstance(value, Reading) else value


def times(value: Tensor, factor: float | Tensor) -> Tensor:
    """Multiply by a number. A variable beside `value` enters as a tensor: a recording follows it, autograd too."""
    factor = factor.variable if isinstance(factor, Reading) else factor
    if not isinstance(factor, Tensor):
        return value if factor == 1 else value * factor
    return value * (factor.reshape(()).to(value.dtype) if factor.device == value.device else factor.item())
