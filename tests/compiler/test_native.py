"""Generated code against torch's own kernels, with the tiles of AVX-512, AVX2 and NEON."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasish import compiler
from kerasish.compiler.cpu import elementwise, llvm
from kerasish.compiler.graph import Memory, Operand, may_overlap


@pytest.fixture(
    autouse=True, scope="module", params=[(16, 32), (8, 16), (4, 32)], ids=["avx512", "avx2", "neon"]
)
def vector_unit(request):
    cpu = llvm.host()._replace(lanes=request.param[0], registers=request.param[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llvm, "host", lambda: cpu)
        yield


def native(function, *inputs, only_native=True):
    """The function's results from a program that was recorded on other values."""
    others = [x.flip(0) if not x.is_floating_point() else torch.randn_like(x) for x in inputs]
    program = compiler.Program(
        compiler.record(lambda *xs: ([], function(*xs)), others, decompose=True), native=True
    )
    assert not only_native or len(program.source.splitlines()) == 4, program.source
    results = program.run(inputs, 1, lambda _: None)
    return [result[0] for result in results] if isinstance(results, (list, tuple)) else results[0]


def assert_like_torch(function, *inputs, only_native=True, rtol=1e-5, atol=1e-5):
    expected = function(*[x.clone() for x in inputs])
    torch.testing.assert_close(
        native(function, *inputs, only_native=only_native), expected, rtol=rtol, atol=atol, equal_nan=True
    )


def with_gradients(function):
    def both(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        output = function(*inputs)
        direction = torch.arange(output.numel()).cos().view(output.shape)
        return [
            output.detach(),
            *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], direction),
        ]

    return both


SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, 88.8, -87.0, -200.0, 3e38, 1e-40]
MAGNITUDES = torch.logspace(-37, 38, 3000)
EVERYWHERE = torch.cat([torch.tensor(SPECIAL), MAGNITUDES, -MAGNITUDES, torch.linspace(-90, 90, 5001)])
UNARY = "exp expm1 log log1p tanh sigmoid sqrt rsqrt reciprocal abs sign neg relu isnan".split()


@pytest.mark.parametrize("name", UNARY)
def test_functions_are_accurate_over_all_floats(name):
    expected = getattr(torch, name)(EVERYWHERE.double()).float()
    actual = native(getattr(torch, name), EVERYWHERE).float()
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=3e-38, equal_nan=True)


PAIRS = torch.cartesian_prod(*[torch.tensor([0.0, 0.3, -2.0, math.inf, -math.inf, math.nan])] * 2).T


@pytest.mark.parametrize(
    "function",
    [
        *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum),
        *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.logical_and, torch.logical_or),
        lambda x, y: torch.sub(2 - x, y, alpha=0.5).addcmul(x, y, value=3).addcdiv(y, x),
        lambda x, y: [torch.rsub(x, y, alpha=3), torch.add(x, y, alpha=3)],
        lambda x, y: x.clamp(-1, 0.1) + y.clamp(max=x) + F.leaky_relu(x, 0.2) + F.threshold(y, 0.3, 7),
        lambda x, y: torch.where((x > 0) & ~(y < 0) | (x == y), x, y).masked_fill(y == 0, -math.inf),
        lambda x, y: [x**power for power in elementwise.POWERS if power != 0.5],
        lambda x, y: x.clamp(-1, 1).lerp(y.clamp(-1, 1), 0.7).ge_(0.2).mul_(y.bool()),
        lambda x, y: [x.view(6, 6).amax(1), y.view(6, 6).amax(0), x.view(6, 6).sum(1)],
    ],
)
def test_special_values_in_pairs(function):
    assert_like_torch(function, *PAIRS)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
def test_integers(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, 0, 1, 2, 200, limits.max] * 7, dtype=dtype)
    assert_like_torch(
        lambda x: [
            x / 3,
            x > 1,
            x == 200,
            x.bool(),
            x.long(),
            x.to(torch.uint8),
            x.masked_fill(x < 2, 7),
            x > 1.5,
        ],
        x,
    )


sizes = st.integers(1, 70) | st.sampled_from([128, 260, 530])


@settings(max_examples=30)
@given(
    sizes,
    sizes,
    sizes,
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["none", "row", "column", "whole", "batch"]),
)
def test_products(rows, depth, columns, transposed, addend):
    def product(a, b, c):
        a, b = (x.mT.contiguous().mT if turn else x for x, turn in zip((a, b), transposed, strict=True))
        start = {"row": c[0], "column": c[:, :1], "whole": c}.get(addend)
        return (
            a @ b if addend == "batch" else a[0] @ b[0] if start is None else torch.addmm(start, a[0], b[0])
        )

    assert_like_torch(
        product,
        torch.randn(2, rows, depth),
        torch.randn(2, depth, columns),
        torch.randn(rows, columns),
        atol=1e-4,
    )


