import copy

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable

from kerasish import Input, Layer, Model, callbacks, layers, losses, optimizers
from kerasish.layers import Activation, Dense
from kerasish.optimizers import LevenbergMarquardt, Newton
from tests.gradients.helpers import normal, stack
from tests.optimizers import nist

both = pytest.mark.parametrize("kind", [Newton, LevenbergMarquardt])


def fit(model, optimizer, x, y, epochs, loss="mse", **options):
    model.compile(optimizer, loss)
    return model.fit(x, y, batch_size=len(x), epochs=epochs, verbose=0, **options).history["loss"]


class Curve(Layer):
    def __init__(self, formula, start):
        super().__init__(dtype="float64")
        self.formula, self.b = formula, self.add_weight(start.shape, start)

    def call(self, x):
        return self.formula(self.b, x)


@pytest.mark.skipif(not nist.FOLDER.exists(), reason="NIST's data is not in ../shared/data/nist-strd")
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", nist.FORMULAS)
def test_nist_to_four_digits(name, start):
    x, y, starts, certified = nist.load(name)
    inputs, curve = Input(x.shape[1:], dtype="float64"), Curve(nist.FORMULAS[name], starts[start])
    stop = callbacks.EarlyStopping("loss", patience=20)
    fit(Model(inputs, curve(inputs)), LevenbergMarquardt(), x, y, 200, callbacks=[stop], shuffle=False)
    np.testing.assert_allclose(curve.b.numpy(), certified, rtol=1e-4)


@pytest.mark.parametrize("optimizer", [Newton(), Newton(damped=False), LevenbergMarquardt(damping=1e-20)])
def test_one_step_solves_weighted_ridge_regression(optimizer):
    x, y, weights = normal(20, 4), normal(20, 2, seed=1), np.arange(20.0)
    model = stack(Dense(2, use_bias=False, kernel_regularizer="l2")).double()
    fit(model, optimizer, x, y, 1, "half_squared_error", sample_weight=weights)
    weighted = x.T * weights / 20
    expected = np.linalg.solve(weighted @ x + 0.02 * np.eye(4), weighted @ y)
    np.testing.assert_allclose(model.get_weights()[0], expected, rtol=1e-10)


def test_several_outputs_with_padding_and_loss_weights():
    x, y, z = normal(6, 3, 2) * (np.arange(3) < 2)[:, None], normal(6, 3, 1, seed=1), normal(6, 3, 1, seed=2)
    inputs = Input((3, 2))
    out = Dense(1, use_bias=False)(layers.Masking()(inputs))
    model = Model(inputs, [out, Activation("linear")(out)]).double()
    model.compile(LevenbergMarquardt(damping=1e-20), ["mse", torch.nn.MSELoss()], loss_weights=[1, 3])
    model.train_on_batch(x, [y, z])
    expected = np.linalg.lstsq(x[:, :2].reshape(-1, 2), ((y + 3 * z) / 4)[:, :2].reshape(-1, 1), rcond=None)[
        0
    ]
    np.testing.assert_allclose(model.get_weights()[0], expected, rtol=1e-10)


def test_newton_is_logistic_regression():
    from scipy.special import expit

    x, y = normal(40, 4), np.arange(40) % 2
    model = stack(Dense(1, "sigmoid", use_bias=False)).double()
    fit(model, "newton", x, y, 10, "binary_crossentropy")
    assert np.abs(x.T @ (expit(x @ model.get_weights()[0][:, 0]) - y)).max() < 1e-12


@pytest.mark.parametrize(
    ("make", "epochs"),
    [
        (lambda model: LevenbergMarquardt(), 30),
        (lambda model: Newton(), 100),
        (
            lambda model: torch.optim.LBFGS(
                model.parameters(), line_search_fn="strong_wolfe", tolerance_change=0
            ),
            20,
        ),
    ],
)
def test_fits_a_curve_in_float32(make, epochs):
    x = np.linspace(-1, 1, 50)
    model = stack(Dense(6, "tanh"), Dense(1), shape=(1,))
    history = fit(model, make(model), x, np.sin(2 * x + 0.5), epochs)
    assert history[-1] < 1e-5 and (np.diff(history) < 1e-7).all()


