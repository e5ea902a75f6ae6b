"""Inputs and outputs in lists and dicts, and the losses that go with them."""

import numpy as np
import pytest

import kerasish
from kerasish import Input, Model, Sequential, layers
from tests.layers.contract import assert_close

X = np.random.default_rng(0).normal(size=(6, 1)).astype("float32")
SQUARED, ABSOLUTE = np.mean(X**2), np.mean(abs(X))
ZEROS = np.zeros_like(X)


def test_a_list_of_one_output_is_that_output():
    inputs = Input((1,))
    assert Model([inputs], [inputs * 2]).predict(X).tolist() == (X * 2).tolist()


def test_inputs_that_are_not_read(keras):
    def make(a, b, c, library):
        return library.Model([c, a, b], library.layers.Identity(name="out")(a))

    ours, theirs = (make(*(lib.Input((1,), name=name) for name in "abc"), lib) for lib in (kerasish, keras))
    assert [layer.name for layer in ours.layers] == [layer.name for layer in theirs.layers]
    assert_close(Model.from_config(ours.get_config()).predict([ZEROS, X, ZEROS]), X, 0)
    with pytest.warns(UserWarning, match=r"no inputs named \['d'\]"):
        assert_close(ours({"a": X, "b": ZEROS, "c": ZEROS, "d": ZEROS}), X, 0)


def test_keys_come_before_layer_names():
    inputs = Input((1,))
    model = Model(
        inputs, {"a": layers.Identity(name="b")(inputs), "b": layers.Rescaling(2, name="a")(inputs)}
    )
    model.compile("sgd", {"a": "mse", "b": "mae"})
    logs = model.test_on_batch(X, {"a": ZEROS, "b": ZEROS}, return_dict=True)
    assert (logs["a_loss"], logs["b_loss"]) == pytest.approx((SQUARED, 2 * ABSOLUTE))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_dict_may_change_its_order(run_eagerly):
    class Fickle(Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1, kernel_initializer="ones")

        def call(self, inputs, training=False):
            a = self.dense(inputs)
            return {"a": a, "b": 2 * a} if training else {"b": 2 * a, "a": a}

    model = Fickle()
    model.compile("sgd", {"a": "mse", "b": "mae"}, metrics={"a": "mae"}, run_eagerly=run_eagerly)
    logs = model.train_on_batch(X, {"a": ZEROS, "b": ZEROS}, return_dict=True)
    assert (logs["a_loss"], logs["b_loss"], logs["a_mae"]) == pytest.approx((SQUARED, 2 * ABSOLUTE, ABSOLUTE))


def test_nested_outputs():
    inputs = Input((1,))
    model = Model(inputs, {"a": inputs * 1, "b": [inputs * 2, inputs * 3]})
    model.compile("sgd", {"b": ["mae", "mse"], "a": "mse"}, loss_weights={"b": 2})
    loss = model.test_on_batch(X, {"a": ZEROS, "b": [ZEROS, ZEROS]})[0]
    assert loss == pytest.approx(SQUARED + 2 * (2 * ABSOLUTE + 9 * SQUARED))


def test_a_single_loss_is_reported_once():
    inputs = Input((1,))
    model = Model(inputs, [inputs * 1, inputs * 2])
    model.compile("sgd", ["mse", None])
    assert model.test_on_batch(X, [ZEROS, ZEROS]) == pytest.approx(SQUARED)


def test_labels_are_checked_against_the_present_last_layer():
    model = Sequential([Input((1,)), layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.test_on_batch(X, ZEROS)
    model.pop()
    model.add(layers.Dense(5, "softmax", kernel_initializer="zeros"))
    assert model.test_on_batch(X, ZEROS + 4) == pytest.approx(np.log(5))


def test_options_of_compile_can_be_changed():
    model = Sequential([Input((1,)), layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=2)
    model.run_eagerly = True
    assert (model.steps_per_execution, model.kerasish_trainer.jit.recordable_assumptions()) == (2, None)


def scaled(*factors):
    inputs = Input((1,))
    return inputs, [layers.Rescaling(factor, name=f"times_{factor}")(inputs) for factor in factors]


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        (["mse", None, None], ZEROS, SQUARED),
        ([None, "mse", None], [ZEROS], 4 * SQUARED),
        ({"times_3": "mse"}, ZEROS, 9 * SQUARED),
        (["mse", None, "mae"], [ZEROS, X], SQUARED + 2 * ABSOLUTE),
    ],
)
def test_outputs_without_a_loss_need_no_targets(loss, y, expected):
    model = Model(*scaled(1, 2, 3))
    model.compile("sgd", loss, metrics=["mae"])
    logs = model.evaluate(X, y, verbose=0, return_dict=True)
    assert logs["loss"] == pytest.approx(expected)
    assert sum(name.endswith("_mae") for name in logs) == len(kerasish.core.tree.flatten(y))


def test_an_output_may_have_several_losses():
    model = Model(*scaled(1, 2))
    model.compile("sgd", [["mse", "mae"], ["mse"]], loss_weights=[[2, 3], 5])
    logs = model.test_on_batch(X, [ZEROS, ZEROS], return_dict=True)
    assert list(logs.values()) == pytest.approx([22 * SQUARED + 3 * ABSOLUTE, SQUARED, ABSOLUTE, 4 * SQUARED])


def test_your_own_loss_gets_a_branch_of_the_outputs_whole():
    def gap(y_true, y_pred):
        return abs(y_pred["high"] - y_pred["low"] - y_true["high"])

    inputs, (one, two, five) = scaled(1, 2, 5)
    model = Model(inputs, {"a": one, "b": {"low": two, "high": five}})
    model.compile("sgd", {"a": "mse", "b": gap})
    logs = model.test_on_batch(X, {"a": ZEROS, "b": {"low": ZEROS, "high": X}}, return_dict=True)
    assert (logs["loss"], logs["b_loss"]) == pytest.approx((SQUARED + 2 * ABSOLUTE, 2 * ABSOLUTE))


def test_a_weighted_metric_is_named_after_its_output_first():
    model = Model(*scaled(1, 2))
    model.compile("sgd", "mse", metrics={"times_2": "mae"}, weighted_metrics={"times_2": "mae"})
    logs = model.test_on_batch(X, [ZEROS, ZEROS], np.eye(6)[0], return_dict=True)
    assert (logs["times_2_mae"], logs["times_2_weighted_mae"]) == pytest.approx(
        (2 * ABSOLUTE, 2 * abs(X[0, 0]))
    )
