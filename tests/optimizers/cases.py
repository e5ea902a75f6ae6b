import numpy as np
import torch

from kerasish.core.variable import Variable

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.5, "epsilon": 0.1}),
    ("RMSprop", {"rho": 0.0}),
    ("RMSprop", {"momentum": 0.5}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "beta_1": 0.3, "beta_2": 0.6}),
    ("AdamW", {"weight_decay": 0.5}),
    ("Adagrad", {}),
    ("Adagrad", {"initial_accumulator_value": 0.0}),
    ("Adadelta", {}),
    ("Adamax", {"beta_2": 0.8}),
    ("Nadam", {}),
]
OPTIONS = [
    {"clipnorm": 2.0},
    {"clipvalue": 0.5},
    {"global_clipnorm": 9.0},
    {"weight_decay": 0.3},
    {"use_ema": True, "ema_momentum": 0.7},
    {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
    {"gradient_accumulation_steps": 3, "clipnorm": 1.0, "weight_decay": 0.1, "use_ema": True},
]
SHAPES = [(2, 3, 3, 4), (4,), ()]


def arrays(seed, dtype="float32", scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape) * scale, dtype) for shape in SHAPES]


def make_weights(dtype="float32"):
    """A kernel that is strided like a convolution's, a bias, and a plain torch scalar."""
    kernel, bias, scalar = map(torch.from_numpy, arrays(999, dtype))
    kernel = kernel.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
    return [Variable(kernel, name="kernel"), Variable(bias, name="bias"), torch.nn.Parameter(scalar)]


def gradients_for(weights, seed):
    values = [torch.from_numpy(array) for array in arrays(seed)]
    return [torch.empty_like(weight).copy_(value) for weight, value in zip(weights, values, strict=False)]


def train(optimizer, weights, steps):
    """Step as the training loop does."""
    update = optimizer.prepare(weights)
    for step in steps:
        gradients = gradients_for(weights, step)
        with torch.inference_mode():
            update(gradients)


def assert_identical(ours, theirs):
    torch.testing.assert_close([t.detach() for t in ours], [t.detach() for t in theirs], rtol=0, atol=0)
