"""The functions that `ops` lacks, or has with another default, argument or value."""

import functools
import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import activations, ops, random
from kerasish.config import epsilon, floatx
from kerasish.core import arguments, tree
from kerasish.core.tensors import DType, to_numpy
from kerasish.core.tree import Tree
from kerasish.core.variable import Variable
from kerasish.layers.base.symbolic import holds_symbolic
from kerasish.layers.base.symbolic import is_symbolic as is_keras_tensor
from kerasish.models import Model
from kerasish.ops.dispatch import Axes, Operand


def variable(value: Operand, dtype: DType | None = None, name: str | None = None) -> Variable:
    """Return a variable, of `floatx()` by default."""
    return Variable(ops.copy(ops.cast(value, dtype or floatx())), name=name)


def constant(value: Operand, dtype: DType | None = None, shape: Sequence[int] | None = None) -> Tensor:
    """Return a tensor, of `floatx()` by default. One number fills `shape`; more are arranged in it."""
    tensor = ops.cast(value, dtype or floatx())
    if shape is None:
        return tensor
    return reshape(tensor, shape) if tensor.ndim else ops.copy(ops.broadcast_to(tensor, shape))


def zeros(shape: Sequence[int], dtype: DType | None = None, name: str | None = None) -> Variable:
    """Return a variable of zeros."""
    return variable(ops.zeros(shape), dtype, name)


def ones(shape: Sequence[int], dtype: DType | None = None, name: str | None = None) -> Variable:
    """Return a variable of ones."""
    return variable(ops.ones(shape), dtype, name)


def eye(size: int, dtype: DType | None = None, name: str | None = None) -> Variable:
    """Return a variable that holds the identity matrix."""
    return variable(ops.eye(size), dtype, name)


def cast_to_floatx(x: Operand) -> Any:
    """Return a tensor, or else an array, as `floatx()`."""
    return ops.cast(x, floatx()) if isinstance(x, Tensor) or is_keras_tensor(x) else np.asarray(x, floatx())


def get_value(x: Operand) -> Any:
    """Return a copy of the values as an array, or as a NumPy number."""
    return to_numpy(x).copy()[()]


eval = get_value


def set_value(x: Variable, value: Operand) -> None:
    """Overwrite a variable."""
    x.assign(value)


def batch_get_value(tensors: Iterable[Operand]) -> list[Any]:
    """Return `get_value` of each."""
    return [get_value(tensor) for tensor in tensors]


def batch_set_value(tuples: Iterable[tuple[Variable, Operand]]) -> None:
    """Apply `set_value` to each pair."""
    for x, value in tuples:
        set_value(x, value)


def count_params(x: Operand) -> int:
    """Return the number of elements."""
    return math.prod(ops.shape(x))


def sqrt(x: Operand) -> Tensor:
    """sqrt(max(x, 0))."""
    return ops.sqrt(ops.relu(x))


def pow(x: Operand, a: Operand) -> Tensor:
    """x ** a."""
    return ops.power(x, a)


def clip(x: Operand, min_value: Operand, max_value: Operand) -> Tensor:
    """Keep x between two limits, of which either may be None."""
    return ops.clip(x, min_value, max_value)


