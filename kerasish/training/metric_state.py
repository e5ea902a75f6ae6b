"""The running values of a model's metrics, for resuming in the middle of an epoch."""

from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor

from kerasish.core import tree
from kerasish.core.names import numbered
from kerasish.metrics import Metric

MetricState: TypeAlias = dict[str, list[tuple[str, Tensor]]]


def _by_key(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """Each metric and those inside it, numbered by class: default names differ between processes."""
    found = list(metrics)
    for metric in found:
        members = tree.flatten(vars(metric))
        found += [part for part in members if isinstance(part, Metric) and part not in found]
    return dict(zip(numbered((type(metric).__name__ for metric in found), 1), found, strict=True))


def running_values(metrics: Iterable[Metric]) -> MetricState:
    """Return the name and the value of each metric's variables."""
    return {
        key: [(v.name, v.detach()) for v in metric.own_variables] for key, metric in _by_key(metrics).items()
    }


def put_back(metrics: Iterable[Metric], state: MetricState) -> None:
    """Take what `running_values` returned, also for the variables that a metric makes at its first batch."""
    for key, metric in _by_key(metrics).items():
        for place, (name, value) in enumerate(state.get(key, ())):
            if place == len(metric.own_variables):
                metric.add_variable(value.shape, dtype=value.dtype, name=name)
            metric.own_variables[place].data = value.to(metric.own_variables[place].device)
