"""The losses and metrics that `compile` was given, matched to a model's outputs."""

import copy
import functools
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasish import losses, metrics
from kerasish.core import arguments, settings, tags, tree
from kerasish.core.tensors import as_float64, off_mps, widened
from kerasish.core.tree import Tree
from kerasish.core.variable import Variable
from kerasish.data import Block
from kerasish.losses import Loss
from kerasish.metrics import Mean, Metric
from kerasish.metrics.lookup import follow
from kerasish.training.structures import Outputs


class Measurement(NamedTuple):
    """A batch's total loss, and for each output with a loss its value and what that was averaged over."""

    total: Tensor
    values: list[Tensor]
    counts: list[Tensor | None]


class Term(NamedTuple):
    """One share of the loss: that of an output, or of a `branch` of nested outputs that starts with it."""

    position: int
    name: str
    loss: Loss
    weight: float
    branch: Tree = None

    def among(self, each: list[Tree]) -> Tree:
        """Return what this term reads, given a member for each output."""
        return tree.map_structure(each.__getitem__, self.position if self.branch is None else self.branch)


class Objective:
    """The weighted sum of each output's loss. It learns the outputs' names from the first prediction."""

    def __init__(self, loss: Tree, loss_weights: Tree) -> None:
        self.losses = tree.map_present(losses.as_loss, loss)
        self.weights = tree.map_present(functools.partial(arguments.number, "loss_weights"), loss_weights)
        self.outputs, self.is_matched = Outputs([], None), False
        self.terms: list[Term] = []

    @property
    def is_empty(self) -> bool:
        return all(loss is None for loss in tree.flatten(self.losses))

    @property
    def is_custom(self) -> bool:
        return any(term.loss.is_custom for term in self.terms)

    @property
    def classifies(self) -> bool:
        kinds = {loss.target_kind for loss in tree.flatten(self.losses) if loss is not None}
        return not kinds.isdisjoint(("binary", "categorical", "sparse"))

    def match(self, y_pred: Tree, layer_names: list[str] | None) -> None:
        self.outputs = outputs = Outputs(y_pred, layer_names)
        each_loss = outputs.each_or_shared(self.losses, "losses")
        each_weight = outputs.each_or_shared(self.weights, "loss weights")
        terms = []
        for position, name in enumerate(outputs.names):
            own = _weighted_losses(name, each_loss[position], each_weight[position])
            for loss, factor in own:
                key, branch = _branch_read_by(loss, self.losses, outputs, position)
                label = key or (f"{name}_{loss.name}" if len(own) > 1 else name)
                if branch is None or position == tree.flatten(branch)[0]:
                    terms.append(Term(position, label, loss, 1.0 if factor is None else factor, branch))
        self.terms, self.is_matched = terms, True

    def targets(self, y: Tree) -> list[Tree]:
        """Return each output's target. One that has a loss must have a target."""
        is_one = isinstance(y, Tensor) or (self.is_custom and len(tree.flatten(y)) > 1)
        if is_one and len(self.outputs.names) == 1:
            return [y]
        found = [None] * len(self.outputs.names) if y is None else self.each(y, "targets")
        for term in self.terms:
            if found[term.position] is None:
                raise ValueError(
                    f"Output '{term.name}' has the loss '{term.loss.name}', but got no targets. Pass `y`."
                )
        return found

    def sample_weights(self, given: Tree) -> list[Tree]:
        """Return each output's sample weights. A single array serves them all."""
        is_shared = not isinstance(given, (dict, list, tuple))
        return [given] * len(self.outputs.names) if is_shared else self.each(given, "sample weights")

    def each(self, given: Tree, what: str) -> list[Tree]:
        """Return a member of `given` for each output. A list may leave out the outputs without a loss."""
        count, members = len(self.outputs.names), tree.as_list(given)
        judged = sorted({term.position for term in self.terms})
        is_flat = not any(isinstance(member, (dict, list, tuple)) for member in members)
        is_ordered = len(judged) == 1 or not self.outputs.is_keyed
        if is_flat and is_ordered and len(members) == len(judged) < count:
            found = dict(zip(judged, members, strict=True))
            return [found.get(position) for position in range(count)]
        return self.outputs.each(given, what, optional=True)

    def check_labels(self, y: Tree, y_pred: Tree) -> None:
        """Refuse class numbers that an output has no score for."""
        targets, predictions = self.targets(y), self.outputs.flatten(y_pred)
        for term in (term for term in self.terms if term.loss.target_kind == "sparse"):
            output = predictions[term.position]
            term.loss.check_targets(targets[term.position], tuple(output.shape), tags.get_mask(output))

    def measure(self, y: Tree, y_pred: Tree, sample_weight: Tree, penalties: list[Tensor]) -> Measurement:
        """Return the loss of a batch. This looks at no values, so it can be recorded."""
        targets, predictions = self.targets(y), self.outputs.flatten(y_pred)
        weights = self.sample_weights(sample_weight)
        values, counts, addends = [], [], []
        for term in self.terms:
            target, prediction = term.among(targets), term.among(predictions)
            value, count = term.loss.measure(target, prediction, weights[term.position])
            values.append(value)
            counts.append(count)
            addends.append(settings.times(value, term.weight))
        if not all(isinstance(penalty, Tensor) for penalty in penalties):
            raise TypeError(
                "A regularizer returned no tensor, so it would have no gradient. Compute it with `kerasish.ops` "
                "or torch's functions, not NumPy's."
            )
        addends += [penalty.sum() if penalty.ndim else penalty for penalty in penalties]
        if not addends:
            raise ValueError("There is no loss. Pass `loss` to `compile`, or call `add_loss` in a layer.")
        return Measurement(functools.reduce(torch.add, addends), values, counts)


