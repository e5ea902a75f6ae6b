"""Where a graph starts."""

from collections.abc import Iterable

from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import DType, Shape, dtype_name
from kerasish.core.tree import Tree
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.spec import Spec
from kerasish.layers.base.symbolic import KerasTensor, Node


@register("layers")
class InputLayer(Layer):
    """The layer behind `Input`. Its `output` is the symbolic tensor."""

    not_in_config = (*Layer.not_in_config, "shape", "batch_size", "activity_regularizer", "trainable")
    may_mix = False

    def __init__(
        self,
        shape: Shape | None = None,
        batch_size: int | None = None,
        dtype: DType | None = None,
        batch_shape: Shape | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if (shape is None) == (batch_shape is None) or (batch_shape is not None and batch_size is not None):
            raise ValueError(
                "An Input takes either `shape`, with an optional `batch_size`, or `batch_shape`."
            )
        given = batch_shape if shape is None else shape
        if not isinstance(given, Iterable):
            raise ValueError(f"An Input's shape must be a tuple, such as ({given!r},), but got {given!r}.")
        sizes = tuple(given) if shape is None else (batch_size, *given)
        self.batch_shape = tuple(None if size is None else arguments.integer("shape", size) for size in sizes)
        self.input_dtype = "string" if dtype in ("string", "str", str) else dtype_name(dtype)
        self.built = True
        self.kerasish_state.nodes.append(Node(self, (), {}, Spec(self.batch_shape, self.input_dtype)))

    @property
    def dtype(self) -> str:
        return str(self.input_dtype)

    @property
    def input(self) -> KerasTensor:
        return self.output

    def call(self, inputs: Tree) -> Tree:
        return inputs


def Input(
    shape: Shape | None = None,
    batch_size: int | None = None,
    dtype: DType | None = None,
    batch_shape: Shape | None = None,
    name: str | None = None,
) -> KerasTensor:
    """Return a symbolic tensor that stands for a model's input. `shape` leaves out the batch axis.

    >>> Input((28, 28)).shape
    (None, 28, 28)
    """
    return InputLayer(shape, batch_size, dtype, batch_shape, name).output
