"""Programs on which a rewrite could go wrong, against torch's own results."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from kerasish import compiler
from kerasish.compiler.cpu import llvm, runtime
from tests.compiler.test_native import assert_like_torch, native, with_gradients


def pooled(y):
    return torch.max_pool2d(y.movedim(-1, 1), (2, 2))


def skip_connection(x):
    y = x.tanh()
    return torch.cat([y, F.group_norm(y, 2)], 1)


def product_into(x):
    out = torch.empty(6, 6)
    return torch.mm(x[0, 0], x[0, 0].T, out=out) + torch.zeros(6, out=torch.empty(6))


def factor_changed_before_the_sum(x):
    left = x[0, 0] * 2
    product = left @ x[0, 1]
    return product + left.add_(1)


def turned_factor_changed_between_products(x):
    right = x[0, 0] * 2
    before = x[0, 1] @ right.T
    return before, x[0, 1] @ right.add_(1).T


def scores_changed_before_pooling(x):
    scores = x * 2
    result = torch.relu(scores)
    scores.neg_()
    return pooled(result)


DIFFERENTIATED = {
    "huber": lambda x: F.huber_loss(x, x.detach().cos()) * 2 + F.huber_loss(x, x.detach().sin(), "sum"),
    "weighted logistic": lambda x: (
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos() ** 2, torch.ones(6)) * 2
    ),
    "batch norm of a sequence": lambda x: F.batch_norm(x[0].mT, None, None, training=True),
    "layout of a softmax": lambda x: x.transpose(1, 3).softmax(-1).view(-1),
    "layout of a layer norm": lambda x: F.layer_norm(x.transpose(1, 2), (6,)).view(-1),
    "layout of a cat": lambda x: torch.cat([x.movedim(-1, 1)] * 2, 1).movedim(1, -1).view(-1),
    "a kernel that needs contiguous input": skip_connection,
    "a pooled ReLU that is changed": lambda x: pooled(torch.relu(x)).mul_(2),
    "a ReLU without a gradient": lambda x: pooled(torch.no_grad()(torch.relu)(x)) + x.sum(),
    "a gradient of zero": lambda x: x.sgn(),
    "an empty product": lambda x: x[0, 0, :, :0] @ x[0, 0, :0] + x[0, 0],
    "logits with a positive weight": lambda x: F.binary_cross_entropy_with_logits(
        x, x.detach().cos() ** 2, pos_weight=torch.arange(6.0)
    ),
    "a cat with an empty part": lambda x: torch.cat([x, x[:0], x * 2]),
    "an embedding with padding": lambda x: F.embedding(torch.tensor([0, 2, 2, 1]), x[0, 0], padding_idx=2),
    "an embedding by frequency": lambda x: F.embedding(
        torch.tensor([0, 2, 2, 1]), x[0, 0], scale_grad_by_freq=True
    ),
    "a convolution with channels first": lambda x: F.conv2d(x, x[:, :, :3, :3].contiguous()),
    "a mask and a flag": lambda x: x * ((x > 0) & True | False),
}
OTHERS = {
    "out": product_into,
    "a cat of two types": lambda x: torch.cat([x, x > 0]),
    "a product into columns": lambda x: torch.mm(x[0, 0], x[0, 1], out=torch.empty(6, 6).T),
    "rows added to columns": lambda x: torch.zeros(6, 3).T.index_add_(0, torch.tensor([2, 2]), x[0, 0, :2]),
    "a factor that changes before the sum": factor_changed_before_the_sum,
    "a transposed factor that changes": turned_factor_changed_between_products,
    "an empty product and an input": lambda x: torch.ones(6, 0) @ torch.ones(0, 6).mul(x[0, 0, :0]) + x[0, 0],
    "a ReLU that is changed before pooling": lambda x: pooled(torch.relu(x).sub_(1)),
    "scores that are changed before pooling": scores_changed_before_pooling,
    "an empty clone": lambda x: (x[:0] + 1).clone().sum() + x,
    "limits beyond a type": lambda x: [
        (x > 0).byte() < 256,
        (x > 0).byte() > -1,
        (x > 0).byte() < torch.tensor(256),
    ],
}


@pytest.mark.parametrize("name", DIFFERENTIATED | OTHERS)
def test_like_torch(name):
    function = OTHERS.get(name) or with_gradients(DIFFERENTIATED[name])
    assert_like_torch(function, torch.randn(2, 4, 6, 6), only_native=False, rtol=1e-4, atol=1e-4)


def test_an_input_that_is_overwritten_is_read_first():
    def function(x, wide):
        doubled = (x * 2).tanh()
        before = x.cumsum(0)
        return x.copy_(doubled) + before, wide

    assert_like_torch(function, torch.randn(5), torch.randn(5).double(), only_native=False)


def test_row_numbers_that_are_a_column_of_a_table():
    assert_like_torch(
        lambda rows, pairs: torch.zeros(4, 5).index_add_(0, pairs[:, 1], rows),
        torch.randn(3, 5),
        torch.tensor([[0, 3], [1, 2], [0, 2]]),
        only_native=False,
    )


def test_a_row_number_out_of_range_is_an_error_before_the_update():
    rows, numbers, state = torch.ones(2, 4), torch.tensor([0, 1]), torch.zeros(3, 4)
    recording = compiler.record(
        lambda x, at: ([], state.add_(torch.zeros(3, 4).index_add_(0, at, x))), [rows, numbers], True
    )
    program, handed_on = compiler.Program(recording, native=True), []
    for shift in (2, -1):
        with pytest.raises(IndexError, match="out of range"):
            program.run([rows, numbers + shift], 1, handed_on.append)
    assert not handed_on
    assert program.run([rows, numbers + 1], 1, len).sum(-1).tolist() == [[0, 4, 4]]


@pytest.mark.parametrize("function", [lambda x: x.prod(1), lambda x: x.masked_fill(x > 0, x.sum())])
def test_a_gradient_that_autograd_finds_in_another_way_when_watched(function):
    with pytest.raises(compiler.Unrecordable, match="to the bit"):
        compiler.record(with_gradients(function), [torch.randn(4, 5)])
    assert_like_torch(with_gradients(function), torch.randn(4, 5), only_native=False)


@pytest.mark.parametrize(("length", "is_too_long"), [(30, False), (50, True)])
def test_a_long_loop_is_given_up_in_its_first_turns(length, is_too_long, monkeypatch):
    turns = []

    def loop(x):
        state = 0
        for step in x.unbind():
            turns.append(state := (state + step).sin())
        return state

    monkeypatch.setattr(compiler.trace, "MOST_CALLS", 200)
    with pytest.raises(compiler.TooLarge) if is_too_long else contextlib.nullcontext():
        compiler.record(with_gradients(loop), [torch.randn(length, 2)])
    assert len(turns) == (16 if is_too_long else length)


@pytest.mark.parametrize("shared", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("writes", [(True, True), (True, False), (False, True), (False, False)])
def test_threads_wait_wherever_one_writes_what_another_uses(shared, writes):
    code = llvm.Compiled(0, 4, None)
    launches = [
        runtime.Launch(code, runtime.WORK_TO_SHARE * is_shared, [], {0}, {0} if is_written else set())
        for is_shared, is_written in zip(shared, writes, strict=True)
    ]
    assert list(runtime._barriers(launches)) == [False, any(shared) and any(writes)]


def test_recording_in_inference_mode():
    x = torch.randn(2, 4, 4, 3)
    with torch.inference_mode():
        assert torch.equal(native(lambda x: pooled(torch.relu(x + 1)), x), pooled(torch.relu(x + 1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.tensor(data=[x[0], x[1]]),
        lambda x: torch.FloatTensor([x[0], x[1]]),
        lambda x: x[None][:, [x.argmax(), x.argmin()]],
        lambda x: x.tensor_split(x.argmax()[None])[0].sum(),
        lambda x: torch.add(x, x, out=torch.empty(0)),
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: (x * 2).resize_(3),
        lambda x: torch.full((5,), 1j).mul(x),
    ],
)
def test_what_a_recording_would_miss_is_refused(function):
    with pytest.raises(compiler.Unrecordable):
        compiler.record(function, [torch.randn(5)])
