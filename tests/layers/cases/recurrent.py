from tests.layers.cases.embedding import ids
from tests.layers.contract import Case

STEPS = (4, 5, 3)


def holes(rng):
    mask = rng.random(STEPS[:2]) > 0.4
    mask[0] = False
    return mask


def masked(layer, x, mask):
    return layer(x, mask=mask)


def from_state(layer, x, *states):
    return layer(x, initial_state=list(states))


CASES = [
    Case(lambda L: L.SimpleRNN(2, return_sequences=True), [STEPS]),
    Case(lambda L: L.LSTM(2), [STEPS]),
    Case(lambda L: L.LSTM(2, return_state=True), [STEPS, holes], masked, label="masked"),
    Case(lambda L: L.LSTM(2, stateful=True), [STEPS], label="stateful"),
    Case(
        lambda L: L.LSTM(2, dropout=0.3, recurrent_dropout=0.3, seed=1),
        [STEPS],
        label="dropout",
        is_random=True,
    ),
    Case(lambda L: L.GRU(2, go_backwards=True), [STEPS, (4, 2)], from_state),
    Case(lambda L: L.GRU(2, reset_after=False), [STEPS, holes], masked, label="reset_before"),
    Case(lambda L: L.RNN([L.GRUCell(4), L.LSTMCell(2)], return_sequences=True), [STEPS], label="stacked"),
    Case(lambda L: L.ConvLSTM1D(2, 2, strides=2, data_format="channels_first"), [(4, 2, 3, 5)]),
    Case(lambda L: L.ConvLSTM2D(2, 2, padding="same", return_sequences=True), [(4, 2, 3, 3, 2)]),
    Case(
        lambda L: L.ConvLSTM3D(1, 2, dropout=0.3, recurrent_dropout=0.3), [(4, 2, 3, 3, 3, 2)], is_random=True
    ),
    Case(lambda L: L.Bidirectional(L.LSTM(2, return_sequences=True)), [STEPS]),
    Case(lambda L: L.TimeDistributed(L.Dense(2, "softmax")), [STEPS]),
    Case(lambda L: L.TimeDistributed(L.BatchNormalization()), [STEPS], label="normalization"),
    Case(
        lambda L: L.TimeDistributed(L.Embedding(7, 2, mask_zero=True)),
        [lambda rng: ids(rng)[:, None]],
        label="ids",
    ),
]
