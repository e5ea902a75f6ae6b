"""Every operation gives Keras's values, types and gradients, from tensors and from arrays."""

import operator

import numpy as np
import pytest

from kerasish import ops
from kerasish.core import registry
from tests.ops.oracle import assert_same, floats

X, Y = floats(2, 3, 4), floats(2, 3, 4, high=3)
M, V, SQUARE = floats(4, 5), floats(4), floats(3, 3) + 3 * np.eye(3, dtype="float32")
UNIT = floats(2, 3, 4, low=0.1, high=0.9)
INTS = np.array([[1, 0, 3, 2], [2, 2, 1, 3], [3, 1, 1, 0]], "int32")
IMAGES, HEADS = floats(2, 7, 6, 4), floats(2, 5, 4, 3)
MASK = np.tri(5, k=1, dtype=bool)[None, None]
CASES = []


def case(names, *args, **kwargs):
    CASES.extend((name, args, kwargs) for name in names.split())


case("sqrt rsqrt log log1p log2 log10 arcsin arccos arctanh erfinv reciprocal", UNIT)
case("arccosh", UNIT + 1)
for data in (X, INTS):
    case("abs negative sign square ceil floor trunc exp expm1 sin cos sinh cosh arctan arcsinh erf", data)
    case("logical_not isfinite isinf isnan round tanh sigmoid softmax relu", data)
    case("sum mean max min prod var std median all any argmax argmin cumsum cumprod count_nonzero", data)
    case("ravel transpose squeeze flip sort diff tril triu zeros_like ones_like copy nonzero", data)
    case("array convert_to_tensor stop_gradient", data)
case("tan", UNIT)
case("relu6 leaky_relu elu celu selu gelu silu swish glu softplus squareplus sparse_plus softsign", X * 4)
case("log_sigmoid hard_sigmoid sparse_sigmoid hard_silu hard_swish hard_tanh tanh_shrink", X * 4)
case("soft_shrink hard_shrink sparsemax log_softmax normalize layer_normalization rms_normalization", X)
case("threshold", X, 0.5, -3.0)
for axis in (1, (0, 2), None):
    case("softmax log_softmax logsumexp", X, axis=axis)
for pair in ((X, Y), (X, V), (X, 2), (2.5, X), (INTS, X), (INTS, 2), (INTS, 1.5)):
    case("add subtract multiply divide true_divide mod maximum minimum arctan2 logaddexp", *pair)
    case("equal not_equal greater greater_equal less less_equal isclose", *pair)
    case("logical_and logical_or logical_xor", *pair)
case("floor_divide", INTS - 2, 2)
for pair in ((UNIT, Y), (X, 2), (2.0, X), (INTS, 2), (INTS, 0.5)):
    case("power", *pair)
case("divide_no_nan", X, INTS.astype("float32"))
case("clip", X, -1, 0.5)
case("round", X * 10, 1)
case("nan_to_num", np.array([np.nan, np.inf, -np.inf, 1], "float32"), 2.0, 3.0)
case("cast", X, "int32")
for axis in (0, -1, (0, 2), [1]):
    for keepdims in (False, True):
        case("sum mean max min amax amin prod var std all any", X, axis, keepdims)
case("argmax argmin median", X, 1, keepdims=True)
case("sum cumsum argmax mean", X > 0, axis=1)
case("max min", X, axis=1, initial=0.5)
case("average", X, axis=-1, weights=V)
case("average", X, weights=UNIT)
case("cumsum cumprod sort argsort flip unstack norm normalize sparsemax", X, axis=1)
case("normalize", X, 0, 1)
case("segment_sum", M, np.array([2, 0, 2, -1], "int32"), 3)
case("zeros ones", (2, 3))
case("zeros ones", (2,), "int32")
case("full", (2, 4), 3)
case("full_like", X, 2.5)
case("arange eye identity tri", 4)
case("arange", start=1, stop=2, step=0.25)
case("eye tri", 3, 5, 1)
case("linspace", 1.0, 3.0, 5)
case("linspace", 1, 3, 5, endpoint=False)
case("meshgrid", V, floats(3))
case("reshape", X, (-1, 2))
case("transpose", X, axes=(1, 0, 2))
case("swapaxes moveaxis", X, 0, -1)
case("expand_dims", X, -2)
case("expand_dims", X, (0, -1))
case("squeeze", X[:1, :1], 1)
case("broadcast_to", V, (2, 4))
case("concatenate stack", [X, Y], axis=-1)
case("concatenate stack hstack vstack", [X[0], INTS])
case("append", X, Y)
case("split", X, 2, axis=-1)
case("split", X, [1, 3], axis=2)
case("tile", X, (2, 1))
case("repeat roll", X, 2)
case("repeat roll", X, 2, axis=1)
case("repeat", X, np.array([1, 0, 2], "int32"), axis=1)
case("pad", X, ((0, 1), (2, 0), (1, 1)), constant_values=3)
for mode in ("reflect", "symmetric"):
    case("pad", X, ((0, 0), (2, 0), (1, 3)), mode)
