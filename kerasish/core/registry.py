"""Names to objects and back, for strings in arguments and for files. A name never causes an import."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np
import torch

from kerasish.core import keras_settings, signatures, torch_names
from kerasish.core.names import suggestion
from kerasish.core.settings import FollowsVariables, Reading
from kerasish.core.tensors import dtype_name, to_numpy, to_tensor, torch_dtype

Named = TypeVar("Named", bound=Callable[..., Any])
# An activation, an initializer, a loss and so on: its name, its config, its class or the thing itself.
Identifier: TypeAlias = str | dict[str, Any] | Callable[..., Any] | None

# A family is the part of Keras's public path after "keras.", such as "layers" or "optimizers.schedules".
_families: dict[str, dict[str, Any]] = collections.defaultdict(dict)
_family_of: dict[Any, str] = {}
_registered_by_users: dict[str, Any] = {}
_scoped: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar("objects", default=None)


def register(family: str, *aliases: str) -> Callable[[Named], Named]:
    """Internal. Enter a built-in class or function under its own name and any aliases."""

    def enter(member: Named) -> Named:
        _family_of.setdefault(member, family)
        _families[family].update(dict.fromkeys((member.__name__, *aliases), member))
        return member

    return enter


def members(family: str) -> list[Any]:
    """Return every built-in class and function of a family, once each."""
    return list(dict.fromkeys(_families[family].values()))


def is_builtin(part: object) -> bool:
    """Whether a class, function or instance is ours. A user's subclass is not."""
    owner = part if isinstance(part, (type, types.FunctionType)) else type(part)
    return (owner.__module__ or "").startswith("kerasish.")


def register_keras_serializable(package: str = "Custom", name: str | None = None) -> Callable[[Named], Named]:
    """Decorate your own class or function so that saved models find it without `custom_objects`."""

    def enter(member: Named) -> Named:
        _registered_by_users[f"{package}>{name or member.__name__}"] = member
        return member

    return enter


def get_custom_objects() -> dict[str, Any]:
    """Return the live table of names that users have registered."""
    return _registered_by_users


def get_registered_name(member: Any) -> str:
    """Return the name under which a class or function is saved."""
    names = (name for name, known in _registered_by_users.items() if known is member)
    return next(names, None) or getattr(member, "__name__", type(member).__name__)


@contextlib.contextmanager
def custom_object_scope(custom_objects: Mapping[str, Any] | None) -> Iterator[None]:
    """Make these names known inside a `with` block."""
    token = _scoped.set({**(_scoped.get() or {}), **(custom_objects or {})})
    try:
        yield
    finally:
        _scoped.reset(token)


def has_custom_objects() -> bool:
    """Whether a name could stand for a user's class or function."""
    return bool(_scoped.get() or _registered_by_users)


def _custom(*names: str | None) -> Any:
    tables: tuple[Mapping[Any, Any], ...] = (_scoped.get() or {}, _registered_by_users)
    return next((table[name] for table in tables for name in names if name in table), None)


def lookup(family: str, name: str) -> Any:
    """Return the class or function with this name. Case and underscores matter only to break a tie."""
    return _custom_or_builtin(family, name, _custom(name))


def _custom_or_builtin(family: str, name: str, custom: Any) -> Any:
    """What is given for a torch module that is named "linear" or "relu" does not replace that activation."""
    if custom is None:
        return _builtin(family, name)
    maker = getattr(custom, "func", custom)  # Of a `functools.partial`.
    kind = maker if inspect.isclass(maker) else type(maker)
    with contextlib.suppress(TypeError, ValueError):
        if inspect.isfunction(maker):
            inspect.signature(custom).bind()
        elif not issubclass(kind, torch.nn.Module) or hasattr(kind, "get_config"):
            return custom
        return _builtin(family, name)
    return custom


def _builtin(family: str, name: str) -> Any:
    known = _families.get(family, {})
    if name in known:
        return known[name]
    for candidate, member in known.items():
        if candidate.replace("_", "").lower() == name.replace("_", "").lower():
            return member
    raise ValueError(
        f"Unknown name {name!r} among the {family}. {suggestion(name, known)} "
        "If it is your own, pass it in `custom_objects` or decorate it with `register_keras_serializable()`."
    )


def get(family: str, identifier: Any) -> Any:
    """Turn a name, a record, a class or a ready object into an instance or a function."""
    if isinstance(identifier, str):
        identifier = lookup(family, identifier)
    elif isinstance(identifier, dict):
        identifier = deserialize(identifier, family=family)
    return identifier() if inspect.isclass(identifier) else identifier


