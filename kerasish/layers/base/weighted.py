"""The state of a layer: its weights, its children, its mode, and where it lives."""

import contextlib
import numbers
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from kerasish import config, constraints, fusion, initializers, regularizers
from kerasish.core import threads
from kerasish.core.names import unique_name
from kerasish.core.registry import Configurable, Identifier, is_builtin
from kerasish.core.tensors import DType, device_for, dtype_name, to_numpy, to_tensor, torch_dtype
from kerasish.core.variable import Variable
from kerasish.layers.base import allocation, attributes, direct_calls, torch_modules, tracking
from kerasish.layers.base.calling import context
from kerasish.mixed_precision import MIXED, Policy, as_policy

_TABLES = "_parameters", "_buffers", "_modules"
_PLAIN = frozenset({bool, int, float, str, type(None), dict, set})


class WeightedModule(Configurable, nn.Module):
    """A torch module with Keras's view of weights. It starts in eval mode, unless it is made in a training call."""

    # False for a layer that handles raw data, which 16 bits would round: a mixed policy leaves it in float32.
    may_mix = True

    def __init__(
        self, *, trainable: bool = True, dtype: Policy | DType | None = None, name: str | None = None
    ) -> None:
        super().__init__()
        if name is not None and (not isinstance(name, str) or "/" in name):
            raise ValueError(
                f"`name` must be a string without '/', but got {name!r}. To feed a column of such a name, use "
                "it as a key in `Model(inputs={...})`."
            )
        vars(self).update(training=bool(context.mode), name=name or unique_name(type(self).__name__))
        self._trainable = bool(trainable)
        # An empty tensor that `.to()` moves with the weights, so that weights made later follow.
        policy = as_policy(dtype)
        kind = torch_dtype(policy.variable_dtype)
        self._placement = torch.empty(0, dtype=kind, device=device_for(kind, config.default_device()))
        self._narrow = policy.narrow if self.may_mix else None
        self._moved = self._converted = False  # Whether `.to()` has chosen the device, and the type.
        self._unnamed: set[str] = set()
        self._from_containers: set[str] = set()
        self._listing = tracking.Listing()

    name: str

    @property
    def dtype(self) -> str:
        """The name of the type that the layer keeps its weights in."""
        return dtype_name(self._placement.dtype)

    variable_dtype = dtype

    @property
    def compute_dtype(self) -> str:
        """The name of the type that the layer computes in: `dtype`, unless its policy is a mixed one."""
        return dtype_name(self._narrow or self._placement.dtype)

    @property
    def dtype_policy(self) -> Policy:
        """Both types, as the `dtype` argument or the global policy chose them."""
        return Policy(next((name for name in MIXED if MIXED[name] is self._narrow), self._placement.dtype))

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal layer."""
        settings = super().get_config()
        return (
            settings | {"dtype": self.dtype_policy.name} if self._narrow and "dtype" in settings else settings
        )

    @property
    def torch_dtype(self) -> torch.dtype:
        """The weights' type as a `torch.dtype`."""
        return self._placement.dtype

    @property
    def device(self) -> torch.device:
        """Where the weights are, or will be made."""
        return self._placement.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self.to(device)

    def add_weight(
        self,
        shape: Sequence[int | None] | None = None,
        initializer: Identifier | npt.ArrayLike = None,
        dtype: DType | None = None,
        trainable: bool = True,
        regularizer: Identifier = None,
        constraint: Identifier = None,
        name: str | None = None,
        *,
        memory_order: Sequence[int] | None = None,
    ) -> Variable:
        """Make a weight: a parameter if `trainable`, otherwise a buffer.

        The default initializer is Glorot uniform for floats and zeros for the rest. `memory_order` lists the
        axes from the outermost in memory to the innermost, for kernels that prefer a layout.
        """
        self._require_initialized()
        fusion.refuse_recording("a weight is made")
        sizes = self._weight_shape(shape, name)
        allocation.claim(self.name, sizes)
        kind = self.torch_dtype if dtype is None else torch_dtype(dtype)
        if initializer is None:
            initializer = "glorot_uniform" if kind.is_floating_point else "zeros"
        with torch.inference_mode(False), torch.no_grad():
            value = torch.empty_permuted(
                sizes, tuple(memory_order or range(len(sizes))), dtype=kind, device=self.device
            )
            weight = Variable(
                value, trainable, name or f"variable_{len(self._parameters) + len(self._buffers)}", copy=False
            )
            weight.path = f"{self.name}/{weight.name}"
            if isinstance(initializer, (np.ndarray, Tensor)):
                weight.assign(initializer)
            elif not allocation.defer(weight, initializer := initializers.get(initializer)):
                weight.assign(initializer(sizes, dtype=dtype_name(kind)))
        weight.regularizer = regularizers.get(regularizer)
        weight.constraint = constraints.get(constraint)
        weight.trainable = weight.trainable and self._trainable
        key = f"weight_{len(self._parameters) + len(self._buffers)}"
        while hasattr(self, key):
            key += "_"
        self._table_for(weight)[key] = weight
        self._unnamed.add(key)
        return weight

    def _weight_shape(self, shape: Any, name: str | None) -> tuple[int, ...]:
        sizes = () if shape is None else (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
        if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
            raise ValueError(
                f"Layer '{self.name}' needs a fully known shape for its weight {name!r}, but got {shape!r}. "
                "Give the input a fixed size along the axes that the weight depends on."
            )
        return tuple(map(int, sizes))

    def _table_for(self, weight: Tensor) -> dict[str, Any]:
        return self._buffers if getattr(weight, "is_state", False) else self._parameters

    @property
    def weights(self) -> list[Tensor]:
        """Every parameter and buffer, children's included, in Keras's order."""
        self._refresh_all()
        return list({id(weight): weight for weight in torch_modules.all_weights(self)}.values())

    variables = weights

    @property
    def trainable_weights(self) -> list[Tensor]:
        """The weights that training changes."""
        return [weight for weight in self.weights if weight.requires_grad]

    trainable_variables = trainable_weights

    @property
    def non_trainable_weights(self) -> list[Tensor]:
        """Frozen weights, and state such as moving averages."""
        return [weight for weight in self.weights if not weight.requires_grad]

    non_trainable_variables = non_trainable_weights

    def get_weights(self) -> list[np.ndarray]:
        """Return a copy of each weight."""
        return [to_numpy(weight).copy() for weight in self.weights]

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Overwrite every weight, or none if a shape does not fit."""
        targets = self.weights
        if len(weights) != len(targets):
            hint = "" if targets else " If it is not built yet, give it an Input or call it on data first."
            raise ValueError(f"Layer '{self.name}' has {len(targets)} weights, but got {len(weights)}.{hint}")
        values = [
            to_tensor(value, old.dtype, old.device) for value, old in zip(weights, targets, strict=True)
        ]
        for index, (value, old) in enumerate(zip(values, targets, strict=True)):
            if value.shape != old.shape:
                raise ValueError(
                    f"Weight {index} ({getattr(old, 'path', 'unnamed')}) of layer '{self.name}' has shape "
                    f"{tuple(old.shape)}, but the value given for it has shape {tuple(value.shape)}."
                )
        with torch.no_grad():
            for value, old in zip(values, targets, strict=True):
                old.copy_(value)

    @property
    def trainable(self) -> bool:
        """Whether training changes this layer. Setting it sets every child's, and takes effect at once."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._refresh()
        vars(self)["_trainable"] = trainable = bool(trainable)
        for module in all_modules(self):
            if module is self or isinstance(module, (nn.ParameterList, nn.ParameterDict)):
                for weight in module._parameters.values():
                    if weight is not None:
                        weight.requires_grad_(trainable and weight.is_floating_point())
        for child in torch_modules.layers_in(self):
            child.trainable = trainable  # type: ignore[assignment]
        self._refresh()

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, children included. A frozen torch module stays in eval mode."""
        direct_calls.note_mode(self, mode)
        vars(self)["training"] = mode
        for child in self._modules.values():
            if child is not None:
                child.train(mode and vars(child).get("trainable", True))
        return self

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Use training or eval mode inside a `with` block, then put each module's own mode back."""
        with threads.turn(self), direct_calls.scope.having("mode", training):
            if all(module.training == training for module in all_modules(self)):
                yield
                return
            with threads.turn(self, alone=True):
                own_mode, modes = self.training, [(module, module.training) for module in all_modules(self)]
                self.train(training)
                try:
                    yield
                finally:
                    self.train(own_mode)  # Reaches children that were made in the meantime.
                    for module, mode in modes:
                        vars(module)["training"] = mode

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._refresh()
        state = {key: buffer for key, buffer in self._buffers.items() if isinstance(buffer, Variable)}
        try:
            placement = fn(self._placement)
            super()._apply(fn, recurse)
        except TypeError as error:
            if "MPS" not in str(error) or "float64" not in str(error):
                raise
            raise ValueError(
                f"Layer '{self.name}' would hold float64 on Apple's GPU, which has no such type. Call `.float()` "
                'before `.to("mps")`, or `.cpu()` before `.double()`.'
            ) from error
        # torch replaces buffers, which would turn a Variable into a bare tensor.
        for key, variable in state.items():
            self._buffers[key] = variable.holding(getattr(self, key))
        before, self._placement, self._moved = self.torch_dtype, placement, True
        self._converted |= self.torch_dtype is not before
        if self._placement.dtype is not torch.float32:
            self._narrow = None
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        # `assign=True` would put bare parameters, without regularizers or constraints, in place of Variables.
        for table in (
            (self._parameters, self._buffers) if local_metadata.get("assign_to_params_buffers") else ()
        ):
            for key, old in table.items():
                if (
                    isinstance(old, Variable)
                    and getattr(state_dict.get(prefix + key), "shape", 0) == old.shape
                ):
                    state_dict[prefix + key] = old.holding(state_dict[prefix + key].detach())
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    if not TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any:
            state = vars(self)
            for name in _TABLES:
                if key in (table := state.get(name, ())):
                    return table[key]
            # A property has failed. Its own error says why, where torch would say that it does not exist.
            if isinstance(member := getattr(type(self), key, None), (property, attributes.replaceable)):
                return member.__get__(self)
            return super().__getattr__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        attributes.refuse_clash(type(self), key, value)
        if type(value) in _PLAIN and not any(
            key in vars(self).get(name, ()) for name in (*_TABLES, "_followed")
        ):
            return object.__setattr__(self, key, value)  # As torch would, after many checks.
        if isinstance(value, (nn.Module, nn.Parameter)):
            self._require_initialized()
            self._listing.weights.pop(key, None)  # This is no stand-in.
        if isinstance(value, Variable):
            self._name_weight(key, value)
        elif isinstance(value, nn.Module):
            self._track_containers()  # Children stay in the order in which they were made.
            self._adopt(value)
            super().__setattr__(key, value)
        else:
            super().__setattr__(key, value)

    def _require_initialized(self) -> None:
        if "_placement" not in vars(self):
            raise RuntimeError(f"Call `super().__init__()` first in {type(self).__name__}.__init__.")

    def _name_weight(self, key: str, weight: Variable) -> None:
        """Register a weight under the attribute that holds it, in the place where it was made."""
        table = self._table_for(weight)
        for other in (vars(self), self._parameters, self._buffers):
            if other is not table:
                other.pop(key, None)
        unnamed = next((old for old in self._unnamed if table.get(old) is weight), None)
        if unnamed is not None:
            self._unnamed.remove(unnamed)
            if key in table:
                del table[unnamed]
            else:
                entries = [(key if old == unnamed else old, value) for old, value in table.items()]
                table.clear()
                table.update(entries)
        table[key] = weight

    def _adopt(self, child: nn.Module) -> None:
        """Make a new child follow this layer's mode, frozen state and explicit placement."""
        if any(module is self for module in all_modules(child)):
            raise ValueError(
                f"Layer '{self.name}' cannot hold a layer that holds it in turn. To refer to a parent, keep a "
                "`weakref.ref` to it."
            )
        if not isinstance(child, WeightedModule):
            torch_modules.adopt(child)
            if not self._moved and self.device.type != "cpu":
                child.to(self.device)
        if self._moved:
            child.to(self.device, self.torch_dtype if self._converted else None)
        if not self._trainable:
            for layer in torch_modules.layers_in(nn.ModuleList([child])):  # The child, or what it lists.
                layer.trainable = False  # type: ignore[assignment]
        with direct_calls.scope.having("mode", self.training):
            child.train(self.training and vars(child).get("trainable", True))

    def _track_containers(self) -> None:
        """Register the layers and parameters that a user's class keeps in plain lists, tuples and dicts."""
        if not (is_builtin(self) or self._listing.set_aside):
            tracking.register(self)

    def _notice_appends(self) -> None:
        """`_track_containers`, cheap enough for every call."""
        if not (is_builtin(self) or torch.compiler.is_compiling()):
            held = tracking.search(self).values()
            if list(map(id, held)) != list(map(id, self._listing.members)):
                self._track_containers()

    def _may_hold_layers(self, attribute: str) -> bool:
        return attribute != "_given"

    def _refresh(self) -> None:
        """Catch up with changes that no setter sees: appends to lists, and flags on torch modules."""
        self._track_containers()
        self._honour_foreign_flags()

    def _honour_foreign_flags(self) -> None:
        for child in torch_modules.layers_in(self):
            if not isinstance(child, WeightedModule):
                torch_modules.honour_trainable(child)

    def _refresh_all(self) -> None:
        self._refresh()
        for child in torch_modules.layers_in(self):
            if isinstance(child, WeightedModule) and (child._modules or not is_builtin(child)):
                child._refresh_all()


@contextlib.contextmanager
def with_flags(flags: dict[nn.Module, bool], frozen: Container[Tensor]) -> Iterator[None]:
    """Give modules these values of `trainable` inside a `with` block. Weights in `frozen` do not thaw."""
    states = [
        (state, key, state[key])
        for state in map(vars, flags)
        for key in ("_trainable", "trainable", "_thaws")
        if key in state
    ]
    weights = {w: w.requires_grad for module in flags for w in module._parameters.values() if w is not None}
    try:
        for module, flag in flags.items():
            state = vars(module)
            state.update({key: flag for key in ("_trainable", "trainable") if key in state})
            if flag:
                state.pop("_thaws", None)
            for weight in module._parameters.values():
                if weight is not None and (not flag or weight not in frozen):
                    weight.requires_grad = flag and weight.is_floating_point()
        yield
    finally:
        for state, key, value in states:
            state[key] = value
        for weight, requires_grad in weights.items():
            weight.requires_grad = requires_grad


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return a module and its descendants: `modules()` at a tenth of the cost, with shared ones repeated."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def is_stateful(root: nn.Module) -> bool:
    """Whether a layer carries its state from one batch to the next, so that the order of the rows matters."""
    return any(getattr(module, "stateful", False) for module in all_modules(root))
