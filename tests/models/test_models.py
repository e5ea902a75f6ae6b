import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from kerasish.models import clone_model
from tests.layers.contract import assert_close

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def stack():
    return Sequential(
        [
            Input((4,)),
            layers.Dense(3, "relu", name="first"),
            layers.Dropout(0.5),
            layers.Dense(2, name="last"),
        ]
    )


def test_add_pop_and_get_layer():
    model = stack()
    assert model.pop().name == "last" and model.output_shape == (None, 3)
    model.add(layers.Dense(5))
    assert (model.input_shape, model.output_shape, model(X).shape) == ((None, 4), (None, 5), (6, 5))
    assert model.get_layer("first") is model.get_layer(index=0) is model.layers[0]
    with pytest.raises(ValueError, match="Did you mean 'first'"):
        model.get_layer("frist")


def test_a_layer_that_does_not_fit_leaves_the_model_as_it_was():
    model, built = stack(), layers.Dense(1, name="wide")
    built.build((None, 9))
    with pytest.raises(ValueError, match=r"'wide'.*9.*\(None, 2\)"):
        model.add(built)
    assert len(model.layers) == 3 and model(X).shape == (6, 2)


def test_a_deferred_model_is_built_by_data_of_any_length():
    model = Sequential([layers.Dense(3)])
    assert not model.built and model.weights == []
    assert [model(np.ones((2, length, 4))).shape[1] for length in (5, 7)] == [5, 7]
    with pytest.raises(ValueError, match=r"built for shape \(None, 5, 4\), but got shape \(2, 3\)"):
        model(np.ones((2, 3)))


def test_a_single_sample_gets_a_hint():
    with pytest.raises(ValueError, match="batch axis"):
        stack().predict(X[0])


def test_set_weights_changes_all_or_nothing():
    model = stack()
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"last/bias.*\(2,\).*\(3,\)"):
        model.set_weights([weight + 1 for weight in before[:-1]] + [np.zeros(3)])
    assert_close(model.get_weights(), before, 0)


def test_training_is_off_until_asked_for():
    model = stack()
    assert torch.equal(model(X), model(X))
    assert not torch.equal(model(X, training=True), model(X)) and not model.layers[1].training
    assert not torch.equal(model.train()(X), model(X, training=False)) and model.layers[1].training


def test_summary(capsys):
    model = stack()
    model.layers[0].trainable = False
    model.summary(show_trainable=True)
    text = capsys.readouterr().out
    assert ["first", "(Dense)", "(None,", "3)", "15", "N"] in map(str.split, text.splitlines())
    assert "Total params: 23" in text and "Non-trainable params: 15" in text


def test_cutting_a_graph_anywhere():
    model = stack()
    head = Model(model.input, model.get_layer("first").output)
    tail = Model(model.get_layer("last").input, model.output)
    assert_close(tail(head(X)), model(X), 0)
    assert tail.weights[0] is model.get_layer("last").kernel


def test_inputs_by_name_and_operators():
    a, b = Input((4,), name="a"), Input((4,), name="b")

    def formula(a, b, lib):
        return {
            "u": (2 - a) * b[:, :1] / 3 + abs(-b) ** 2,
            "v": lib.sum(a @ np.eye(4, dtype="float32") * (b > 0), axis=1),
        }

    model = Model([a, b], formula(a, b, ops))
    assert model.output_shape == {"u": (None, 4), "v": (None,)}
    assert_close(model.predict({"b": -X, "a": X}), formula(X, -X, np), 1e-6)
    with pytest.raises(ValueError, match="Unknown name 'c'"):
        model.predict({"a": X, "c": X})


def test_graph_mistakes():
    a, b = Input((4,), name="a"), Input((4,), name="b")
    with pytest.raises(ValueError, match="Input 'b'"):
        Model(a, a + b)
    with pytest.raises(ValueError, match="2 layers named 'x'"):
        Model(a, layers.Dense(1, name="x")(layers.Dense(1, name="x")(a)))
    with pytest.raises(TypeError, match="no values"):
        np.sum(np.asarray(a))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=8))
def test_random_graphs_have_the_layer_order_and_outputs_of_keras(keras, steps):
    def make(library):
        shared = [library.layers.Dense(4, name=f"shared_{number}") for number in range(2)]
        tensors = [library.Input((4,), name="start")]
        for number, (kind, first, second) in enumerate(steps):
            a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
            tensors.append(
                shared[kind](a)
                if kind < 2
                else a + b
                if kind == 2
                else library.layers.Dense(4, name=f"own_{number}")(a)
            )
        return library.Model(tensors[0], [tensors[-1], tensors[len(tensors) // 2]])

    ours, theirs = make(kerasish), make(keras)
    assert [layer.name for layer in ours.layers] == [layer.name for layer in theirs.layers]
    theirs.set_weights(ours.get_weights())
    assert_close(ours(X), theirs(X))


def test_a_clone_has_new_weights_and_the_same_sharing():
    inputs, inner = Input((4,)), Sequential([layers.Dense(4, lambda x: x * 2)])
    model = Model(inputs, inner(inner(inputs) + 1))
    twin = clone_model(model)
    assert twin.count_params() == 20 and not np.allclose(twin.get_weights()[0], model.get_weights()[0])
    twin.set_weights(model.get_weights())
    assert_close(twin(X), model(X), 0)


def test_a_deep_model_can_be_copied_and_cut():
    model = Sequential([Input((4,)), *(layers.Dense(4) for _ in range(400))])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(Model(twin.input, twin.layers[-1].output)(X), model(X), 0)
    assert len(pickle.dumps(model.layers[-1])) < 5000


def test_a_clone_of_a_frozen_model_is_frozen():
    model = Sequential([Input((4,)), layers.Dense(2)], trainable=False)
    assert not clone_model(model).trainable


def test_a_stack_without_an_input_takes_rows_but_no_bare_sample():
    model, rows = Sequential([layers.Dense(1)]), np.ones((3, 4))
    assert model.predict(list(rows)).shape == (3, 1)
    assert model(np.ones((2, 3, 4))).shape == (2, 3, 1)
    with pytest.raises(ValueError, match="add the batch axis"):
        model.predict(rows[0])
    assert Sequential([layers.Add()]).predict([rows, rows]).shape == (3, 4)
