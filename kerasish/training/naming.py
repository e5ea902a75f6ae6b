"""Match what users give for a model's several inputs or outputs, by name or by position."""

from typing import Any

from kerasish.naming import suggestion
from kerasish.tree import Tree


def in_order_of(
    names: list[str], given: Tree, what: str, is_keyed: bool, optional: bool = False
) -> list[Any]:
    """Return one member of `given` for each name. With `optional`, a dict's missing names give None.

    `is_keyed` says that the model declared a dict, whose order Keras takes to be alphabetical.
    """
    if isinstance(given, dict):
        for key in given:
            if key not in names:
                raise ValueError(f"Unknown name {key!r} among the {what}. {suggestion(key, names)}")
        missing = [name for name in names if name not in given]
        if missing and not optional:
            raise ValueError(f"Missing {missing} among the {what}: got only {list(given)}.")
        return [given.get(name) for name in names]
    members = list(given) if isinstance(given, (list, tuple)) else [given]
    if len(members) != len(names):
        raise ValueError(f"Expected {len(names)} {what}, for {names}, but got {len(members)}.")
    if is_keyed and names != sorted(names):
        raise ValueError(
            f"The {what} have the keys {names}, so the order of a list is ambiguous. Pass a dict."
        )
    return members
