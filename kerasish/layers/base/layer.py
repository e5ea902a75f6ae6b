"""The base class of every layer.

Its bases hold the workings: `weighted` (weights, children and mode), `building` (shapes) and `running` (calls).
"""

from typing import Any, Self

import numpy.typing as npt
from torch import Tensor

from kerasish import regularizers
from kerasish.core import signatures
from kerasish.core.names import suggestion
from kerasish.core.registry import Identifier, is_builtin
from kerasish.core.tensors import DType, Shape
from kerasish.core.tree import Tree
from kerasish.layers.base import subclassing
from kerasish.layers.base.running import Runnable
from kerasish.layers.base.weighted import all_modules
from kerasish.mixed_precision import Policy


class Layer(Runnable):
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

    not_in_config: tuple[str, ...] = ("autocast", "input_shape", "weights")
    always_in_config = ("name", "trainable")
    # The type that a Sequential reads its data as when this layer is first. None means floats.
    input_dtype: str | None = None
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
        self._added_losses = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclassing.prepare(cls)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output."""
        raise NotImplementedError(f"{type(self).__name__} needs a `call` or `forward` method.")

    forward = call

    def check_values(self, inputs: Tree) -> None:
        """Refuse data that the layer cannot take. A model asks its first layers before it trains."""

    def check_ready(self) -> None:
        """Refuse to work without state that the user must supply. A model asks before it reads any data."""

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

    @property
    def losses(self) -> list[Tensor]:
        """What `add_loss` was given in the last forward pass, then the penalty of each trainable weight."""
        modules = dict.fromkeys(all_modules(self))
        added = [loss for module in modules if isinstance(module, Layer) for loss in module._added_losses]
        weights = {id(w): w for module in modules for w in module._parameters.values() if w is not None}
        trained = [weight for weight in weights.values() if weight.requires_grad]
        return added + [penalty(w) for w in trained if (penalty := getattr(w, "regularizer", None))]

    def extra_repr(self) -> str:
        return f"name={self.name!r}"


class Elementwise(Layer):
    """A layer that keeps its input's shape and mask."""

    supports_masking = True
    casts_integers = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _unknown_argument(kind: type[Layer], keyword: str) -> TypeError:
    known = {name for owner in (kind, Layer) for name in signatures.of(owner.__init__).parameters}
    hint = suggestion(keyword, known - {"self", "kwargs", "unknown"})
    return TypeError(f"{kind.__name__} has no argument `{keyword}`. {hint}")
