"""Match what users give for a model's several inputs or outputs, by name or by position."""

from typing import Any

from kerasish.core import tree
from kerasish.core.names import suggestion
from kerasish.core.tree import Tree


def in_order_of(
    names: list[str], given: Tree, what: str, is_keyed: bool, optional: bool = False
) -> list[Any]:
    """Return one member of `given` for each name. With `optional`, a dict's missing names give None.

    `is_keyed` says that the model declared a dict, whose order Keras takes to be alphabetical.
    """
    if isinstance(given, dict):
        for key in given:
            if key not in names:
                raise ValueError(f"Unknown name {key!r} among the {what}. {suggestion(key, map(str, names))}")
        missing = [name for name in names if name not in given]
        if missing and not optional:
            raise ValueError(f"Missing {missing} among the {what}: got only {list(given)}.")
        return [given.get(name) for name in names]
    members = tree.as_list(given)
    if len(members) != len(names):
        raise ValueError(
            f"Expected {len(names)} {what}, for {names}, but got {len(members)}. Pass a list with one for each, "
            "or a dict by name: `dict(frame)` makes one of a frame's columns."
        )
    if is_keyed and names != sorted(names):
        raise ValueError(
            f"The {what} have the keys {names}, so the order of a list is ambiguous. Pass a dict."
        )
    return members


class Outputs:
    """The names of a model's outputs, and how to hand out what was given for all of them."""

    def __init__(self, y_pred: Tree, layer_names: list[str] | None) -> None:
        count = len(tree.flatten(y_pred))
        self._places = tree.pack_as(y_pred, range(count))
        self.is_keyed = isinstance(y_pred, dict) and len(y_pred) == count
        self.layer_names = layer_names if layer_names is not None and len(layer_names) == count else None
        numbered = [f"output_{number + 1}" for number in range(count)]
        self.names: list[str] = list(y_pred) if self.is_keyed else self.layer_names or numbered

    def each(self, given: Tree, what: str, optional: bool = False) -> list[Any]:
        """Return the member of a list or dict that belongs to each output."""
        keys = given.keys() if isinstance(given, dict) else None
        by_key = keys is not None and isinstance(self._places, dict) and keys <= self._places.keys()
        is_nested = not isinstance(self._places, int) and len(self._places) != len(self.names)
        if is_nested and (by_key or (isinstance(given, (list, tuple)) and len(given) == len(self._places))):
            return spread(self._places, given, what, optional)
        if keys is not None and not by_key and self.layer_names and keys <= set(self.layer_names):
            return in_order_of(self.layer_names, given, what, self.is_keyed, optional)
        return in_order_of(self.names, given, what, self.is_keyed, optional)

    def branch_around(self, position: int, given: Tree) -> tuple[str | None, Tree]:
        """If a single member of `given` stands for an inner branch with this output, return its key and places."""
        places, key = self._places, None
        while not isinstance(places, int) and isinstance(given, (dict, list, tuple)):
            branches: dict[Any, Tree] = places if isinstance(places, dict) else dict(enumerate(places))
            key = next(key for key, branch in branches.items() if position in tree.flatten(branch))
            members = given if isinstance(given, dict) else dict(zip(branches, given, strict=False))
            if key not in members or len(members) > len(branches):
                return None, None
            places, given = branches[key], members[key]
        if isinstance(places, int) or key is None:
            return None, None
        return key if isinstance(key, str) else self.names[tree.flatten(places)[0]], places

    def flatten(self, y_pred: Tree) -> list[Any]:
        """Return the predictions in the order of `names`, whatever order a dict has this time."""
        leaves = tree.flatten(y_pred)
        if len(leaves) != len(self.names):
            raise ValueError(
                f"The model returned {len(leaves)} outputs, but its losses were matched to {self.names}. Return "
                "the same outputs in every call, or override `compute_loss`."
            )
        return leaves if len(leaves) == 1 else spread(self._places, y_pred, "outputs")

    def each_or_shared(self, given: Tree, what: str) -> list[Any]:
        """The same, but a single value serves every output."""
        is_shared = not isinstance(given, (dict, list, tuple))
        return [given] * len(self.names) if is_shared else self.each(given, what, optional=True)


def spread(places: Tree, given: Tree, what: str, optional: bool = False, shares: bool = True) -> list[Any]:
    """Return a member of `given` for each leaf of `places`. With `shares`, one may serve a whole branch."""
    if not isinstance(places, (dict, list, tuple)) or (shares and not isinstance(given, (dict, list, tuple))):
        return [given] * len(tree.flatten(places))
    branches: dict[Any, Tree] = places if isinstance(places, dict) else dict(enumerate(places))
    members = in_order_of(list(branches), given, what, isinstance(places, dict), optional)
    pairs = zip(branches.values(), members, strict=True)
    return [leaf for branch, member in pairs for leaf in spread(branch, member, what, optional, shares)]
