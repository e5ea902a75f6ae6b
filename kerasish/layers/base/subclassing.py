"""What is read from the definition of a layer's class, and what is wrapped in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kerasish.core.registry import is_builtin
from kerasish.layers.base.building import Buildable
from kerasish.layers.base.calling import Signature
from kerasish.layers.base.running import Runnable


def prepare(cls: type[Runnable]) -> None:
    """Note which methods a new class has and what they take, so that no call has to look."""
    own, cls._is_builtin = vars(cls), is_builtin(cls)
    # The nearest definition serves as both, also one from a mixin. One class's own pair is left alone.
    source = next(base for base in cls.__mro__ if {"call", "forward"} & vars(base).keys())
    redefines_call = source is cls
    for name, other in (("forward", "call"), ("call", "forward")):
        if name not in vars(source):
            setattr(cls, name, vars(source)[other])
    inherited, cls._call_signature = cls._call_signature, Signature.of(cls.forward)
    if cls._hands_down_arguments and not cls._is_builtin:
        cls._call_signature = cls._call_signature.overriding(inherited)
    cls.leaves_inputs_alone = own.get("leaves_inputs_alone", cls._is_builtin)
    cls._runs_user_code = own.get("_runs_user_code", cls._runs_user_code or not is_builtin(cls.forward))
    if "compute_output_shape" in own:
        cls._knows_output_shape = own.get("_knows_output_shape", True)
    elif redefines_call and not cls._is_builtin:
        cls._knows_output_shape = False
    if "compute_mask" in own:
        cls.supports_masking = own.get("supports_masking", True)
        cls.makes_mask = cls.makes_mask or not cls._is_builtin
    if cls.build is not Buildable.build and not hasattr(cls.build, "finishes_build"):
        cls._build_signature = Signature.of(cls.build)
        cls.build = _finishing(cls.build)  # type: ignore[method-assign]
    if "__init__" in own and not cls._is_builtin:
        cls.__init__ = _tracking(own["__init__"])  # type: ignore[method-assign]


def _finishing(build: Callable[..., None]) -> Callable[..., None]:
    """Wrap a class's `build` so that a direct call does all that a first forward pass would."""
    signature = Signature.of(build)

    @functools.wraps(build)
    def build_and_finish(self: Buildable, *args: Any, **kwargs: Any) -> None:
        if type(self).build is not build_and_finish:  # Reached through `super()`.
            return build(self, *args, **kwargs)
        shapes = signature.by_name(args, kwargs)
        if len(signature.names) <= 1:
            shapes = {"input_shape": next(iter([*args, *kwargs.values()]), None)}
        if self.built and self._build_shapes:
            return self._check_rebuild(shapes)
        with torch.inference_mode(False):
            build(self, *args, **kwargs)
            self._finish_build(shapes)
        return None

    vars(build_and_finish)["finishes_build"] = True
    return build_and_finish


def _tracking(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a user's constructor so that layers which it appended to lists are children afterwards."""

    @functools.wraps(init)
    def init_and_track(self: Buildable, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self._require_initialized()
        self._refresh()

    return init_and_track
