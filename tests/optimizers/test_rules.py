"""A rule is written once. Lists of tensors and fused kernels must do what it does to plain tensors."""

import gc
import weakref

import pytest
import torch

import kerasish
from kerasish import optimizers
from tests.optimizers.cases import RULES, assert_identical, gradients_for, make_weights, train


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_a_step_does_what_the_rule_does_to_plain_tensors(name, settings, is_fused):
    weights, optimizer = make_weights("float64"), getattr(optimizers, name)(0.125, **settings)
    optimizer.weight_decay = None
    if not is_fused:
        optimizer.kerasish_fused = lambda *args: False
    train(optimizer, weights, range(5))
    state, twins = optimizer.kerasish_state, [weight.detach() for weight in make_weights("float64")]
    for index, (weight, w) in enumerate(zip(weights, twins, strict=True)):
        slots = {slot: state.initial(w, slot) for slot in state.slots.get(weight, ())}
        for step in range(5):
            factors = optimizer.kerasish_factors(0.125, step + 1)
            optimizer.kerasish_rule(w, gradients_for(twins, step)[index], slots.get, *factors)
        ours = [weight.detach(), state.slots.get(weight, {})]
        torch.testing.assert_close(ours, [w, slots], rtol=1e-10, atol=1e-12)


def test_scratch_space_is_used_again():
    weights, optimizer = make_weights(), optimizers.Adadelta()
    train(optimizer, weights, range(5))
    (group,) = optimizer.kerasish_state.update_of(weights).groups
    assert len(group.scratch) == 2


def test_a_subclass_of_a_built_in_leaves_no_scratch_space_to_the_garbage_collector(monkeypatch):
    made, empty_like = [], torch.empty_like

    def noted(tensor):
        made.append(weakref.ref(result := empty_like(tensor)))
        return result

    monkeypatch.setattr(torch, "empty_like", noted)
    gc.disable()
    try:
        optimizers.Adagrad().update_step(torch.ones(2), torch.ones(2), 0.1)
        assert made and not any(reference() is not None for reference in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("base", [optimizers.Nadam, optimizers.Adam, optimizers.SGD])
def test_a_subclass_may_use_any_name(base):
    names = "_step _rate _plan _update _calls _slots _schedule _rule _time _clip _product state rule slots".split()

    class Crowded(base):
        def __init__(self):
            super().__init__(clipnorm=1.0)
            vars(self).update(dict.fromkeys(names, 7))

    models = []
    for optimizer in (Crowded(), base(clipnorm=1.0)):
        kerasish.utils.set_random_seed(0)
        models.append(model := kerasish.Sequential([kerasish.Input((2,)), kerasish.layers.Dense(1)]))
        model.compile(optimizer, "mse", run_eagerly=True)
        model.fit(torch.eye(2), torch.ones(2), epochs=2, verbose=0)
    assert_identical(*(model.weights + model.optimizer.variables for model in models))
    assert [getattr(models[0].optimizer, name) for name in names] == [7] * len(names)
