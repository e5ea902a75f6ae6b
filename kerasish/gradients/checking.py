"""`check_gradients`: the whole model against central differences, then each layer alone."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import config
from kerasish.core import arguments, tree
from kerasish.core.tags import copied
from kerasish.core.tensors import to_tensor
from kerasish.core.tree import Tree
from kerasish.data.block import named_leaves
from kerasish.gradients import backpropagation
from kerasish.gradients.batch import Batch, as_leaf, is_float, layer_names
from kerasish.gradients.differences import Comparison, Function, compare
from kerasish.gradients.tables import cell, table
from kerasish.layers import LIF, Layer
from kerasish.losses.wrappers import name_of
from kerasish.models import Model
from kerasish.optimizers import curvature
from kerasish.training.snapshot import Snapshot
from kerasish.training.user_code import overrides

THE_LOSS = "the loss"


@dataclasses.dataclass(repr=False)
class GradientReport:
    """The outcome of `check_gradients`. Printing it shows a table.

    Attributes:
        subject: What was differentiated.
        rows: A comparison for each weight and each float input.
        faults: For each layer whose own backward pass is wrong, the comparison that shows it.
    """

    subject: str
    rows: list[Comparison]
    faults: dict[str, Comparison] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no gradient is wrong, NaN or infinite."""
        return not self.faults and all(row.ok for row in self.rows)

    @property
    def layer_at_fault(self) -> str | None:
        """The name of the first layer at fault, "the loss", or None."""
        return next(iter(self.faults), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        titles = ("Gradient for", "Shape", "At", "Autograd", "Differences", "By hand", "Error", "Verdict")
        cells = [
            (
                row.name,
                str(row.shape),
                "" if row.autograd is None else "mixture" if row.index is None else str(list(row.index)),
                *(cell(value, " .6e") for value in (row.autograd, row.differences, row.by_hand)),
                cell(row.error, ".0e"),
                row.verdict if row.ok else row.verdict.upper(),
            )
            for row in self.rows
        ]
        return "\n".join([f"Gradients of {self.subject}", table(titles, cells), *self._conclusions()])

    def _conclusions(self) -> Iterator[str]:
        for name, row in self.faults.items():
            how = "NaN or infinite"
            if row.differences is not None:
                how = f"{row.autograd:.6g}, not {row.differences:.6g}"
            where = name if name == THE_LOSS else f"layer '{name}'"
            yield f"At fault: {where}. A derivative for {row.name} comes out as {how}."
        if self.ok:
            measured = sum(row.verdict == "ok" for row in self.rows)
            yield f"No fault found. {measured} of {len(self.rows)} gradients could be measured, and agree."
        elif not self.faults:
            yield "Look for a wrong `backward`, `detach`, `no_grad` or NumPy in code outside any layer."


def check_gradients(
    model: nn.Module | Callable[..., Tree],
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: Tree = None,
    training: bool = True,
    rows: int = 32,
    seed: int = 0,
) -> GradientReport:
    """Compare autograd with central differences in float64, for every trainable weight and float input.

    The work is done on a copy, with the same random draws in every pass. Print the report to see a table.
    Spikes have no derivative, so the copy's `LIF` layers give the smooth step that their surrogate stands for.

    Args:
        model: A model, a layer or a torch module. Or a function or `torch.autograd.Function`, which is called
            as `f(x)`, as `f(x, y)`, or for a tuple as `f(*x)`.
        x: Anything that `fit` takes.
        y: The targets. Without them, a random mixture of the outputs stands in for a loss that needs some.
        sample_weight: As in `fit`.
        loss: By default the compiled loss, else half the squared error, or for labels the cross-entropy.
        training: Whether dropout and batch statistics are on.
        rows: How many of the first rows to use.
        seed: Chooses the directions that are probed.
    """
    generator = torch.Generator().manual_seed(arguments.integer("seed", seed, 0))
    on_cpu = torch.device("cpu") if config.default_device().type == "mps" else contextlib.nullcontext()
    with Snapshot(nn.Module()), on_cpu, torch.inference_mode(False), torch.enable_grad():
        if isinstance(model, nn.Module):
            batch = Batch.read(_twin(model), x, y, sample_weight, arguments.integer("rows", rows))
            with batch.differentiating(training):
                report = _check_model(batch, loss, generator)
        elif not callable(model):
            raise TypeError(f"Expected a model, a layer or a function, but got {model!r}.")
        elif loss is not None or sample_weight is not None:
            raise ValueError("`loss` and `sample_weight` apply to models. Put them inside your function.")
        else:
            given = (*(x if isinstance(x, tuple) else (x,)), *(() if y is None else (y,)))
            report = _check_function(model, given, generator)
    if all(row.verdict == "frozen" for row in report.rows):
        raise ValueError("There is nothing to check: no trainable weight, and no input that holds floats.")
    return report


class _Alone(Model):
    """A layer or torch module as a model."""

    leaves_inputs_alone = False

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(name=vars(layer).get("name", type(layer).__name__))
        self.layer = layer

    def call(self, inputs: Tree) -> Tree:  # type: ignore[override]
        spreads = isinstance(inputs, tuple) and not isinstance(self.layer, Layer)
        return self.layer(*inputs) if spreads else self.layer(inputs)


def _twin(model: nn.Module) -> Model:
    """Return a float64 copy, without the optimizer's state or the history."""
    memo: dict[int, object] = {}
    for module in model.modules():
        if isinstance(module, Model):
            memo |= {id(module.optimizer): None, id(module.history): None}
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these.
                memo[id(value)] = value.detach().clone()
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        if isinstance(module, LIF):
            module.smooth = True
    twin = twin if isinstance(twin, Model) else _Alone(twin)
    is_on_mps = twin.device.type == "mps" or any(weight.is_mps for weight in twin.weights)
    return (twin.cpu() if is_on_mps else twin).double()


def _vector(outputs: Tree) -> Tensor:
    parts = list(filter(is_float, tree.flatten(outputs)))
    return curvature.flat(parts) if parts else torch.zeros(1, dtype=torch.float64)


def _repeatable(function: Callable[[], Tree], start: Snapshot, what: str) -> Function:
    """Return the function's finite outputs as one vector, from the same state and draws at every call."""

    def run() -> Tensor:
        start.restore()
        return _vector(function())

    first = run().detach()
    if first.isnan().any() or not first.isfinite().any():
        raise ValueError(f"The value of {what} is NaN or infinite on this data, so it has no gradient.")
    if not torch.allclose(first, run(), rtol=1e-9, atol=1e-12):
        raise ValueError(
            f"The value of {what} changes from call to call, so differences mean nothing. Keep state in "
            "weights, draw from torch's or NumPy's global generator, or pass `training=False`."
        )
    finite = first.isfinite()
    return run if finite.all() else lambda: run()[finite]


def _check_function(
    function: Callable[..., Tree], given: tuple[Any, ...], generator: torch.Generator
) -> GradientReport:
    def as_argument(value: Any) -> Any:
        is_array = isinstance(value, (Tensor, np.ndarray, list)) or (len(given) == 1 and np.isscalar(value))
        if not is_array:
            return value
        is_real = to_tensor(value).is_floating_point()
        return as_leaf(to_tensor(value, "float64" if is_real else None))

    values, what = list(map(as_argument, given)), f"'{name_of(function)}'"
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    tensors = {f"argument {place}": value for place, value in enumerate(values) if is_float(value)}

    def call() -> Tree:
        result = curvature.call_on_tensors(function, *map(copied, values))
        if tensors and not any(map(is_float, tree.flatten(result))):
            raise ValueError(f"{what} must return a tensor of floats to have a gradient, not {result!r:.80}.")
        return result

    run = _repeatable(call, Snapshot(nn.Module()), what)
    return GradientReport(what, compare(run, tensors, [list(tensors.values())], generator))


def _check_model(batch: Batch, loss: Tree, generator: torch.Generator) -> GradientReport:
    model = batch.model
    has_own_loss = model.compiled and overrides(model, "compute_loss")
    has_loss = batch.y is not None or loss is not None or has_own_loss
    function = batch.with_loss(loss).loss if has_loss else lambda: (batch.outputs(), model.losses)
    what = f"{batch.loss_name if has_loss else 'the outputs'} of '{model.name}' on {batch.rows} rows"
    start = Snapshot(model)
    run = _repeatable(function, start, what)
    names = layer_names(model)
    weights = _named_weights(model, names)
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    inputs = {name: leaf for name, leaf in named_leaves(batch.x, "x") if is_float(leaf)}
    # Inputs move last, because that unmasks their padding.
    nudges = [list(trainable.values()), [*trainable.values(), *inputs.values()]]
    by_hand = functools.partial(backpropagation.gradients_if_possible, batch) if has_loss else dict
    found = {row.name: row for row in compare(run, inputs | trainable, nudges, generator, by_hand)}
    rows = [
        found.get(name) or Comparison(name, tuple(tensor.shape), "frozen")
        for name, tensor in (inputs | weights).items()
        if tensor.numel()
    ]
    faults = _layer_faults(_calls(run, names), names, generator)
    if has_loss and batch.objective is not None and batch.objective.is_custom:
        start.restore()
        measure = functools.partial(batch.objective.measure, batch.y)
        call = Call((batch.outputs(), batch.sample_weight, []), {}, start)
        if fault := _fault_in(lambda *parts: measure(*parts).total, call, {}, generator, first_only=True):
            faults[THE_LOSS] = fault
    if not faults and inputs and all(found[name].verdict == "ok" for name in inputs if name in found):
        # The way back to the inputs is sound, so a weight's wrong gradient is made where the weight is.
        faults = {row.name.rpartition("/")[0] or model.name: row for row in rows if not row.ok}
    return GradientReport(what, rows, faults)


def _named_weights(root: nn.Module, names: dict[nn.Module, str]) -> dict[str, Tensor]:
    found: dict[Tensor, str] = {}
    for module in root.modules():
        for key, weight in module.named_parameters(recurse=False):
            if weight.is_floating_point():
                found.setdefault(weight, f"{names.get(module, '')}/{key}".lstrip("/"))
    return {name: weight for weight, name in found.items()}


class Call(NamedTuple):
    """What a layer was given, and the state that it began in."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    start: Snapshot


def _calls(run: Function, names: dict[nn.Module, str]) -> dict[nn.Module, list[Call]]:
    """Run the model, and keep each layer's first and last call: a cell has one for every time step."""
    calls: dict[nn.Module, list[Call]] = {}

    def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = tree.map_structure(as_leaf, (args, kwargs))
        calls.setdefault(module, [])[1:] = [Call(args, kwargs, Snapshot(module))]

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True, prepend=True))
        run()
    return calls


