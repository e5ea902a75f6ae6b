"""What happens around a layer's `call`: casts, the first build, the mode, masks, added losses and errors."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from kerasish.core import propagation, tags, threads, tree
from kerasish.core.propagation import masks
from kerasish.core.tensors import to_tensor
from kerasish.core.tree import Tree
from kerasish.layers.base import calling, direct_calls, precision, symbolic, tracking
from kerasish.layers.base.building import Buildable
from kerasish.layers.base.calling import context
from kerasish.layers.base.weighted import all_modules

_call_module = nn.Module.__call__


class Runnable(Buildable):
    """The part of a layer that works on real tensors."""

    # Whether the layer makes a mask where it was given none.
    makes_mask: ClassVar[bool] = False
    # False for users' layers and for those that run users' functions, which may change an input in place.
    leaves_inputs_alone: ClassVar[bool] = False
    # Whether `call` may combine the steps of a sequence although the layer passes masks on.
    mixes_steps: bool = False
    # Whether a subclass's `**kwargs` are given what this class's `call` takes, such as the mask.
    _hands_down_arguments: ClassVar[bool] = True

    # Layer's constructor sets these.
    autocast: bool
    activity_regularizer: Any
    _added_losses: list[Tensor]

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
                and not tags.is_padded(inputs)
            ):
                return propagation.apart(self._call_in_full, args, kwargs)
            if self._runs_user_code:
                follows_masks = "literal" not in self.mask_rules
                return propagation.call(
                    _call_module, (self, inputs), {"training": self.training}, follows_masks
                )
            if "training" in self._call_signature.names:
                return _call_module(self, inputs, training=self.training)
            return _call_module(self, inputs)
        except Exception as error:
            self._explain(error, args)
            raise

    def _call_in_full(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if threads.lacks_turn(alone := not self.built):
            with threads.turn(self, alone, is_call=True):
                return self._call_in_full(args, kwargs)
        names = self._call_signature.names
        if len(args) == 1 and type(args[0]) is Tensor and not kwargs:
            args = (self._as_input(args[0]),)
        else:
            if not args and names and names[0] in kwargs:
                args = (kwargs.pop(names[0]),)
            others = [leaf for leaf in tree.flatten((*args, *kwargs.values())) if type(leaf) is not Tensor]
            if others and symbolic.holds_symbolic(others):
                return symbolic.trace(self, args, kwargs)
            if others and any(map(calling.is_array, others)) and calling.may_write(all_modules(self)):
                args, kwargs = tree.map_structure(calling.copied_if_array, (args, kwargs))
            if others and args and calling.is_written_out(args[0]):
                args = (np.asarray(args[0]), *args[1:])
            converters = self._as_input, *[self._as_extra] * len(args)
            args = tuple(map(tree.map_structure, converters, args))
            kwargs = {name: tree.map_structure(self._as_extra, value) for name, value in kwargs.items()}
        if is_first := not self.built:
            self.build_for(args, kwargs)
        if "ignore" in self.mask_rules:
            args = (*calling.masked(args[:1], [None]), *args[1:])
        given = self._call_signature.by_name(args, kwargs)
        training = given.get("training")
        if training is None and not self.training:
            training = direct_calls.default_mode(self)
        kwargs.pop("training", None)
        if "training" in names[len(args) :]:
            kwargs["training"] = self.training if training is None else training
        mask = self._pass_masks(args, kwargs, given)
        if "consume" in self.mask_rules:
            tree.map_structure(tags.drop_mask, (args, kwargs))
        if training is None or (not self._modules and bool(training) == self.training):
            outputs = self._run_forward(args, kwargs, mask)
        else:
            with self.in_mode(bool(training)):
                outputs = self._run_forward(args, kwargs, mask)
        if is_first:
            self._notice_appends()
        return outputs

    def _as_input(self, value: Any) -> Any:
        casts_integers, narrow = self.autocast and self.casts_integers, self._own_narrow()
        if narrow and self.only_moves and getattr(value, "dtype", None) is not narrow:
            narrow = None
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

    def _run_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tree) -> Tree:
        outer_mode = context.mode
        with_stand_ins = self._start_pass() if outer_mode is None else []
        if self._modules:
            self._honour_foreign_flags()
        is_followed = self._is_followed(args)
        switches = outer_mode is not self.training
        if switches:  # Otherwise nothing is written, which an exported loop forbids in torch 2.11.
            context.mode = self.training
        try:
            if self._narrow is None is context.narrow:
                outputs = self._call_module(args, kwargs, is_followed)
            else:
                outputs = self._call_mixed(args, kwargs, is_followed)
        finally:
            if switches:
                context.mode = outer_mode
            for layer in with_stand_ins:
                tracking.put_back(layer)
        if mask is not None or self.makes_mask:
            outputs = self._with_masks(outputs, args, kwargs, mask, is_followed)
        if self.activity_regularizer is not None:
            for output in tree.flatten(outputs):
                real = None if "literal" in self.mask_rules else masks.real_in(output)
                activity = masks.filled(precision.widened(output), real)
                self.add_loss(self.activity_regularizer(activity) / output.shape[0])
        return outputs

    def _is_followed(self, args: tuple[Any, ...]) -> bool:
        """Whether masks are carried through the operations of `call`, as it does not look after them."""
        if self._runs_user_code or "literal" in self.mask_rules:
            return "literal" not in self.mask_rules
        inputs = tree.flatten(args)
        if not any(map(tags.is_padded, inputs)):
            return False
        reads_mask = any(name.endswith("mask") for name in self._call_signature.names)
        if self.mixes_steps or not self.supports_masking:
            return self.mixes_steps or not reads_mask
        is_plain = not (self.makes_mask or (reads_mask and self._modules))
        return is_plain and any(map(masks.is_irregular, inputs))

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_followed: bool) -> Tree:
        if not (is_followed or self._runs_user_code):
            return _call_module(self, *args, **kwargs)
        fills = not (self._runs_user_code and self._gives_mask_to_user(args, kwargs))
        return propagation.call(_call_module, (self, *args), kwargs, is_followed, fills)

    def _gives_mask_to_user(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Code that is given a mask is trusted with it, and computes exactly what it says."""
        given = self._call_signature.by_name(args, kwargs) if len(args) > 1 else kwargs
        return len(given) > 0 and any(given[name] is not None for name in given if name.endswith("mask"))

    def _start_pass(self) -> list["Runnable"]:
        """Bring every layer up to date for an outermost call. Return those whose lists now hold stand-ins."""
        with_stand_ins = []
        for layer in all_modules(self):
            if isinstance(layer, Runnable):
                if layer._added_losses:
                    layer._added_losses.clear()
                if not layer._is_builtin:
                    layer._notice_appends()
                    if tracking.put_in_stand_ins(layer):
                        with_stand_ins.append(layer)
        return with_stand_ins

    def _with_masks(
        self, outputs: Tree, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tree, is_followed: bool
    ) -> Tree:
        if "keep" in self.mask_rules or "drop" in self.mask_rules:
            kept = [mask if "keep" in self.mask_rules else None, *[None] * len(tree.flatten(outputs))]
            return calling.masked(outputs, kept)
        if not self.supports_masking:
            if is_followed and not self._gives_mask_to_user(args, kwargs):
                calling.warn_if_mask_is_lost(self, mask, outputs)
            return outputs
        if is_followed and not (self._runs_user_code or self.makes_mask):
            return outputs
        passes_on = not self._is_builtin and type(self).compute_mask is Runnable.compute_mask
        if passes_on and (is_followed or self._modules) and calling.masks_of(outputs) is not None:
            return outputs  # Its operations and its children know better.
        return calling.masked(outputs, self.compute_mask(args[0], mask))

    def _call_mixed(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_followed: bool) -> Tree:
        with precision.computing_in(self._narrow, self.device):
            outputs = self._call_module(args, kwargs, is_followed)
        # Autocast leaves some results in float32. A user's code may mean that, and ours does not.
        if self.leaves_inputs_alone and not self.only_moves and (narrow := self._own_narrow()):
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

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        """Return the output's mask: by default the input's, if `supports_masking` is set."""
        return previous_mask if self.supports_masking else None

    def add_loss(self, loss: Tree) -> None:
        """From inside `call`, add a number to the training loss of this forward pass."""
        if symbolic.holds_symbolic(loss):
            raise ValueError("`add_loss` takes real tensors: call it inside the `call` method of a layer.")
        self._added_losses += [to_tensor(value, device=self.device) for value in tree.flatten(loss)]

    def clear_losses(self) -> None:
        """Forget what `add_loss` was given, here and in every child. Each outermost call does that."""
        for module in all_modules(self):
            if isinstance(module, Runnable):
                module._added_losses.clear()

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key == "call":
            vars(self)["forward"] = value

    def __getstate__(self) -> dict[str, Any]:
        # A copy of one layer must not drag along the graphs that it was used in.
        return super().__getstate__() | {"_nodes": [], "_added_losses": []}