def relu(x: Operand, alpha: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Tensor:
    """`ops.relu`, with `alpha` as the slope below `threshold`."""
    return ops.relu(x, alpha, max_value, threshold)


hard_sigmoid = activations.legacy_hard_sigmoid


def l2_normalize(x: Operand, axis: Axes = None) -> Tensor:
    """x / sqrt(max(sum(x ** 2), 1e-12)), summed over all axes by default."""
    return ops.normalize(x, axis, epsilon=1e-6)


def argmax(x: Operand, axis: int = -1) -> Tensor:
    """Return the place of the greatest value along an axis."""
    return ops.cast(ops.argmax(x, axis), "int64")


def argmin(x: Operand, axis: int = -1) -> Tensor:
    """Return the place of the least value along an axis."""
    return ops.cast(ops.argmin(x, axis), "int64")


def cumsum(x: Operand, axis: int = 0) -> Tensor:
    """Return the running sum along an axis."""
    return ops.cumsum(x, axis)


def cumprod(x: Operand, axis: int = 0) -> Tensor:
    """Return the running product along an axis."""
    return ops.cumprod(x, axis)


def concatenate(tensors: Sequence[Operand], axis: int = -1) -> Tensor:
    """Join tensors along an axis."""
    return ops.concatenate(tensors, axis)


def expand_dims(x: Operand, axis: int = -1) -> Tensor:
    """Add an axis of size 1."""
    return ops.expand_dims(x, axis)


def permute_dimensions(x: Operand, pattern: Sequence[int]) -> Tensor:
    """Put the axes in the order of `pattern`."""
    return ops.transpose(x, pattern)


def reshape(x: Operand, shape: Sequence[int]) -> Tensor:
    """Arrange the elements in another shape."""
    return ops.reshape(x, shape)


def batch_flatten(x: Operand) -> Tensor:
    """Return each sample as a vector."""
    return reshape(x, (-1, math.prod(ops.shape(x)[1:])))


def tile(x: Operand, n: int | Sequence[int]) -> Tensor:
    """Repeat the whole of x, as many times along each axis as `n` says."""
    return ops.tile(x, n)


def repeat(x: Operand, n: int) -> Tensor:
    """Turn (samples, features) into (samples, n, features)."""
    if len(shape := ops.shape(x)) != 2:
        raise ValueError(f"`repeat` takes (samples, features), but got {shape}. See `repeat_elements`.")
    return ops.repeat(ops.expand_dims(x, 1), n, 1)


def repeat_elements(x: Operand, rep: int, axis: int) -> Tensor:
    """Repeat each element `rep` times along an axis."""
    return ops.repeat(x, rep, axis)


def reverse(x: Operand, axes: int | Sequence[int]) -> Tensor:
    """Reverse the order along these axes."""
    return ops.flip(x, axes)


def gather(reference: Operand, indices: Operand) -> Tensor:
    """Return the rows with these numbers."""
    return ops.take(reference, indices, 0)


def in_top_k(predictions: Operand, targets: Operand, k: int) -> Tensor:
    """Whether each target class is among the k highest predictions."""
    return ops.in_top_k(targets, predictions, k)


def switch(condition: Operand, then_expression: Operand, else_expression: Operand) -> Tensor:
    """Choose between two tensors, or the results of two functions. `condition` spans the leading axes."""
    first, second = (part() if callable(part) else part for part in (then_expression, else_expression))
    condition = ops.cast(condition, "bool")
    for _ in range(ops.ndim(first) - ops.ndim(condition)):
        condition = expand_dims(condition)
    return ops.where(condition, first, second)


def batch_dot(x: Operand, y: Operand, axes: int | Sequence[int] | None = None) -> Tensor:
    """Multiply sample by sample, summing over one axis of each: by default as `dot` does.

    The result has the batch axis, the other axes of x, then those of y, and at least two.
    """
    ranks = ops.ndim(x), ops.ndim(y)
    if axes is None:
        axes = (-1, -1 if ranks[1] == 2 else -2)
    names = [list(string.ascii_lowercase[: ranks[0]]), ["a", *string.ascii_uppercase[1 : ranks[1]]]]
    for letters, axis in zip(names, (axes, axes) if isinstance(axes, int) else axes, strict=True):
        if not 0 < (axis + len(letters) if axis < 0 else axis) < len(letters):
            raise ValueError(
                f"`axes` {axes} must name an axis after the batch's in {ops.shape(x)} and {ops.shape(y)}."
            )
        letters[axis] = "z"
    left, right = map("".join, names)
    product = ops.einsum(f"{left},{right}->{(left + right[1:]).replace('z', '')}", x, y)
    return expand_dims(product) if ops.ndim(product) == 1 else product


def conv2d(
    x: Operand,
    kernel: Operand,
    strides: Sequence[int] = (1, 1),
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sequence[int] = (1, 1),
) -> Tensor:
    """Convolve images with a kernel of shape (height, width, in, out)."""
    return ops.conv(x, kernel, strides, padding, data_format, dilation_rate)


def pool2d(
    x: Operand,
    pool_size: Sequence[int],
    strides: Sequence[int] = (1, 1),
    padding: str = "valid",
    data_format: str | None = None,
    pool_mode: str = "max",
) -> Tensor:
    """Return the maximum ("max") or the mean ("avg") of each window."""
    pools = {"max": ops.max_pool, "avg": ops.average_pool}
    return pools[arguments.one_of("pool_mode", pool_mode, pools)](x, pool_size, strides, padding, data_format)


def ctc_batch_cost(y_true: Operand, y_pred: Operand, input_length: Operand, label_length: Operand) -> Tensor:
    """Return a column of CTC losses for probabilities (batch, steps, classes). The last class is blank."""
    lengths = ops.ravel(label_length), ops.ravel(input_length)
    logits, blank = ops.log(ops.add(y_pred, epsilon())), ops.shape(y_pred)[-1] - 1
    return expand_dims(ops.ctc_loss(y_true, logits, *lengths, blank))


@functools.lru_cache
def _generator(seed: int, times_seeded: int) -> random.SeedGenerator:
    return random.SeedGenerator(seed)


def _stream(seed: int | None) -> random.SeedGenerator | None:
    """As in TensorFlow, a seed starts a sequence of draws; it does not repeat one draw."""
    return None if seed is None else _generator(seed, random.times_seeded())


def random_normal(
    shape: Sequence[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    dtype: DType | None = None,
    seed: int | None = None,
) -> Tensor:
    """Draw from a normal distribution."""
    return random.normal(shape, mean, stddev, dtype, _stream(seed))


def truncated_normal(
    shape: Sequence[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    dtype: DType | None = None,
    seed: int | None = None,
) -> Tensor:
    """Draw from a normal distribution that is cut off two standard deviations from its mean."""
    return random.truncated_normal(shape, mean, stddev, dtype, _stream(seed))


def random_uniform(
    shape: Sequence[int],
    minval: float = 0.0,
    maxval: float = 1.0,
    dtype: DType | None = None,
    seed: int | None = None,
) -> Tensor:
    """Draw evenly from [minval, maxval)."""
    return random.uniform(shape, minval, maxval, dtype, _stream(seed))


def random_bernoulli(
    shape: Sequence[int], p: float = 0.0, dtype: DType | None = None, seed: int | None = None
) -> Tensor:
    """Draw 1 with the chance p, and otherwise 0."""
    return ops.cast(ops.less(random_uniform(shape, seed=seed), p), dtype or floatx())


def dropout(
    x: Tensor, level: float, noise_shape: Sequence[int | None] | None = None, seed: int | None = None
) -> Tensor:
    """Zero a fraction `level` of the elements and scale up the rest, whether in training or not."""
    return random.dropout(x, level, noise_shape, _stream(seed))


def gradients(loss: Tensor, variables: Tree) -> list[Tensor | None]:
    """Return the gradient of the sum of `loss` for each variable, or None where it has no influence."""
    if holds_symbolic((loss, variables)):
        raise TypeError(
            "`gradients` needs tensors that hold values, but got symbolic ones. Call the model on a tensor "
            "with `requires_grad`, or use `kerasish.gradients`."
        )
    return list(
        torch.autograd.grad(loss.sum(), tree.flatten(variables), create_graph=True, allow_unused=True)
    )


def function(inputs: Tree, outputs: Tree) -> Callable[[Tree], Tree]:
    """Return a function from arrays for these symbolic inputs to arrays for these outputs, not training."""
    model = Model(tree.flatten(inputs), tree.flatten(outputs))

    def run(values: Tree) -> Tree:
        given = (
            [values] if is_keras_tensor(inputs) and not isinstance(values, (list, tuple)) else list(values)
        )
        return tree.pack_as(outputs, tree.flatten(model.predict_on_batch(given)))

    return run
