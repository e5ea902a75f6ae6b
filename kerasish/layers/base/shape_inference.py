"""Shape inference for any code: run it on zeros of two sizes, and see which output sizes move."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from kerasish import config
from kerasish.core import tags, threads, tree
from kerasish.core.owned import state_of, topology_of
from kerasish.core.registry import is_builtin
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import dtype_name
from kerasish.core.tree import Tree
from kerasish.layers.base import precision
from kerasish.layers.base.context import context
from kerasish.layers.base.masking import call_function, call_layer, masks_of
from kerasish.layers.base.spec import Spec
from kerasish.layers.base.torch_modules import all_modules
from kerasish.random import seed_generators

BATCHES = (2, 3)
# Later pairs serve code that needs short inputs (a table of positions) or long ones (many poolings).
LENGTHS = ((32, 64), (4, 8), (192, 256), (1, 2))
_SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)
# How many other sizes are tried for a function and for a module, and the most elements that an input may have.
_TRIES_FOR_FUNCTION, _TRIES_FOR_MODULE, _LARGEST = 400, 40, 2**24

Sizes = tuple[int, ...]


def probe(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Return a Spec for each tensor that `operation` makes from arguments that hold Specs."""
    return probe_with_sizes(operation, args, kwargs)[0]


def probe_with_sizes(
    operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tree, Sizes]:
    """Like `probe`, and also return numbers for the unknown sizes that `operation` accepts."""
    leaves = tree.flatten((args, kwargs))
    specs = [leaf for leaf in leaves if isinstance(leaf, Spec)]
    has_free_length = any(None in spec.shape[1:] for spec in specs)
    # A slice must take a second step in the larger run.
    reach = max([0, *(2 * abs(leaf.step) for leaf in leaves if isinstance(leaf, slice) and leaf.step)])
    errors: list[Exception] = []
    fitting: list[Sizes] = []

    def run(sizes: Sizes) -> list[Tree]:
        """The result in a list, which is empty if the sizes do not fit."""
        try:
            result = _run_on_zeros(operation, args, kwargs, sizes)
        except _SHAPE_ERRORS as error:
            errors.append(error)
            return []
        fitting.append(sizes)
        return [result]

    with leaving_no_trace(operation):
        for short, long in LENGTHS if has_free_length else LENGTHS[:1]:
            first = run((BATCHES[0], short))
            if second := first and run((max(BATCHES[1], reach), max(long, reach))):
                break
        else:
            first, second = _search(run, _choices(leaves, str(errors[0])), isinstance(operation, nn.Module))
    if not second:
        errors[0].add_note(
            "This call ran on zeros to find its output shape. `compute_output_shape` avoids that."
        )
        raise errors[0]
    errors.clear()  # Their tracebacks would keep the callers' symbolic tensors alive.
    results = tree.flatten(tree.map_structure(_common_spec, *first, *second))
    bare = [Spec(x.shape, x.dtype, x.mask_rank, x.remake) if isinstance(x, Spec) else x for x in leaves]
    for index, result in enumerate(results if not state_of(operation) else ()):
        if not isinstance(result, Spec) and (callable(result) or hasattr(result, "__dict__")):
            remake = functools.partial(_remade, operation, tree.pack_as((args, kwargs), bare), index)
            results[index] = Spec((None, None), "object", remake=remake)
    return tree.pack_as(first[0], results), fitting[0]


def _remade(operation: Any, call: Tree, index: int, sizes: Sizes) -> Any:
    with leaving_no_trace(operation):
        return tree.flatten(_run_on_zeros(operation, call[0], call[1], sizes))[index]


def _search(
    run: Callable[[Sizes], list[Tree]], choices: Iterable[Sizes], is_module: bool
) -> tuple[list[Tree], list[Tree]]:
    """Run code that needs certain sizes, and then again with each doubled that is not tied to its value."""
    for sizes in itertools.islice(choices, _TRIES_FOR_MODULE if is_module else _TRIES_FOR_FUNCTION):
        if first := run(sizes):
            break
    else:
        return [], []
    if second := run(tuple(2 * size for size in sizes)):
        return first, second
    for axis in range(len(sizes)):
        larger = (*sizes[:axis], 2 * sizes[axis], *sizes[axis + 1 :])
        if result := run(larger):
            second, sizes = result, larger
        elif is_module and axis == 0:  # A module must take any batch.
            return [], []
    return first, second or first


def _choices(leaves: list[Any], complaint: str) -> Iterator[Sizes]:
    """Yield sizes made from the numbers in a call's arguments and in its complaint, the fewest changes first."""
    specs = [leaf for leaf in leaves if isinstance(leaf, Spec)]
    axes = sorted({axis for spec in specs for axis, size in enumerate(spec.shape) if size is None})
    # A batch as large as another axis would let through code that mixes the two up.
    batches = _candidates(
        n
        for leaf in leaves
        for n in (leaf.shape[:1] if isinstance(leaf, Spec) else getattr(leaf, "shape", [leaf]))
    )
    known = [size for spec in specs for size in spec.shape]
    lengths = _candidates([*map(int, re.findall(r"\d+", complaint)), *known, *batches[:-2]])
    usual = next(n for n in itertools.count(2) if n not in lengths), *[LENGTHS[0][0]] * max([1, *axes])
    if any(spec.shape[:1] != (None,) and None in spec.shape for spec in specs):
        yield usual[:1]  # Its batch is on a later axis, as in the state of torch's LSTM.
    for count in range(1, len(axes) + 1):
        for changed in itertools.combinations(reversed(axes), count):
            for values in itertools.product(*[lengths if axis else batches for axis in changed]):
                change = dict(zip(changed, values, strict=True))
                sizes = tuple(change.get(axis, size) for axis, size in enumerate(usual))
                if all(math.prod(spec.sized(*sizes)) <= _LARGEST for spec in specs):
                    yield sizes


