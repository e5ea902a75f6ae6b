"""Convolution and pooling: odd settings, memory layout, masks and refusals."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasish
from kerasish import config, layers, ops
from kerasish.core import registry, tags, torch_private
from tests.layers.cases.spatial import CASES
from tests.layers.contract import Case, assert_close, assert_matches_keras

FORMATS = st.sampled_from(config.DATA_FORMATS)


def each_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def batch_shape(sizes, channels, data_format):
    return (2, *sizes, channels) if data_format == "channels_last" else (2, channels, *sizes)


@st.composite
def convolutions(draw, kind):
    rank = draw(st.integers(1, 2 if kind.endswith("eConv") else 3))
    kernel = draw(each_axis(rank, 1, 4))
    paddings = ["same", "valid", "causal"] if (kind, rank) == ("Conv", 1) else ["same", "valid"]
    options = {
        "kernel_size": kernel,
        "padding": draw(st.sampled_from(paddings)),
        "data_format": draw(FORMATS),
        "use_bias": draw(st.booleans()),
        draw(st.sampled_from(["strides", "dilation_rate"])): draw(each_axis(rank, 1, 3)),
    }
    if kind != "DepthwiseConv":
        options["filters"] = 4
    if kind == "Conv":
        options["groups"] = draw(st.sampled_from([1, 2, 4]))
    elif kind != "ConvTranspose":
        options["depth_multiplier"] = draw(st.integers(1, 3))
    elif draw(st.booleans()):
        strides = options.get("strides", (1,) * rank)
        options["output_padding"] = tuple(draw(st.integers(0, stride - 1)) for stride in strides)
    spans = ops.windows.dilated(kernel, options.get("dilation_rate", (1,) * rank))
    smallest = spans if options["padding"] == "valid" else [1 + (kind == "ConvTranspose")] * rank
    sizes = np.add(smallest, draw(each_axis(rank, 0, 4))).tolist()
    name = kind.replace("Conv", f"Conv{rank}D")
    return name, options, batch_shape(sizes, 4, options["data_format"])


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "DepthwiseConv", "SeparableConv"])
@settings(max_examples=40)
@given(data=st.data())
def test_convolutions_match_keras(keras, kind, data):
    name, options, shape = data.draw(convolutions(kind))
    case = Case(lambda L: getattr(L, name)(**options), [shape])
    assert_matches_keras(case, keras)
    assert case.model().output.shape == case.model(keras).output.shape


@settings(max_examples=40)
@given(st.integers(1, 9), *[st.integers(1, 4)] * 3, st.sampled_from(["same", "valid"]))
def test_transposed_convolution_is_the_adjoint_with_strides_and_dilation(size, width, stride, rate, padding):
    z, kernel = torch.randn(2, size, 3).double(), torch.randn(width, 2, 3).double()
    spread = ops.conv_transpose(z, kernel, stride, padding, dilation_rate=rate)
    x = torch.randn_like(spread)
    assert_close((x * spread).sum(), (ops.conv(x, kernel, stride, padding, None, rate) * z).sum(), 1e-12)


def test_no_setting_kills_the_process_or_spoils_a_gradient():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.layers.convolution_sweep", "0", "300"]
    # With AVX-512, oneDNN has other kernels, which the tests in this process use.
    settings = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, cwd=root, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, (done.stdout[-400:], done.stderr[-800:])


def pooled(x, pool, strides, padding, reduce):
    """Reduce the real cells of each window of a channels-last batch."""
    slices = []
    for size, span, stride in zip(x.shape[1:-1], pool, strides, strict=True):
        count = -(-size // stride) if padding == "same" else (size - span) // stride + 1
        before = max((count - 1) * stride + span - size, 0) // 2
        starts = np.arange(count) * stride - before
        slices.append([slice(max(start, 0), start + span) for start in starts])
    cells = [reduce(x[:, *window], tuple(range(1, x.ndim - 1))) for window in itertools.product(*slices)]
    return np.stack(cells, 1).reshape(len(x), *map(len, slices), -1)


@pytest.mark.parametrize(("kind", "reduce"), [("Max", np.max), ("Average", np.mean)])
@settings(max_examples=80)
@given(data=st.data(), rank=st.integers(1, 3), padding=st.sampled_from(["same", "valid"]), form=FORMATS)
def test_pooling_follows_the_formula(kind, reduce, data, rank, padding, form):
    pool, strides = data.draw(each_axis(rank, 1, 4)), data.draw(each_axis(rank, 1, 3))
    sizes = np.add(pool if padding == "valid" else 1, data.draw(each_axis(rank, 0, 4)))
    x = np.random.default_rng(0).normal(-1, size=(2, *sizes, 3)).astype("float32")
    expected = pooled(x, pool, strides, padding, reduce)
    if form == "channels_first":
        x, expected = np.moveaxis(x, -1, 1), np.moveaxis(expected, -1, 1)
    layer = getattr(layers, f"{kind}Pooling{rank}D")(pool, strides, padding, form)
    assert_close(layer(x), expected)
    assert layer.compute_output_shape(x.shape) == expected.shape


@pytest.mark.parametrize(("pool", "stride"), [(3, 2), (4, 2), (5, 3)])
def test_overlapping_windows_may_hang_over_the_edge(pool, stride):
    for size in range(1, 8):
        x = np.random.default_rng(0).normal(-3, size=(1, size, size + 1, 2)).astype("float32")
        expected = pooled(x, (pool, pool), (stride, stride), "same", np.max)
        assert_close(layers.MaxPooling2D(pool, stride, "same")(x), expected, 0)


@pytest.mark.parametrize(("kind", "reduce"), [("Max", np.max), ("Average", np.mean)])
@pytest.mark.parametrize(("form", "keepdims"), [("channels_last", False), ("channels_first", True)])
def test_global_pooling_ignores_padding(kind, reduce, form, keepdims):
    mask = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]]).bool()
    x = (torch.randn(3, 4, 2) - 5).masked_fill(~mask[..., None], torch.nan)
    expected = [reduce(x[row, mask[row]].numpy(), 0) if row != 1 else np.zeros(2) for row in range(3)]
    given_x = x.requires_grad_() if form == "channels_last" else x.requires_grad_().transpose(1, 2)
    y = getattr(layers, f"Global{kind}Pooling1D")(form, keepdims)(tags.with_mask(given_x, mask))
    assert_close(y, np.stack(expected)[..., None] if keepdims else np.stack(expected))
    assert tags.get_mask(y) is None
    y.sum().backward()
    assert (x.grad[~mask] == 0).all()
    assert_close(x.grad.sum(), np.float32(4))


class Kernels(torch_private.DispatchMode):
    """Notes the input, weight and result of each convolution."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.convolution.default:
            self.tensors.append((args[0], args[1], result))
        return result


