"""A CUDA graph against the eager step, which it must equal to the bit."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerasish
from kerasish import callbacks, compiler, layers, mixed_precision, optimizers
from kerasish.compiler.cuda import cuda_graph, streams
from kerasish.compiler.graph import Call, Operand
from kerasish.core import gpu, torch_private
from tests.devices.helpers import HostReads
from tests.devices.test_training import data
from tests.layers.contract import all_cases, assert_close
from tests.layers.test_contract import trained
from tests.optimizers.cases import OPTIONS, RULES
from tests.training.helpers import count_eager_steps

# On a GPU, torch's backward kernels for these add with atomics, so no two eager runs agree to the bit either.
ADD_IN_ANY_ORDER = {
    "RandomRotation",
    "RandomZoom",
    "RandomTranslation",
    "MaxPooling3D",
    "UpSampling2D-bilinear",
}


def model_with(optimizer, width=130, **options):
    """At this width the middle kernel is updated in pieces."""
    kerasish.utils.set_random_seed(0)
    hidden = [
        layers.Dense(width, "tanh"),
        layers.Dropout(0.1),
        layers.Dense(width),
        layers.BatchNormalization(),
    ]
    model = kerasish.Sequential([kerasish.Input((4,)), *hidden, layers.Dense(3, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["acc"], **options)
    return model


def assert_like_eager(make, train=lambda model: model.fit(*data(83), 4, 2, verbose=0)):
    """Returns the model that ran as a graph."""
    with count_eager_steps() as eager:
        history = train(model := make()).history
    assert not eager
    expected_history = train(expected := make(run_eagerly=True)).history
    assert_close(model.get_weights(), expected.get_weights(), 0)
    assert_close(model.optimizer.variables, expected.optimizer.variables, 0)
    assert_close(history, expected_history, 1e-6)
    return model


def falling(rate=0.01):
    return optimizers.schedules.ExponentialDecay(rate, 10, 0.5)


@pytest.mark.parametrize(("name", "settings"), [*RULES, *(("Adam", options) for options in OPTIONS)], ids=str)
def test_each_optimizer_follows_its_schedule(gpu_mode, name, settings):
    with gpu_mode():
        assert_like_eager(
            lambda **options: model_with(getattr(optimizers, name)(falling(), **settings), **options)
        )


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_each_layer_trains_as_it_does_eagerly(gpu_mode, case):
    with gpu_mode():
        weights, history, eager_steps = trained(case, "adam")
        expected_weights, expected_history, _ = trained(case, "adam", run_eagerly=True)
        is_repeatable = case.id not in ADD_IN_ANY_ORDER or kerasish.config.default_device().type == "cpu"
    assert eager_steps == 0 or case.runs_eagerly
    assert_close(weights, expected_weights, 0 if is_repeatable else 1e-6)
    assert_close(history, expected_history, 1e-6)


@pytest.mark.parametrize("bytes_in_lanes", [cuda_graph._BYTES_IN_LANES, 0])
def test_a_torch_optimizer_steps_between_launches(gpu_mode, bytes_in_lanes, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_BYTES_IN_LANES", bytes_in_lanes)

    def make(**options):
        model = model_with("sgd")
        model.compile(torch.optim.Adam(model.parameters()), model.loss, **options)
        return model

    with gpu_mode():
        assert_like_eager(make)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_the_stem_of_a_resnet(gpu_mode, policy):
    def make(**options):
        kerasish.utils.set_random_seed(0)
        mixed_precision.set_global_policy(policy)
        stem = [layers.Conv2D(8, 7, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
        head = [layers.MaxPooling2D(3, 2, "same"), layers.Flatten(), layers.Dense(1)]
        model = kerasish.Sequential([kerasish.Input((16, 16, 3)), *stem, *head])
        model.compile("adam", "mse", **options)
        return model

    x = np.random.default_rng(0).normal(size=(20, 16, 16, 3))
    with gpu_mode():
        assert_like_eager(make, lambda model: model.fit(x, x.mean((1, 2, 3)), 4, 2, verbose=0))


def test_one_launch_makes_many_steps_with_the_optimizer_inside(gpu_mode):
    def counted(program, steps):
        launches.append(chosen := choose(program, steps))
        return chosen

    launches, choose = [], cuda_graph.GraphProgram._graph_for
    with gpu_mode(), mock.patch.object(cuda_graph.GraphProgram, "_graph_for", counted):
        (model := model_with("adam", 8)).fit(*data(4 * 129), 4, verbose=0)
    del launches[0]  # The trial against the eager step, which is undone.
    assert len(launches) <= 1 + 128 // 8
    assert model.optimizer.iterations == sum(steps for _, steps in launches) == 129


def test_without_room_for_a_graph_of_many_steps_each_is_launched_alone(gpu_mode):
    with gpu_mode():
        capture = gpu.capture
        with mock.patch.object(gpu, "capture", lambda *given: None if given[3:] else capture(*given)):
            assert_like_eager(lambda **options: model_with("adam", 8, **options))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.optimizer, "learning_rate", 0.1),
        lambda model: setattr(model.optimizer, "beta_1", 0.2),
        lambda model: setattr(model.optimizer, "clipvalue", 0.01),
        lambda model: setattr(model.optimizer, "iterations", 1000),
        lambda model: model.optimizer.exclude_from_weight_decay(var_names=["kernel"]),
        lambda model: setattr(model.layers[0], "trainable", True),
        lambda model: setattr(model.layers[2].kernel, "constraint", kerasish.constraints.NonNeg()),
        lambda model: setattr(model, "optimizer", optimizers.SGD()),
    ],
)
def test_a_change_between_epochs_takes_effect(gpu_mode, change):
    def train(model):
        model.layers[0].trainable = False
        hook = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epoch and change(model))
        return model.fit(*data(), 4, 2, callbacks=[hook], verbose=0)

    with gpu_mode():
        assert_like_eager(lambda **options: model_with(optimizers.AdamW(0.01, 0.5), 8, **options), train)


@pytest.mark.parametrize("inner", [optimizers.Adam, optimizers.RMSprop])
def test_the_gpu_skips_steps_that_overflow(gpu_mode, inner):
    def make(**options):
        mixed_precision.set_global_policy("mixed_float16")
        return model_with(optimizers.LossScaleOptimizer(inner(falling()), 2.0**20, 3), 8, **options)

    with gpu_mode():
        model = assert_like_eager(make)
        assert 10 < model.optimizer.iterations < 40
        counts = []
        for steps in (10, 50):
            with HostReads() as reads:
                model.fit(*data(4 * steps), 4, verbose=0)
            counts.append(reads.count)
        assert counts[0] == counts[1]


def test_an_interrupt_leaves_the_count_of_steps_right(gpu_mode):
    with gpu_mode():
        model, launch, count = model_with("adam", 8), cuda_graph.GraphProgram._graph_for, itertools.count()

        def interrupted(program, steps):
            if next(count) == 4:  # After the trial, and in the middle of the second block.
                raise KeyboardInterrupt
            return launch(program, steps)

        with (
            mock.patch.object(cuda_graph.GraphProgram, "_graph_for", interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            model.fit(*data(24), 4, shuffle=False, verbose=0)
        expected = model_with("adam", 8)
        expected.fit(*(part[:12] for part in data(24)), 4, shuffle=False, verbose=0)
        assert model.optimizer.iterations == 3
        assert_close(model.get_weights(), expected.get_weights(), 0)


def test_a_large_step_frees_its_tensors_as_it_goes(gpu_mode, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_BYTES_IN_LANES", 0)
    with gpu_mode():
        assert_like_eager(lambda **options: model_with("adam", **options))


def test_a_step_that_would_fill_the_gpu_runs_eagerly(gpu_mode, monkeypatch):
    monkeypatch.setattr(cuda_graph, "SHARE_OF_MEMORY", 1e-12)
    with gpu_mode(), count_eager_steps() as eager:
        assert np.isfinite(model_with("adam", 8).fit(*data(), verbose=0).history["loss"][0])
    assert len(eager) == 3


def on_gpu(values):
    return values.to(kerasish.config.default_device())


def test_kept_state_is_that_of_each_step_and_a_copy_outlasts_the_next_run(gpu_mode):
    with gpu_mode():
        state, ones = on_gpu(torch.zeros(1)), on_gpu(torch.ones(20))
        program = cuda_graph.GraphProgram(compiler.record(lambda x: ([], state.add_(x)), [ones[:1]]))
        first, second = (program.run([ones], 20, len, copy=True) for _ in range(2))
        assert torch.cat([first, second]).flatten().tolist() == list(range(1, 41))


def test_a_large_tensor_that_is_part_of_a_block_is_updated_where_it_lies(gpu_mode):
    def step(x):
        torch_private.foreach_add_([both[1]], [x])
        return [], x.sum()

    with gpu_mode():
        both, x = on_gpu(torch.zeros(2, streams._WORTH_CUTTING)), on_gpu(torch.rand(streams._WORTH_CUTTING))
        cuda_graph.GraphProgram(compiler.record(step, [x])).run([x], 1, len)
        assert torch.equal(both[1], x) and not both[0].any()


def test_a_number_on_the_host_may_be_read_only_if_it_is_fixed():
    elsewhere = torch.device("meta")
    x, result = (Operand.fresh((3,), torch.float32, elsewhere) for _ in range(2))
    number = Operand.fresh((), torch.float32, torch.device("cpu"))
    calls = [Call(torch.ops.aten.mul.Tensor, (x, number), {}, result)]
    cuda_graph._refuse_host(calls, {number.memory: torch.tensor(2.0)}, elsewhere)
    with pytest.raises(compiler.Unrecordable, match="involves the host"):
        cuda_graph._refuse_host(calls, {}, elsewhere)


_blocks = st.sets(st.integers(0, 7), max_size=3)


@given(st.lists(st.tuples(_blocks, _blocks), max_size=30), st.integers(1, 4))
def test_lanes_keep_the_order_of_calls_that_touch_the_same_memory(touches, count):
    tensors = [Operand.fresh((1,), torch.float32, torch.device("cpu")) for _ in range(8)]
    calls = [
        Call(
            torch.ops.aten.add_.Tensor,
            tuple(tensors[n] for n in read),
            changes=tuple(tensors[n] for n in written),
        )
        for read, written in touches
    ]
    plan, ended = streams.assign_lanes(calls, count), []
    for number, (lane, awaited) in enumerate(plan):
        before = {n for n in range(number) if plan[n][0] == lane or n in awaited}
        ended.append(before.union(*(ended[n] for n in before)))
    for (first, (read, written)), (second, (reads, writes)) in itertools.combinations(enumerate(touches), 2):
        assert first in ended[second] or not (written & (reads | writes) or read & writes)
