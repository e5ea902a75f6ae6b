"""Nothing writes into the arrays that it is given, whatever a user's own code does in place."""

import numpy as np
import pytest

from kerasish import Input, Model, Sequential, classic, gradients, layers, optimizers
from kerasish.wrappers import SKLearnRegressor, SKLearnTransformer


@pytest.fixture(params=["float32", "float64"])
def data(request):
    arrays = [np.random.randint(2, size=shape).astype(request.param) for shape in ((6, 40), (6, 1))]
    arrays[1][:2, 0] = 0, 1
    before = [array.copy() for array in arrays]
    yield arrays
    for array, old in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, old)


class Careless(classic.Network):
    targets = "required"

    def build(self):
        self.mean = self.add_weight((1,), "zeros")

    def learn(self, x, y):
        self.mean.add_(x.add_(1).mean() + y.add_(1).mean())
        return {}

    def call(self, x):
        return x.add_(self.mean)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    "Perceptron Adaline Hebb Hopfield ContinuousHopfield BAM SOM ART1 FuzzyART RBFNetwork EchoStateNetwork RBM "
    "DBN Careless".split(),
)
def test_classic_networks(kind, data):
    x, y = data
    options = {"SOM": {"shape": (2, 2)}, "EchoStateNetwork": {"washout": 0}}.get(kind, {})
    network = getattr(classic, kind, Careless)(dtype=x.dtype.name, **options)
    for _ in range(2):
        network.fit(x, None if network.targets == "none" else y, epochs=2, verbose=0)
    network(x).detach().zero_()
    network.predict(x, verbose=0)[:] = 0


def careless_loss(y_true, y_pred):
    return (y_pred - y_true.add_(1)).square()


class CarelessModel(Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x.add_(1))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return careless_loss(y, y_pred).mean()


def careless(X=None, y=None):
    model = Sequential([Input((40,)), layers.Lambda(lambda x: x.add_(1)), layers.Dense(1)])
    model.compile("sgd", careless_loss)
    return model


@pytest.mark.parametrize("subclass", [False, True])
def test_gradients(data, subclass):
    x, y = data
    model = CarelessModel() if subclass else careless()
    model.compile("sgd", careless_loss)
    for name in (
        "weight_gradients input_gradients per_sample_gradients hessian gradient_flow check_gradients".split()
    ):
        getattr(gradients, name)(model, x, y)
    gradients.integrated_gradients(model, x, baseline=x, steps=2)
    gradients.check_gradients(lambda x: x.mul_(2), x)
    optimizers.minimize(lambda x: x.add_(1).square().sum(), y, steps=1)


@pytest.mark.parametrize("wrapper", [SKLearnRegressor, SKLearnTransformer])
def test_wrappers(data, wrapper):
    fitted = wrapper(careless).fit(*data, verbose=0, validation_data=data)
    (fitted.predict if wrapper is SKLearnRegressor else fitted.transform)(data[0])
