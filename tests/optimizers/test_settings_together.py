"""Settings of the shared step that meet each other, or weights that differ."""

import pytest
import torch

from kerasish import Variable, constraints, optimizers


def zero(dtype=torch.float32):
    return Variable(torch.zeros(1, dtype=dtype))


def test_the_average_overwrites_after_so_many_updates_not_batches(keras):
    settings = {"ema_momentum": 0.5, "ema_overwrite_frequency": 3, "gradient_accumulation_steps": 2}
    values = []
    for family, weight in ((optimizers, zero()), (keras.optimizers, keras.Variable(torch.zeros(1)))):
        optimizer = family.SGD(1.0, use_ema=True, **settings)
        for _ in range(12):
            optimizer.apply([-torch.ones(1)], [weight])
        values.append(weight.value.item())
    assert values[0] == pytest.approx(values[1])


def test_iterations_are_set_in_updates_not_batches():
    weight, optimizer = zero(), optimizers.SGD(1.0, gradient_accumulation_steps=3)
    optimizer.iterations.assign(4)
    seen = []
    for _ in range(3):
        optimizer.apply([torch.ones(1)], [weight])
        seen.append((int(optimizer.iterations), weight.item()))
    assert seen == [(4, 0), (4, 0), (5, -1)]


def test_the_global_norm_spans_weights_of_two_types():
    weights = [zero(), zero(torch.float64)]
    optimizers.SGD(1.0, global_clipnorm=1.0).apply([torch.tensor([3.0]), torch.tensor([4.0])], weights)
    assert [weight.item() for weight in weights] == pytest.approx([-0.6, -0.8])


def test_a_weight_that_has_had_no_update_is_not_replaced_by_an_old_average():
    weight, optimizer = Variable(torch.ones(1)), optimizers.SGD(use_ema=True)
    optimizer.prepare([weight])
    weight.assign([2.0])
    optimizer.finalize_variable_values([weight])
    assert weight.item() == 2


def test_a_constraint_that_is_added_between_steps():
    weight, optimizer = zero(), optimizers.SGD(1.0)
    optimizer.apply([torch.ones(1)], [weight])
    weight.constraint = constraints.NonNeg()
    optimizer.apply([torch.ones(1)], [weight])
    assert weight.item() == 0
