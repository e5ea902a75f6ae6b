"""Write api.md from the package's signatures and docstrings: `python docs/make_api.py`."""

import importlib
import inspect
from collections import defaultdict
from pathlib import Path

from kerasish import Layer

PAGE = Path(__file__).with_name("api.md")
HEAD = """\
# API reference

Every public name, with its signature and the first line of its docstring; `help()` gives the rest. A layer's
`**kwargs` are those of `Layer`, and an optimizer's those of `Optimizer`. A method is listed under the first class
that has it. `python docs/make_api.py` writes this page.
"""
# A name that several modules offer is described under the first.
SECTIONS = """
layers models activations initializers regularizers constraints losses metrics optimizers optimizers.schedules
callbacks saving utils ops ops.image random config mixed_precision fusion processes gradients classic applications
applications.imagenet_utils applications.mobilenet_v2 applications.resnet applications.resnet50 applications.vgg16
datasets.boston_housing datasets.california_housing datasets.cifar10 datasets.cifar100 datasets.fashion_mnist
datasets.imdb datasets.mnist datasets.reuters wrappers preprocessing preprocessing.image preprocessing.sequence
preprocessing.text
""".split()
# `backend` comes after the top level, since it borrows `Variable`.
MODULES = [*(f"kerasish.{section}" for section in SECTIONS), "kerasish", "kerasish.backend"]
# These lead their sections, since they hold the methods.
BASES = "Layer Model Initializer Regularizer Constraint Loss Metric Optimizer Callback Network".split()
# Modules that mostly serve the package itself, and the part of each that is for users.
ONLY = {"kerasish.fusion": ["unfused"], "kerasish.processes": ["count", "rank", "alone"]}
# Names that a single file offers although it does not define them.
OFFERED = ["dtype_policy", "set_dtype_policy", "pad_sequences", "serialize"]


def is_ours(value):
    """Whether this is a class or a function of the package."""
    return callable(value) and str(getattr(value, "__module__", "")).startswith("kerasish")


def is_public(name, value):
    """Whether this is meant for users. What only the package's parts call has a docstring that says so."""
    return not name.startswith(("_", "kerasish_")) and not str(value.__doc__).startswith("Internal.")


def public_objects(module):
    """Return what a module offers, each with its names: a package's re-exports, or a file's own definitions."""
    declared = ONLY.get(module.__name__) or getattr(module, "__all__", None)
    found = defaultdict(list)
    for name in sorted(declared or vars(module), key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        offered = declared or hasattr(module, "__path__") or name in OFFERED
        if is_ours(value) and is_public(name, value) and (offered or value.__module__ == module.__name__):
            found[value].insert(0 if name == value.__name__ else len(found[value]), name)
    return found


def signature(value):
    """Return the parameters without their annotations, which each version of Python prints differently."""
    candidates = [value.__init__, value.__new__] if inspect.isclass(value) else [value]
    function = next(filter(is_ours, candidates), None)
    if function is None:
        return ""
    if function is Layer.__init__ and value is not Layer:
        return "(**kwargs)"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def quoted(names):
    """Return the names as Markdown code, with commas between."""
    return ", ".join(f"``{name}``" if "`" in name else f"`{name}`" for name in names)


def entry(names, value):
    """Return the line of one object, which must have a docstring."""
    name, *aliases = names
    if not value.__doc__:
        raise ValueError(f"The public name `{name}` has no docstring.")
    summary = " ".join(value.__doc__.strip().split("\n\n")[0].split())
    also = f" Also {quoted(aliases)}." if aliases else ""
    return f"- {quoted([name + signature(value)])}: {summary}{also}"


def method_lines(cls, public, seen):
    """Describe the methods that a class adds to its public bases. Those that are in `seen` are only named."""
    bases = list(filter(is_ours, cls.__mro__))
    known = {name for base in bases[1:] if base in public for name in dir(base)}
    redefined = vars(cls).keys() if cls.__name__ in BASES else ()  # These give some methods a new meaning.
    own, repeated = defaultdict(list), defaultdict(list)
    for base in reversed(bases):
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            is_method = inspect.isfunction(member) or isinstance(member, property)
            if is_method and name in redefined:
                seen.setdefault(member, cls)
            is_new = base is cls if name in redefined else name not in known
            if is_method and member.__doc__ and is_public(name, member) and is_new:
                known.add(name)
                if seen.setdefault(member, cls) is cls:
                    own[member].append(name)
                else:
                    repeated[seen[member].__name__].append(name)
    repeated.pop("Layer", None)  # Other classes share its `get_config`, which is not worth a line each.
    lines = [f"  {entry(names, member)}" for member, names in own.items()]
    return lines + [f"  - As in `{owner}`: {quoted(names)}" for owner, names in repeated.items()]


def page():
    """Return the text of api.md."""
    modules = {name: public_objects(importlib.import_module(name)) for name in MODULES}
    public = {value for objects in modules.values() for value in objects}
    links = ", ".join(f"[{name.removeprefix('kerasish.')}](#{name.replace('.', '')})" for name in MODULES)
    lines, homes, seen = [HEAD, links], {}, {}
    for module, objects in modules.items():
        lines += ["", f"## {module}", ""]
        borrowed = defaultdict(list)
        for value in sorted(objects, key=lambda value: value.__name__ not in BASES):
            if homes.setdefault(value, module) != module:
                borrowed[homes[value]] += objects[value]
                continue
            lines.append(entry(objects[value], value))
            if inspect.isclass(value):
                lines += method_lines(value, public, seen)
        lines += [f"- From `{home}`: {quoted(names)}" for home, names in borrowed.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
