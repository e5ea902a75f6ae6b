"""Refuse weights that were trained in layers with other settings, or in other places, than the model's."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

from kerasish.core import tree
from kerasish.core.names import snake_case
from kerasish.saving import outlines
from kerasish.saving.archive import Contents
from kerasish.saving.keras import legacy_config, legacy_h5
from kerasish.saving.outlines import UNKNOWN, Outline
from kerasish.saving.weight_paths import Layout
from kerasish.saving.weights import Assignment, first_few

# Layers that may stand between a layer and its activation.
_BETWEEN = re.compile(
    r".*(Dropout|Pooling|Padding|Cropping|UpSampling).*|(Gaussian|Random).*|Flatten|Identity"
    r"|Masking|Normalization|Permute|Rescaling|Reshape|Resizing"
)
_INTERCHANGEABLE = ("Functional", "RNN", "Sequential", UNKNOWN)
# None leaves these to the layer, which may choose what the other side states.
_OPEN = ("attention_axes", "data_format", "output_padding")
_MERGES = ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
_PROBABILITIES = ("log_softmax", "sigmoid", "softmax")


def require(layout: Layout, contents: Contents, assignment: Assignment) -> None:
    """Refuse a file that differs from the model."""
    if found := _all_differences(layout, contents, assignment):
        raise ValueError(
            f"The weights were trained in another model, so none was changed. {first_few(found, 'differ')} "
            "Make the model agree, or pass `ignore_config=True` if you mean it."
        )


def skip_differing(layout: Layout, contents: Contents, assignment: Assignment) -> None:
    """Count the layers that a difference names as mismatches, which take no weights."""
    for difference in _all_differences(layout, contents, assignment):
        for layer in layout.layers.values():
            if f"layer '{layer.name}' ".lower() in difference.lower() and (weights := set(layer.weights)):
                assignment.pairs = [pair for pair in assignment.pairs if pair[0] not in weights]
                assignment.mismatches.append(difference)


def _all_differences(layout: Layout, contents: Contents, assignment: Assignment) -> list[str]:
    """Compare each layer that takes weights with the one that the file describes, or that its age implies."""
    ours = outlines.of_layer(layout.layers[""], {weight for weight, _ in assignment.pairs})
    version, theirs = contents.keras_version, contents.extra.get("outline")
    if theirs is None and (record := legacy_h5.written_record(contents)) is not None:
        theirs = outlines.of_record(record, version)
    if theirs is not None:
        found = list(_differences(ours, theirs, assignment.partners, assignment.by_name))
    else:
        found = list(_implied_differences(ours, version)) if version.startswith("2.") else []
    if assignment.by_name and legacy_config.is_multi_backend(version):
        found += _shifted_names(ours)
    return list(dict.fromkeys(found))


def _implied_differences(ours: Outline, version: str) -> Iterator[str]:
    """What is known of Keras 2's activations when a file has no config."""
    if "shapes" not in ours:
        return
    settings, name = ours["settings"], ours["name"]
    is_early = re.fullmatch(r"2\.[0-2]\..*", version) and not settings.get("reset_after")
    if settings.get("recurrent_activation") == "sigmoid" and (is_early or "Conv" in ours["class"]):
        yield (
            f"Layer '{name}' has recurrent_activation='sigmoid', but the file's Keras {version} had "
            "'legacy_hard_sigmoid' as its default" + (" on TensorFlow 1." if "tf" in version else ".")
        )
    activations = ours.get("activation"), settings.get("activation"), settings.get("recurrent_activation")
    if "hard_sigmoid" in activations:
        yield f"Layer '{name}' uses 'hard_sigmoid', by which the file's Keras 2 meant 'legacy_hard_sigmoid'."
    for part in ours["parts"].values():
        yield from _implied_differences(part, version)


def _shifted_names(ours: Outline) -> Iterator[str]:
    parts = {part["name"]: part for part in ours["parts"].values()}
    for name, part in parts.items():
        is_skipped = "shapes" not in part and "shapes" in parts.get(f"{name}_1", ())
        if is_skipped and name == snake_case(part["class"]):
            yield f"The file's default names count from '{name}_1', and the model's from '{name}'. Name the layers."