@both
@pytest.mark.parametrize("make", [lambda: layers.LSTM(2), lambda: layers.GRU(2), lambda: layers.Conv1D(2, 3)])
def test_fused_kernels(kind, make):
    model = stack(make(), layers.Flatten(), Dense(1), shape=(3, 2))
    history = fit(model, kind(), normal(60, 3, 2), normal(60, 3, 2).sum((1, 2)) / 6, 5)
    assert history[-1] < 0.7 * history[0]


@pytest.mark.parametrize(
    "make", [lambda m: Newton(), lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)]
)
def test_a_step_draws_noise_and_moves_statistics_once(make):
    model = stack(Dense(3), layers.Dropout(0.5), layers.BatchNormalization(), Dense(1))
    twin, results = copy.deepcopy(model), []
    for one, optimizer in ((model, make(model)), (twin, "sgd")):
        torch.manual_seed(1)
        loss = fit(one, optimizer, normal(16, 4), normal(16), 1)
        results.append(np.concatenate([loss, *map(np.asarray, one.non_trainable_weights), torch.rand(1)]))
    np.testing.assert_allclose(*results, rtol=1e-5)


@both
def test_constraints_frozen_layers_and_small_batches(kind):
    model = stack(Dense(4, trainable=False), Dense(1, kernel_constraint="non_neg"))
    frozen = model.get_weights()[0]
    model.compile(kind(), "mse")
    model.fit(normal(40, 4), normal(40), batch_size=16, epochs=3, verbose=0)
    assert (model.get_weights()[0] == frozen).all() and (model.get_weights()[2] >= 0).all()
    assert model.optimizer.iterations == 9


@both
def test_resumes_from_its_config_and_state(kind):
    model, x, y = stack(Dense(3, "tanh"), Dense(1)), normal(30, 4), normal(30, seed=1)
    fit(model, kind(damping=5.0), x, y, 3)
    twin, optimizer = copy.deepcopy(model), optimizers.deserialize(optimizers.serialize(model.optimizer))
    state = model.optimizer.state_in_keras_order(model.trainable_weights)
    optimizer.load_state_in_keras_order(twin.trainable_weights, state)
    assert optimizer.damping == 5.0 != optimizer.current_damping
    assert fit(twin, optimizer, x, y, 3, shuffle=False) == fit(model, model.optimizer, x, y, 3, shuffle=False)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return torch.from_numpy(3 * ctx.saved_tensors[0].numpy() ** 2 * gradient.numpy())


def test_a_backward_pass_that_autograd_cannot_follow():
    histories = []
    for cube in (Cube.apply, lambda z: z**3):
        torch.manual_seed(0)
        model = stack(Dense(1, cube), Dense(1)).double()
        histories.append(fit(model, LevenbergMarquardt(), normal(12, 4), normal(12), 4))
    np.testing.assert_allclose(*histories, rtol=1e-8)
    with pytest.raises(ValueError, match="once_differentiable"):
        fit(stack(Dense(1, Cube.apply)), Newton(), normal(12, 4), normal(12), 1)


@both
def test_refuses_many_weights_with_the_memory_needed(kind):
    model = stack(Dense(32), Dense(10), shape=(784,))
    with pytest.raises(ValueError, match=r"at most 5,000 weights, but got 25,450.*5\.2 GB"):
        fit(model, kind(), normal(2, 784), normal(2, 10), 1)
    with pytest.raises(TypeError, match="needs the loss itself"):
        kind().apply([torch.ones(1)], [torch.zeros(1)])
    with pytest.raises(TypeError, match="clipnorm"):
        kind(clipnorm=1.0)


def test_levenberg_marquardt_refuses_other_losses_and_huge_jacobians():
    with pytest.raises(ValueError, match="squared errors, but the loss is .*huber"):
        fit(stack(Dense(1)), LevenbergMarquardt(), normal(4, 4), normal(4), 1, losses.Huber())
    with pytest.raises(ValueError, match="Jacobian of 60 errors.*batch_size"):
        fit(stack(Dense(1)), LevenbergMarquardt(max_weights=5), normal(60, 4), normal(60), 1)
