"""A model gives a row the same output and loss, however much padding follows it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from kerasish.core import tags
from tests.layers.contract import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
L, WIDTH = layers, 4
MATRIX = np.linspace(-1, 1, WIDTH * WIDTH, dtype="float32").reshape(WIDTH, WIDTH)
ROWS = [[3, 4, 1, 5, 2, 6], [2, 7, 7, 1, 3, 5, 8, 4, 1]]


def attention(x):
    return ops.softmax(x @ ops.transpose(x, (0, 2, 1))) @ x


def heads(x):
    parts = x.unflatten(-1, (2, 2)).transpose(1, 2)
    return functional.scaled_dot_product_attention(parts, parts, parts).transpose(1, 2).flatten(2)


# Each of these takes (batch, steps, WIDTH) to (batch, some steps, WIDTH).
FUNCTIONS = {
    "operators": lambda x: 2 - x * x / 3 + torch.ones(WIDTH),
    "unary": lambda x: ops.arctan(torch.erf(x)),
    "where": lambda x: ops.where(x > 0, x, 0.1 * x),
    "features": lambda x: ops.concatenate([x[..., 2:], x[..., :2]], -1),
    "split": lambda x: ops.concatenate(ops.split(x, 2, -1)[::-1], 2),
    "stack": lambda x: ops.stack(ops.unstack(x, axis=-1), -1),
    "stack first": lambda x: ops.max(ops.stack([x, -x], 1), 1),
    "take": lambda x: ops.take(x, [3, 0, 0, 1], -1),
    "indices": lambda x: x[..., [3, 0, 0, 1]],
    "matmul": lambda x: ops.matmul(x, MATRIX),
    "einsum": lambda x: ops.einsum("...f,fg->...g", x, MATRIX),
    "tensordot": lambda x: ops.tensordot(x, MATRIX, 1),
    "softmax": ops.softmax,
    "sum of features": lambda x: x - ops.sum(x, -1)[..., None],
    "sort features": ops.sort,
    "one_hot": lambda x: ops.one_hot(ops.argmax(x, -1), WIDTH),
    "expand_dims": lambda x: ops.squeeze(ops.expand_dims(x, 2), 2),
    "transpose": lambda x: ops.swapaxes(ops.tanh(ops.swapaxes(x, 1, 2)), 1, 2),
    "cast": lambda x: ops.cast(ops.cast(x, "float64"), "float32"),
    "later steps": lambda x: x[:, 1:],
    "differences": lambda x: x[:, 1:] - x[:, :-1],
    "diff": lambda x: ops.diff(x, axis=1),
    "reversed twice": lambda x: ops.flip(ops.tanh(x[:, ::-1]), 1),
    "repeat": lambda x: ops.repeat(x, 2, 1),
    "pad": lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 0)], constant_values=0.5),
    "pad features": lambda x: ops.pad(x[..., 1:], [(0, 0), (0, 0), (1, 0)]),
    "cumsum": lambda x: ops.cumsum(x, 1),
    "softmax of steps": lambda x: ops.softmax(x, 1),
    "centred": lambda x: (x - ops.mean(x, 1, keepdims=True)) / (1 + ops.std(x, 1, keepdims=True)),
    "below the top": lambda x: x - ops.max(x, 1, keepdims=True),
    "attention": attention,
    "einsum attention": lambda x: ops.einsum(
        "bqk,bkf->bqf", ops.softmax(ops.einsum("bqf,bkf->bqk", x, x)), x
    ),
    "heads": heads,
}


class Calling(L.Layer):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, list(children)

    def call(self, x):
        return self.function(x, *self.parts)


def channels_first(*steps):
    return Sequential([L.Permute((2, 1)), *steps, L.Permute((2, 1))])


def dot_attention(x):
    return L.Dot((2, 1))([L.Activation("softmax")(L.Dot(2)([x, x])), x])


def vector(x):
    return L.GlobalAveragePooling1D()(x)


def in_place(x):
    y = x * 0.5
    y += x
    return y.relu_()


def loop(x):
    totals = [0]
    for step in range(x.shape[1]):
        totals.append(0.5 * totals[-1] + x[:, step])
    return torch.stack(totals[1:], 1)


PARTS = {
    **FUNCTIONS,
    "folded": lambda x: Calling(lambda x, f: f(x.reshape(-1, WIDTH)).view(x.shape), L.Dense(WIDTH))(x),
    "residual": lambda x: Calling(lambda x, f: x + f(x), L.Dense(WIDTH))(x),
    "in place": lambda x: L.Lambda(in_place)(x),
    "loop": lambda x: L.Lambda(loop)(x),
    "LIF": lambda x: L.LIF(threshold=0.01)(x),
    "Reshape": lambda x: L.Reshape((-1, WIDTH))(L.Reshape((-1, 2, 2))(x)),
    "Conv1D": lambda x: L.Conv1D(WIDTH, 2)(x),
    "same": lambda x: L.Conv1D(WIDTH, 3, padding="same", activation="tanh")(x),
    "uneven": lambda x: L.SeparableConv1D(WIDTH, 4, padding="same")(x),
    "causal": lambda x: L.Conv1D(WIDTH, 2, padding="causal", dilation_rate=2)(x),
    "strided": lambda x: L.Conv1D(WIDTH, 2, 2)(L.UpSampling1D()(x)),
    "strided same": lambda x: L.Conv1D(WIDTH, 3, 2, "same")(L.UpSampling1D(3)(x)),
    "transposed": lambda x: L.Conv1DTranspose(WIDTH, 3, 2)(x),
    "transposed same": lambda x: L.Conv1DTranspose(WIDTH, 3, 2, "same")(x),
    "pool": lambda x: L.MaxPooling1D(2, 1)(x),
    "max same": lambda x: L.MaxPooling1D(2, padding="same")(L.UpSampling1D(3)(x)),
    "mean same": lambda x: L.AveragePooling1D(3, 1, "same")(x),
    "margins": lambda x: L.Cropping1D((1, 0))(L.ZeroPadding1D(1)(x)),
    "channels first": lambda x: channels_first(L.Conv1D(WIDTH, 2, data_format="channels_first"), L.ReLU())(x),
    "Dot": dot_attention,
    "bigrams": lambda x: L.Average()([x[:, 1:], x[:, :-1]]),
    "broadcast": lambda x: L.Multiply()([x, vector(x)]),
    "unmasked": lambda x: L.Maximum()([ops.zeros_like(x), x]),
    "joined": lambda x: L.Dense(WIDTH)(L.Concatenate()([ops.ones_like(x), x])),
    "token first": lambda x: L.Concatenate(1)([vector(x)[:, None], x]),
    "ops token first": lambda x: ops.concatenate([vector(x)[:, None], x], 1),
    "LSTM": lambda x: L.Bidirectional(L.LSTM(2, return_sequences=True))(x),
    "MultiHeadAttention": lambda x: L.MultiHeadAttention(2, 2)(x, x),
    "GroupNormalization": lambda x: L.GroupNormalization(2)(x),
    "UnitNormalization": lambda x: L.UnitNormalization(1)(x),
    "torch stack": lambda x: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))(x),
    "torch wrapper": lambda x: L.TorchModuleWrapper(nn.Linear(WIDTH, WIDTH))(x),
    "torch conv": lambda x: channels_first(nn.Conv1d(WIDTH, WIDTH, 3, padding=2), nn.InstanceNorm1d(WIDTH))(
        x
    ),
    "torch encoder": lambda x: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True)(x),
    "torch LSTM": lambda x: Calling(lambda x, f: f(x)[0], nn.LSTM(WIDTH, 2, 2, True, True, 0, True))(x),
    "torch GRU": lambda x: Calling(
        lambda x, f: x + f(x.transpose(0, 1))[1][0, :, None], nn.GRU(WIDTH, WIDTH)
    )(x),
}
ENDS = [
    vector,
    lambda x: L.GlobalMaxPooling1D()(x),
    lambda x: L.GRU(2)(x[:, ::-1]),
    lambda x: L.GlobalAveragePooling1D("channels_first")(ops.transpose(x, (0, 2, 1))),
    lambda x: L.GlobalMaxPooling2D()(x[..., None]),
    lambda x: ops.sum(x * ops.softmax(L.Dense(1)(x), 1), 1),
    lambda x: ops.mean(x, 1),
]


def embedding():
    return L.Embedding(9, WIDTH, kerasish.initializers.RandomNormal(stddev=1), mask_zero=True)


def model_of(*parts):
    ids = Input((None,), dtype="int32")
    x = embedding()(ids)
    for part in parts:
        x = part(x)
    return Model(ids, x)


def padded(rows, length):
    return np.array([row + [0] * (length - len(row)) for row in rows])


def assert_padding_changes_nothing(model, rows=ROWS):
    alone = torch.cat([model(np.array([row])) for row in rows])
    assert_close(model(padded(rows, 12)), alone, 1e-4)
    assert_close(model(padded(rows[:1], 7)), alone[:1], 1e-4)


@pytest.mark.parametrize("name", PARTS)
def test_each_part(name):
    assert_padding_changes_nothing(model_of(PARTS[name], vector))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_inside_a_lambda(name):
    if name != "reversed twice":  # A real tensor takes no negative step.
        assert_padding_changes_nothing(model_of(L.Lambda(FUNCTIONS[name]), vector))


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(seed):
    draw = random.Random(seed)
    parts = [PARTS[name] for name in draw.sample(list(PARTS), 4)]
    assert_padding_changes_nothing(model_of(*parts, draw.choice(ENDS)))


@pytest.mark.parametrize("names", [["strided same"], ["indices", "folded"], ["attention", "pad", "pool"]])
def test_rows_of_one_or_two_steps(names):
    assert_padding_changes_nothing(model_of(*[PARTS[name] for name in names], vector), [[3], [4, 5]])


def test_sizes_that_coincide_confuse_nothing():
    rows = [[1, 2, 3], [4, 5, 6, 7], [8, 1], [2, 3, 4]]
    for end in ENDS:
        model = model_of(attention, end)
        assert_close(model(padded(rows, WIDTH)), model(padded(rows, 7)), 1e-5)


def test_padding_in_front():
    model = model_of(
        *[PARTS[name] for name in ("Conv1D", "same", "pad", "cumsum", "torch LSTM", "heads")], vector
    )
    assert_close(model(np.array([[0, 0, 0, *ROWS[0]]])), model(np.array(ROWS[:1])), 1e-5)


def test_a_row_that_is_shorter_than_the_kernel_keeps_a_window():
    conv = L.Conv1D(2, 3)
    model = model_of(conv, vector)
    steps = model.layers[1].embeddings[[3, 4]]
    assert_close(model(np.array([[3, 4, 0, 0, 0]]))[0], torch.einsum("sf,sfg->g", steps, conv.kernel[:2]))


def test_a_row_of_nothing_but_padding_gives_finite_gradients():
    for name in ("attention", "heads", "centred", "below the top", "pool", "torch encoder", "torch LSTM"):
        model = model_of(PARTS[name], vector)
        model(padded([ROWS[0], []], 8)).sum().backward()
        assert all(weight.grad.isfinite().all() for weight in model.trainable_weights), name


class Tagger(Model):
    def __init__(self):
        super().__init__()
        self.words, self.places = embedding(), L.Embedding(16, WIDTH)
        self.conv = L.Conv1D(WIDTH, 3, padding="same", activity_regularizer="l2")
        self.norm, self.out = nn.BatchNorm1d(WIDTH), L.Dense(1, "sigmoid")

    def call(self, ids):
        x = self.conv(self.words(ids) + self.places(torch.arange(ids.shape[1])))
        return self.out(attention(self.norm(x.mT).mT)).squeeze(-1)


@pytest.mark.parametrize("run_eagerly", [True, False])
def test_a_subclass_trains_alike_with_more_padding(run_eagerly):
    results = []
    for length in (9, 13):
        kerasish.utils.set_random_seed(0)
        model, ids = Tagger(), padded(ROWS * 40, length)
        model.compile("sgd", "binary_crossentropy", metrics=["accuracy"], run_eagerly=run_eagerly)
        history = model.fit(ids, ids % 2, batch_size=2, shuffle=False, verbose=0).history
        results.append([*history["loss"], *history["accuracy"], *model.get_weights()])
    assert_close(*results, 1e-4)


def test_code_that_takes_the_mask_computes_what_it_says():
    def mean(x, mask):
        weights = mask[..., None].float()
        return (x * weights).mean(1) / weights.mean(1)

    assert_padding_changes_nothing(model_of(L.Lambda(mean)))


@pytest.mark.parametrize("pick", [lambda x: x[:, -1], lambda x: x[:, -1:], lambda x: L.Flatten()(x)])
def test_a_picked_or_flattened_step_is_data(pick):
    x = embedding()(padded(ROWS, 9))
    for inputs in (x, embedding()(np.array([[0], [1]]))):
        picked = L.Lambda(pick)(inputs)
        assert_close(picked, pick(inputs.detach()), 0)
        assert not tags.is_padded(picked) or picked.shape == inputs.shape


def test_a_missing_category_does_not_mask_its_row():
    category, numbers = embedding()(np.array([0, 1])), torch.ones(2, WIDTH)
    for join in (L.Add(), L.Concatenate(), L.Lambda(lambda parts: torch.cat(parts, 1))):
        assert not tags.is_padded(join([category, numbers]))


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_choice_among_the_steps(from_logits):
    model = model_of(L.Dense(1), L.Flatten(), L.Activation(None if from_logits else "softmax"))
    model.compile("sgd", kerasish.losses.SparseCategoricalCrossentropy(from_logits), metrics=["accuracy"])
    scores = [model.layers[2](model.layers[1](np.array(row)))[:, 0] for row in ROWS]
    losses = [-row.log_softmax(0)[2].item() for row in scores]
    expected = np.mean(losses), np.mean([row.argmax() == 2 for row in scores])
    assert_close(np.array(model.evaluate(padded(ROWS, 12), np.array([2, 2]), verbose=0)), np.array(expected))


def test_steps_that_cannot_be_traced_say_so():
    with pytest.warns(UserWarning, match="treat padding as data"):
        L.Lambda(lambda x: torch.tensor(x.tolist()))(embedding()(padded(ROWS, 9)))


def test_what_cannot_leave_padding_out_says_so():
    with pytest.warns(UserWarning, match="`median` runs along the steps"):
        L.Lambda(lambda x: x.median(1)[0])(embedding()(padded(ROWS, 9)))


IDS = np.array([[3, 4, 5, 0, 0, 0], [7, 2, 9, 8, 1, 0], [6, 1, 0, 0, 0, 0]])


class Embedded(Model):
    """Calls `function(vectors, is_word)`."""

    def __init__(self, function, mask_zero=True):
        super().__init__()
        self.function, self.embedding = (
            function,
            L.Embedding(12, 2, mask_zero=mask_zero, weights=[np.arange(24).reshape(12, 2) / 8 + 1]),
        )

    def call(self, ids):
        return self.function(self.embedding(ids), (ids != 0).float()[..., None])


def with_next(x):
    return ops.concatenate([x, ops.concatenate([x[:, 1:], ops.zeros_like(x[:, :1])], 1)], -1)


def decoded(x, is_word):
    state = torch.zeros(len(x), 2)
    for step in range(6):
        state = state + x[:, step] * is_word[:, step]
    return ops.stack([state + step for step in range(6)], 1).sum(1)


def checkpointed(use_reentrant):
    def pool(x, is_word):
        return (x.masked_fill(is_word == 0, -1e9).softmax(1) * x).sum(1)

    return lambda x, is_word: checkpoint(pool, x, is_word, use_reentrant=use_reentrant)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: ops.mean(x * m, 1) / ops.mean(m, 1),
        lambda x, m: (2 * (m * x)).transpose(1, 2).mean(2) * 6 / m.sum(1),
        lambda x, m: functional.avg_pool2d(x * m, (6, 1))[:, 0] / m.mean(1),
        lambda x, m: x.masked_fill(m == 0, -1e9).topk(2, 1)[0].sum(1),
        lambda x, m: ops.sum(with_next(x * m) * m, 1),
        lambda x, m: ops.sum((x - ops.roll(x * m, 1, 1)) * m, 1),
        lambda x, m: (x * (weights := x[..., :1].exp() * m)).mean(1) / weights.mean(1) * 6 / m.sum(1),
        lambda x, m: L.Dense(2, None, False, "ones")(x * m).mean(1) / m.mean(1),
        decoded,
        checkpointed(False),
        checkpointed(True),
    ],
)
def test_code_that_masks_by_hand_is_not_corrected_again(function):
    results = []
    for model in (Embedded(function), Embedded(function, mask_zero=False)):
        (outputs := model(IDS)).sum().backward()
        results.append([outputs.detach(), model.weights[0].grad])
    assert_close(*results)


def test_a_graph_that_masks_by_hand():
    ids = Input((6,), dtype="int32")
    x, is_word = (table := L.Embedding(12, 2, mask_zero=True))(ids), ops.cast(ids > 0, "float32")[..., None]
    found = Model(ids, ops.mean(x * is_word, 1) / ops.mean(is_word, 1)).predict(IDS, verbose=0)
    assert_close(found, np.stack([table.get_weights()[0][row[row > 0]].mean(0) for row in IDS]))


def swapped_in_a_buffer(x):
    buffer = torch.zeros_like(x)
    buffer[..., 0::2], buffer[:, :, 1::2] = x[..., 1::2], -x[..., 0::2]
    return buffer.mean(1)


@pytest.mark.parametrize(
    "function",
    [
        swapped_in_a_buffer,
        lambda x: ops.sum(x > 0, 1),
        lambda x: torch.cat(torch.std_mean(x, 1), 1),
        lambda x: x.nanmean(1),
        lambda x: (-x).topk(2, 1).values,
        lambda x: x.topk(2, 1, largest=False).values,
        lambda x: ops.top_k(-x.transpose(1, 2), 2)[0],
        lambda x: torch.mean(input=x, dim=1),
        lambda x: functional.cosine_similarity(x.mean(1, keepdim=True), x, dim=-1).sum(1),
        lambda x: functional.avg_pool2d(x, (x.shape[1], 1)),
        lambda x: functional.avg_pool1d(x.transpose(1, 2), x.shape[1]),
    ],
)
def test_more_ways_to_sum_up_the_steps(function):
    model = Embedded(lambda x, is_word: function(x))
    assert_close(model(IDS)[:1], model(IDS[:1, :3]))