def _layer_faults(
    calls: dict[nn.Module, list[Call]], names: dict[nn.Module, str], generator: torch.Generator
) -> dict[str, Comparison]:
    """Check each layer alone. That also finds faults whose effect on the loss is too small to measure."""
    faults: dict[nn.Module, Comparison] = {}
    # Children come first, and a layer is not blamed for theirs.
    for module in sorted(calls, key=lambda module: len(list(module.modules()))):
        if faults.keys().isdisjoint(module.modules()):
            judged = {weight for child in calls if child is not module for weight in child.parameters(False)}
            named = _named_weights(module, names)
            weights = {name: w for name, w in named.items() if w.requires_grad and w not in judged}
            for call in calls[module]:
                if fault := _fault_in(module, call, weights, generator):
                    faults[module] = fault
    return {names[module]: faults[module] for module in calls if module in faults}


def _fault_in(
    function: Callable[..., Tree],
    call: Call,
    weights: dict[str, Tensor],
    generator: torch.Generator,
    first_only: bool = False,
) -> Comparison | None:
    args, kwargs = tree.map_structure(as_leaf, (call.args, call.kwargs))
    free = {} if first_only else {key: value for key, value in kwargs.items() if "mask" not in key}
    leaves = [leaf for leaf in tree.flatten((args[:1] if first_only else args, free)) if is_float(leaf)]
    inputs = {f"input {place}" if len(leaves) > 1 else "its input": x for place, x in enumerate(leaves)}

    def run() -> Tensor:
        call.start.restore()
        own_args, own_kwargs = tree.map_structure(copied, (args, kwargs))
        return _vector(function(*own_args, **own_kwargs)).nan_to_num(torch.nan, 0, 0)

    # Off the exact inputs, zeros among them hide no part of the backward pass.
    nudged = [*leaves, *weights.values()]
    rows = compare(run, inputs | weights, [nudged], generator, nudge_all=True)
    return next((row for row in rows if not row.ok), None)