def _weighted_losses(name: str, given: Tree, weight: Tree) -> list[tuple[Loss, float | None]]:
    """Pair the losses of one output, of which a list may hold several, with their weights."""
    own, weights = tree.flatten(given), tree.flatten(weight)
    if len(weights) not in (1, len(own)):
        raise ValueError(f"Output '{name}' has {len(own)} losses, but {len(weights)} `loss_weights`.")
    pairs = zip(own, weights * len(own), strict=False)
    return [(loss, factor) for loss, factor in pairs if loss is not None]


def _branch_read_by(loss: Loss, given: Tree, outputs: Outputs, position: int) -> tuple[str | None, Tree]:
    """A user's loss that stands where the outputs branch gets them together, as in Keras."""
    takes_branches = loss.is_custom and not isinstance(loss, losses.TorchLoss)
    return outputs.branch_around(position, given) if takes_branches else (None, None)


class LossTracker(Mean):
    """The running mean of the loss, which does not depend on how the rows are cut into batches.

    Each output's loss is averaged over its own unmasked elements, and the penalties over rows.
    """

    def __init__(self) -> None:
        super().__init__(name="loss")
        self.parts: list[tuple[float, Mean]] = []
        self._holds_only_penalties = False

    def track(self, terms: list[Term]) -> None:
        """Keep a mean for each output's loss as well, if there are several."""
        # A weight that may change from step to step leaves its term in the total, with the penalties.
        weights = [0.0 if isinstance(term.weight, settings.Reading) else term.weight for term in terms]
        means = [Mean(name=f"{term.name}_loss") for term in terms if len(terms) > 1]
        self.parts = list(zip(weights, means, strict=False))

    def add(self, measurement: Measurement, rows: int) -> None:
        """Count one batch of `rows` rows, or as many as the measurement's tensors are long."""
        total, values, counts = measurement
        total = off_mps(total)
        if self.parts and values:
            self.add_parts(measurement, rows)
            pairs = zip(self.parts, values, strict=True)
            total = total.double() - sum(weight * as_float64(value) for (weight, _), value in pairs)
            self._holds_only_penalties = True
        count = counts[0] if len(counts) == 1 and not self.parts else None
        if count is None and total.device == self.total.device:  # The usual case, in a tenth of the time.
            self.total.add_(total.sum(dtype=torch.float64), alpha=rows)
            self.count.add_(rows * total.numel())
        else:
            self.update_state(total, _weight(total, rows, count))

    def add_parts(self, measurement: Measurement, rows: int) -> None:
        for (_, part), value, count in zip(self.parts, measurement.values, measurement.counts, strict=False):
            part.update_state(value.detach(), _weight(value, rows, count))

    def result(self) -> Tensor:
        parts = self.parts if self._holds_only_penalties else []
        return sum((weight * part.result() for weight, part in parts), super().result())

    def reset_state(self) -> None:
        super().reset_state()
        self._holds_only_penalties = False


