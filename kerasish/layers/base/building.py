"""How a layer learns its inputs' shapes, finishes its `build`, and tells its outputs' shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kerasish.core import tree
from kerasish.core.signatures import Signature
from kerasish.core.tree import Tree
from kerasish.layers.base import masking, shape_inference, symbolic, tracking
from kerasish.layers.base.context import context
from kerasish.layers.base.shapes import map_shapes, shapes_of

if TYPE_CHECKING:
    from kerasish.layers.base.layer import Layer


def call_with_shapes(
    layer: Layer, method: Callable[..., Tree], signature: Signature, args: tuple[Any, ...], kwargs: Tree
) -> Tree:
    """Give a method the first input's shape, or if it has several parameters, `<argument>_shape` for each."""
    first = shapes_of(args[0]) if args else None
    if len(signature.names) <= 1:
        return method(first)
    given = layer.kerasish_class.call_signature.by_name(args, kwargs)
    shapes = {f"{name}_shape": shapes_of(value) for name, value in given.items()}
    taken = {name: shapes[name] for name in signature.names if name in shapes}
    return method(**{signature.names[0]: first} | taken)


def finishing(build: Callable[..., None]) -> Callable[..., None]:
    """Wrap a class's `build` so that a direct call does all that a first forward pass would."""
    signature = Signature.of(build)

    @functools.wraps(build)
    def build_and_finish(self: Layer, *args: Any, **kwargs: Any) -> None:
        if type(self).build is not build_and_finish:  # Reached through `super()`.
            return build(self, *args, **kwargs)
        shapes = signature.by_name(args, kwargs)
        if len(signature.names) <= 1:
            shapes = {"input_shape": next(iter([*args, *kwargs.values()]), None)}
        if self.built and self.kerasish_state.build_shapes:
            return _check_rebuild(self, shapes)
        with torch.inference_mode(False):
            build(self, *args, **kwargs)
            finish(self, shapes)
        return None

    vars(build_and_finish)["finishes_build"] = True
    return build_and_finish


def finish(layer: Layer, shapes: dict[str, Tree]) -> None:
    """Mark a layer as built for these shapes, and give it the weights that its constructor got."""
    state = layer.kerasish_state
    tracking.refresh(layer)
    layer.built, state.build_shapes = True, shapes
    if state.initial_weights is not None:
        layer.set_weights(state.initial_weights)
        state.initial_weights = None
    if context.probed_buffers is not None:
        context.probed_buffers.keep_tensors(layer.buffers())


def _check_rebuild(layer: Layer, shapes: dict[str, Tree]) -> None:
    """A second `build` keeps the weights, so it must be for the same features."""
    if layer.kerasish_class.fits_any_shape:
        return
    built_for = layer.kerasish_state.build_shapes
    old, new = (map_shapes(lambda shape: shape[1:][-1:], s) for s in (built_for, shapes))
    if old != new and layer.weights:
        raise ValueError(
            f"Layer '{layer.name}' is already built for {built_for}, so it cannot be built for {shapes}. Make a "
            "new layer."
        )


def symbolic_outputs(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Return a built layer's symbolic outputs: from `compute_output_shape` if that holds, or else from a trial."""
    definition = layer.kerasish_class
    has_built_parts = definition.is_builtin or all(getattr(m, "built", True) for m in layer.modules())
    if not (definition.knows_output_shape and has_built_parts):
        return shape_inference.probe(layer, args, kwargs)
    signature = Signature.of(type(layer).compute_output_shape)
    output_shapes = call_with_shapes(layer, layer.compute_output_shape, signature, args, kwargs)
    input_dtype = next(t.dtype for t in tree.flatten((args, kwargs)) if symbolic.is_symbolic(t))
    outputs = symbolic.specs_for(output_shapes, layer.compute_output_dtype(input_dtype))
    mask = definition.call_signature.by_name(args, kwargs).get("mask")
    if layer.supports_masking:
        return shape_inference.with_inferred_masks(layer, args[0], outputs, mask)
    is_masked = any(masking.mask_rank(leaf) is not None for leaf in tree.flatten(args))
    if is_masked and not definition.runs_user_code:  # Only a run tells where the mask goes.
        trial = shape_inference.probe(layer, args, kwargs)
        for output, found in zip(tree.flatten(outputs), tree.flatten(trial), strict=True):
            output.mask_rank = found.mask_rank
    return outputs
