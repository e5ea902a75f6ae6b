"""Layers around a function or a torch module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kerasish.core import signatures, tree
from kerasish.core.registry import register
from kerasish.core.tree import Tree
from kerasish.layers.base import forward_pass, shape_inference, torch_modules
from kerasish.layers.base.context import is_trial
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import map_shapes


@register("layers")
class Identity(Layer):
    """Returns its input, which may be a list or a dict of tensors, with its masks."""

    only_moves = True
    supports_masking = True

    def call(self, inputs: Tree) -> Tree:
        return inputs


class _Wrapper(Layer, runs_user_code=True):
    """Takes its output's shape from `output_shape` if that is given, and otherwise runs on zeros."""

    output_shape: Tree

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if self.output_shape is None or not all(getattr(m, "built", True) for m in self.children()):
            return shape_inference.probe(self, args, kwargs)
        return super().symbolic_outputs(args, kwargs)

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        return super().compute_output_shape(input_shape) if self.output_shape is None else self.output_shape

    def compute_output_dtype(self, input_dtype: str) -> str:
        return self.compute_dtype


@register("layers")
class Lambda(_Wrapper):
    """Applies `function(inputs, **arguments)`, and passes `mask` and `training` if it takes them.

    `output_shape` leaves out the batch axis, or is a function from the whole input shape to the whole output
    shape. `mask` is the output's mask, or a function from the inputs and their mask to it. A file holds only
    the function's name, so loading needs `custom_objects` or `register_keras_serializable`.

    >>> Lambda(lambda x, power: x**power, arguments={"power": 2})(torch.tensor([[3.0]])).tolist()
    [[9.0]]
    """

    leaves_inputs_alone = False
    rows_are_independent = False

    def __init__(
        self,
        function: Callable[..., Tree],
        output_shape: Tree = None,
        mask: Tree = None,
        arguments: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(function):
            raise TypeError(f"`function` must be callable, but got {function!r}.")
        self.function, self.output_shape, self.mask = function, output_shape, mask
        self.arguments = dict(arguments or {})
        vars(self).update(supports_masking=mask is not None, makes_mask=mask is not None)
        self._extras = _extras_taken_by(function)
        # For each mode that has run: whether the function used no weights from outside the model.
        self._is_vetted: dict[bool, bool] = {}

    def call(self, inputs: Tree, mask: Tree = None, training: bool = False) -> Tree:
        extras = {"mask": mask, "training": training}
        keywords = {name: extras[name] for name in self._extras} | self.arguments
        if is_trial() or self._is_vetted.get(training):
            return self.function(inputs, **keywords)
        with _WeightWatch() as watch:
            outputs = self.function(inputs, **keywords)
        strays = watch.weights - {leaf for leaf in tree.flatten(inputs) if isinstance(leaf, Tensor)}
        if strays and (training not in self._is_vetted or any(weight.requires_grad for weight in strays)):
            for owner in (self, *torch_modules.owners_of([self])):
                strays -= {*owner.parameters(), *owner.buffers()}
        if names := sorted(getattr(w, "path", str(tuple(w.shape))) for w in strays if w.requires_grad):
            raise ValueError(
                f"The function of Lambda '{self.name}' uses trainable weights from outside the model, so "
                f"they would be neither trained nor saved: {', '.join(names)}. Call their layer outside the "
                "Lambda, write a Layer that holds them as attributes, or set their `trainable` to False."
            )
        self._is_vetted[training] = not strays  # Frozen ones may be thawed later.
        return outputs

    def kerasish_takes_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return "mask" in self._extras

    def computes_with_user_code(self) -> bool:
        """Internal. A recording cannot see into `arguments`."""
        return bool(self.arguments) or type(self) is not Lambda

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        if callable(self.mask):
            return self.mask(inputs, previous_mask)
        mask = torch.tensor(self.mask) if forward_pass.is_written_out(self.mask) else self.mask
        return previous_mask if mask is None else forward_pass.as_extras(self, mask)

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        if self.output_shape is None:
            return super().compute_output_shape(input_shape)
        if callable(self.output_shape):
            return self.output_shape(input_shape)
        batch = tree.flatten(input_shape)[0]
        return map_shapes(lambda shape: (batch, *shape), self.output_shape)


def _extras_taken_by(function: Callable[..., Tree]) -> tuple[str, ...]:
    try:
        later_parameters = list(signatures.of(function).parameters)[1:]
    except ValueError:  # torch's compiled functions have no signature.
        return ()
    return tuple(name for name in ("mask", "training") if name in later_parameters)


class _WeightWatch(TorchFunctionMode):
    """Notes the parameters that tensors are computed from."""

    def __init__(self) -> None:
        self.weights: set[Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree.flatten(result)):
            self.weights |= {w for w in tree.flatten((args, kwargs)) if isinstance(w, nn.Parameter)}
        return result


@register("layers")
class TorchModuleWrapper(_Wrapper):
    """A torch module with a layer's methods. Models also take the module as it is.

    Unlike Lambda's, `output_shape` includes the batch axis.
    """

    def __init__(
        self, module: nn.Module, name: str | None = None, output_shape: Tree = None, **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        if not isinstance(module, nn.Module):
            raise TypeError(f"`module` must be a torch.nn.Module, but got {module!r}.")
        self.module, self.output_shape = module, output_shape

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
