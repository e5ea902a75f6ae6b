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
