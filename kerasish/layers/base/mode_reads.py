"""Code that reads a torch module's `training` while it builds a graph, and so would fix one mode for good.

The flag is a plain bool, so only the callers' bytecode tells where it goes.
"""

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.nn import functional

from kerasish.core import tree
from kerasish.layers.base import torch_modules
from kerasish.layers.base.spec import Spec

_DROPOUTS = {
    functional.dropout: nn.Dropout,
    functional.dropout1d: nn.Dropout1d,
    functional.dropout2d: nn.Dropout2d,
    functional.dropout3d: nn.Dropout3d,
    functional.alpha_dropout: nn.AlphaDropout,
    functional.feature_alpha_dropout: nn.FeatureAlphaDropout,
}
# Each is all that the `forward` of some of torch's own modules does with its input.
_WHOLE_FORWARDS = *_DROPOUTS, functional.batch_norm, functional.instance_norm, functional.rrelu


def module_for(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module | None:
    """Return a module to record in place of a call that was given a mode. Refuse other uses of a mode."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    code = operation.__code__ if any(operation is known for known in _WHOLE_FORWARDS) else None
    module = None
    for callee, frame in zip(frames, frames[1:], strict=False):
        if "training" not in frame.f_code.co_names:
            continue
        names, varargs, keywords, values = inspect.getargvalues(frame)
        leaves = tree.flatten([values.get(name or "") for name in (*names, varargs, keywords)])
        now = list(frame.f_code.co_positions())[frame.f_lasti // 2]
        for owner, call in _reads(frame):
            is_torchs = owner is values.get("self", frame) and type(owner).__module__.startswith("torch.nn.")
            if callee.f_code is code and is_torchs:
                if operation is functional.batch_norm and owner.training and owner.track_running_stats:
                    owner.num_batches_tracked.sub_(1)  # Its `forward` has counted this call.
                module = owner
                break
            if callee.f_code is code and call == now and operation in _DROPOUTS:
                given = inspect.signature(operation).bind(*args, **kwargs).arguments
                module = _DROPOUTS[operation](given["p"])
                torch_modules.hand_to(owner, module)
            elif call in (None, now) and any(isinstance(leaf, Spec) for leaf in leaves):
                raise ValueError(
                    f"`{frame.f_code.co_qualname}` reads `{type(owner).__name__}.training`, but on symbolic "
                    "tensors it runs only once, so `fit` and `predict` would both get one mode. Call the module "
                    "itself, as `module(x)`, or call this code in the `call` of a Layer that holds the module."
                )
    return module


def _reads(frame: FrameType) -> Iterator[tuple[Any, dis.Positions | None]]:
    """Yield each torch module whose mode the code reads, with the place of the call that is given it, if any."""
    for (name, *attributes), call in _reads_in(frame.f_code):
        owner = frame.f_locals.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            owner = getattr(owner, attribute, None)
        if torch_modules.is_plain(owner):
            yield owner, call


@functools.lru_cache(maxsize=256)
def _reads_in(code: CodeType) -> list[tuple[list[str], dis.Positions | None]]:
    steps, reads = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"], []
    calls = {step.positions for step in steps if step.opname.startswith("CALL")}
    for index, read in enumerate(steps):
        if read.opname == "LOAD_ATTR" and read.argval == "training":
            start = next(i for i in reversed(range(index)) if steps[i].opname != "LOAD_ATTR")
            # One step may load two names. What is no name, such as `self.blocks[0]`, is taken for `self`.
            path = [s.argval[-1] if isinstance(s.argval, tuple) else s.argval for s in steps[start:index]]
            user = next(
                (s.positions for s in steps[index + 1 :] if _encloses(s.positions, read.positions)), None
            )
            reads.append((path if isinstance(path[0], str) else ["self"], user if user in calls else None))
    return reads


def _encloses(outer: Any, inner: Any) -> bool:
    if None in outer or None in inner:
        return False
    starts_before = (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset)
    ends_after = (outer.end_lineno, outer.end_col_offset) >= (inner.end_lineno, inner.end_col_offset)
    return starts_before and ends_after
