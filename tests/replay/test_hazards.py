"""Programs on which a rewrite could go wrong, against torch's own results."""

import pytest
import torch
import torch.nn.functional as F

from kerasish import replay
from tests.replay.test_native import assert_like_torch, native, with_gradients


def pooled(y):
    return torch.max_pool2d(y.movedim(-1, 1), (2, 2))


def skip_connection(x):
    y = x.tanh()
    return torch.cat([y, F.group_norm(y, 2)], 1)


def product_into(x):
    out = torch.empty(6, 6)
    return torch.mm(x[0, 0], x[0, 0].T, out=out) + torch.zeros(6, out=torch.empty(6))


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
    "a mask and a flag": lambda x: x * ((x > 0) & True | False),
}
OTHERS = {
    "out": product_into,
    "an empty product and an input": lambda x: torch.ones(6, 0) @ torch.ones(0, 6).mul(x[0, 0, :0]) + x[0, 0],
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


def test_a_row_number_out_of_range_is_not_skipped():
    rows, numbers = torch.ones(2, 4), torch.tensor([0, 1])
    recording = replay.record(
        lambda x, at: ([], torch.zeros(3, 4).index_add_(0, at, x)), [rows, numbers], True
    )
    assert replay.Program(recording, native=True).run([rows, numbers + 2], 1, len).isnan().any()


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
    ],
)
def test_what_a_recording_would_miss_is_refused(function):
    with pytest.raises(replay.Unrecordable):
        replay.record(function, [torch.randn(5)])
