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
# The functions and methods by which the parts of the package talk to each other.
INTERNAL = """
add_configured_weight add_readout add_rows added_logs additive adds_across_processes advice_for_small_inputs as_floats
as_policy as_tensor assumptions augmented averages_rows axes_of begin_fit being_recorded check check_outputs
check_ready check_targets check_values checked checked_images checked_seed class_axis clear_losses
computes_with_user_code divergence_advice dropout_masks dtype_name each end_epoch end_fit exact_state file_groups
follow for_output forget_rows has_fixed_inputs has_kernel holding holds_symbolic in_mode infer_from_config is_custom
keeping learn level_logs lifted load_assets load_exact_state load_own_variables load_state_in_keras_order machines
make_room may_generate_code may_read_nan measure needed_logs noise_like notes_in on_non_finite_loss operation
output_channels output_size overrides own_copy ProgressBar project promoted read read_out recordable_assumptions
recurrence register require_built require_rank require_size reset_non_finite_state resolve_data_format restore_backup
row_shape rows_of_batch run_kernel sample_losses save_assets save_backup save_own_variables shaped shuffles_rows sized
sizes_of slope snapshot start state_count state_in_keras_order symbolic_outputs times_seeded to_numpy to_tensor
in_order keeping_logits keeps_ids_apart named_classes relabelled sample_keys seed_of seeding used_labels widened
torch_dtype train_level transform undone_on_error unflattened watches_batches weights_to_train
as_float64 off_mps global_state set_global_state
""".split()


def is_ours(value):
    """Whether this is a class or a function of the package."""
    return callable(value) and str(getattr(value, "__module__", "")).startswith("kerasish")


def is_public(name):
    """Whether the name is meant for users."""
    return not name.startswith(("_", "kerasish_")) and name not in INTERNAL


def public_objects(module):
    """Return what a module offers, each with its names: a package's re-exports, or a file's own definitions."""
    declared = ONLY.get(module.__name__) or getattr(module, "__all__", None)
    found = defaultdict(list)
    for name in sorted(declared or filter(is_public, vars(module)), key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        offered = declared or hasattr(module, "__path__") or name in OFFERED
        if is_ours(value) and (offered or value.__module__ == module.__name__):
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
    own, repeated = defaultdict(list), defaultdict(list)
    for base in reversed(bases):
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            is_method = inspect.isfunction(member) or isinstance(member, property)
            if is_method and member.__doc__ and is_public(name) and name not in known:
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
