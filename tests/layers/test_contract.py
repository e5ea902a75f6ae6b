"""What every registered layer promises."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch

import kerasish
from kerasish.core import registry, tree
from tests.layers.contract import (
    all_cases,
    as_tensors,
    assert_close,
    assert_matches_keras,
    outputs_and_gradients,
)
from tests.training.helpers import count_eager_steps

CASES = all_cases()


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def predictions(model, case):
    return model.predict_on_batch(case.data())


def test_every_registered_layer_has_a_case():
    covered = {type(module) for case in CASES for module in case.model().modules()}
    assert set(registry.members("layers")) <= covered


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask attached to it")
@over([case for case in CASES if not case.unlike_keras])
def test_outputs_and_gradients_match_keras(case, keras):
    assert_matches_keras(case, keras)


@over(CASES)
def test_inferred_shapes_and_types_are_the_real_ones(case):
    model = case.model()
    for symbolic, real in zip(model.outputs, tree.flatten(model(case.data())), strict=True):
        assert len(symbolic.shape) == real.ndim
        assert all(size in (None, actual) for size, actual in zip(symbolic.shape, real.shape, strict=True))
        assert symbolic.dtype == str(real.dtype).removeprefix("torch.")
        assert symbolic.mask_rank == getattr(kerasish.core.tags.get_mask(real), "ndim", None)


@over(CASES)
def test_config_round_trip(case):
    layer = case.layer()
    record = registry.serialize(layer)
    assert json.dumps(registry.serialize(registry.deserialize(record))) == json.dumps(record)
    model = case.model()
    twin = kerasish.models.clone_model(model)
    twin.load_state_dict(model.state_dict())
    assert_close(predictions(twin, case), predictions(model, case), 0)


@over(CASES)
def test_copies_are_equal_and_independent(case):
    model = case.model()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = predictions(model, case)
    model.set_weights([weight * 0 for weight in model.get_weights()])
    for twin in twins:
        assert_close(predictions(twin, case), expected, 0)
        assert [getattr(w, "path", None) for w in twin.weights] == [
            getattr(w, "path", None) for w in model.weights
        ]


@over(CASES)
def test_float64(case):
    model = case.model()
    single, double = (
        outputs_and_gradients(m, case.data(), False) for m in (model, copy.deepcopy(model).double())
    )
    assert all(out.dtype is torch.float64 for out in double[0] if out.is_floating_point())
    assert_close(single, double, 1e-4)


@over(CASES)
def test_inputs_are_left_alone_and_hooks_fire(case):
    model, inputs, calls = case.model(), as_tensors(case.data()), []
    model.layers[-1].register_forward_hook(lambda *_: calls.append(1))
    model(inputs, training=True)
    assert calls
    assert_close(inputs, case.data(), 0)


def trained(case, optimizer, **options):
    """The layer between trainable ones, after some epochs that end with a short batch."""
    kerasish.utils.set_random_seed(0)
    core, layers = case.model(), kerasish.layers
    inputs = [kerasish.Input(batch_shape=x.shape, dtype=x.dtype) for x in core.inputs]
    before = [
        layers.Dense(x.shape[-1])(x) if "float" in x.dtype and x.ndim > 1 and "raw" not in case.label else x
        for x in inputs
    ]
    outputs = [layers.Dense(2)(out if out.ndim > 1 else out[:, None]) for out in tree.flatten(core(before))]
    model = kerasish.Model(inputs, outputs)
    model.compile(optimizer, "mse", metrics=[["mae"]] * len(outputs), **options)
    batch_size = len(case.data()[0])
    rows = 3 * batch_size - ("stateful" not in case.label)
    x = [np.concatenate([array] * 3)[:rows] for array in case.data()]
    shapes = [out.shape[1:] for out in tree.flatten(copy.deepcopy(model)(case.data()))]
    y = [np.random.default_rng(3).normal(size=(rows, *shape)) for shape in shapes]
    with count_eager_steps() as eager_steps:
        history = model.fit(x, y, batch_size=batch_size, epochs=2, verbose=0).history
    return model.get_weights(), history, len(eager_steps)


@over(CASES)
def test_replayed_training_equals_eager_training(case):
    weights, history, eager_steps = trained(case, "adam", jit_compile=False)
    expected_weights, expected_history, all_steps = trained(case, "adam", run_eagerly=True)
    assert (eager_steps, all_steps) == (6 if case.runs_eagerly else 0, 6)
    assert_close(weights, expected_weights, 0)
    assert_close(history, expected_history, 1e-6)


@over([case for case in CASES if not case.runs_eagerly])
def test_generated_code_trains_like_eager_steps(case):
    # Not Adam, which blows up the rounding noise in a gradient that should be zero.
    *results, eager_steps = trained(case, "sgd")
    assert eager_steps == 0
    assert_close(results, trained(case, "sgd", run_eagerly=True)[:2])


NUMERIC_CASES = [case for case in CASES if all(x.dtype.kind not in "USO" for x in case.data())]


@pytest.mark.filterwarnings(r"ignore:The tensor attribute .*_added_losses\[0\] was assigned during export")
@over([case for case in NUMERIC_CASES if "stateful" not in case.label])
def test_torch_export_with_any_batch_size(case):
    model, inputs = case.model(), as_tensors(case.data())
    program = torch.export.export(
        model, (inputs,), dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}] * len(inputs),)
    )
    longer = [torch.cat([x, x, x[:1]]) for x in inputs]
    assert_close(program.module()(longer), model(longer, training=False))


@over(NUMERIC_CASES)
def test_torch_compile_makes_one_graph_in_training(case):
    torch.compiler.reset()
    model, inputs = case.model().train(), as_tensors(case.data())
    twin = copy.deepcopy(model)
    results = tree.flatten(torch.compile(model, fullgraph=True, backend="eager")(inputs))
    expected = tree.flatten(twin(inputs))
    assert [x.shape for x in results] == [x.shape for x in expected]
    if not case.is_random:
        assert_close((results, model.get_weights()), (expected, twin.get_weights()))


def _weight_settings(case):
    config = case.layer().get_config()
    return [key for key in config if key.endswith(("_initializer", "_regularizer", "_constraint"))]


@over({type(case.layer()): case for case in reversed(CASES) if _weight_settings(case)[1:]}.values())
def test_every_weight_setting_reaches_its_own_weights(case):
    """Each initializer fills some weights with a mark, which must agree with their other two settings."""
    keys = _weight_settings(case)
    groups = [key.removesuffix("_initializer") for key in keys if key.endswith("_initializer")]
    settings = {"activity_regularizer": kerasish.regularizers.L2(1)}
    for mark, group in enumerate(groups, 2):
        settings[f"{group}_initializer"] = kerasish.initializers.Constant(mark)
        settings[f"{group}_regularizer"] = kerasish.regularizers.L1(mark)
        settings[f"{group}_constraint"] = kerasish.constraints.MaxNorm(mark)
    layer = type(case.layer()).from_config(case.layer().get_config() | {key: settings[key] for key in keys})
    case.call(layer, *as_tensors(case.data()))
    for mark, group in enumerate(groups, 2):
        weights = [weight for weight in layer.weights if weight.flatten()[0] == mark]
        assert weights, group
        if f"{group}_regularizer" in keys:
            assert {(w.regularizer.l1, w.constraint.max_value) for w in weights} == {(mark, mark)}, group
    penalized = sum(weight.regularizer is not None for weight in layer.weights)
    assert len(layer.losses) > penalized or "activity_regularizer" not in keys