def real_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("case", [c for c in CASES if "Conv" in c.id and not c.label], ids=lambda c: c.id)
def test_channels_last_needs_no_reordering(case, channels):
    layer = case.layer()
    x = torch.randn(*case.inputs[0][:-1], channels * getattr(layer, "groups", 1), requires_grad=True)
    layer.build(tuple(x.shape))
    with Kernels() as kernels:
        y = layer(x)
    assert kernels.tensors
    for tensors in kernels.tensors:
        assert all(tensor.movedim(1, -1).is_contiguous() for tensor in tensors)
        assert tensors[1].data_ptr() in [weight.data_ptr() for weight in layer.weights]
    sources = [x, *layer.weights]
    gradients = torch.autograd.grad(y, sources, torch.ones(y.shape))
    assert y.is_contiguous()
    assert list(map(real_strides, gradients)) == list(map(real_strides, sources))


def test_causal_convolutions_do_not_look_ahead():
    for layer in (layers.SeparableConv1D(2, 3, padding="causal"), layers.DepthwiseConv1D(2, 1, "causal")):
        x = torch.randn(1, 6, 2)
        assert_close(layer(x[:, :3]), layer(x)[:, :3])


@pytest.mark.parametrize("form", config.DATA_FORMATS)
def test_a_subclass_may_override_convolution_op(form):
    class Doubled(layers.Conv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, 2 * kernel)

    x = torch.randn(2, 4, 4, 4)
    doubled, plain = (
        kind(3, 2, data_format=form, bias_initializer="ones") for kind in (Doubled, layers.Conv2D)
    )
    y, _ = doubled(x), plain(x)
    plain.kernel.assign(2 * doubled.kernel)
    assert_close(y, plain(x))


def test_keras_aliases_name_the_same_layers(keras):
    names = {case.id.partition("-")[0] for case in CASES}
    for alias, theirs in vars(keras.layers).items():
        if getattr(theirs, "__name__", "") in names:
            assert (
                getattr(layers, alias) is registry.lookup("layers", alias) is getattr(layers, theirs.__name__)
            )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_keras_config_loads(keras, case):
    theirs = case.make(keras.layers).get_config() | {"dtype": "float32"}
    ours = type(case.layer()).from_config(theirs).get_config()
    assert ours == case.layer().get_config() | {"name": theirs["name"]}


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: layers.Conv2D(2, 3, dilation_rate=2), (9, 4, 1), r"too small.*axis 2.*spans \(5, 5\)"),
        (lambda: layers.MaxPool1D(4), (3, 1), r"too small.*spans \(4,\)"),
        (lambda: layers.Conv1DTranspose(1, 2, 2, "same", 0), (1, 1), "output_padding"),
        (lambda: layers.Conv2D(2, 3), (9, 9), "4 axes"),
        (lambda: layers.GlobalAvgPool2D(), (9, 9), "4 axes"),
        (lambda: layers.DepthwiseConv1D(2), (9, None), "known number of channels"),
        (lambda: layers.Conv1D(2, 1, groups=2), (9, 3), "multiple of `groups`"),
        (lambda: layers.Conv1D(3, 1, groups=2), (9, 4), "`filters` must be a multiple"),
        (lambda: layers.Conv2D(2, 3, padding="causal"), (9, 9, 1), "`padding`"),
        (lambda: layers.Conv2D(2, 3, padding=1), (9, 9, 1), "`padding`"),
        (lambda: layers.Conv2DTranspose(2, 3, 2, output_padding=2), (9, 9, 1), "less than `strides`"),
    ],
)
def test_refusals(make, shape, message):
    with pytest.raises(ValueError, match=message):
        make()(kerasish.Input(shape))


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv2D(4, 1),
        layers.DepthwiseConv2D(1),
        layers.SeparableConv2D(4, 1),
        layers.Conv2DTranspose(4, 1),
    ],
)
def test_a_built_layer_refuses_other_channels_and_ranks(layer):
    layer(torch.ones(2, 2, 2, 2))
    for wrong in (torch.ones(2, 2, 2, 4), torch.ones(2, 2, 2), kerasish.Input((2, 2, 4))):
        with pytest.raises(ValueError, match=layer.name):
            layer(wrong)


def test_a_mask_must_not_broadcast():
    with pytest.raises(ValueError, match=r"mask of shape \(2, 3\)"):
        layers.GlobalAveragePooling1D()(torch.ones(2, 3, 4), mask=torch.ones(2, 1))