def get_callable(family: str, identifier: Any, what: str) -> Any:
    """Do `get` for a family of callables, in which None stays None. `what` is such as "A constraint"."""
    found = get(family, identifier)
    if found is not None and not callable(found):
        raise TypeError(f"{what} must be a name, a callable or None, but got {identifier!r}.")
    return found


class Record(dict[str, Any]):
    """Keras's JSON description of an object.

    While it stays in this process it also remembers its `source`, the class, function or torch module that
    it describes, so copying a model needs no `custom_objects`.
    """

    source: Any = None


def _record(source: object, class_name: str, config: Any, registered_name: str | None) -> Record:
    family = _family_of.get(source)
    own_module = getattr(source, "__module__", "")
    module = getattr(source, "keras_module", f"keras.{family}") if family else own_module
    record = Record(module=module, class_name=class_name, config=config, registered_name=registered_name)
    record.source = source
    return record


# The objects of a config, each with its record, the innermost first.
Members: TypeAlias = list[tuple[Any, dict[str, Any]]]


@dataclasses.dataclass
class Session:
    """One config being written or read. A layer that occurs twice in it is one object."""

    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)
    objects: Members = dataclasses.field(default_factory=list)


_sessions: contextvars.ContextVar[Mapping[str, Session] | None] = contextvars.ContextVar("open", default=None)


@contextlib.contextmanager
def session(direction: Literal["write", "read"]) -> Iterator[Session]:
    """Join the session that is open, or open one."""
    current = {direction: Session(), **(_sessions.get() or {})}
    token = _sessions.set(current)
    try:
        yield current[direction]
    finally:
        _sessions.reset(token)


def serialize(value: object) -> Any:
    """Describe a value with plain data that `deserialize` turns back."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Record):
        return value
    if isinstance(value, int) and type(copy.copy(value)) is bool:  # A torch module's `trainable`.
        return bool(value)
    if isinstance(value, Reading):
        return float(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (list, tuple)):
        items = [serialize(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, (np.ndarray, torch.Tensor)):
        tag, array = "__numpy__" if isinstance(value, np.ndarray) else "__tensor__", to_numpy(value)
        return {"class_name": tag, "config": {"value": array.tolist(), "dtype": str(array.dtype)}}
    if isinstance(value, slice):
        bounds = {"start": value.start, "stop": value.stop, "step": value.step}
        return {"class_name": "__slice__", "config": serialize(bounds)}
    if isinstance(value, bytes):
        return {"class_name": "__bytes__", "config": {"value": value.decode()}}
    if value is Ellipsis:
        return {"class_name": "__ellipsis__", "config": {}}
    return _serialize_object(value)


def _serialize_object(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "get_config") or isinstance(value, torch.nn.Module):
        with session("write") as written:
            record = _instance_record(value) if hasattr(kind, "get_config") else _torch_record(value)
            written.objects.append((value, record))
            first = written.shared.setdefault(id(value), record)
            if first is record and not hasattr(kind, "get_config"):
                _note_ties(value, record, written.shared.setdefault("parts", {}))
        if first is not record and isinstance(value, torch.nn.Module):
            first["shared_object_id"] = record["shared_object_id"] = id(value)
        return record
    if not callable(value):
        raise TypeError(
            f"Cannot describe {value!r} in a config. Give the class that takes it a `get_config` "
            "that returns plain values, and a `from_config` that turns them back."
        )
    if _family_of.get(value) in ("activations", "losses", "metrics"):
        return value.__name__
    return function_record(value)


def function_record(function: Callable[..., Any]) -> Record:
    """Describe a function by its name."""
    if (name := torch_names.NAME_OF.get(id(function))) is not None:
        return Record(module="torch", class_name="function", config=name, registered_name=name)
    name = get_registered_name(function)
    record = _record(function, "function", name, name)
    with session("write") as written:
        written.objects.append((function, record))
    return record


def _instance_record(value: Any) -> Record:
    kind = type(value)
    config = serialize(value.get_config())
    if kind in _family_of:
        config = keras_settings.for_any_keras(_family_of[kind], kind, config)
    record = _record(kind, kind.__name__, config, None if kind in _family_of else get_registered_name(kind))
    if shapes := getattr(value, "get_build_config", lambda: None)():
        record["build_config"] = serialize(shapes)
    return record


def _torch_record(module: torch.nn.Module) -> Record:
    record = _record(module, "__torch_module__", type(module).__name__, get_registered_name(type(module)))
    record.update({key: serialize(vars(module)[key]) for key in ("name", "trainable") if key in vars(module)})
    types = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    record["settings"] = _torch_settings(module)
    record["dtype"] = dtype_name(types.pop()) if len(types) == 1 else None
    return record


def parts_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module, its submodules and its weights under each of their paths. Its own path is empty."""
    kinds = module.named_modules, module.named_parameters, module.named_buffers
    return {path: part for named in kinds for path, part in named(remove_duplicate=False)}


