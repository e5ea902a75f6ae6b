import pytest
import torch

from kerasish import compiler


def replays_like(function, *shapes, steps=3):
    """Assert that a recording made on other data gives the function's own results, and return its program."""
    recording = compiler.record(
        lambda *inputs: ([], function(*inputs)), [torch.randn(shape) for shape in shapes]
    )
    program = compiler.Program(recording)
    batches = [[torch.randn(shape) for shape in shapes] for _ in range(steps)]
    torch.manual_seed(5)
    expected = torch.stack([function(*[x.clone() for x in batch]) for batch in batches])
    torch.manual_seed(5)
    actual = program.run([torch.cat(parts) for parts in zip(*batches, strict=True)], steps, lambda _: None)
    assert torch.equal(actual, expected)
    return program


def changes_a_literal(x):
    total = torch.tensor(1.0)
    total += x.sum()
    return total


def writes_into_views(x):
    canvas = torch.zeros(4, 6)
    canvas[:, 1:4] = x.exp()
    canvas[1].mul_(2)
    return canvas.t() + canvas.sum()


def reads_before_it_is_changed(x):
    doubled = x * 2
    before = doubled + 1
    doubled.sub_(3)
    return before * doubled


FUNCTIONS = [
    changes_a_literal,
    writes_into_views,
    reads_before_it_is_changed,
    lambda x: x,
    lambda x: x.mul_(2).t(),
    lambda x: x.sort(1).values[:, 1:] + x.max(1, keepdim=True).indices,
    lambda x: torch.cat([x.flip(0)[1:], x.roll(1, 0).expand(2, 4, 3)[1]]),
    lambda x: x.flip(1).view(torch.int32) // 7,
    lambda x: x + torch.rand_like(x) + (torch.randn(7), torch.randn(3))[1],
    lambda x: x[torch.tensor([2, 0])] / 3 + torch.arange(3) - torch.full((3,), 0.5),
    lambda x: torch.where(x > 0, x, 0.1).to(torch.float64).div(0.3, rounding_mode="floor"),
    lambda x: (2 - x).unsqueeze_(0).softmax(-1).sum((0, 1)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_replay_equals_the_function(function):
    replays_like(function, (4, 3))


def test_views_constants_and_unused_results_cost_nothing():
    def function(x):
        x.cos()
        return x.view(3, 4).t()[1:] * (torch.ones(3) + 1)

    body = replays_like(function, (4, 3)).source.splitlines()[2:]
    assert len([line for line in body if "copy_" not in line and "hand_on" not in line]) == 1


def test_buffers_are_used_again():
    def chain(x):
        for _ in range(50):
            x = x.sin()
        return x.sum()

    assert replays_like(chain, (100, 100)).size < 4 * 100 * 100 * 4


def test_recording_leaves_state_and_generators_alone():
    state, generator = torch.zeros(3), torch.Generator().manual_seed(1)
    before = torch.get_rng_state(), generator.get_state()
    recording = compiler.record(
        lambda x: ([state.add_(x[0] + 0 * torch.rand(3) * torch.rand(3, generator=generator))], []),
        [torch.ones(1, 3)],
    )
    assert state.tolist() == [0, 0, 0]
    assert torch.equal(before[0], torch.get_rng_state()) and torch.equal(before[1], generator.get_state())
    compiler.Program(recording).run([torch.ones(4, 3)], 4, lambda _: None)
    assert state.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], torch.nonzero, torch.unique]
)
def test_code_that_looks_at_values_is_refused(function):
    with pytest.raises(compiler.Unrecordable):
        compiler.record(function, [torch.randn(5)])


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (lambda x: 2 - x, set()),
        (torch.exp, {"out"}),
        (torch.frexp, {"out"}),
    ],
)
def test_no_keyword_is_tried_that_a_kernel_lacks(function, keywords):
    (call,) = compiler.record(function, [torch.ones(2)]).calls
    assert {found.out_keyword for found in compiler.binding._candidates(call)} == {None, *keywords}
