"""What the recurrent layers promise beyond Keras's numbers."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

import kerasish
from kerasish import fusion, layers
from kerasish.core import tags
from kerasish.layers import GRU, LSTM, RNN, Bidirectional, SimpleRNN
from tests.layers.cases.recurrent import STEPS, holes
from tests.layers.contract import assert_close

MASK = torch.tensor(holes(np.random.default_rng(0)))
KERNELS = {SimpleRNN: "rnn_tanh", LSTM: "lstm", GRU: "gru"}


def results_and_gradients(layer, x, **kwargs):
    results = kerasish.core.tree.flatten(layer(x, **kwargs))
    total = sum(
        (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum() for result in results
    )
    return results, torch.autograd.grad(total, [x, *layer.weights])


@pytest.mark.parametrize("kind", KERNELS)
def test_fused_equals_unfused(kind):
    x = torch.randn(STEPS, requires_grad=True)
    for sequences, state, backwards, mask in itertools.product(*[(False, True)] * 3, (None, MASK)):
        layer = kind(2, return_sequences=sequences, return_state=state, go_backwards=backwards)
        start = [torch.randn(4, 2) for _ in range(1 + (kind is LSTM))]
        with mock.patch.object(torch, KERNELS[kind], wraps=getattr(torch, KERNELS[kind])) as kernel:
            fused = results_and_gradients(layer, x, initial_state=start, mask=mask)
            with fusion.unfused():
                assert_close(fused, results_and_gradients(layer, x, initial_state=start, mask=mask))
        assert kernel.call_count == 1


@pytest.mark.parametrize("kind", KERNELS)
def test_unfused_layers_have_second_derivatives(kind):
    layer, x = kind(2, dtype="float64"), torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    with fusion.unfused():
        assert torch.autograd.gradgradcheck(layer, [x])
    assert fusion.is_fused()


@pytest.mark.parametrize("use_cudnn", ["auto", False])
def test_padding_changes_nothing_whatever_it_holds(use_cudnn):
    layer, x = LSTM(2, return_state=True, use_cudnn=use_cudnn), torch.randn(STEPS)
    spoiled = x.masked_fill(~MASK[..., None], torch.nan).requires_grad_()
    results, gradients = results_and_gradients(layer, spoiled, mask=MASK)
    assert all(gradient.isfinite().all() for gradient in gradients)
    for row in MASK.any(1).nonzero()[:, 0]:
        assert_close([result[row, None] for result in results], layer(x[row, MASK[row]][None]))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (GRU(2, return_sequences=True), [MASK]),
        (GRU(2), [None]),
        (GRU(2, return_sequences=True, return_state=True, go_backwards=True), [MASK.flip(1), None]),
        (Bidirectional(GRU(2, return_sequences=True, return_state=True), None), [MASK, MASK, None, None]),
    ],
)
def test_the_mask_follows_the_steps(layer, expected):
    masks = map(tags.get_mask, kerasish.core.tree.flatten(layer(tags.with_mask(torch.randn(STEPS), MASK))))
    assert [m if m is None else m.tolist() for m in masks] == [
        m if m is None else m.tolist() for m in expected
    ]


def test_more_padding_gives_the_same_training():
    ids, y = np.random.randint(1, 9, (8, 3)), np.random.normal(size=(8, 1))
    stack = [layers.Embedding(9, 3, mask_zero=True), Bidirectional(LSTM(2, return_sequences=True)), GRU(1)]
    first = kerasish.Sequential([kerasish.Input((None,)), *stack])
    models = [first, copy.deepcopy(first)]
    for model, x in zip(models, (ids, np.pad(ids, [(0, 0), (2, 1)])), strict=True):
        model.compile("sgd", "mse")
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert_close(*(model.get_weights() for model in models))


def test_a_stateful_layer_carries_state_that_is_no_weight():
    layer, x = LSTM(2, stateful=True), torch.randn(4, 6, 3)
    model = kerasish.Sequential([kerasish.Input((None, 3), batch_size=4), layer])
    assert len(model.get_weights()) == len(model.state_dict()) == 3
    variables, whole = layer.states, model(x)
    layer.reset_state()
    model(x[:, :2])
    model.compute_output_shape((4, 1, 3))
    assert_close(model.double().predict(x[:, 2:], batch_size=4, verbose=0), whole)
    assert all(a is b and a.dtype is torch.float64 for a, b in zip(variables, layer.states, strict=True))
    layer.states = [np.ones((4, 2)), np.zeros((4, 2))]
    assert variables[0].numpy().tolist() == [[1, 1]] * 4
    with pytest.raises(ValueError, match="keeps states for 4 rows, but got a batch of 3"):
        model(x[:3])


def test_stateful_prediction_keeps_its_batches():
    layer, x = GRU(2, stateful=True), torch.randn(40, 2, 3)
    model = kerasish.Sequential([kerasish.Input((2, 3), batch_size=2), layer])
    predicted = model.predict(x, batch_size=2, verbose=0)
    layer.reset_states()
    assert_close(predicted, torch.cat([model(batch) for batch in x.split(2)]))


class Wrapping(layers.Layer):
    """A cell with a built-in one inside, no `build`, and an initial state of its own."""

    def __init__(self, cell):
        super().__init__()
        self.cell, self.state_size = cell, cell.state_size

    def get_initial_state(self, batch_size):
        return [state + 1 for state in self.cell.get_initial_state(batch_size)]

    def call(self, inputs, states):
        return self.cell(inputs, states)


@pytest.mark.parametrize("kind", [layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell])
@pytest.mark.parametrize("recurrent_dropout", [0, 0.4])
def test_a_cell_called_at_each_step_drops_the_same_units(kind, recurrent_dropout):
    cell, x = kind(2, dropout=0.4, recurrent_dropout=recurrent_dropout), torch.randn(STEPS)
    wrapped, plain = RNN(Wrapping(cell)), RNN(cell)
    inferred, start = wrapped(x), wrapped.get_initial_state(4)
    torch.manual_seed(1)
    trained = wrapped(x, training=True)
    torch.manual_seed(1)
    assert_close(trained, plain(x, start, training=True))
    assert_close(inferred, plain(x, start))
    assert not torch.allclose(trained, inferred)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda L, **rates: L.LSTM(2, **rates), STEPS),
        (lambda L, **rates: L.GRU(2, **rates), STEPS),
        (lambda L, **rates: L.GRU(2, reset_after=False, **rates), STEPS),
        (lambda L, **rates: L.ConvLSTM1D(2, 2, **rates), (4, 2, 4, 3)),
        (lambda L, **rates: L.ConvLSTM1D(2, 2, data_format="channels_first", **rates), (4, 2, 3, 4)),
    ],
)
def test_dropout_gives_keras_numbers_for_the_same_masks(keras, make, shape):
    ours, theirs = (make(L, dropout=0.4, recurrent_dropout=0.4) for L in (layers, keras.layers))
    x = torch.randn(shape)
    ours(x), theirs(x)
    theirs.set_weights(ours.get_weights())
    masks = ours.cell.dropout_masks(x[:, 0], ours.get_initial_state(4)[0], True)
    for_keras = [list(mask.unbind(ours.cell.channel_axis - 1)) for mask in masks]
    theirs.cell._dropout_mask, theirs.cell._recurrent_dropout_mask = for_keras
    with mock.patch.object(type(ours.cell), "dropout_masks", return_value=masks):
        assert_close(ours(x, training=True), theirs(x, training=True))


def test_hooks_on_a_cell_see_every_step():
    layer, x, calls = RNN([layers.GRUCell(2), layers.LSTMCell(2)]), torch.randn(STEPS), []
    expected = layer(x, mask=MASK)
    layer.cell.register_forward_hook(lambda *_: calls.append(1))
    assert_close(layer(x, mask=MASK), expected)
    assert len(calls) == 5


def test_settings_reach_the_cell():
    layer = LSTM(2, bias_initializer=kerasish.initializers.Constant(3))
    layer.build((None, None, 3))
    layer.dropout = 0.5
    assert layer.cell.dropout == layer.get_config()["dropout"] == 0.5
    assert layer.cell.bias.tolist() == [3, 3, 1, 1, 3, 3, 3, 3]


def test_bidirectional_layers_of_two_kinds_share_out_their_states():
    backward = LSTM(3, go_backwards=True)
    layer, x = Bidirectional(GRU(2), backward_layer=backward), torch.randn(STEPS)
    h, *rest = states = [torch.randn(4, size) for size in (2, 3, 3)]
    assert_close(layer(x, states), torch.cat([layer.forward_layer(x, h), backward(x, rest)], -1))


X = torch.ones(STEPS)


def test_both_directions_take_the_wrapper_s_dtype_and_are_reset_together():
    layer = Bidirectional(GRU(2, stateful=True), dtype="float64")
    first = layer(X)
    assert first.dtype is torch.float64 and (layer(X) != first).all()
    layer.reset_states()
    assert torch.equal(layer(X), first)


def test_a_stack_is_a_cell_of_another_stack():
    cells = [layers.GRUCell(2), layers.LSTMCell(4), layers.GRUCell(3)]
    nested = RNN([layers.StackedRNNCells(cells[:2]), cells[2]])(X)
    assert_close(nested, RNN(cells)(X))


class Forgetful(layers.Layer):
    state_size = 2

    def call(self, inputs, states):
        return inputs


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: LSTM(2)(X[0]), "3 axes"),
        (lambda: LSTM(2)(X[:, :0]), "at least one step"),
        (lambda: [(layer := GRU(2))(X), layer(X[..., :1])], "size 3 on axis 2"),
        (lambda: LSTM(2)(X, initial_state=torch.ones(4, 2)), "initial_state"),
        (lambda: GRU(2)(X, initial_state=torch.ones(1, 2)), r"\(4, 2\)\], but got \[\(1, 2\)"),
        (lambda: GRU(2)(kerasish.Input((5, 3)), initial_state=kerasish.Input((3,))), "initial_state"),
        (lambda: GRU(2)(X, mask=MASK[:, :1]), "mask of shape"),
        (lambda: GRU(2, stateful=True)(kerasish.Input((5, 3))), "fixed batch size"),
        (lambda: GRU(2, reset_after=False, use_cudnn=True), "fused kernel"),
        (lambda: GRU(2, recurrent_dropout=1), "recurrent_dropout"),
        (lambda: GRU(2, return_sequence=True), "Did you mean 'return_sequences'"),
        (lambda: layers.GRUCell(2)(X[:, 0], [torch.ones(1, 2)]), "states of shapes"),
        (lambda: RNN(layers.Dense(2)), "state_size"),
        (lambda: layers.ConvLSTM1D(2, 4)(X[..., None]), "does not fit"),
        (lambda: Bidirectional(layers.Dense(2)), "recurrent layer"),
        (lambda: Bidirectional(GRU(2), backward_layer=GRU(2)), "same way"),
        (lambda: Bidirectional(GRU(2), "sum", backward_layer=GRU(1, go_backwards=True))(X), "cannot merge"),
        (
            lambda: Bidirectional(GRU(2), backward_layer=GRU(2, go_backwards=True, stateful=True)),
            "`stateful`",
        ),
        (lambda: GRU(2)(kerasish.Input((5, None))), "known size"),
        (lambda: setattr(GRU(2), "states", [X]), "keeps no states"),
        (lambda: RNN([]), "at least one cell"),
        (
            lambda: layers.StackedRNNCells([layers.GRUCell(2), layers.GRUCell(2)])(X[:, 0], [X]),
            "states for 1",
        ),
        (lambda: RNN(Forgetful())(X), "must return"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