def _weight(value: Tensor, rows: int, count: Tensor | None) -> Tensor:
    """What a batch counts for. It is made in place, since copying a number to a GPU waits for the GPU."""
    return off_mps(value).new_full((), rows, dtype=torch.float64) if count is None else count


class CompiledMetrics(Metric):
    """The `metrics` and `weighted_metrics` of every output, as one metric whose result is a dict."""

    def __init__(self, plain: Tree, weighted: Tree, objective: Objective, names: list[str] | None) -> None:
        super().__init__(name="compile_metrics")
        for identifier in tree.flatten((plain, weighted)):
            if isinstance(identifier, str) and identifier not in ("accuracy", "acc", "crossentropy", "ce"):
                metrics.get(identifier)  # A misspelt name is refused now, not at the first batch.
        self._specs, self._objective, self._layer_names = (plain, weighted), objective, names
        self._entries: dict[str, tuple[int, Metric, bool]] = {}
        self.is_matched = False
        self._forms: dict[Metric, tuple[int, bool] | None] = {}

    @property
    def metrics(self) -> list[Metric]:
        return [metric for _, metric, _ in self._entries.values()]

    @property
    def variables(self) -> list[Variable]:
        return [variable for metric in self.metrics for variable in metric.variables]

    @property
    def additive(self) -> bool:
        return all(metric.additive for metric in self.metrics)

    @property
    def named(self) -> dict[str, Metric]:
        """The metrics under their names in the logs."""
        return {name: metric for name, (_, metric, _) in self._entries.items()}

    def match(self, y: Tree, y_pred: Tree) -> None:
        """Make the metrics. What "accuracy" means depends on the loss and on the shapes."""
        objective = self._objective
        if not objective.is_matched:
            objective.match(y_pred, self._layer_names)
        outputs = objective.outputs
        targets, predictions = objective.targets(y), outputs.flatten(y_pred)
        entries: dict[str, tuple[int, Metric, bool]] = {}
        for spec, is_weighted in zip(self._specs, (False, True), strict=True):
            for position, identifiers in enumerate(_for_each_output(spec, outputs, targets)):
                name, target, prediction = outputs.names[position], targets[position], predictions[position]
                for identifier in (one for one in tree.flatten(identifiers) if one is not None):
                    if target is None:
                        raise ValueError(f"Output '{name}' has metrics, but got no targets.")
                    if any(identifier is metric for _, metric, _ in entries.values()):
                        identifier = copy.deepcopy(identifier)
                    metric = metrics.for_output(identifier, self._loss_of(position), target, prediction)
                    prefix = f"{name}_" if len(outputs.names) > 1 else ""
                    if is_weighted and prefix + metric.name in entries:
                        prefix += "weighted_"
                    entries[unused(prefix + metric.name, {"loss", *entries})] = position, metric, is_weighted
        self._entries, self.is_matched = entries, True
        self._forms = {metric: _form(targets[position]) for position, metric, _ in entries.values()}

    def _loss_of(self, position: int) -> Loss | None:
        terms = self._objective.terms
        return next((term.loss for term in terms if term.position == position and term.branch is None), None)

    def check_shapes(self, y: Tree, y_pred: Tree) -> None:
        """Let built-in metrics refuse a batch now, and not after the first step."""
        if self.additive:
            try:
                self.update_state(y, y_pred)
            except ValueError:
                self.is_matched = False
                raise
            finally:
                self.reset_state()

    @property
    def has_accuracy(self) -> bool:
        """Whether a metric says that the targets are classes, whatever the loss is."""
        names = (getattr(metric, "name", metric) for metric in tree.flatten(self._specs))
        return any(isinstance(name, str) and (name == "acc" or "accuracy" in name) for name in names)

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None, steps: int = 1) -> None:
        """Count a batch, or `steps` equal batches that have been concatenated."""
        if not self.is_matched:
            self.match(y_true, y_pred)
        targets = self._objective.targets(y_true)
        predictions = list(map(widened, self._objective.outputs.flatten(y_pred)))
        weights = self._objective.sample_weights(sample_weight)
        for position, metric, is_weighted in self._entries.values():
            if (form := _form(targets[position])) != self._forms[metric]:
                follow(metric, self._loss_of(position), targets[position], predictions[position])
                self._forms[metric] = form
            whole = targets[position], predictions[position], weights[position] if is_weighted else None
            for step in range(1 if metric.additive else steps):
                target, prediction, weight = whole if metric.additive else batch_of(whole, step, steps)
                # As in Keras, a user's metric need not take weights if it is given none.
                options = {} if weight is None else {"sample_weight": weight}
                metric.update_state(target, prediction, **options)

    def result(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, metric in self.named.items():
            result, prefix = metric.result(), name.removesuffix(metric.name)
            if isinstance(result, dict):
                results |= {prefix + key: value for key, value in result.items()}
            else:
                results[name] = result
        return results

    def reset_state(self) -> None:
        for metric in self.metrics:
            metric.reset_state()


def block_of(block: Block, step: int) -> Block:
    """Return one of a block's batches."""
    x, y, sample_weight = batch_of(block[:3], step, block.batches)
    return Block(x, y, sample_weight, 1)


def batch_of(data: Tree, step: int, steps: int) -> Tree:
    """Return one of `steps` equal batches that have been concatenated, with its masks and logits."""

    def cut(leaf: Tensor) -> Tensor:
        rows = slice(step * (len(leaf) // steps), (step + 1) * (len(leaf) // steps))
        mask = tags.get_mask(leaf)
        piece = tags.rearranged(lambda whole: whole[rows], leaf)
        return piece if mask is None else tags.with_mask(piece, mask[rows])

    return data if steps == 1 else tree.map_present(cut, data)


def _form(target: Tree) -> tuple[int, bool] | None:
    """What tells labels from rows of scores. Some losses take either, as mixup's training and validation do."""
    return (target.ndim, target.shape[-1:] == (1,)) if isinstance(target, Tensor) else None


def _for_each_output(spec: Tree, outputs: Outputs, targets: list[Tree]) -> list[Tree]:
    """A dict names outputs, and a list as long as the outputs has a member for each.

    Anything else is for all that have targets.
    """
    count = len(outputs.names)
    is_list = isinstance(spec, (list, tuple))
    has_groups = is_list and count > 1 and any(isinstance(member, (list, tuple)) for member in spec)
    if isinstance(spec, dict) or has_groups or (is_list and len(spec) == count > 1):
        return outputs.each(spec, "metrics", optional=True)
    has_targets = any(target is not None for target in targets)
    return [None if target is None and has_targets else spec for target in targets]


def unused(name: str, taken: Collection[str]) -> str:
    """Return a name for the logs, with a number if it is taken."""
    if name not in taken:
        return name
    candidates = (f"{name}_{number}" for number in itertools.count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
