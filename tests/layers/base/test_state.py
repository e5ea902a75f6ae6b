"""A layer's bookkeeping stays out of its subclass's way, and is seen by all that must see it."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Layer, Model, Sequential, classic
from kerasish.layers import Dense
from kerasish.training.jit.assumptions import Assumptions

X = np.linspace(-1, 1, 64, dtype="float32").reshape(16, 4)
# What the base classes once called their own, and what people call theirs.
NAMES = """
_placement _narrow _trainable _nodes _added_losses _build_shapes _listing _given _followed _moved _converted _unnamed
_from_containers _initial_weights _call_signature _build_signature _knows_output_shape _is_builtin _runs_user_code
_hands_down_arguments _told_to_eval _refresh _refresh_all _explain _weight_shape _table_for _require_initialized
_name_weight _adopt _track_containers _notice_appends _may_hold_layers _honour_foreign_flags _configure_weight
_weight_settings _shape_arguments _finish_build _check_rebuild _first_node _call_in_full _as_input _as_extra _own_narrow
_pass_masks _run_forward _is_followed _call_module _gives_mask_to_user _start_pass _with_masks _call_mixed
declared_shape adapted_columns trained_columns trained_classes
_count _state _cache _config _step _run _graph _mask _forward _build _weights _layers state cache graph step trainer
""".split()


def stack():
    return Sequential([Input((4,)), Dense(3, "relu"), Dense(1)])


def graph():
    inputs = Input((4,))
    return Model(inputs, Dense(1)(Dense(3, "relu")(inputs)))


def trained(value, path):
    """Train, save and load classes that give each of the names a value, and return the loaded model's outputs."""

    class Named:
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            for name in NAMES if value else ():
                setattr(self, name, value)
            self.parts = [Dense(2, kernel_initializer="ones")]

    class Block(Named, Layer):
        def build(self, input_shape):
            self.scale = self.add_weight((), "ones")

        def call(self, x):
            self.add_loss(self.scale**2)
            return self.parts[0](x) * self.scale

    class Net(Named, Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.block = Block()

        def call(self, x):
            return self.parts[0](self.block(x))

    model = Net()
    model.compile("sgd", "mse")
    model.fit(X, X[:, :2], batch_size=8, shuffle=False, verbose=0)
    model.save(path)
    loaded = kerasish.saving.load_model(path, {"Net": Net})
    loaded.summary(print_fn=str)
    for owner in (model, model.block, loaded) if value else ():
        assert [name for name in NAMES if getattr(owner, name) is not value] == []
    return loaded.predict(X, verbose=0)


def test_a_subclass_may_use_any_name(tmp_path):
    expected, *others = (trained(value, tmp_path / "model.keras") for value in (None, 7, len))
    assert all(np.allclose(outputs, expected) for outputs in others)


@pytest.mark.parametrize("make", [Layer, stack, graph])
def test_the_base_classes_take_no_private_name(make):
    layer = make()
    assert {name for name in set(dir(layer)) - set(dir(nn.Module())) if name[0] == "_" != name[1]} == set()


@pytest.mark.parametrize("make", [stack, graph])
def test_a_model_reaches_its_first_product_in_25_calls(make):
    model, x, calls = make(), torch.from_numpy(X), []
    model(x)

    def note(frame, event, function):
        if event == "call" or (event == "c_call" and function.__name__ == "addmm"):
            calls.append(frame.f_code.co_name if event == "call" else "addmm")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        model(x)
    finally:
        sys.setprofile(before)
    assert calls.index("addmm") <= 25, calls


def test_a_recording_notices_a_change_of_state():
    model = stack()
    before = Assumptions(model)
    assert before.still_hold()
    model.layers[0].kerasish_state.half_dtype = torch.bfloat16
    assert not before.still_hold() and Assumptions(model).key != before.key


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, Layer._replicate_for_data_parallel])
def test_a_copy_has_its_own_state(duplicate):
    layer = Dense(1)
    twin = duplicate(layer).double()
    twin.trainable = False
    assert layer.trainable and layer.dtype == "float32" and twin.dtype == "float64"


def test_an_export_leaves_the_losses_as_they_were():
    model, x = Sequential([Input((4,)), Dense(1, activity_regularizer="l2")]), torch.from_numpy(X)
    model(x)
    (loss,) = model.losses
    torch.export.export(model, (x,), strict=False)
    assert len(model.losses) == 1 and model.losses[0] is loss


def test_a_classic_network_may_keep_its_own_losses():
    network = classic.Hebb()
    network.losses = [1.0]
    assert isinstance(network, Layer) and network.losses == [1.0]
