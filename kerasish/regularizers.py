"""Penalties on weights or activations, which are added to the loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kerasish.core import arguments, registry, settings
from kerasish.ops.dispatch import as_floats
from kerasish.ops.nn import normalize


class Regularizer(registry.Configurable):
    """The base class. A subclass defines `__call__(x)`, which returns a scalar."""

    def __init__(self) -> None:
        """Take no arguments, so that a stray one is refused."""

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(x)`.")


@registry.register("regularizers", "l1_l2")
class L1L2(Regularizer):
    """l1 * sum(|x|) + l2 * sum(x²)."""

    def __init__(self, l1: float | None = 0.0, l2: float | None = 0.0) -> None:
        self.l1 = arguments.number("l1", 0.0 if l1 is None else l1, 0)
        self.l2 = arguments.number("l2", 0.0 if l2 is None else l2, 0)

    def __call__(self, x: Tensor) -> Tensor:
        x = as_floats(x)
        if variables := settings.followed(self):
            l1, l2 = (variables[name] if name in variables else getattr(self, name) for name in ("l1", "l2"))
            return settings.times(x.abs().sum(), l1) + settings.times(x.square().sum(), l2)
        if not self.l2:
            return x.abs().sum() * self.l1
        squares = x.square().sum() * self.l2
        return squares.add(x.abs().sum(), alpha=self.l1) if self.l1 else squares


@registry.register("regularizers", "l1")
class L1(L1L2):
    """l1 * sum(|x|)."""

    def __init__(self, l1: float | None = 0.01) -> None:
        super().__init__(l1=0.01 if l1 is None else l1)


@registry.register("regularizers", "l2")
class L2(L1L2):
    """l2 * sum(x²).

    >>> float(L2(0.5)([3.0, 4.0]))
    12.5
    """

    def __init__(self, l2: float | None = 0.01) -> None:
        super().__init__(l2=0.01 if l2 is None else l2)


@registry.register("regularizers", "orthogonal_regularizer")
class OrthogonalRegularizer(Regularizer):
    """`factor` times the mean absolute cosine over all pairs of a matrix's rows, or of its columns."""

    def __init__(self, factor: float = 0.01, mode: str = "rows") -> None:
        self.factor = arguments.number("factor", factor, 0)
        self.mode = arguments.one_of("mode", mode, ("rows", "columns"))

    def __call__(self, x: Tensor) -> Tensor:
        x = as_floats(x)
        if x.ndim != 2:
            raise ValueError(f"OrthogonalRegularizer needs a matrix, but got shape {tuple(x.shape)}.")
        directions = normalize(x if self.mode == "rows" else x.T)
        pairs = len(directions) * (len(directions) - 1) // 2
        return (directions @ directions.T).triu(1).abs().sum() * (self.factor / max(pairs, 1))


l1, l2, l1_l2, orthogonal_regularizer = L1, L2, L1L2, OrthogonalRegularizer


def get(identifier: registry.Identifier) -> Any:
    """Return the regularizer for a name, a config, a class or a callable. None stays None."""
    return registry.get_callable("regularizers", identifier, "A regularizer")


def serialize(regularizer: registry.Identifier) -> Any:
    """Return a config that `deserialize` turns back."""
    return registry.serialize(regularizer)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(config)
