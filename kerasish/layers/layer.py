"""The base class of every layer: calling, masks and added losses."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import regularizers, tags, tree
from kerasish.layers import calling, precision, symbolic
from kerasish.layers.building import Buildable, finishing
from kerasish.layers.calling import Signature, context
from kerasish.layers.weighted import all_modules
from kerasish.mixed_precision import Policy
from kerasish.naming import suggestion
from kerasish.registry import is_builtin
from kerasish.tensors import DType, Shape, to_tensor
from kerasish.tree import Tree

_call_module = nn.Module.__call__
# Not a class attribute, which torch 2.11 cannot set in compiled code.
_losses_in_use = False


class Layer(Buildable):
    """A torch module that makes its weights when it first sees an input.

    Subclass it as in Keras: make weights in `build`, compute in `call` (or `forward`). A `call` that has a
    `training` or `mask` parameter is given the mode and the mask.

    >>> class Scale(Layer):
    ...     def build(self, input_shape):
    ...         self.factor = self.add_weight(input_shape[-1:], "ones")
    ...     def call(self, inputs):
    ...         return inputs * self.factor
    >>> Scale()(torch.ones(1, 2)).tolist()
    [[1.0, 1.0]]
    """

    not_in_config: tuple[str, ...] = ("autocast", "input_shape", "weights")
    always_in_config = ("name", "trainable")
    # Whether the layer makes a mask where it was given none.
    makes_mask: ClassVar[bool] = False
    # The type that a Sequential reads its data as when this layer is first. None means floats.
    input_dtype: str | None = None
    # False for a layer whose result for a row depends, in eval mode, on the batch that the row is in.
    rows_are_independent: bool = True
    # False for users' layers and for those that run users' functions, which may change an input in place.
    leaves_inputs_alone: ClassVar[bool] = False

    # Whether a subclass's `**kwargs` are given what this class's `call` takes, such as the mask.
    _hands_down_arguments: ClassVar[bool] = True

    def __init__(
        self,
        *,
        activity_regularizer: Any = None,
        trainable: bool = True,
        dtype: Policy | DType | None = None,
        autocast: bool = True,
        name: str | None = None,
        input_shape: Shape | None = None,
        weights: list[Any] | None = None,
        **unknown: Any,
    ) -> None:
        # Not in the signature, since Embedding's own `input_dim` means something else and is in its config.
        input_dim = unknown.pop("input_dim", None)
        for keyword in unknown:
            known = [
                *inspect.signature(type(self).__init__).parameters,
                *inspect.signature(Layer.__init__).parameters,
            ]
            hint = suggestion(keyword, set(known) - {"self", "kwargs", "unknown"})
            raise TypeError(f"{type(self).__name__} has no argument `{keyword}`. {hint}")
        super().__init__(trainable=trainable, dtype=dtype, name=name)
        if input_shape is not None and input_dim is not None:
            raise ValueError(f"Give layer '{self.name}' `input_shape` or `input_dim`, not both.")
        self.activity_regularizer = regularizers.get(activity_regularizer)
        self.autocast = autocast
        self.built = False
        self.declared_shape = input_shape if input_dim is None else (input_dim,)
        self._initial_weights = weights
        self._build_shapes = {}
        self._nodes = []
        self._added_losses: list[Tensor] = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own, cls._is_builtin = vars(cls), is_builtin(cls)
        # The nearest definition serves as both, also one from a mixin. One class's own pair is left alone.
        source = next(vars(base) for base in cls.__mro__ if {"call", "forward"} & vars(base).keys())
        redefines_call = source is own
        for name, other in (("forward", "call"), ("call", "forward")):
            if name not in source:
                setattr(cls, name, source[other])
        inherited, cls._call_signature = cls._call_signature, Signature.of(cls.forward)
        if cls._hands_down_arguments and not cls._is_builtin:
            cls._call_signature = cls._call_signature.overriding(inherited)
        cls.leaves_inputs_alone = own.get("leaves_inputs_alone", cls._is_builtin)
        if "compute_output_shape" in own:
            cls._knows_output_shape = own.get("_knows_output_shape", True)
        elif redefines_call and not cls._is_builtin:
            cls._knows_output_shape = False
        if "compute_mask" in own:
            cls.supports_masking = own.get("supports_masking", True)
            cls.makes_mask = cls.makes_mask or not cls._is_builtin
        if cls.build is not Layer.build and not hasattr(cls.build, "finishes_build"):
            cls._build_signature = Signature.of(cls.build)
            cls.build = finishing(cls.build)  # type: ignore[method-assign]
        if "__init__" in own and not cls._is_builtin:
            cls.__init__ = _tracking(own["__init__"])  # type: ignore[method-assign]

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output."""
        raise NotImplementedError(f"{type(self).__name__} needs a `call` or `forward` method.")

    forward = call

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        """Return the output's mask: by default the input's, if `supports_masking` is set."""
        return previous_mask if self.supports_masking else None

    def check_values(self, inputs: Tree) -> None:
        """Refuse data that the layer cannot take. A model asks its first layers before it trains."""

    def check_ready(self) -> None:
        """Refuse to work without state that the user must supply. A model asks before it reads any data."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if len(args) == 1 and not kwargs else None
        try:
            if not (
                type(inputs) is Tensor
                and self.built
                and self._is_builtin
                and self._narrow is None is context.narrow
                and inputs.dtype is self._placement.dtype
                and inputs.is_cpu is self._placement.is_cpu
                and not (self._modules or self.makes_mask or self.activity_regularizer is not None)
                and tags.get_mask(inputs) is None
            ):
                return self._call_in_full(args, kwargs)
            if "training" in self._call_signature.names:
                return _call_module(self, inputs, training=self.training)
            return _call_module(self, inputs)
        except Exception as error:
            self._explain(error, args)
            raise

    def _call_in_full(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = self._call_signature.names
        if not args and names and names[0] in kwargs:
            args = (kwargs.pop(names[0]),)
        if symbolic.holds_symbolic((args, kwargs)):
            return symbolic.trace(self, args, kwargs)
        if args and calling.is_written_out(args[0]):
            args = (np.asarray(args[0]), *args[1:])
        args = (*tree.map_structure(self._as_input, args[:1]), *tree.map_structure(self._as_extra, args[1:]))
        kwargs = tree.map_structure(self._as_extra, kwargs)
        if not self.built:
            self.build_for(args, kwargs)
        given = self._call_signature.by_name(args, kwargs)
        training = given.get("training")
        kwargs.pop("training", None)
        if "training" in names[len(args) :]:
            kwargs["training"] = self.training if training is None else training
        mask = self._pass_masks(args, kwargs, given)
        if training is None or (not self._modules and bool(training) == self.training):
            return self._run_forward(args, kwargs, mask)
        with self.in_mode(bool(training)):
            return self._run_forward(args, kwargs, mask)

    def _as_input(self, value: Any) -> Any:
        casts_integers, narrow = self.autocast and self.casts_integers, self._own_narrow()
        return calling.as_input(value, self._placement, self.autocast, casts_integers, narrow)

    def _as_extra(self, value: Any) -> Any:
        return calling.as_input(value, self._placement, self.autocast, False, self._own_narrow())

    def _own_narrow(self) -> torch.dtype | None:
        """The 16-bit type of the layer's inputs and outputs. None if a layer inside it needs them unrounded."""
        narrow = self._narrow
        is_alike = narrow and all(vars(m).get("_narrow", narrow) is narrow for m in all_modules(self))
        return narrow if is_alike else None

    def _pass_masks(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]) -> Tree:
        """Fill in `mask` and `<argument>_mask` where `call` takes them, and return the first input's mask."""
        mask = given.get("mask")
        if mask is None and args:
            mask = calling.masks_of(args[0])
        unfilled = self._call_signature.names[len(args) :]
        if "mask" not in unfilled and (self._is_builtin or not self._call_signature.takes_any_keyword):
            kwargs.pop("mask", None)
        for name in unfilled:
            if name.endswith("mask") and kwargs.get(name) is None:
                found = mask if name == "mask" else calling.masks_of(given.get(name.removesuffix("_mask")))
                if found is not None:
                    kwargs[name] = found
        return mask

    def _run_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tree) -> Any:
        is_outermost = not context.is_in_layer
        if _losses_in_use and is_outermost:
            self.clear_losses()
        if self._modules:
            self._honour_foreign_flags()
        if is_outermost:  # Inner layers write nothing, which an exported loop forbids in torch 2.11.
            context.is_in_layer = True
        try:
            if self._narrow is None is context.narrow:
                outputs = _call_module(self, *args, **kwargs)
            else:
                outputs = self._call_mixed(args, kwargs)
        finally:
            if is_outermost:
                context.is_in_layer = False
        if self.activity_regularizer is not None:
            for output in tree.flatten(outputs):
                self.add_loss(self.activity_regularizer(precision.widened(output)) / output.shape[0])
        if mask is None and not self.makes_mask:
            return outputs
        if not self.supports_masking:
            reads_mask = any(name.endswith("mask") for name in (*self._call_signature.names, *kwargs))
            if not reads_mask and (not self._modules or calling.loses_mask(mask, outputs)):
                calling.warn_of_lost_mask(self)
            return outputs
        passes_on = self._modules and not self._is_builtin and type(self).compute_mask is Layer.compute_mask
        if passes_on and calling.masks_of(outputs) is not None:  # Its children know better.
            return outputs
        return calling.masked(outputs, self.compute_mask(args[0], mask))

    def _call_mixed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with precision.computing_in(self._narrow, self.device):
            outputs = _call_module(self, *args, **kwargs)
        # Autocast leaves some results in float32. A user's code may mean that, and ours does not.
        if self.leaves_inputs_alone and (narrow := self._own_narrow()):
            return tree.map_structure(lambda output: precision.as_type(output, narrow), outputs)
        return outputs

    def _explain(self, error: Exception, args: tuple[Any, ...]) -> None:
        """Say which layer failed and on what. Only the innermost layer speaks."""
        if not args or hasattr(error, "layer") or torch.compiler.is_compiling():
            return
        vars(error)["layer"] = self.name
        came = calling.shapes_of(args[0])
        expected = calling.without_batch(next(iter(self._build_shapes.values()), None))
        label = f"'{self.name}' ({type(self).__name__})"
        is_kernel_error = type(error) is RuntimeError and self._is_builtin and not self._modules
        if is_kernel_error and expected not in (None, calling.without_batch(came)):
            explained = ValueError(
                f"Layer {label} was built for shape {expected}, but got shape {came}: {error}"
            )
            vars(explained)["layer"] = self.name
            raise explained from error
        if f"'{self.name}'" not in str(error):
            error.add_note(f"Raised in layer {label}, called on shape {came}.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from what `get_config` returned."""
        if is_builtin(cls.__init__) or not is_builtin(cls.get_config):
            return super().from_config(config)
        # A user's constructor need not take these two, or may pass its own values on.
        taken = inspect.signature(cls.__init__).parameters
        late = {key: config[key] for key in cls.always_in_config if key in config and key not in taken}
        layer = super().from_config({key: value for key, value in config.items() if key not in late})
        layer.name = late.get("name", layer.name)
        if late.get("trainable", layer.trainable) != layer.trainable:
            layer.trainable = late["trainable"]
        return layer

    def add_loss(self, loss: Any) -> None:
        """From inside `call`, add a number to the training loss of this forward pass."""
        if symbolic.holds_symbolic(loss):
            raise ValueError("`add_loss` takes real tensors: call it inside the `call` method of a layer.")
        global _losses_in_use
        _losses_in_use = True
        self._added_losses += [to_tensor(value, device=self.device) for value in tree.flatten(loss)]

    def clear_losses(self) -> None:
        """Forget what `add_loss` was given, here and in every child. Each outermost call does that."""
        for module in all_modules(self):
            if isinstance(module, Layer):
                module._added_losses.clear()

    @property
    def losses(self) -> list[Tensor]:
        """What `add_loss` was given in the last forward pass, then the penalty of each trainable weight."""
        modules = dict.fromkeys(all_modules(self))
        added = [loss for module in modules if isinstance(module, Layer) for loss in module._added_losses]
        weights = {id(weight): weight for module in modules for weight in module._parameters.values()}
        return added + [
            regularizer(weight)
            for weight in weights.values()
            if (regularizer := getattr(weight, "regularizer", None))
            and weight is not None
            and weight.requires_grad
        ]

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key == "call":
            vars(self)["forward"] = value

    def __getstate__(self) -> dict[str, Any]:
        # A copy of one layer must not drag along the graphs that it was used in.
        return super().__getstate__() | {"_nodes": [], "_added_losses": []}

    def extra_repr(self) -> str:
        return f"name={self.name!r}"


class Elementwise(Layer):
    """A layer that keeps its input's shape and mask."""

    supports_masking = True
    casts_integers = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _tracking(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a user's constructor so that layers which it appended to lists are children afterwards."""

    @functools.wraps(init)
    def init_and_track(self: Layer, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if "_placement" not in vars(self):
            raise RuntimeError(f"Call `super().__init__()` first in {type(self).__name__}.__init__.")
        self._refresh()

    return init_and_track
