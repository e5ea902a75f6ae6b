"""Plain torch modules as layers: they gain a `name` and a `trainable` flag that their container honours."""

from collections.abc import Iterator

from torch import Tensor, nn

from kerasish.naming import unique_name


def adopt(module: nn.Module) -> None:
    """Give a module the attributes that every layer has, unless it has its own."""
    if not hasattr(module, "name"):
        vars(module)["name"] = unique_name(type(module).__name__)
    if not hasattr(module, "trainable"):
        vars(module)["trainable"] = True


def honour_trainable(module: nn.Module) -> None:
    """Freeze or thaw a module or its parts by their flags. Parameters that its owner froze stay frozen."""
    state = vars(module)
    if not state.get("trainable", True):
        if "_thaws" not in state:
            state["_thaws"] = [weight for weight in module.parameters() if weight.requires_grad]
            module.requires_grad_(False)
        if module.training:
            module.eval()
        return
    if "_thaws" in state:
        for weight in state.pop("_thaws") or module.parameters():
            weight.requires_grad_(weight.is_floating_point())
        for part in module.modules():
            if "_thaws" in vars(part):
                part.requires_grad_(False)
    for part in module.children():
        honour_trainable(part)


def own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's own parameters, then the buffers that belong in its `state_dict`."""
    yield from (weight for weight in module._parameters.values() if weight is not None)
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            yield buffer


def all_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's weights in Keras's order: its own, then each child's. Shared ones repeat."""
    yield from own_weights(module)
    for child in module._modules.values():
        if child is not None:
            yield from all_weights(child)


def layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module's children, looking through torch's lists and dicts."""
    for child in module._modules.values():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from layers_in(child)
        elif child is not None and not isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            yield child
