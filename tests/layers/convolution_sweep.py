"""Random convolutions against float64, for which torch uses its own plain kernels and not oneDNN's.

A faulty kernel may kill the interpreter, so this is a script: `python convolution_sweep.py FIRST_SEED LAST_SEED`.
"""

import random
import sys

import torch

from kerasish import Input, Sequential, layers, ops, optimizers

TOLERANCES = {"float32": 2e-4, "mixed_bfloat16": 0.06, "mixed_float16": 0.01}


def drawn(seed):
    """Return a layer's name and options, a batch's shape, a policy and a number of threads."""
    pick = random.Random(seed).choice
    kind = pick(
        ["Conv{}D"] * 3 + ["Conv{}DTranspose"] * 2 + ["DepthwiseConv{}D", "SeparableConv{}D", "ConvLSTM{}D"]
    )
    rank = pick([1, 2, 2] if kind.endswith("eConv{}D") else [1, 2, 2, 2, 3])

    def each_axis(choices):
        return pick([[pick(choices)] * rank, [pick(choices) for _ in range(rank)]])

    groups = pick([1, 1, 1, 2, 3]) if kind == "Conv{}D" else 1
    channels, filters = (groups * pick([1, 2, 3, 4, 7, 8, 12, 16, 17, 32]) for _ in range(2))
    options = {
        "kernel_size": each_axis(pick([[1], [1, 2, 3], [1, 3, 4, 7] if rank < 3 else [2, 3]])),
        "strides": each_axis([1, 2, 2, 3]),
        "dilation_rate": each_axis(pick([[1], [1], [1, 2, 5]])),
        "padding": pick(["same", "valid", "causal" if kind == "Conv{}D" and rank == 1 else "same"]),
        "data_format": pick(["channels_last", "channels_last", "channels_first"]),
        "use_bias": pick([True, False]),
    }
    options |= {"depth_multiplier": pick([1, 2])} if "eConv" in kind else {}
    options |= {} if "Depthwise" in kind else {"filters": filters}
    options |= {"groups": groups} if groups > 1 else {}
    if "Transpose" in kind and pick([True, False]):
        options["output_padding"] = [pick(range(stride)) for stride in options["strides"]]
    sizes = each_axis([[1, 5, 64, 300, 1024], [1, 2, 7, 12, 18, 32], [1, 2, 5, 6]][rank - 1])
    if "Transpose" in kind:
        sizes = [max(size // 2, 2) for size in sizes]
    elif options["padding"] == "valid":
        sizes = list(map(max, sizes, ops.windows.dilated(options["kernel_size"], options["dilation_rate"])))
    frame = [*sizes, channels] if options["data_format"] == "channels_last" else [channels, *sizes]
    batch = [pick([1, 2]), 2] if "LSTM" in kind else [pick([1, 2, 5])]
    return kind.format(rank), options, (*batch, *frame), pick(["float32"] * 6 + [*TOLERANCES]), pick([1, 2])


def with_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    slopes = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *model.trainable_weights], slopes)


def after_fit(model, x, **how):
    """Return how three steps change the weights."""
    before = [weight.detach().clone() for weight in model.weights]
    model.compile(optimizers.SGD(0.1), "mse", auto_scale_loss=False, **how)
    model.fit(x, torch.ones(len(x), *model.output.shape[1:]), epochs=3, shuffle=False, verbose=0)
    return [weight - old for weight, old in zip(model.weights, before, strict=True)]


def check(seed, fits=False):
    name, options, shape, policy, threads = drawn(seed)
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    model, exact = (
        Sequential([Input(shape[1:]), getattr(layers, name)(**options, dtype=dtype)])
        for dtype in (policy, "float64")
    )
    model.set_weights([weight + 0.01 * torch.randn(weight.shape) for weight in model.weights])
    exact.set_weights(model.get_weights())
    x = torch.randn(shape)
    pairs = [*zip(with_gradients(model, x), with_gradients(exact, x.double()), strict=True)]
    if fits:
        replayed = after_fit(model, x, jit_compile=seed % 2 == 0)
        pairs += zip(replayed, after_fit(exact, x, run_eagerly=True), strict=True)
    for index, (got, expected) in enumerate(pairs):
        error, size = (got - expected).abs().max().item(), expected.abs().max().item()
        assert error <= TOLERANCES[policy] * max(size, 0.01), (index, error, size)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, drawn(seed), flush=True)
        check(seed)
