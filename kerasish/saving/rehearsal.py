"""Refuse to save what could not be loaded, by loading its description."""

import contextlib
import inspect
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from kerasish import config
from kerasish.core import names, registry, threads
from kerasish.core.rollback import Rollback
from kerasish.saving import limits, objects, weights
from kerasish.saving.archive import Contents
from kerasish.saving.weight_paths import Layout

_WAY_OUT = "`save_weights` works for every model."
# For each model, the last description that passed, so that a checkpoint every epoch pays once.
_passed: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def require_loadable(layout: Layout, contents: Contents, members: registry.Members) -> None:
    """Rebuild a model from its config, given its own classes and functions, and compare the two."""
    assert contents.config is not None
    model, outline = layout.layers[""], _outline(layout)
    custom_objects = _custom_objects(members)
    signature = zlib.crc32(contents.config), outline
    if _passed.get(model) == signature:
        return
    try:
        with (
            names.keeping_numbers(),
            threads.ignoring_warnings(),
            registry.custom_object_scope(custom_objects),
            keeping_draws(),
        ):
            with limits.allowing(contents.numbers, defers=True):
                twin, made = objects.construct(limits.parse_json(contents.config))
                twin_outline = _outline(weights.built_like(twin, contents))
            objects.compile_all(made)
    except torch.OutOfMemoryError:  # No room on the GPU for a second copy is no fault of the model.
        return
    except Exception as error:
        raise ValueError(
            f"Model '{model.name}' was not saved, because it could not be loaded again. "
            f"{type(error).__name__}: {error}\nEach class needs a `get_config` that returns the arguments of "
            f"its constructor. {_WAY_OUT}"
        ) from error
    for path in outline | twin_outline:
        if outline.get(path) != twin_outline.get(path):
            raise ValueError(
                f"Model '{model.name}' was not saved, because its config does not rebuild it: '{path}' is "
                f"{outline.get(path, 'absent')}, but would be loaded as {twin_outline.get(path, 'absent')}. "
                f"Make and tie layers in a constructor whose arguments `get_config` returns. {_WAY_OUT}"
            )
    _passed[model] = signature


def _outline(layout: Layout) -> dict[str, str]:
    """What is at each path."""
    outline = {path: type(module).__name__ for path, module in layout.modules.items()}
    homes: dict[int, str] = {}
    groups = {path: members for path, (_, members) in layout.groups.items()}
    groups |= {path: list(module.parameters()) for path, module in layout.torch_modules.items()}
    for path, members in groups.items():
        for index, weight in enumerate(members):
            home = homes.setdefault(id(weight), place := f"{path}/vars/{index}")
            shape = None if nn.parameter.is_lazy(weight) else tuple(weight.shape)
            outline[place] = f"a weight of shape {shape}" if home == place else f"tied to '{home}'"
    return outline


def _custom_objects(members: registry.Members) -> dict[str, Any]:
    """What a user will have to pass to `load_model`, or to have registered."""
    found: dict[str, Any] = {}
    for member, record in members:
        if record["class_name"] == "__torch_module__":
            found[record.get("name") or record["registered_name"]] = member
            continue
        source = member if record["class_name"] == "function" else type(member)
        if (record["module"] or "").partition(".")[0] == "keras":
            continue
        name = record["registered_name"]
        is_nameless = not (inspect.isclass(source) or hasattr(source, "__name__")) or "<lambda>" in name
        if is_nameless and registry.get_custom_objects().get(name) is not source:
            raise ValueError(
                f"The model uses {source!r}, and a function is saved by its name, never as code. Define it "
                f"with `def`, or name it with `register_keras_serializable(name=...)(function)`. {_WAY_OUT}"
            )
        if found.setdefault(name, source) != source and not _alike(found[name], source):
            raise ValueError(
                f"The model uses two different classes or functions named {name!r}, which a file could not "
                f"tell apart. Name each with `register_keras_serializable(name=...)`. {_WAY_OUT}"
            )
    return found


def _alike(first: object, second: object) -> bool:
    """Whether two functions come from one `def` that ran twice with the same values around it."""
    if not (inspect.isfunction(first) and inspect.isfunction(second) and first.__code__ is second.__code__):
        return False

    def held(function: Any) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *cells]

    return all(
        one is other or (isinstance(one, (int, float, str)) and type(one) is type(other) and one == other)
        for one, other in zip(held(first), held(second), strict=True)
    )


@contextlib.contextmanager
def keeping_draws() -> Iterator[None]:
    """Undo what constructors draw, so that a save or a load does not change the run around it."""
    may_run_user_code = registry.has_custom_objects()
    with Rollback() as rollback, contextlib.nullcontext() if may_run_user_code else threads.drawing_apart():
        rollback.keep_draws(config.default_device(), of_python=True, may_hide_draws=may_run_user_code)
        yield