def _differences(
    ours: Outline, theirs: Outline, partners: dict[str, str] | None = None, by_name: bool = False
) -> Iterator[str]:
    """`partners` has the file's name for each of our layers, where they are not paired by their keys."""
    kinds = ours["class"], theirs["class"]
    if kinds[0] != kinds[1] and not any(kind in _INTERCHANGEABLE for kind in kinds):
        yield f"Layer '{ours['name']}' is of class {kinds[0]}, but the file has {kinds[1]}."
        return
    yield from _other_settings(ours, theirs)
    pairs = {key: key for key, part in ours["parts"].items() if "shapes" in part and key in theirs["parts"]}
    if partners is not None:
        keys = {part["name"]: key for key, part in theirs["parts"].items()}
        named = ((key, partners.get(part["name"])) for key, part in ours["parts"].items() if "shapes" in part)
        pairs = {key: keys[name] for key, name in named if name in keys}
    if "calls" in ours and "calls" in theirs:
        sides = _Graph(ours), _Graph(theirs)
        if not by_name:
            yield from _swaps(*sides, pairs)
            yield from _other_merges(*sides)
        if len(ours["inputs"]) == len(theirs["inputs"]) == 1:
            yield from _other_neighbours(*(side.after(side.outline["inputs"][0])[0] for side in sides))
        for key, other in pairs.items():
            if key in sides[0].first_calls and other in sides[1].first_calls:
                yield from _other_sequels(*sides, key, other)
    else:
        for key, other in pairs.items():
            parts = ours["parts"][key], theirs["parts"][other]
            if all(part.get("activation") != "linear" for part in parts):  # Else `call` may apply one.
                yield from _other_activation(*parts)
    for key, other in pairs.items():
        yield from _differences(ours["parts"][key], theirs["parts"][other])


def _other_settings(ours: Outline, theirs: Outline) -> Iterator[str]:
    for key, value in ours["settings"].items():
        stored = theirs["settings"].get(key, value)
        first, second = tree.flatten(value), tree.flatten(stored)
        if UNKNOWN in (value, stored) or (key in _OPEN and None in (value, stored)):
            continue
        if key in ("axis", "attention_axes") and None not in (value, stored):
            if not ours.get("rank"):
                continue
            first, second = (sorted(axis % ours["rank"] for axis in axes) for axes in (first, second))
        elif 1 in (len(first), len(second)):  # One number stands for each axis.
            first, second = first * len(second), second * len(first)
        if len(first) != len(second) or not all(map(_is_same, first, second)):
            yield f"Layer '{ours['name']}' has {key}={value!r}, but the file has {stored!r}."


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, (int, float)) and isinstance(second, (int, float)):
        # ResNets write 1e-5 as 1.001e-5.
        return math.isclose(first, second, rel_tol=2e-3) or (math.isnan(first) and math.isnan(second))
    return bool(first == second)


