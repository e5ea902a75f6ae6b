"""What a classic network knows, and how that goes to copies and files."""

import contextlib
import copy
import math
import reprlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import processes
from kerasish.core import arguments, registry
from kerasish.core.files import PathLike
from kerasish.core.tensors import DType, Shape, off_mps
from kerasish.layers import Flatten, Input
from kerasish.layers.base import allocation
from kerasish.layers.base.weighted import WeightedModule
from kerasish.models import Sequential, summary
from kerasish.random import SeedGenerator
from kerasish.saving import api, backups
from kerasish.training.feed import RunState


class NetworkState(WeightedModule):
    """Weights whose sizes come from the first data, and may grow afterwards.

    Attributes:
        growing: The attributes that hold weights which `resize` may give another shape.
        remembered: The attributes other than weights that training sets: numbers, strings, lists, arrays.
        input_shape: The shape of one row of x, once the network is built. None stands for any size.
        target_shape: The same for y, or None if there was none.
    """

    growing: tuple[str, ...] = ()
    remembered: tuple[str, ...] = ()
    input_shape: Shape = ()
    target_shape: Shape | None = None
    built = False

    def __init__(
        self,
        *,
        seed: int | None = None,
        trainable: bool = True,
        dtype: DType | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(trainable=trainable, dtype=dtype, name=name)
        arguments.one_of("dtype", self.dtype, ("float32", "float64"))
        self.seed_generator = SeedGenerator(seed)
        self.seed = self.seed_generator.seed
        self.kerasish_run = RunState()
        self._placement = off_mps(self._placement)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stay on the CPU in place of Apple's GPU: the rules need float64."""
        return self if fn(self._placement.float()).is_mps else super()._apply(fn, recurse)

    @property
    def generator(self) -> torch.Generator | None:
        """What to pass as `generator=` to a draw on this network's device."""
        return self.seed_generator.generator(self.device)

    @property
    def features(self) -> int:
        """How many numbers one row of x holds."""
        return math.prod(size or 1 for size in self.input_shape)

    @property
    def outputs(self) -> int:
        """How many numbers one row of y holds."""
        return math.prod(size or 1 for size in self.target_shape or ())

    def build(self) -> None:
        """Make the weights with `add_weight`, from the settings and shapes alone. Loading does this too."""

    def build_for(
        self, input_shape: Sequence[int | None], target_shape: Sequence[int | None] | None = None
    ) -> None:
        """Make the weights for rows of these shapes, unless that has been done."""
        if not self.built:
            self.input_shape = _checked_shape(input_shape)
            self.target_shape = None if target_shape is None else _checked_shape(target_shape)
            self.build()
            self.built = True

    def resize(self, weight: Tensor, value: Tensor) -> None:
        """Give one of the `growing` weights new contents of any shape. It stays the same object."""
        with torch.inference_mode(False):
            weight.data, weight.grad = value.detach().to(weight).clone(), None

    def count_params(self) -> int:
        """Return how many numbers the weights hold."""
        return sum(weight.numel() for weight in self.weights)

    def summary(
        self, line_length: int | None = None, print_fn: Callable[[str], object] | None = None
    ) -> None:
        """Print the settings, and a table of the weights."""
        config = self.get_config() if registry.is_builtin(self) else {}  # A user's class may have none.
        settings = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in config.items() if key != "name")
        lines = [f'{type(self).__name__}: "{self.name}"', *textwrap.wrap(settings, line_length or 100)]
        if self.built:
            rows = [
                (name, str(tuple(weight.shape)), f"{weight.numel():,}")
                for name, weight in (*self.named_parameters(), *self.named_buffers())
            ]
            lines += [
                *summary.table([("Weight", "Shape", "Params"), *rows], line_length),
                *summary.totals(self),
            ]
        else:
            lines.append("It has no weights yet: call `fit`.")
        for line in lines:
            (print_fn or processes.say)(line)

    def _empty_sequential(self) -> Sequential:
        """Return a model that takes the same rows, and only flattens them."""
        flatten = [] if len(self.input_shape) == 1 else [Flatten(dtype=self.dtype)]
        return Sequential([Input(self.input_shape, dtype=self.dtype), *flatten], dtype=self.dtype)

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Overwrite every weight, or none if a shape does not fit. One that grows may change its size."""
        with self.undone_on_error():
            grows = {id(getattr(self, name)) for name in self.growing if self.built}
            for weight, value in zip(self.weights, weights, strict=False):
                if id(weight) in grows:
                    self._resize_to(weight, np.shape(value))
            super().set_weights(weights)

    def _resize_to(self, weight: Tensor, shape: Sequence[int]) -> None:
        """Only the first axis grows: any other misfit is left for the caller to report."""
        if len(shape) == weight.ndim > 0 and tuple(shape[1:]) == weight.shape[1:] and shape[0] != len(weight):
            sizes = arguments.integers("shape", shape, weight.ndim, 0)
            allocation.claim(self.name, sizes)
            self.resize(weight, weight.new_zeros(sizes))

    def snapshot(self) -> Callable[[], None]:
        """Return a function that takes the network back to what it is now, even to being unbuilt."""
        attributes = {key: copy.copy(v) if isinstance(v, (dict, set)) else v for key, v in vars(self).items()}
        attributes |= copy.deepcopy({key: attributes[key] for key in self.remembered if key in attributes})
        values = [(weight, weight.detach().clone()) for weight in self.weights]
        columns = self.kerasish_run.columns
        children = [m.snapshot() for m in self.modules() if isinstance(m, NetworkState) and m is not self]

        def go_back() -> None:
            for child_goes_back in children:
                child_goes_back()
            vars(self).clear()
            vars(self).update(attributes)
            self.kerasish_run.columns = columns
            for weight, value in values:
                weight.data = value

        return go_back

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Leave the network as it was if the `with` block fails."""
        go_back = self.snapshot()
        try:
            yield
        except BaseException:
            go_back()
            raise

    def get_build_config(self) -> dict[str, Any]:
        """Return what `make_room` needs."""
        if not self.built:
            return {}
        grown = {name: list(getattr(self, name).shape) for name in self.growing}
        return {"input_shape": self.input_shape, "target_shape": self.target_shape, "grown": grown}

    def make_room(self, config: dict[str, Any]) -> None:
        """Have weights of the sizes that `get_build_config` described, for a loader to fill."""
        self.build_for(config["input_shape"], config["target_shape"])
        for name in self.growing:
            self._resize_to(getattr(self, name), config["grown"][name])

    build_from_config = make_room

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "build_config": self.get_build_config(),
            "remembered": copy.deepcopy({name: getattr(self, name) for name in self.remembered}),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in self.remembered:
            setattr(self, name, copy.deepcopy(state["remembered"][name]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if config := state_dict.get(f"{prefix}_extra_state", {}).get("build_config"):
            self.make_room(config)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def save(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the settings and all that was learnt to a `.keras` file, for `saving.load_model`."""
        api.save_model(self, filepath, overwrite)

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write all that was learnt to a `.weights.h5` file."""
        api.save_weights(self, filepath, overwrite)

    def load_weights(self, filepath: PathLike) -> None:
        """Take what a network with the same settings has learnt. Nothing changes unless it all fits."""
        with self.undone_on_error():
            api.load_weights(self, filepath)

    def save_backup(self, filepath: PathLike) -> None:
        """During `fit`, write all that it needs to go on after this epoch. BackupAndRestore calls this."""
        backups.save(self, filepath)

    def restore_backup(self, filepath: PathLike) -> None:
        """At the start of `fit`, go to where `save_backup` left off."""
        with self.undone_on_error():
            backups.restore(self, filepath)

    def notes_in(self, filepath: PathLike) -> dict[str, Any]:
        """Return the `file_notes` that callbacks held when a file was saved."""
        return api.read_notes(filepath)


def _checked_shape(shape: Sequence[int | None]) -> Shape:
    return tuple(None if size is None else arguments.integer("The size of an axis", size) for size in shape)
