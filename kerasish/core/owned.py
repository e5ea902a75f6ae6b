"""Find the objects that hold a layer's or a model's bookkeeping, given any module.

They lie under names that start with `kerasish_`, so that a subclass can call its own attributes anything else.
"""

from typing import Any

from torch import nn

_TORCHS_OWN = frozenset(vars(nn.Module()))


def attributes_of(owner: object) -> dict[str, Any]:
    """Return the attributes that an object's class or its user set: not torch's, ours, or `compile`'s loss."""
    found = vars(owner).copy()  # Another thread's call may add some.
    if (step := step_of(owner)) and found.get("loss") is step.arguments["loss"]:
        found.pop("loss", None)
    torchs = _TORCHS_OWN if isinstance(owner, nn.Module) else ()
    return {name: found[name] for name in found if name not in torchs and not name.startswith("kerasish_")}


def state_of(module: object) -> Any:
    """Return a layer's `LayerState`, or None for anything else."""
    return getattr(module, "__dict__", {}).get("kerasish_state")


def is_layer(module: object) -> bool:
    """Whether this is a Layer that is built and called as one. A classic network is treated as a torch module."""
    definition = getattr(type(module), "kerasish_class", None)
    return definition is not None and not definition.is_plain_module


def names_known_to(module: nn.Module) -> dict[str, Any]:
    """Return the names of the columns and classes that a layer or a torch module has learnt from."""
    return vars(module).get("kerasish_names", {})


def remember_names(module: nn.Module, **names: Any) -> None:
    """Add to `names_known_to`. An empty value is forgotten."""
    known = {kind: value for kind, value in (names_known_to(module) | names).items() if value}
    if known != names_known_to(module):  # A needless write would make a recording look again.
        vars(module)["kerasish_names"] = known


def topology_of(module: object) -> Any:
    """Return a model's `Topology`, or None for anything else."""
    return getattr(module, "__dict__", {}).get("kerasish_topology")


def graph_of(module: object) -> Any:
    """Return a model's `Graph`, or None if it is no model or has no Inputs."""
    return (topology := topology_of(module)) and topology.graph


def is_functional(module: object) -> bool:
    """Whether this is a model that was given a graph of layers."""
    return (topology := topology_of(module)) is not None and topology.node_keys is not None


def step_of(module: object) -> Any:
    """Return the `Step` that `compile` made, or None."""
    return (trainer := vars(module).get("kerasish_trainer")) and trainer.compiled


def run_of(module: object) -> Any:
    """Return the `RunState` of a model or a classic network, or None."""
    state = getattr(module, "__dict__", {})
    return state["kerasish_trainer"].run if "kerasish_trainer" in state else state.get("kerasish_run")