def _candidates(values: Iterable[object]) -> list[int]:
    """The sizes among `values`, then one that all of them divide, and one beyond them all."""
    sizes = [value for value in dict.fromkeys(v for v in values if type(v) is int) if value > 1]
    return [*sizes, math.lcm(*sizes), 2 * max(sizes)] if sizes else []


def _run_on_zeros(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes) -> Tree:
    with on_zeros(operation, args, kwargs, sizes) as (args, kwargs):
        if isinstance(operation, nn.Module):
            run = functools.partial(call_layer, operation, *args, **kwargs)
        else:
            run = functools.partial(call_function, operation, args, kwargs)
        try:
            return run()
        except torch.linalg.LinAlgError:
            with Invertible():
                return run()


class Invertible(TorchFunctionMode):
    """A matrix of zeros has no inverse. The identity gives a result of the same shape."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and function.__name__.removeprefix("linalg_") in ("inv", "inverse", "solve", "cholesky"):
            matrix = torch.zeros_like(args[0])
            matrix.diagonal(0, -2, -1).fill_(1)
            args = matrix, *args[1:]
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def on_zeros(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes) -> Iterator[Any]:
    """Give a `with` block the arguments with zeros in place of each Spec, and `sizes` for its unknown ones."""
    device = _device_of(operation)
    args, kwargs = _zeros_for((args, kwargs), sizes, device)
    types = {getattr(leaf, "dtype", None) for leaf in tree.flatten(args)} & {torch.float16, torch.bfloat16}
    with contextlib.ExitStack() as stack:
        if types and not state_of(operation):  # As the mixed model around it will run it.
            stack.enter_context(precision.computing_in(types.pop(), device))
        yield args, kwargs


def _zeros_for(specs: Tree, sizes: Sizes, device: torch.device, placeholder: bool = False) -> Tree:
    return tree.map_structure(
        lambda x: x.zeros(sizes, device, placeholder) if isinstance(x, Spec) else x, specs
    )


def with_inferred_masks(layer: Any, inputs: Tree, outputs: Tree, mask: Tree = None) -> Tree:
    """Note on the output Specs the masks that the layer will give them. `mask` is one given in the call."""
    specs = [leaf for leaf in tree.flatten(inputs) if isinstance(leaf, Spec)]
    if layer.makes_mask or mask is not None or any(spec.mask_rank is not None for spec in specs):
        zeros, mask = _zeros_for((inputs, mask), (2, 4), layer.device, placeholder=True)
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
    # An axis that is empty in both runs waits for longer inputs, or for other values than zeros.
    shape = tuple(a if a == b != 0 else None for a, b in zip(first.shape, second.shape, strict=True))
    is_text = isinstance(first, np.ndarray) and first.dtype.kind in "USO"
    mask = tags.get_mask(first)
    return Spec(shape, "string" if is_text else dtype_name(first.dtype), None if mask is None else mask.ndim)


@contextlib.contextmanager
def leaving_no_trace(operation: object) -> Iterator[None]:
    """Run in eval mode without gradients, and put modes, buffers and random generators back afterwards."""
    module = operation if isinstance(operation, nn.Module) else nn.Module()
    with threads.turn(module, alone=True), Rollback() as rollback:
        members = all_modules(module)
        rollback.add(setattr, context, "probed_buffers", outer := context.probed_buffers)
        rollback.add(_reset, module, module.training, [(member, member.training) for member in members])
        rollback.keep_generators(seed_generators(members))
        # Weights that are made in the meantime keep their draws, or the next layer would get the same ones.
        if all(getattr(m, "built", True) for m in members) and not any(map(is_lazy, module.parameters())):
            rollback.keep_draws(_device_of(operation), may_hide_draws=not all(map(_is_ours, members)))
        buffers = context.probed_buffers = Rollback()
        buffers.keep_tensors(buffer for buffer in module.buffers() if not is_lazy(buffer))
        for trial in filter(None, (rollback, outer)):  # The outer trial may go on to change new buffers.
            trial.add(buffers.restore)
        module.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield


def _is_ours(module: Any) -> bool:
    """Whether it runs neither a user's class or function, nor a function in a graph."""
    keys = getattr(topology_of(module), "node_keys", None) or {}
    runs_user_code = state_of(module) and module.kerasish_class.runs_user_code
    return is_builtin(module) and not runs_user_code and all(keys.values())


def _reset(module: nn.Module, own_mode: bool, modes: list[tuple[nn.Module, bool]]) -> None:
    module.train(own_mode)  # For the members that are new.
    for member, mode in modes:
        member.training = mode
    for state in filter(None, map(state_of, all_modules(module))):
        state.added_losses.clear()
