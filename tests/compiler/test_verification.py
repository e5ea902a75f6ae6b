"""The safety net: planted faults of a compiler change no result, and rounding raises no alarm."""

import contextlib
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import kerasish
from kerasish import compiler, layers
from kerasish.classic import Adaline, row_by_row
from kerasish.compiler import cpu, verification
from kerasish.compiler.cpu import elementwise, llvm
from kerasish.core import gpu
from tests.devices.helpers import cpu_as_gpu

X = np.random.default_rng(0).normal(size=(70, 6)).astype("float32")
Y = X.argmax(1)


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(verification, "_has_warned", False)
    monkeypatch.setattr(llvm, "_compiled", {})
    row_by_row._is_sound.cache_clear()
    yield
    row_by_row._is_sound.cache_clear()


def trained(optimizer, **options):
    kerasish.utils.set_random_seed(0)
    stack = [
        layers.Dense(9, "tanh"),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.Dense(6, "softmax"),
    ]
    model = kerasish.Sequential([kerasish.Input((6,)), *stack])
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    losses = model.fit(X, Y, 16, epochs=2, verbose=0).history["loss"]
    return [*model.get_weights(), losses, model.predict(X[:1], verbose=0)]


@contextlib.contextmanager
def one_warning(cause):
    with pytest.warns(RuntimeWarning, match=f"{cause}.* goes on with torch's kernels") as caught:
        yield
    assert len(caught) == 1


def assert_like_eager(actual, optimizer):
    for value, expected in zip(actual, trained(optimizer, run_eagerly=True), strict=True):
        assert_allclose(value, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "name", "wrong"),
    [
        ("adam", "tanh", lambda x: elementwise._tanh(x) * 1.01),
        ("adam", "tanh_backward", lambda gradient, y: gradient * (1 - y * y * 1.01)),
        ("sgd", "tanh_backward", lambda gradient, y: gradient * (1 - y * y * 1.1)),
        ("adam", "tanh_backward", lambda gradient, y: gradient * float("nan")),
        ("rmsprop", "rsqrt", lambda x: 1.01 / elementwise._sqrt(x)),
    ],
    ids=["forward", "backward", "backward-inside-an-update", "nan", "update"],
)
def test_a_miscompilation_changes_no_result(optimizer, name, wrong):
    with mock.patch.dict(elementwise.ARITHMETIC, {name: wrong}), one_warning("more than rounding"):
        actual = trained(optimizer)
    assert_like_eager(actual, optimizer)


@pytest.mark.parametrize("function", ["parse_assembly", "create_mcjit_compiler"])
def test_an_error_from_llvm_changes_no_result(function):
    with (
        mock.patch.object(llvm.binding, function, side_effect=RuntimeError("planted")),
        one_warning("planted"),
    ):
        actual = trained("sgd")
    assert_like_eager(actual, "sgd")


def test_llvm_that_cannot_be_imported_changes_no_result(monkeypatch):
    monkeypatch.delattr(cpu, "llvm")
    monkeypatch.setitem(sys.modules, llvm.__name__, None)
    with one_warning("ModuleNotFoundError"):
        actual = trained("adam")
    assert_like_eager(actual, "adam")


def test_a_graph_that_lost_its_kernels_changes_no_result():
    with cpu_as_gpu():
        empty = mock.patch.object(gpu, "capture", return_value=types.SimpleNamespace(replay=lambda: None))
        with empty, one_warning("more than rounding"):
            actual = trained("adam")
        assert_like_eager(actual, "adam")


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_a_miscompiled_learning_rule_changes_no_result():
    right, wrong = Adaline(0.01), Adaline(0.01)
    with mock.patch.object(compiler, "HAS_COMPILER", False):
        right.fit(X, X[:, 0], shuffle=False, verbose=0)
    with mock.patch.object(row_by_row._Loop, "_dot", return_value="0.0"), one_warning("other weights"):
        wrong.fit(X, X[:, 0], shuffle=False, verbose=0)
    assert_array_equal(wrong.kernel.numpy(), right.kernel.numpy())


@pytest.mark.parametrize("seed", range(12))
def test_saturated_units_are_no_miscompilation(seed):
    kerasish.utils.set_random_seed(seed)
    model = kerasish.Sequential([kerasish.Input((7,)), layers.Dense(16, "tanh"), layers.Dense(1)])
    model.compile("adam", "mse")
    with mock.patch.object(compiler, "warn_of_fallback") as alarm:
        model.fit(np.random.rand(2, 7) * 255, np.random.rand(2), verbose=0)
    assert not alarm.called


def test_a_long_sum_of_equal_terms_is_no_miscompilation():
    rows = torch.full((50_000, 8), 0.1)
    recording = compiler.record(lambda x: ([x.T @ x], x[0]), [rows], decompose=True)
    compiler.verify(program := compiler.Program(recording, native=True), recording)
    program.run([rows], 1, lambda found: assert_allclose(found[0], 500, rtol=1e-3))


def test_a_relu_that_rounding_tips_is_no_miscompilation():
    def step(x, w):
        z = (x @ w).tanh()
        return [(z > edge) * w[0]], z.sum()

    x, w = torch.randn(1, 300) / 20, torch.randn(300, 40)
    edge = (x @ w).tanh()
    recording = compiler.record(step, [x, w], decompose=True)
    program, handed_on = compiler.Program(recording, native=True), []
    program.run([x, w], 1, handed_on.extend)
    assert handed_on[0].any() and not recording.results[0].any()
    compiler.verify(program, recording)
