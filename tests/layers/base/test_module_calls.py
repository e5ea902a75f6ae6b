"""Plain torch modules that are called on symbolic tensors, and the hook that notices them."""

import collections
import copy
import dataclasses
import gc
import signal
import threading

import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers
from kerasish.core import torch_private
from tests.layers.contract import assert_close

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Output(collections.OrderedDict):
    """Its items are attributes too, as in a Hugging Face output."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def strict(self, *, x, gates):
    assert type(x) is type(gates[0]) is torch.Tensor
    return Output(hidden=self.linear(x) * gates[0], alike=x + 1, unused=None)


def recursive(self, x, depth=2):
    return self(self.linear(x), depth - 1) + 1 if depth else x


def hooked():
    module = nn.Linear(4, 4)
    module.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    module.register_forward_hook(lambda _, args, output: output + 1)
    return module


def called(module, x):
    return module(x)


# How to make a module, and a use of it that works alike on real and on symbolic tensors.
SAVED = {
    "keywords": (lambda: Custom(strict), lambda m, x: [(y := m(x=x, gates=[x * 2])).alike, y.hidden]),
    "states": (lambda: nn.LSTM(4, 2, batch_first=True), lambda m, x: m(x, hx=m(x)[1])[0]),
    "in place": (lambda: nn.ReLU(inplace=True), lambda m, x: m(x * 2)),
    "named": (lambda: Custom(lambda _, x: x.max(-1)), lambda m, x: m(x).values),
    "recursive": (lambda: Custom(recursive), called),
    "lazy": (lambda: nn.LazyLinear(2), called),
    "hooked": (hooked, called),
}
OBJECTS = {
    "dataclass": (lambda: Custom(lambda m, x: Pair(x, m.linear(x))), lambda m, x: m(x).high - m(x).low),
    "distribution": (
        lambda: Custom(lambda m, x: torch.distributions.Normal(m.linear(x), 1.0, validate_args=False)),
        lambda m, x: m(x).log_prob(x),
    ),
}


@pytest.mark.parametrize("case", [*SAVED, *OBJECTS])
def test_a_module_works_in_a_graph_as_in_torch(case, tmp_path):
    make, use = (SAVED | OBJECTS)[case]
    module, inputs = make(), Input((None, 4))
    models = [model := Model(inputs, use(module, inputs)), copy.deepcopy(model)]
    assert model.layers[1:] == [module]
    if case in ("keywords", "states"):
        model.save(path := tmp_path / "model.keras")
        models.append(kerasish.models.load_model(path, custom_objects={type(module).__name__: module}))
    for model in models:
        assert_close(model(X), use(module, X), 1e-6)
    assert not module._forward_pre_hooks_with_kwargs and len(module._forward_hooks) == (case == "hooked")


def test_an_idle_module_is_noticed_long_after_the_first_graph():
    first = Sequential([Input((3, 4)), layers.Dense(4)])
    first(X)
    idle = Custom(lambda self, x: x * 0 if self.training else x).eval()
    for tensor in (first.output, first.outputs[0], first.layers[0].output):
        model = Model(first.input, idle(tensor))
        assert model(X).all() and not model(X, training=True).any()


def test_the_run_on_zeros_leaves_no_trace():
    module = nn.Sequential(nn.BatchNorm1d(3), Custom(lambda _, x: x + torch.rand(())))
    state = torch.get_rng_state()
    module(Input((3, 4)))
    assert module.training and module[0].num_batches_tracked == 0 and torch.get_rng_state().equal(state)


@pytest.fixture
def hooks():
    """torch's table of global hooks."""
    if table := nn.modules.module._global_forward_pre_hooks:
        gc.collect()
    if table:
        pytest.skip("another test still holds a symbolic tensor")
    return nn.modules.module._global_forward_pre_hooks


def test_the_hook_lasts_as_long_as_a_symbolic_tensor_is_held(hooks):
    class Stack(Sequential):
        pass

    stack = Stack([Input((3, 4)), nn.Linear(4, 2)])
    assert not hooks
    inputs = Input((3, 4))
    model = Model(inputs, nn.Tanh()(stack(inputs)))
    assert hooks and model.input is inputs and not torch_private.has_global_hooks()
    twin = copy.deepcopy(inputs)
    del inputs
    assert hooks
    del twin
    assert not hooks and model.output_shape == (None, 3, 2)


def test_hooks_of_others_still_run_while_a_symbolic_tensor_is_held():
    inputs, seen = Input((3, 4)), []
    model = Model(inputs, layers.Dense(2)(inputs))
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.append(module)):
        assert torch_private.has_global_hooks()
        model(X)
    with model.register_forward_hook(lambda module, *_: seen.append(module)):
        model(X)
    assert seen == [model, model.layers[1], model]


def test_torch_compile_makes_one_graph_while_a_symbolic_tensor_is_held():
    inputs, compiled = Input((3, 4)), nn.Linear(4, 4)
    model = Model(inputs, nn.Linear(4, 2)(layers.Dense(4)(inputs)))
    assert_close(model(X), torch.compile(model, backend="eager", fullgraph=True)(X), 0)
    compiled.compile(backend="eager")
    assert Model(inputs, compiled(input=inputs)).layers[1] is compiled


def test_strict_export_works_while_a_symbolic_tensor_is_held():
    _held, module = Input((3, 4)), nn.Sequential(nn.Linear(4, 2))
    assert_close(torch.export.export(module, (X,), strict=True).module()(X), module(X), 0)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("run", [1, 3])
@pytest.mark.parametrize("trouble", [fail, lambda: signal.raise_signal(signal.SIGINT)])
def test_an_error_leaves_nothing_behind(trouble, run):
    runs = []
    module = Custom(lambda _, x: runs.append(x) or (len(runs) == run and trouble()) or x)
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        module(Input((4,)))
    assert torch.is_grad_enabled() and module.training and not torch_private.has_call_hooks(module)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and module(X) is X


def test_another_thread_may_run_the_module_meanwhile():
    results = []

    def forward(self, x):
        if x is not X:
            thread = threading.Thread(target=lambda: results.append(self(x=X)))
            thread.start(), thread.join()
        return x + 1

    assert Custom(forward)(Input((4,))).shape == (None, 4)
    assert_close(results, [X + 1] * 3, 0)
