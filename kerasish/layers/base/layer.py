"""The base class of every layer. It holds the documented methods, and the files beside it do the work."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from kerasish import config, constraints, fusion, initializers, regularizers
from kerasish.core import propagation, signatures, tags, threads, torch_private, tree
from kerasish.core.names import suggestion, unique_name
from kerasish.core.registry import Configurable, Identifier, is_builtin
from kerasish.core.tensors import DType, Shape, device_for, dtype_name, to_numpy, to_tensor, torch_dtype
from kerasish.core.tree import Tree
from kerasish.core.variable import Variable
from kerasish.layers.base import (
    attributes,
    building,
    forward_pass,
    load_limits,
    modes,
    precision,
    shape_inference,
    subclassing,
    symbolic,
    torch_modules,
    torch_tables,
    tracking,
)
from kerasish.layers.base.attributes import NoGraphError, replaceable
from kerasish.layers.base.bookkeeping import LayerState
from kerasish.layers.base.context import context, having
from kerasish.layers.base.shapes import is_size, shapes_of
from kerasish.layers.base.torch_modules import all_modules
from kerasish.mixed_precision import MIXED, Policy, as_policy

_TABLES = "_parameters", "_buffers", "_modules"
_PLAIN = frozenset({bool, int, float, str, type(None), dict, set})


class Layer(Configurable, nn.Module):
    """A torch module that makes its weights when it first sees an input.

    Subclass it as in Keras: make weights in `build` with `add_weight`, and compute in `call` (or `forward`),
    which may use `add_loss`. A `call` that has a `training` or `mask` parameter is given the mode and the mask.
    A mask is carried through `call`, unless `compute_mask` decides it. `compute_output_shape` is optional.

    >>> import torch
    >>> class Scale(Layer):
    ...     def build(self, input_shape):
    ...         self.factor = self.add_weight(input_shape[-1:], "ones")
    ...     def call(self, inputs):
    ...         return inputs * self.factor
    >>> Scale()(torch.ones(1, 2)).tolist()
    [[1.0, 1.0]]
    """

    name: str
    supports_masking: bool = False
    # The library's own names start with `kerasish_`, which leaves the others to subclasses.
    kerasish_state: LayerState
    kerasish_class: ClassVar[subclassing.Definition] = subclassing.Definition()

    # What built-in layers say about themselves:
    not_in_config: tuple[str, ...] = ("autocast", "input_shape", "weights")
    always_in_config: tuple[str, ...] = ("name", "trainable")
    # The type that a Sequential reads its data as when this layer is first. None means floats.
    input_dtype: str | None = None
    # Whether integer inputs become floats too, as they must for a layer that does arithmetic on them.
    casts_integers: ClassVar[bool] = False
    # False for a layer that handles raw data, which 16 bits would round: a mixed policy leaves it in float32.
    may_mix = True
    # Whether the layer only moves elements. It then rounds nothing to 16 bits: a normalization may follow.
    only_moves: ClassVar[bool] = False
    # Whether the layer makes a mask where it was given none.
    makes_mask: ClassVar[bool] = False
    # Whether `call` may combine the steps of a sequence although the layer passes masks on.
    mixes_steps: bool = False
    # A layer from an older file treats masks as it did when it was trained. docs/saving.md lists the rules.
    mask_rules: tuple[str, ...] = ()
    # False for users' layers and for those that run users' functions, which may change an input in place.
    leaves_inputs_alone: ClassVar[bool] = False
    # False for a layer whose result for a row depends, in eval mode, on the batch that the row is in.
    rows_are_independent: bool = True

    def __init__(
        self,
        *,
        activity_regularizer: Identifier = None,
        trainable: bool = True,
        dtype: Policy | DType | None = None,
        autocast: bool = True,
        name: str | None = None,
        input_shape: Shape | None = None,
        weights: list[npt.ArrayLike] | None = None,
        **unknown: Any,
    ) -> None:
        # Not in the signature, since Embedding's own `input_dim` means something else and is in its config.
        input_dim = unknown.pop("input_dim", None)
        if unknown:
            raise _unknown_argument(type(self), next(iter(unknown)))
        super().__init__()
        if name is not None and (not isinstance(name, str) or "/" in name):
            raise ValueError(
                f"`name` must be a string without '/', but got {name!r}. To feed a column of such a name, use "
                "it as a key in `Model(inputs={...})`."
            )
        # A layer starts in eval mode, unless it is made in a training call.
        vars(self).update(training=bool(context.mode), name=name or unique_name(type(self).__name__))
        if input_shape is not None and input_dim is not None:
            raise ValueError(f"Give layer '{self.name}' `input_shape` or `input_dim`, not both.")
        policy = as_policy(dtype)
        kind = torch_dtype(policy.variable_dtype)
        vars(self)["kerasish_state"] = LayerState(
            trainable=bool(trainable),
            placement=torch.empty(0, dtype=kind, device=device_for(kind, config.default_device())),
            half_dtype=policy.half_dtype if self.may_mix else None,
            declared_shape=input_shape if input_dim is None else (input_dim,),
            initial_weights=weights,
        )
        self.activity_regularizer = regularizers.get(activity_regularizer)
        self.autocast = autocast
        self.built = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        fields = vars(cls.kerasish_class) if is_builtin(cls) else ()
        stated = {key: kwargs.pop(key) for key in fields if key in kwargs}
        super().__init_subclass__(**kwargs)
        subclassing.prepare(cls, Layer, stated)

    # Calling

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if len(args) == 1 and not kwargs else None
        state, definition = self.kerasish_state, self.kerasish_class
        try:
            # Most calls give one of our built layers a tensor that needs no cast and has no mask.
            if not (
                type(inputs) is Tensor
                and self.built
                and state.has_mode
                and definition.is_builtin
                and state.half_dtype is None is context.half_dtype
                and inputs.dtype is state.placement.dtype
                and inputs.is_cpu is state.placement.is_cpu
                and not (self.makes_mask or self.activity_regularizer is not None)
                and not (self._modules and (context.mode is not None or definition.runs_user_code))
                and not tags.is_padded(inputs)
            ):
                return propagation.apart(forward_pass.call_in_full, self, args, kwargs)
            if self._modules:
                return propagation.apart(forward_pass.call_container, self, inputs)
            if definition.runs_user_code:
                follows_masks = "literal" not in self.mask_rules
                kwargs = {"training": self.training}
                return propagation.call(torch_private.call_module, (self, inputs), kwargs, follows_masks)
            if "training" in definition.call_signature.names:
                return torch_private.call_module(self, inputs, training=self.training)
            return torch_private.call_module(self, inputs)
        except Exception as error:
            forward_pass.explain(self, error, args)
            raise

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output."""
        raise NotImplementedError(f"{type(self).__name__} needs a `call` or `forward` method.")

    forward = call

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        """Return the output's mask: by default the input's, if `supports_masking` is set."""
        return previous_mask if self.supports_masking else None

    def add_loss(self, loss: Tree) -> None:
        """From inside `call`, add a number to the training loss of this forward pass."""
        if symbolic.holds_symbolic(loss):
            raise ValueError("`add_loss` takes real tensors: call it inside the `call` method of a layer.")
        values = [to_tensor(value, device=self.device) for value in tree.flatten(loss)]
        self.kerasish_state.added_losses.extend(values)

    @property
    def losses(self) -> list[Tensor]:
        """What `add_loss` was given in the last forward pass, then the penalty of each trainable weight."""
        modules = dict.fromkeys(all_modules(self))
        states = [module.kerasish_state for module in modules if isinstance(module, Layer)]
        added = [loss for state in states for loss in state.added_losses]
        weights = {id(w): w for module in modules for w in module._parameters.values() if w is not None}
        trained = [weight for weight in weights.values() if weight.requires_grad]
        return added + [penalty(w) for w in trained if (penalty := getattr(w, "regularizer", None))]

    def clear_losses(self) -> None:
        """Internal. Forget what `add_loss` was given, here and in every child. Each outermost call does that."""
        for module in all_modules(self):
            if isinstance(module, Layer):
                module.kerasish_state.added_losses.clear()

    # Building

    def build(self, input_shape: Tree) -> None:
        """Make the weights for inputs of this shape. The first call does that by itself."""
        if self.kerasish_class.build_signature is None and not self.built:
            if self._modules:
                shape_inference.probe(self, (symbolic.specs_for(input_shape, self.dtype),), {})
            building.finish(self, {"input_shape": input_shape})

    def build_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Build for the real or symbolic arguments of a call."""
        if not self.kerasish_class.is_builtin:
            fusion.refuse_recording("a user's layer is built")
        if (signature := self.kerasish_class.build_signature) is None:
            building.finish(self, {"input_shape": shapes_of(args[0]) if args else None})
        else:
            building.call_with_shapes(self, self.build, signature, args, kwargs)

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        """Return the output's shape. By default it is found by running the layer on zeros."""
        return shapes_of(shape_inference.probe(self, (symbolic.specs_for(input_shape, self.dtype),), {}))

    def compute_output_dtype(self, input_dtype: str) -> str:
        """Return the output's type, for a layer that states its output's shape."""
        keeps_type = not self.casts_integers and "float" not in input_dtype
        passes_through = keeps_type and self.kerasish_class.is_builtin
        is_unrounded = self.only_moves and input_dtype == self.dtype
        return input_dtype if passes_through or is_unrounded else self.compute_dtype

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """Internal. Build if need be, and return symbolic outputs for symbolic arguments."""
        if not self.built:
            self.build_for(args, kwargs)
        return building.symbolic_outputs(self, args, kwargs)

    @replaceable
    def input(self) -> Tree:
        """The symbolic input of the layer's first use in a graph."""
        inputs = symbolic.handed_out(_first_node(self).inputs)
        return inputs[0] if len(inputs) == 1 else inputs

    @replaceable
    def output(self) -> Tree:
        """The symbolic output of the layer's first use in a graph."""
        return symbolic.handed_out(_first_node(self).outputs)

    # Weights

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
        attributes.require_initialized(self)
        fusion.refuse_recording("a weight is made")
        sizes = torch_tables.checked_shape(self, shape, name)
        load_limits.claim(self.name, sizes)
        kind = self.torch_dtype if dtype is None else torch_dtype(dtype)
        name = name or f"variable_{len(self._parameters) + len(self._buffers)}"
        with torch.inference_mode(False), torch.no_grad():
            order = tuple(memory_order or range(len(sizes)))
            value = torch.empty_permuted(sizes, order, dtype=kind, device=self.device)
            weight = Variable(value, trainable, name, copy=False)
            weight.path = f"{self.name}/{weight.name}"
            torch_tables.initialize(weight, initializer)
        weight.regularizer = regularizers.get(regularizer)
        weight.constraint = constraints.get(constraint)
        weight.trainable = weight.trainable and self.kerasish_state.trainable
        torch_tables.register_unnamed(self, weight)
        return weight

    @property
    def weights(self) -> list[Tensor]:
        """Every parameter and buffer, children's included, in Keras's order."""
        tracking.refresh_all(self)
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
        values = [to_tensor(new, old.dtype, old.device) for new, old in zip(weights, targets, strict=True)]
        for index, (value, old) in enumerate(zip(values, targets, strict=True)):
            if value.shape != old.shape:
                raise ValueError(
                    f"Weight {index} ({getattr(old, 'path', 'unnamed')}) of layer '{self.name}' has shape "
                    f"{tuple(old.shape)}, but the value given for it has shape {tuple(value.shape)}."
                )
        with torch.no_grad():
            for value, old in zip(values, targets, strict=True):
                old.copy_(value)
        modes.note_use(self)

    def count_params(self) -> int:
        """Return how many numbers the weights hold."""
        if not self.built:
            raise ValueError(f"Layer '{self.name}' is not built: give it an Input, or call it on data first.")
        return sum(weight.numel() for weight in self.weights)

    # Freezing and modes

    @property
    def trainable(self) -> bool:
        """Whether training changes this layer. Setting it sets every child's, and takes effect at once."""
        return self.kerasish_state.trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        tracking.refresh(self)
        self.kerasish_state.trainable = trainable = bool(trainable)
        for module in all_modules(self):
            if module is self or isinstance(module, (nn.ParameterList, nn.ParameterDict)):
                for weight in module._parameters.values():
                    if weight is not None:
                        weight.requires_grad_(trainable and weight.is_floating_point())
        for child in torch_modules.layers_in(self):
            child.trainable = trainable  # type: ignore[assignment]
        tracking.refresh(self)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, children included. A frozen torch module stays in eval mode."""
        modes.note_mode(self, mode)
        vars(self)["training"] = mode
        for child in self._modules.values():
            if child is not None:
                torch_modules.set_mode(child, mode)
        return self

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Internal. Use training or eval mode inside a `with` block, then put each module's own mode back."""
        modes.note_use(self)
        with threads.turn(self), having("block_mode", training):
            if all(module.training == training for module in all_modules(self)):
                yield
                return
            with threads.turn(self, alone=True):
                own_mode, before = self.training, [(module, module.training) for module in all_modules(self)]
                self.train(training)
                try:
                    yield
                finally:
                    self.train(own_mode)  # Reaches children that were made in the meantime.
                    for module, mode in before:
                        vars(module)["training"] = mode

    # Types and devices

    @property
    def dtype(self) -> str:
        """The name of the type that the layer keeps its weights in."""
        return dtype_name(self.kerasish_state.placement.dtype)

    variable_dtype = dtype

    @property
    def compute_dtype(self) -> str:
        """The name of the type that the layer computes in: `dtype`, unless its policy is a mixed one."""
        return dtype_name(self.kerasish_state.half_dtype or self.kerasish_state.placement.dtype)

    @property
    def dtype_policy(self) -> Policy:
        """Both types, as the `dtype` argument or the global policy chose them."""
        mixed = (name for name in MIXED if MIXED[name] is self.kerasish_state.half_dtype)
        return Policy(next(mixed, self.torch_dtype))

    @property
    def torch_dtype(self) -> torch.dtype:
        """Internal. The weights' type as a `torch.dtype`."""
        return self.kerasish_state.placement.dtype

    @property
    def device(self) -> torch.device:
        """Where the weights are, or will be made."""
        return self.kerasish_state.placement.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self.to(device)

    # Configs

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal layer."""
        arguments = super().get_config()
        if self.kerasish_state.half_dtype and "dtype" in arguments:
            arguments["dtype"] = self.dtype_policy.name
        return arguments

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from what `get_config` returned."""
        if is_builtin(cls.__init__) or not is_builtin(cls.get_config):
            return super().from_config(config)
        # A user's constructor need not take these two, or may pass its own values on.
        taken = signatures.of(cls.__init__).parameters
        late = {key: config[key] for key in cls.always_in_config if key in config and key not in taken}
        layer = super().from_config({key: value for key, value in config.items() if key not in late})
        layer.name = late.get("name", layer.name)
        if late.get("trainable", layer.trainable) != layer.trainable:
            layer.trainable = late["trainable"]
        return layer

    def get_build_config(self) -> dict[str, Tree] | None:
        """Return the shapes that the layer was built for, as Keras's files hold them."""
        shapes = self.kerasish_state.build_shapes
        return {"shapes_dict": shapes} if len(shapes) > 1 else dict(shapes) or None

    def build_from_config(self, config: dict[str, Tree]) -> None:
        """Build for what `get_build_config` returned."""
        if config and not self.built:
            self.infer_from_config(config.get("shapes_dict", config))

    def infer_from_config(self, shapes: dict[str, Tree]) -> Tree:
        """Internal. Return symbolic outputs for shapes that are named as `build` takes them."""
        names = self.kerasish_class.call_signature.names
        shapes = {key.removesuffix("_shape"): shape for key, shape in shapes.items()}
        specs = {name: symbolic.specs_for(shape, self.dtype) for name, shape in shapes.items()}
        first = specs.pop(names[0]) if names and names[0] in specs else specs.pop(next(iter(specs)))
        return self.symbolic_outputs((first,), specs)

    # For built-in layers to use or to override

    def configure_weight(
        self, name: str, initializer: Identifier, regularizer: Identifier, constraint: Identifier
    ) -> None:
        """Internal. Keep a weight's settings as `<name>_initializer`, `_regularizer` and `_constraint`."""
        setattr(self, f"{name}_initializer", initializers.get(initializer))
        setattr(self, f"{name}_regularizer", regularizers.get(regularizer))
        setattr(self, f"{name}_constraint", constraints.get(constraint))

    def settings_of_weight(self, name: str) -> dict[str, Any]:
        """Internal. Return those attributes as arguments of `add_weight`."""
        parts = "initializer", "regularizer", "constraint"
        return {part: getattr(self, f"{name}_{part}", None) for part in parts}

    def add_configured_weight(self, name: str, shape: Shape, **options: Any) -> Variable:
        """Internal. Make a weight with the settings of its name."""
        return self.add_weight(shape, name=name, **(self.settings_of_weight(name) | options))

    def require_rank(self, shape: Tree, rank: int | None = None, minimum: int = 0) -> None:
        """Internal. Refuse anything but one input with this many axes, the batch axis included."""
        is_one_shape = isinstance(shape, (tuple, list)) and all(map(is_size, shape))
        if not is_one_shape or len(shape) < minimum or rank not in (None, len(shape)):
            expected = f"at least {minimum}" if rank is None else rank
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects one input with {expected} axes, "
                f"counting the batch axis, but got shape {shape}."
            )

    def require_size(self, shape: Shape, axis: int, size: int) -> None:
        """Internal. Refuse an input whose size along `axis` is known and is another."""
        if shape[axis] not in (None, size):
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects size {size} on axis {axis}, "
                f"but got shape {tuple(shape)}."
            )

    def check_values(self, inputs: Tree) -> None:
        """Internal. Refuse data that the layer cannot take. A model asks its first layers before it trains."""

    def check_ready(self) -> None:
        """Internal. Refuse to work without state that the user must supply. A model asks before it reads any data."""

    def kerasish_convert_input(self, value: Any) -> Any:
        """Return a member of the first argument as `call` takes it: a tensor of the layer's type, on its device."""
        placement, half_dtype = self.kerasish_state.placement, precision.half_dtype_of(self)
        if half_dtype and self.only_moves and getattr(value, "dtype", None) is not half_dtype:
            half_dtype = None
        casts_integers = self.autocast and self.casts_integers
        return forward_pass.as_input(value, placement, self.autocast, casts_integers, half_dtype)

    def kerasish_run_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_followed: bool) -> Tree:
        """Run `call` and torch's hooks. With `is_followed`, masks are carried through its operations."""
        if not (is_followed or self.kerasish_class.runs_user_code):
            return torch_private.call_module(self, *args, **kwargs)
        fills = not (self.kerasish_class.runs_user_code and self.kerasish_takes_mask(args, kwargs))
        return propagation.call(torch_private.call_module, (self, *args), kwargs, is_followed, fills)

    def kerasish_takes_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the user's code is given a mask. It is then trusted with it, and computes exactly what it says."""
        given = self.kerasish_class.call_signature.by_name(args, kwargs) if len(args) > 1 else kwargs
        return len(given) > 0 and any(given[name] is not None for name in given if name.endswith("mask"))

    # torch's and Python's protocols

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        tracking.refresh(self)
        state = self.kerasish_state
        variables = {key: buffer for key, buffer in self._buffers.items() if isinstance(buffer, Variable)}
        try:
            placement = fn(state.placement)
            super()._apply(fn, recurse)
        except TypeError as error:
            if "MPS" not in str(error) or "float64" not in str(error):
                raise
            raise ValueError(
                f"Layer '{self.name}' would hold float64 on Apple's GPU, which has no such type. Call `.float()` "
                'before `.to("mps")`, or `.cpu()` before `.double()`.'
            ) from error
        # torch replaces buffers, which would turn a Variable into a bare tensor.
        for key, variable in variables.items():
            self._buffers[key] = variable.holding(getattr(self, key))
        before, state.placement, state.was_moved = self.torch_dtype, placement, True
        state.was_converted |= self.torch_dtype is not before
        if state.placement.dtype is not torch.float32:
            state.half_dtype = None
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        torch_tables.prepare_state_dict(self, state_dict, prefix, assigns)
        modes.note_use(self)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        replica.kerasish_state = copy.copy(self.kerasish_state)
        return replica

    def __getstate__(self) -> dict[str, Any]:
        # A copy of one layer must not drag along the graphs that it was used in.
        state = dataclasses.replace(self.kerasish_state, nodes=[], added_losses=[])
        return super().__getstate__() | {"kerasish_state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Copies of torch modules have plain flags and nameless weights. One that holds this layer is not there yet.
        with contextlib.suppress(AttributeError):
            torch_modules.honour_flags(self)

    if not TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any:
            state = vars(self)
            for name in _TABLES:
                if key in (table := state.get(name, ())):
                    return table[key]
            # A property has failed. Its own error says why, where torch would say that it does not exist.
            if isinstance(member := getattr(type(self), key, None), (property, replaceable)):
                return member.__get__(self)
            return super().__getattr__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        attributes.refuse_clash(type(self), key, value)
        tables = (vars(self).get(name, ()) for name in (*_TABLES, "kerasish_followed"))
        if type(value) in _PLAIN and not any(key in table for table in tables):
            return object.__setattr__(self, key, value)  # As torch would, after many checks.
        if isinstance(value, (nn.Module, nn.Parameter)):
            attributes.require_initialized(self)
            if key in (listed := self.kerasish_state.listed_weights):  # This is no stand-in.
                self.kerasish_state.listed_weights = {name: listed[name] for name in listed if name != key}
        if isinstance(value, Variable):
            return torch_tables.register(self, key, value)
        if isinstance(value, nn.Module):
            tracking.register_containers(self)  # Children stay in the order in which they were made.
            tracking.adopt(self, value)
        super().__setattr__(key, value)
        if key == "call" and not self.kerasish_class.is_plain_module:
            vars(self)["forward"] = value

    def extra_repr(self) -> str:
        return f"name={self.name!r}"


class Elementwise(Layer):
    """A layer that keeps its input's shape and mask."""

    supports_masking = True
    casts_integers = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _first_node(layer: Layer) -> symbolic.Node:
    if not layer.kerasish_state.nodes:
        raise NoGraphError(f"Layer '{layer.name}' is not part of a graph yet: start its model with an Input.")
    return layer.kerasish_state.nodes[0]


def _unknown_argument(kind: type[Layer], keyword: str) -> TypeError:
    known = {name for owner in (kind, Layer) for name in signatures.of(owner.__init__).parameters}
    hint = suggestion(keyword, known - {"self", "kwargs", "unknown"})
    return TypeError(f"{kind.__name__} has no argument `{keyword}`. {hint}")
