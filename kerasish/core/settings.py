"""Numbers that were given as a Variable, and follow it."""

from typing import Any, NamedTuple, Self

from torch import Tensor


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

    def __setattr__(self, name: str, value: Any) -> None:
        # Checked numbers are floats, so a vocabulary need not be searched.
        numbers = (
            value if type(value) in (list, tuple) and value and isinstance(value[0], float) else (value,)
        )
        if Reading in map(type, numbers) and not isinstance(getattr(type(self), name, None), property):
            vars(self).pop(name, None)
            vars(self)["kerasish_followed"] = _Followed(type(self), followed(self) | {name: value})
            return
        if name in followed(self):
            others = {key: old for key, old in followed(self).items() if key != name}
            vars(self)["kerasish_followed"] = _Followed(type(self), others)
        super().__setattr__(name, value)


class _Followed(dict[str, Any]):
    """One object's followed attributes. Its class learns to read them, also in a process that unpickles it."""

    def __init__(self, kind: type, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.kind = kind
        for name in settings:
            if not isinstance(vars(kind).get(name), _Reader):
                setattr(kind, name, _Reader(name, [getattr(kind, name)] if hasattr(kind, name) else []))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Followed, (self.kind, dict(self))


class _Reader(NamedTuple):
    """Stands in for one missing attribute. A `__getattr__` would slow down every other, in each optimizer step."""

    name: str
    default: list[Any]

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is not None and self.name in followed(owner):
            return _afresh(followed(owner)[self.name])
        if not self.default:
            raise AttributeError(self.name)
        return self.default[0]


def followed(owner: object) -> dict[str, Any]:
    """Return the attributes of an object that follow variables, as they were assigned."""
    return vars(owner).get("kerasish_followed", {})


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