case("where", X > 0, X, Y)
case("where", X > 0, 1.0, 0)
case("where", X > 0)
case("get_item", X, (slice(None), None, 1))
case("take", X, INTS - 1, axis=2)
case("take", X, INTS)
case("take_along_axis", X, INTS[None] - 1, axis=2)
case("slice", X, (0, 1, 1), (2, 2, 3))
case("slice_update", X, (0, 1, 1), Y[:1, :2, :2])
case("scatter", INTS[:, :2], floats(3), (4, 4))
case("scatter_update", M, INTS[:, :2], floats(3))
case("top_k", X, 2)
case("top_k", INTS, 3)
case("in_top_k", INTS[0], M, 2)
case("searchsorted", np.sort(V), X)
case("diag diagonal trace tril triu", M, 1)
case("matmul dot outer", X, M)
case("dot", X, floats(3, 4, 2))
case("dot matmul", X, V)
case("tensordot", X, M, 1)
case("tensordot", X, Y, ((0, 2), (0, 2)))
case("einsum", "abc,cd->dab", X, M)
case("norm det inv qr", SQUARE)
case("norm", X, 1, (1, 2), True)
case("solve", SQUARE, floats(3, 2))
case("cholesky", SQUARE @ SQUARE.T)
case("svd", M, compute_uv=False)
case("fft fft2 ifft2", (X, Y))
case("moments", X, [0, 1], keepdims=True)
case("batch_normalization", X, floats(3), UNIT[0, :, 0], 1, floats(3, high=1), floats(3, high=3))
case("layer_normalization", X, floats(3), floats(3, high=1), axis=1)
case("rms_normalization", X, V)
case("one_hot multi_hot", INTS - 1, 2)
case("one_hot", INTS, 5, axis=1, dtype="int32")
case("dot_product_attention", HEADS, HEADS * 2, HEADS + 1, is_causal=True)
case("dot_product_attention", HEADS, HEADS * 2, HEADS + 1, mask=MASK, scale=0.3)
case("dot_product_attention", HEADS, HEADS * 2, HEADS + 1, bias=floats(2, 4, 5, 5))
for from_logits in (False, True):
    case("binary_crossentropy categorical_crossentropy", UNIT[::-1].copy(), UNIT, from_logits)
    case("sparse_categorical_crossentropy", INTS[:2, :3], UNIT, from_logits)
case("ctc_loss", INTS[:2, 2:], floats(2, 6, 4), np.array([2, 1], "int32"), np.array([6, 4], "int32"))
for padding in ("valid", "same"):
    for data_format in ("channels_last", "channels_first"):
        case("max_pool average_pool", IMAGES, (3, 2), 2, padding, data_format)
        case("image.extract_patches", IMAGES, (3, 2), 2, 1, padding, data_format)
    case("conv depthwise_conv", IMAGES, floats(2, 3, 4, 2), 2, padding)
    case("conv", X, floats(2, 2, 6), padding=padding, dilation_rate=2)
    case("conv_transpose", IMAGES, floats(2, 3, 2, 4), 2, padding)
    case("separable_conv", IMAGES, floats(2, 3, 4, 2), floats(1, 1, 8, 3), 2, padding)
    case("image.extract_patches", IMAGES[0], 2, 1, 2, padding)
case("image.extract_patches", IMAGES[..., None], (2, 3, 2))
for interpolation in ("bilinear", "nearest", "bicubic"):
    case("image.resize", IMAGES, (4, 9), interpolation)
case("image.resize", IMAGES[0], (3, 2), antialias=True, data_format="channels_first")
case("image.resize", IMAGES, (3, 6), crop_to_aspect_ratio=True)
case("image.resize", IMAGES, (3, 6), pad_to_aspect_ratio=True, fill_value=2.0)
case("image.resize", (UNIT * 255).astype("uint8"), (5, 4), "bicubic")
case("cond", True, lambda: ops.ones(2), lambda: ops.zeros(2))
case("fori_loop", 1, 4, lambda i, total: ops.add(total, i), X)
case("while_loop", lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (0, X))
case("vectorized_map", lambda row: row @ row.T, X)


@pytest.mark.filterwarnings("ignore:Tensor.T is deprecated on 0-D tensors")
@pytest.mark.filterwarnings("ignore:The use of `x.T` on tensors of dimension other than 2")
@pytest.mark.parametrize(("name", "args", "kwargs"), CASES, ids=[name for name, _, _ in CASES])
def test_matches_keras(keras, name, args, kwargs):
    find = operator.attrgetter(name)
    assert_same(find(ops), find(keras.ops), *args, **kwargs)


def test_every_operation_has_a_case():
    covered = {operator.attrgetter(name)(ops) for name, _, _ in CASES}
    tested_elsewhere = {ops.size, ops.shape, ops.ndim, ops.dtype, ops.is_tensor, ops.convert_to_numpy}
    tested_elsewhere.add(ops.image.affine_transform)
    assert set(registry.members("ops")) - covered == tested_elsewhere