class _Graph:
    """The calls of an outline, to be followed in either direction."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self.parts, self.calls = outline, outline["parts"], outline["calls"]
        self.first_calls: dict[str, int] = {}
        self.readers = collections.defaultdict(list)
        for position, (key, sources) in enumerate(self.calls):
            self.first_calls.setdefault(key, position)
            for source in dict.fromkeys(sources):
                self.readers[source].append(position)

    def after(self, position: int) -> tuple[list[Outline], str]:
        """The activations and the like that alone follow a call, and "output", "layer" or UNKNOWN for the end."""
        found: list[Outline] = []
        while position not in self.outline["outputs"] and len(found) < len(self.calls):
            readers = [self.parts.get(self.calls[reader][0]) for reader in self.readers[position]]
            if any(part is None or part["class"] == UNKNOWN or "calls" in part for part in readers):
                return found, UNKNOWN
            passing = [part for part in readers if _passes_on(part)]
            if not passing or len(readers) > 1:
                return found, UNKNOWN if passing else "layer"
            found, position = found + passing, self.readers[position][0]
        return found, "output"

    def in_order(self, keys: Any) -> list[str]:
        """These parts, each after all that it reads. Layers without weights make no difference to this order."""
        found, seen, stack = [], set(), [(output, False) for output in reversed(self.outline["outputs"])]
        while stack:
            position, is_ready = stack.pop()
            key, sources = self.calls[position]
            if is_ready:
                found.append(key)
            elif position not in seen:
                seen.add(position)
                stack += [(position, True), *((source, False) for source in reversed(sources))]
        return [key for key in dict.fromkeys(found) if key in keys]


def _passes_on(part: Outline) -> bool:
    is_activation = "activation" in part and not re.search("Dense|Conv|Connected", part["class"])
    return is_activation or _BETWEEN.fullmatch(part["class"]) is not None


def _other_sequels(ours: _Graph, theirs: _Graph, key: str, other: str) -> Iterator[str]:
    """An activation counts the same inside a layer and after it. A head's may be removed, or added to logits."""
    (our_next, our_end), (their_next, their_end) = (
        side.after(side.first_calls[part]) for side, part in ((ours, key), (theirs, other))
    )
    layer = ours.parts[key]
    mine, stored = (
        next((name for part in parts if (name := part.get("activation", "linear")) != "linear"), "linear")
        for parts in ([layer, *our_next], [theirs.parts[other], *their_next])
    )
    is_removed = mine == "linear" and (our_end != "layer" or their_end == "output")
    is_free = mine in _PROBABILITIES or layer.get("activation", "linear") == "linear"
    is_added = stored == "linear" and (their_end == UNKNOWN or (their_end == "output" and is_free))
    if not (is_removed or is_added):
        yield from _other_activation(layer | {"activation": mine}, {"activation": stored})
    yield from _other_neighbours(our_next, their_next)


def _other_activation(ours: Outline, theirs: Outline) -> Iterator[str]:
    mine, stored = ours.get("activation", UNKNOWN), theirs.get("activation", UNKNOWN)
    if mine != stored and UNKNOWN not in (mine, stored):
        yield f"Layer '{ours['name']}' has the activation {mine!r}, but the file has {stored!r}."


def _other_neighbours(ours: list[Outline], theirs: list[Outline]) -> Iterator[str]:
    """Compare layers without weights where both sides have one of a kind. Others may come and go."""

    def by_kind(parts: list[Outline]) -> dict[str, Outline]:
        used = (part for part in reversed(parts) if not re.search("Random|Padding|Resizing", part["class"]))
        return {re.sub("Average|Max", "", part["class"]): part for part in used}

    stored = by_kind(theirs)
    for kind, part in by_kind(ours).items():
        if kind in stored:
            yield from _differences(part, stored[kind])


def _other_merges(ours: _Graph, theirs: _Graph) -> Iterator[str]:
    mine, stored = (
        [side.parts[key] for key in side.in_order(side.parts) if side.parts[key]["class"] in _MERGES]
        for side in (ours, theirs)
    )
    for pair in zip(mine, stored, strict=True) if len(mine) == len(stored) else ():
        yield from _differences(*pair)


def _swaps(ours: _Graph, theirs: _Graph, pairs: dict[str, str]) -> Iterator[str]:
    """Files pair layers by depth, which changes with the order of the outputs, or when a branch gains a Dropout."""
    takers = {other: ours.parts[key] for key, other in pairs.items()}
    stored_names = {theirs.parts[other]["name"]: other for other in takers}
    chosen = {
        key: stored_names[name]
        for key in pairs
        if (name := ours.parts[key]["name"]) in stored_names
        and not re.fullmatch(rf"{key.rpartition('_')[0]}(_\d+)?", name or "")
    }
    placed = dict(zip(ours.in_order(pairs), theirs.in_order(takers), strict=False))
    is_alike = all(ours.parts[key]["shapes"] == takers[other]["shapes"] for key, other in placed.items())
    is_alike &= len(ours.outline["outputs"]) == len(theirs.outline["outputs"]) and len(placed) == len(pairs)
    for key, other in ((placed if is_alike else {}) | chosen).items():
        if other != pairs[key]:
            yield (
                f"By its position, layer '{ours.parts[key]['name']}' would get the weights of "
                f"'{theirs.parts[pairs[key]]['name']}', but its {'name' if key in chosen else 'place in the graph'} "
                f"is that of '{theirs.parts[other]['name']}'."
            )