def _note_ties(module: torch.nn.Module, record: Record, homes: dict[int, tuple[Record, str]]) -> None:
    for path, part in parts_of(module).items():
        home, home_path = homes.setdefault(id(part), (record, path))
        if home is not record:
            home.setdefault("ties", {})[home_path] = record.setdefault("ties", {})[path] = id(part)


def tied(module: torch.nn.Module, keys: Mapping[str, int], shared: dict[Any, Any]) -> torch.nn.Module:
    """Return a module with the part that `shared` has for each path's key. It gains the parts that it lacks."""
    parts = parts_of(module)
    for path in sorted(keys.keys() & parts.keys()):
        if (first := shared.setdefault(keys[path], parts[path])) is not parts[path]:
            if not path:
                return first
            holder, _, name = path.rpartition(".")
            setattr(module.get_submodule(holder), name, first)
    return module


def _torch_settings(module: torch.nn.Module) -> str | None:
    """What sets one of torch's own modules apart from others of its class, such as a Dropout's rate."""
    is_lazy = any(map(torch.nn.parameter.is_lazy, module.parameters()))
    return module.extra_repr() if type(module).__module__.startswith("torch.") and not is_lazy else None


def _array(values: Any, dtype: str) -> np.ndarray:
    """A type's name can declare any size for an element, so only those of numbers are taken at their word."""
    kind = "U" if dtype == "string" else np.dtype(dtype).kind
    return np.array(values, dtype if kind in "biufc" else "U" if kind == "U" else object)


_TAGGED: dict[str, Callable[[Any], Any]] = {
    "__numpy__": lambda config: _array(config["value"], config["dtype"]),
    "__tensor__": lambda config: to_tensor(config["value"], config["dtype"]),
    "__slice__": lambda config: slice(config["start"], config["stop"], config["step"]),
    "__ellipsis__": lambda config: Ellipsis,
    "__tuple__": lambda config: tuple(deserialize(config["value"] if isinstance(config, dict) else config)),
    "__bytes__": lambda config: config["value"].encode(),
}


def deserialize(data: Any, custom_objects: Mapping[str, Any] | None = None, family: str = "layers") -> Any:
    """Rebuild what `serialize` described. `family` is searched when a record does not name one."""
    if isinstance(data, (list, tuple)):
        items = [deserialize(item, custom_objects, family) for item in data]
        return items if isinstance(data, list) else tuple(items)
    if not isinstance(data, dict):
        return data
    if "class_name" not in data or "config" not in data:
        return {key: deserialize(item, custom_objects, family) for key, item in data.items()}
    with custom_object_scope(custom_objects), session("read") as read:
        made = read.shared.get(data.get("shared_object_id"))
        if made is None:
            made = _deserialize_record(data, family)
            read.objects.append((made, data))
        if data.get("shared_object_id") is not None and isinstance(made, torch.nn.Module):
            read.shared[data["shared_object_id"]] = made
        return made


def _deserialize_record(record: dict[str, Any], family: str) -> Any:
    class_name, config, source = record["class_name"], record["config"], getattr(record, "source", None)
    module = record.get("module") or ""
    if module.removeprefix("keras.") in _families:
        family = module.removeprefix("keras.")
    if class_name in _TAGGED:
        return _TAGGED[class_name](config)
    if class_name == "__lambda__":
        raise ValueError(
            "This config holds a lambda as bytecode, which is never run. Rebuild the model in code "
            "and call `load_weights`, or save it again with a named function."
        )
    if class_name == "__torch_module__":
        return _torch_module(record, source)
    # A user's class or function must not be taken for the built-in that happens to share its name.
    is_builtin_record = module.partition(".")[0] in ("keras", "kerasish")
    if class_name == "function":
        return source or _function(config, family, is_builtin_record or module in ("", "builtins"))
    if is_builtin_record and class_name in _families["models"]:
        family = "models"
    found = source or (_families[family].get(class_name) if is_builtin_record else None)
    found = found or _custom(record.get("registered_name"), class_name)
    if found is None and record.get("registered_name") and not is_builtin_record:
        raise _unknown("class", class_name)
    return (found or _builtin(family, class_name)).from_config(keras_settings.with_plain_dtype(config))


