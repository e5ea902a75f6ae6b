"""Shape inference for any code: run it on zeros of two sizes, and see which output sizes move."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from kerasish import config, tags, tree
from kerasish.layers import precision
from kerasish.layers.calling import context, masks_of
from kerasish.layers.spec import Spec
from kerasish.layers.weighted import WeightedModule, all_modules
from kerasish.random import SeedGenerator
from kerasish.tensors import dtype_name
from kerasish.tree import Tree

BATCHES = (2, 3)
# Later pairs serve code that needs short inputs (a table of positions) or long ones (many poolings).
LENGTHS = ((32, 64), (4, 8), (192, 256), (1, 2))


def probe(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Return a Spec for each tensor that `operation` makes from arguments that hold Specs."""
    specs = [leaf for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, Spec)]
    has_free_length = any(None in spec._shape[1:] for spec in specs)
    errors = []
    with leaving_no_trace(operation):
        for lengths in LENGTHS if has_free_length else LENGTHS[:1]:
            try:
                runs = [
                    run_on_zeros(operation, args, kwargs, *sizes)
                    for sizes in zip(BATCHES, lengths, strict=True)
                ]
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                errors.append(error)
            else:
                return tree.map_structure(_common_spec, *runs)
    errors[0].add_note("This call ran on zeros to find its output shape. `compute_output_shape` avoids that.")
    raise errors[0]


def run_on_zeros(
    operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], batch: int, length: int
) -> Tree:
    """Call `operation` with zeros in place of each Spec."""
    try:
        return _run(operation, args, kwargs, batch, length)
    except torch.linalg.LinAlgError:
        with _Invertible():
            return _run(operation, args, kwargs, batch, length)


class _Invertible(TorchFunctionMode):
    """A matrix of zeros has no inverse. The identity gives a result of the same shape."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and function.__name__.removeprefix("linalg_") in ("inv", "inverse", "solve", "cholesky"):
            matrix = torch.zeros_like(args[0])
            matrix.diagonal(0, -2, -1).fill_(1)
            args = matrix, *args[1:]
        return function(*args, **(kwargs or {}))


def _run(
    operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], batch: int, length: int
) -> Tree:
    device = _device_of(operation)
    args, kwargs = tree.map_structure(
        lambda leaf: leaf.zeros(batch, length, device) if isinstance(leaf, Spec) else leaf, (args, kwargs)
    )
    types = {getattr(leaf, "dtype", None) for leaf in tree.flatten(args)} & {torch.float16, torch.bfloat16}
    if not types or isinstance(operation, WeightedModule):
        return operation(*args, **kwargs)
    with precision.computing_in(types.pop(), device):  # As the mixed model around it will run it.
        return operation(*args, **kwargs)


def with_inferred_masks(layer: Any, inputs: Tree, outputs: Tree, mask: Tree = None) -> Tree:
    """Note on the output Specs the masks that the layer will give them. `mask` is one given in the call."""
    specs = [leaf for leaf in tree.flatten(inputs) if isinstance(leaf, Spec)]
    if layer.makes_mask or mask is not None or any(spec.mask_rank is not None for spec in specs):
        zeros, mask = tree.map_structure(
            lambda leaf: leaf.zeros(2, 4, layer.device, placeholder=True) if isinstance(leaf, Spec) else leaf,
            (inputs, mask),
        )
        masks = layer.compute_mask(zeros, masks_of(zeros) if mask is None else mask)
        for output, mask in zip(tree.flatten(outputs), tree.flatten(masks), strict=False):
            output.mask_rank = None if mask is None else mask.ndim
    return outputs


def _device_of(operation: Any) -> torch.device:
    if isinstance(getattr(operation, "device", None), torch.device):
        return operation.device
    weights = [*operation.parameters(), *operation.buffers()] if isinstance(operation, nn.Module) else []
    return weights[0].device if weights else config.default_device()


def _common_spec(first: Any, second: Any) -> Any:
    if not isinstance(first, (Tensor, np.ndarray)):
        return first
    shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    is_text = isinstance(first, np.ndarray) and first.dtype.kind in "USO"
    mask = tags.get_mask(first)
    return Spec(shape, "string" if is_text else dtype_name(first.dtype), None if mask is None else mask.ndim)


@contextlib.contextmanager
def leaving_no_trace(operation: object) -> Iterator[None]:
    """Run in eval mode without gradients, and put modes, buffers and random generators back afterwards."""
    module = operation if isinstance(operation, nn.Module) else nn.Module()
    members = all_modules(module)
    own_mode, modes = module.training, [member.training for member in members]
    streams = [
        value for member in members for value in vars(member).values() if isinstance(value, SeedGenerator)
    ]
    stream_states = [stream.get_state() for stream in streams]
    # Weights that are made in the meantime keep their draws, or the next layer would get the same ones.
    is_built = all(getattr(member, "built", True) for member in members) and not any(
        map(is_lazy, module.parameters())
    )
    device = _device_of(operation)
    outer = context.probed_buffers
    saved = context.probed_buffers = [
        (buffer, buffer.clone()) for buffer in module.buffers() if not is_lazy(buffer)
    ]
    module.eval()
    try:
        devices = [device] if device.type == "cuda" else []
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices, enabled=is_built):
            yield
    finally:
        for buffer, value in reversed(saved):
            buffer.data.copy_(value)
        context.probed_buffers = outer if outer is None else outer + saved
        for stream, state in zip(streams, stream_states, strict=True):
            stream.set_state(state)
        module.train(own_mode)
        for member, mode in zip(members, modes, strict=True):
            member.training = mode
        for member in all_modules(module):
            vars(member).get("_added_losses", []).clear()
