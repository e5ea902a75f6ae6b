"""What is read from the definition of a layer's class, and what is wrapped in it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from kerasish.core.registry import is_builtin
from kerasish.core.signatures import Signature
from kerasish.layers.base import attributes, building, tracking


@dataclasses.dataclass
class Definition:
    """A class's `kerasish_class`: which methods it has and what they take, so that no call has to look.

    A subclass starts from its base's. A built-in class may state fields as keywords of its `class` statement.
    """

    is_builtin: bool = True
    call_signature: Signature = Signature(())
    # None if the class has no `build` of its own.
    build_signature: Signature | None = None
    knows_output_shape: bool | None = None
    computes_mask: bool = False
    runs_user_code: bool = False
    # Whether a subclass's `**kwargs` are given what this class's `call` takes, such as the mask.
    hands_down_arguments: bool = True
    # Whether the weights suit inputs of any shape, so that a second `build` may be for another.
    fits_any_shape: bool = False
    # Whether the class has its own rules for `build` and `call`, and runs as any torch module does.
    is_plain_module: bool = False


def prepare(cls: Any, base: Any, stated: dict[str, bool]) -> None:
    """Give a new subclass of `base`, which is Layer, its `Definition`, and wrap its `build` and its constructor."""
    own, inherited = vars(cls), cls.kerasish_class
    definition = cls.kerasish_class = dataclasses.replace(inherited, is_builtin=is_builtin(cls), **stated)
    if definition.is_plain_module:
        return
    # The nearest definition serves as both, also one from a mixin. One class's own pair is left alone.
    source = next(kind for kind in cls.__mro__ if {"call", "forward"} & vars(kind).keys())
    for name, other in (("forward", "call"), ("call", "forward")):
        if name not in vars(source):
            setattr(cls, name, vars(source)[other])
    definition.call_signature = Signature.of(cls.forward)
    if definition.hands_down_arguments and not definition.is_builtin:
        definition.call_signature = definition.call_signature.overriding(inherited.call_signature)
    definition.runs_user_code |= not is_builtin(cls.forward)
    definition.computes_mask = cls.compute_mask is not base.compute_mask
    cls.leaves_inputs_alone = own.get("leaves_inputs_alone", definition.is_builtin)
    if "compute_output_shape" in own:
        definition.knows_output_shape = stated.get("knows_output_shape", True)
    elif source is cls and not definition.is_builtin:
        definition.knows_output_shape = False
    elif definition.knows_output_shape is None:  # Of several bases, a later one may say.
        said = (kind.kerasish_class.knows_output_shape for kind in cls.__bases__ if issubclass(kind, base))
        definition.knows_output_shape = next((knows for knows in said if knows is not None), None)
    if "compute_mask" in own:
        cls.supports_masking = own.get("supports_masking", True)
        cls.makes_mask = cls.makes_mask or not definition.is_builtin
    if cls.build is not base.build:
        definition.build_signature = Signature.of(cls.build)
        if not hasattr(cls.build, "finishes_build"):
            cls.build = building.finishing(cls.build)
    if "__init__" in own and not definition.is_builtin:
        cls.__init__ = _tracking(own["__init__"])


def _tracking(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a user's constructor so that layers which it appended to lists are children afterwards."""

    @functools.wraps(init)
    def init_and_track(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        attributes.require_initialized(self)
        tracking.refresh(self)

    return init_and_track
