"""How a layer learns its inputs' shapes, makes its weights, and tells its outputs' shapes."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy.typing as npt

from kerasish import constraints, fusion, initializers, regularizers
from kerasish.core import tree
from kerasish.core.registry import Identifier
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.core.variable import Variable
from kerasish.layers.base import calling, shape_inference, symbolic
from kerasish.layers.base.attributes import NoGraphError, replaceable
from kerasish.layers.base.calling import Signature, context
from kerasish.layers.base.weighted import WeightedModule


class Buildable(WeightedModule):
    """The part of a layer that works on shapes and symbolic tensors."""

    supports_masking: bool = False
    # A layer from an older file treats masks as it did when it was trained. docs/saving.md lists the rules.
    mask_rules: tuple[str, ...] = ()
    # Whether integer inputs become floats too, as they must for a layer that does arithmetic on them.
    casts_integers: ClassVar[bool] = False
    # Whether the layer only moves elements. It then rounds nothing to 16 bits: a normalization may follow.
    only_moves: ClassVar[bool] = False

    _call_signature: ClassVar[Signature] = Signature(())
    _build_signature: ClassVar[Signature | None] = None
    _knows_output_shape: ClassVar[bool] = False
    _is_builtin: ClassVar[bool] = False
    _runs_user_code: ClassVar[bool] = False

    # Layer's constructor sets these.
    built: bool
    _initial_weights: list[npt.ArrayLike] | None
    _build_shapes: dict[str, Tree]
    _nodes: list[symbolic.Node]

    def build(self, input_shape: Tree) -> None:
        """Make the weights for inputs of this shape. The first call does that by itself."""
        if self._build_signature is None and not self.built:
            if self._modules:
                shape_inference.probe(self, (symbolic.specs_for(input_shape, self.dtype),), {})
            self._finish_build({"input_shape": input_shape})

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        """Return the output's shape. By default it is found by running the layer on zeros."""
        specs = shape_inference.probe(self, (symbolic.specs_for(input_shape, self.dtype),), {})
        return calling.shapes_of(symbolic.tensors_for(specs))

    def compute_output_dtype(self, input_dtype: str) -> str:
        """Return the output's type, for a layer that states its output's shape."""
        passes_through = self._is_builtin and not self.casts_integers and "float" not in input_dtype
        is_unrounded = self.only_moves and input_dtype == self.dtype
        return input_dtype if passes_through or is_unrounded else self.compute_dtype

    def _configure_weight(
        self, name: str, initializer: Identifier, regularizer: Identifier, constraint: Identifier
    ) -> None:
        """Keep a weight's settings in the attributes `<name>_initializer`, `_regularizer` and `_constraint`."""
        setattr(self, f"{name}_initializer", initializers.get(initializer))
        setattr(self, f"{name}_regularizer", regularizers.get(regularizer))
        setattr(self, f"{name}_constraint", constraints.get(constraint))

    def _weight_settings(self, name: str) -> dict[str, Any]:
        """Return those attributes as arguments of `add_weight`."""
        parts = "initializer", "regularizer", "constraint"
        return {part: getattr(self, f"{name}_{part}", None) for part in parts}

    def add_configured_weight(self, name: str, shape: Shape, **options: Any) -> Variable:
        """Make a weight with the settings of its name."""
        return self.add_weight(shape, name=name, **(self._weight_settings(name) | options))

    def require_rank(self, shape: Tree, rank: int | None = None, minimum: int = 0) -> None:
        """Refuse anything but one input with this many axes, the batch axis included."""
        is_one_shape = isinstance(shape, (tuple, list)) and all(map(calling.is_size, shape))
        if not is_one_shape or len(shape) < minimum or rank not in (None, len(shape)):
            expected = f"at least {minimum}" if rank is None else rank
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects one input with {expected} axes, "
                f"counting the batch axis, but got shape {shape}."
            )

    def require_size(self, shape: Shape, axis: int, size: int) -> None:
        """Refuse an input whose size along `axis` is known and is another."""
        if shape[axis] not in (None, size):
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects size {size} on axis {axis}, "
                f"but got shape {tuple(shape)}."
            )

    def build_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Build for the real or symbolic arguments of a call."""
        if not self._is_builtin:
            fusion.refuse_recording("a user's layer is built")
        shapes = self._shape_arguments(self._build_signature, args, kwargs)
        if self._build_signature is None:
            self._finish_build(shapes)
        elif len(self._build_signature.names) > 1:
            self.build(**shapes)
        else:
            self.build(*shapes.values())

    def _shape_arguments(
        self, signature: Signature | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Tree]:
        """The first input's shape, or for a method with several parameters, `<argument>_shape` for each."""
        first = calling.shapes_of(args[0]) if args else None
        if signature is None or len(signature.names) <= 1:
            return {"input_shape": first}
        given = self._call_signature.by_name(args, kwargs)
        shapes = {f"{name}_shape": calling.shapes_of(value) for name, value in given.items()}
        return {signature.names[0]: first} | {
            name: shapes[name] for name in signature.names if name in shapes
        }

    def _finish_build(self, shapes: dict[str, Tree]) -> None:
        self._refresh()
        self.built, self._build_shapes = True, shapes
        if self._initial_weights is not None:
            self.set_weights(self._initial_weights)
            self._initial_weights = None
        if context.probed_buffers is not None:
            context.probed_buffers += [(buffer, buffer.clone()) for buffer in self.buffers()]

    def _check_rebuild(self, shapes: dict[str, Tree]) -> None:
        """A second `build` keeps the weights, so it must be for the same features."""
        old, new = (calling.map_shapes(lambda shape: shape[1:][-1:], s) for s in (self._build_shapes, shapes))
        if old != new and self.weights:
            raise ValueError(
                f"Layer '{self.name}' is already built for {self._build_shapes}, so it cannot be built for "
                f"{shapes}. Make a new layer."
            )

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """Build if need be, and return symbolic outputs for symbolic arguments."""
        if not self.built:
            self.build_for(args, kwargs)
        unbuilt_children = not self._is_builtin and not all(getattr(m, "built", True) for m in self.modules())
        if not self._knows_output_shape or unbuilt_children:
            return shape_inference.probe(self, args, kwargs)
        signature = Signature.of(type(self).compute_output_shape)
        shapes = self._shape_arguments(signature, args, kwargs)
        method: Callable[..., Tree] = self.compute_output_shape
        output_shapes = method(**shapes) if len(signature.names) > 1 else method(*shapes.values())
        input_dtype = next(t.dtype for t in tree.flatten((args, kwargs)) if symbolic.is_symbolic(t))
        outputs = symbolic.specs_for(output_shapes, self.compute_output_dtype(input_dtype))
        mask = self._call_signature.by_name(args, kwargs).get("mask")
        if self.supports_masking:
            return shape_inference.with_inferred_masks(self, args[0], outputs, mask)
        is_masked = any(calling.mask_rank(leaf) is not None for leaf in tree.flatten(args))
        if is_masked and not self._runs_user_code:  # Only a run tells where the mask goes.
            for output, found in zip(
                *map(tree.flatten, (outputs, shape_inference.probe(self, args, kwargs))), strict=True
            ):
                output.mask_rank = found.mask_rank
        return outputs

    def get_build_config(self) -> dict[str, Tree] | None:
        """Return the shapes that the layer was built for, as Keras's files hold them."""
        shapes = self._build_shapes
        return {"shapes_dict": shapes} if len(shapes) > 1 else dict(shapes) or None

    def build_from_config(self, config: dict[str, Tree]) -> None:
        """Build for what `get_build_config` returned."""
        if config and not self.built:
            self.infer_from_config(config.get("shapes_dict", config))

    def infer_from_config(self, shapes: dict[str, Tree]) -> Tree:
        """Return symbolic outputs for shapes that are named as `build` takes them."""
        names = self._call_signature.names
        specs = {
            key.removesuffix("_shape"): symbolic.specs_for(shape, self.dtype) for key, shape in shapes.items()
        }
        first = specs.pop(names[0]) if names and names[0] in specs else specs.pop(next(iter(specs)))
        return self.symbolic_outputs((first,), specs)

    def count_params(self) -> int:
        """Return how many numbers the weights hold."""
        if not self.built:
            raise ValueError(f"Layer '{self.name}' is not built: give it an Input, or call it on data first.")
        return sum(weight.numel() for weight in self.weights)

    @replaceable
    def input(self) -> Tree:
        """The symbolic input of the layer's first use in a graph."""
        inputs = self._first_node().inputs
        return inputs[0] if len(inputs) == 1 else inputs

    @replaceable
    def output(self) -> Tree:
        """The symbolic output of the layer's first use in a graph."""
        return self._first_node().outputs

    def _first_node(self) -> "symbolic.Node":
        if not self._nodes:
            raise NoGraphError(
                f"Layer '{self.name}' is not part of a graph yet: start its model with an Input."
            )
        return self._nodes[0]

    def _may_hold_layers(self, attribute: str) -> bool:
        return attribute != "_initial_weights" and super()._may_hold_layers(attribute)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not self.built and self._build_signature is not None:
            known = {*self._parameters, *self._buffers, *self._modules, "_extra_state"}
            own = (key.removeprefix(prefix).partition(".")[0] for key in state_dict if key.startswith(prefix))
            if not known.issuperset(own):
                raise RuntimeError(
                    f"Layer '{self.name}' is not built, so it has no weights to load into. Give the model an "
                    "Input, or call it on data first."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)