STEPS = [
    lambda x, y: x * y,
    lambda x, y: (x - y).tanh(),
    lambda x, y: x + y.sum(0, keepdim=True),
    lambda x, y: x - y.amax(-1, keepdim=True),
    lambda x, y: x * y.mean((0, 2), keepdim=True),
    lambda x, y: x.clone().add_(y).mul_(x),
    lambda x, y: x.permute(2, 0, 1).contiguous().permute(1, 2, 0) + y,
    lambda x, y: torch.cat([x[..., 1:] * 2, y[..., :1].sigmoid()], -1),
    lambda x, y: torch.stack([x[0] + y[-1], *(y * 2)[1:]]),
    lambda x, y: (x.reshape(-1) * 0.5).view(x.shape) + y[0],
    lambda x, y: x.softmax(1) + y,
    lambda x, y: x + y.sum() / y.numel(),
    lambda x, y: ((x.flatten(0, 1) @ y[0].T) @ y[-1] / 30 + x.flatten(0, 1)).view(x.shape),
    lambda x, y: x.cumsum(1) - y,
    lambda x, y: (z := x * 1, z[:, 1:].copy_(y[:, :-1]), z[0].mul_(2))[0],
]


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 5), st.integers(2, 9), st.integers(2, 40)),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=7),
)
def test_random_programs_and_their_gradients(shape, steps):
    def function(x, y):
        values = [x, y]
        for step, first, second in steps:
            values.append(step(values[-1 - first % len(values)], values[-1 - second % len(values)]))
        return values[-1] * values[len(values) // 2] + x * y

    assert_like_torch(
        with_gradients(function),
        torch.rand(shape),
        torch.rand(shape),
        only_native=False,
        rtol=1e-4,
        atol=1e-4,
    )


LABELS = torch.tensor([0, 4, -100, 2, 4, 1])
COMPOSITES = {
    "softmax": (lambda x: x.softmax(0), [(6, 5)]),
    "cross-entropy": (lambda x: F.cross_entropy(x, LABELS), [(6, 5)]),
    "logistic": (lambda x, y: F.binary_cross_entropy_with_logits(30 * x, y), [(6, 5), (6, 5)]),
    "squared error": (
        lambda x, y: F.mse_loss(x, y) + F.mse_loss(x, y[:1].expand(6, 5), reduction="none"),
        [(6, 5), (6, 5)],
    ),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), [(2, 3, 4, 5), (4, 5), (4, 5)]),
    "bare layer norm": (lambda x: F.layer_norm(x + 100, (5,)), [(6, 5)]),
    "long sums": (lambda x: x.sum((0, 1)) / 100 + x.mean(), [(48, 80, 20)]),
    "pool with ties": (lambda x: F.max_pool2d(x.relu().permute(0, 3, 1, 2), (2, 3)), [(2, 7, 8, 5)]),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_decompositions(name):
    function, shapes = COMPOSITES[name]
    assert_like_torch(with_gradients(function), *map(torch.randn, shapes), rtol=1e-4, atol=1e-4)


def test_a_label_out_of_range_is_no_loss_of_zero():
    scores, labels = torch.randn(2, 3), torch.tensor([0, 2])
    recording = compiler.record(lambda *xs: ([], F.cross_entropy(*xs)), [scores, labels], decompose=True)
    assert compiler.Program(recording, native=True).run([scores, labels + 1], 1, len).isnan()


def test_the_number_of_threads_changes_nothing():
    def function(x, w):
        for _ in range(3):
            x = (x @ w).softmax(-1) * (x.T @ x).sum(0)
        return x

    inputs, results = (torch.randn(300, 256), torch.randn(256, 256)), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(native(function, *inputs).clone())
    finally:
        torch.set_num_threads(1)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


windows = st.tuples(
    st.integers(0, 12),
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 4, 5, 8, 16])), max_size=3),
)


@settings(max_examples=300)
@given(windows, windows)
def test_tensors_that_are_called_apart_share_nothing(first, second):
    memory, cells = Memory(4 * 200, torch.device("cpu")), torch.arange(200, dtype=torch.int32)
    pair = [
        Operand(memory, offset, tuple(a for a, _ in axes), tuple(b for _, b in axes), torch.int32)
        for offset, axes in (first, second)
    ]
    shared = torch.isin(*(operand.on(cells.untyped_storage()).flatten() for operand in pair)).any()
    assert may_overlap(*pair) or not shared


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=20)
@given(
    st.sampled_from([1, 3, 6]),
    st.integers(1, 20),
    st.sampled_from([2, 16, 70]),
    pairs,
    pairs,
    pairs,
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.booleans(),
)
def test_convolutions(batch, channels, filters, size, strides, dilation, padding, pools):
    def convolve(images, kernel, bias):
        y = F.conv2d(images.movedim(-1, 1), kernel.movedim(-1, 1), bias, strides, padding, dilation)
        return torch.max_pool2d(torch.relu(y.movedim(1, -1)).movedim(-1, 1), (2, 2)) if pools else y

    shapes = (batch, 11, 19, channels), (filters, *size, channels), (filters,)
    assert_like_torch(
        with_gradients(convolve), *map(torch.randn, shapes), only_native=channels > 1, rtol=1e-4, atol=2e-4
    )


def test_an_embeddings_gradient():
    ids = torch.tensor([[3, 0, 3], [1, 3, 6]])
    assert_like_torch(
        with_gradients(lambda table, ids: F.embedding(ids, table)), torch.randn(7, 21), ids, only_native=False
    )