def _unknown(kind: str, name: str) -> ValueError:
    return ValueError(
        f"Unknown {kind} {name!r}. Pass it in `custom_objects` or decorate it with "
        "`register_keras_serializable()`."
    )


def _function(name: str, family: str, may_be_builtin: bool) -> Any:
    found = torch_names.FUNCTIONS.get(name) or _custom(name, name.rpartition(">")[2])
    if may_be_builtin and name not in torch_names.FUNCTIONS:
        found = _custom_or_builtin(family, name, found)
    # A Lambda could call a layer's constructor with arguments of the file's choosing.
    if found is None or (inspect.isclass(found) and issubclass(found, torch.nn.Module) and is_builtin(found)):
        raise _unknown("function", name)
    return found


def _torch_module(record: dict[str, Any], source: Any) -> torch.nn.Module:
    kind, name = record["config"], record.get("name")
    template = source if source is not None else _custom(name, record["registered_name"], kind)
    hint = (
        f"Pass `custom_objects={{{name or kind!r}: ...}}` with an instance of it, or a function without "
        "arguments that makes one."
    )
    wanted = f"{kind}({record.get('settings') or ''})"
    if template is None:
        raise ValueError(f"This model holds the torch module {wanted}. {hint}")
    module = copy.deepcopy(template) if isinstance(template, torch.nn.Module) else template()
    settings = _torch_settings(module)
    if None not in (settings, record.get("settings")) and wanted != f"{type(module).__name__}({settings})":
        raise ValueError(f"This model holds the torch module {wanted}, but was given {module}. {hint}")
    with session("read") as read:
        module = tied(module, record.get("ties", {}), read.shared)
    for key in record.keys() & {"name", "trainable"}:
        if vars(module).get(key) != record[key]:  # To set `trainable` again would freeze a thawed part.
            vars(module)[key] = record[key]
    return module.to(torch_dtype(record["dtype"])) if record.get("dtype") else module


@functools.cache
def constructor_names(kind: type) -> tuple[str, ...]:
    """The keywords of a built-in class: its constructor's, and its bases' as far as `**kwargs` reaches."""
    names: list[str] = []
    for base in kind.__mro__:
        if is_builtin(base) and "__init__" in vars(base):
            spec = signatures.names(vars(base)["__init__"])
            names += [*spec.args[1:], *spec.kwonlyargs]
            if spec.varkw is None:
                break
    return tuple(name for name in dict.fromkeys(names) if name not in getattr(kind, "not_in_config", ()))


class Configurable(FollowsVariables):
    """A class whose config is read from its constructor's signature.

    A built-in keeps each argument in the attribute of the same name; `not_in_config` lists exceptions. A
    user's subclass with its own constructor and no `get_config` is described by the arguments it was given.
    """

    not_in_config: tuple[str, ...] = ()
    always_in_config: tuple[str, ...] = ()
    stored_as: Mapping[str, str] = {}  # The attribute of each argument whose own name means something else.
    kerasish_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        if not is_builtin(cls):
            vars(instance)["kerasish_arguments"] = args, kwargs
        return instance

    def __init__(self) -> None:  # Without one, Python would let `__new__` swallow stray arguments.
        super().__init__()

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal object."""
        kind: Any = type(self)
        config = {name: getattr(self, self.stored_as.get(name, name)) for name in constructor_names(kind)}
        if is_builtin(kind.__init__) or not is_builtin(kind.get_config):
            return serialize(config)
        spec = signatures.names(kind.__init__)
        args, kwargs = self.kerasish_arguments
        if len(args) >= len(spec.args):
            raise TypeError(f"{kind.__name__} takes *args, so it needs its own `get_config`.")
        given = dict(zip(spec.args[1:], args, strict=False)) | kwargs
        return serialize(given | {name: config[name] for name in self.always_in_config})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make an object from what `get_config` returned."""
        with session("read"):
            return cls(**deserialize(keras_settings.without_inert(cls, config)))
