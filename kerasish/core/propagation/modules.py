"""The functions behind torch's modules that combine steps: normalization, attention and recurrence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from kerasish import fusion
from kerasish.core.propagation.calls import Call, varying_rank
from kerasish.core.propagation.masks import attach, filled, real_in
from kerasish.core.tensors import widened


def _standardized(x: Tensor, real: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, ...]:
    """Return x with mean 0 and variance 1 over its real elements, then their mean, variance and count."""
    x = widened(x)
    count = real.expand(x.shape).sum(axes, keepdim=True).clamp(min=1)
    mean = filled(x, real).sum(axes, keepdim=True) / count
    variance = filled(x - mean, real).square().sum(axes, keepdim=True) / count
    return (x - mean) * (variance + epsilon).rsqrt(), mean, variance, count


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, later_axes: int) -> Tensor:
    spread = (..., *[None] * later_axes)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def _layer_norm(call: Call, x: Tensor, real: Tensor) -> Tensor:
    axes = range(-len(call.argument(1, "normalized_shape")), 0)
    if not call.fills or varying_rank(real) <= x.ndim - len(axes):
        return attach(call.run(), real)
    y = _standardized(x, real, tuple(axes), call.argument(4, "eps", 1e-5))[0]
    return attach(_affine(y, call.argument(2, "weight"), call.argument(3, "bias"), 0).to(x.dtype), real)


def _group_norm(call: Call, x: Tensor, real: Tensor) -> Tensor:
    if not call.fills:
        return attach(call.run(), real)
    shape = x.shape[0], call.argument(1, "num_groups"), -1
    groups, real_groups = x.reshape(shape), real.expand(x.shape).reshape(shape)
    y = _standardized(groups, real_groups, (2,), call.argument(4, "eps", 1e-5))[0].reshape(x.shape)
    y = _affine(y, call.argument(2, "weight"), call.argument(3, "bias"), x.ndim - 2)
    return attach(y.to(x.dtype), real)


def _batch_norm(call: Call, x: Tensor, real: Tensor) -> Tensor:
    """As `torch.nn.functional` calls it, or `instance_norm`."""
    given, is_instance = call.kwargs, call.name == "instance_norm"
    if not (call.fills and given.get("use_input_stats" if is_instance else "training")):
        return attach(call.run(), real)
    axes = *([] if is_instance else [0]), *range(2, x.ndim)
    y, mean, variance, count = _standardized(x, real, axes, given["eps"])
    running = call.argument(1, "running_mean"), call.argument(2, "running_var")
    for old, new in zip(running, (mean, variance * count / (count - 1).clamp(min=1)), strict=True):
        if old is not None:
            old.lerp_(new.detach().mean(0).flatten().to(old.dtype), given["momentum"])
    return attach(_affine(y, given["weight"], given["bias"], x.ndim - 2).to(x.dtype), real)


def _recurrent(call: Call, x: Tensor, real: Tensor) -> Any:
    """Run over the real steps alone, as a packed sequence."""
    if x.ndim != 3 or not isinstance(call.args[3], bool):  # Packed already.
        return call.run()
    _, states, *settings, batch_first = call.args
    if not call.fills:
        outputs, *last = call.run()
        return attach(outputs, real.any(-1, keepdim=True)), *last
    fusion.refuse_recording("a torch module reads a masked sequence")
    real = real.any(-1, keepdim=True)
    steps, rows = [t if batch_first else t.transpose(0, 1) for t in (real.expand(*x.shape[:2], 1), x)]
    order = (~steps).byte().argsort(dim=1, stable=True)
    packed = rnn.pack_padded_sequence(
        rows.take_along_dim(order, 1), steps.sum((1, 2)).clamp(min=1).cpu(), True, enforce_sorted=False
    )
    is_pair = not isinstance(states, Tensor)
    states = [state[:, packed.sorted_indices] for state in (states if is_pair else [states])]
    data, *last = call.function(packed.data, packed.batch_sizes, states if is_pair else states[0], *settings)
    rows = rnn.pad_packed_sequence(packed._replace(data=data), True, total_length=rows.shape[1])[0]
    # Like our own layers, a padded step repeats the last output.
    rows = rows.take_along_dim((steps.cumsum(1) - 1).clamp(min=0), 1)
    outputs = attach(rows if batch_first else rows.transpose(0, 1), real)
    return outputs, *[state[:, packed.unsorted_indices] for state in last]


def _real_steps(x: Tensor) -> Tensor | None:
    real = real_in(x)
    return real if real is None or real.shape[-1] == 1 else real.any(-1, keepdim=True)


def _dot_product_attention(call: Call) -> Tensor:
    query, key, value = (call.argument(i, name) for i, name in enumerate(("query", "key", "value")))
    keys = _real_steps(key)
    if keys is None or not call.fills:
        return attach(call.run(), _real_steps(query))
    allowed, given = keys.mT, call.argument(3, "attn_mask")
    if call.argument(5, "is_causal"):
        allowed = allowed & allowed.new_ones(query.shape[-2], key.shape[-2]).tril()
    if given is not None:
        allowed = given & allowed if given.dtype is torch.bool else filled(given, allowed, -torch.inf)
    others = {name: call.kwargs[name] for name in ("scale", "enable_gqa") if name in call.kwargs}
    result = call.function(query, key, value, allowed, call.argument(4, "dropout_p", 0.0), **others)
    return attach(result, _real_steps(query))


def _multi_head_attention(call: Call) -> Any:
    """As `nn.MultiheadAttention` calls it, on (steps, batch, features)."""
    query, key = call.args[:2]
    keys, changes = _real_steps(key), {}
    if call.fills and keys is not None and key.ndim == 3 and call.kwargs["key_padding_mask"] is None:
        is_real = keys.expand(*key.shape[:2], 1)[..., 0].T
        # A finite number, so that a query which sees nothing gives no NaN.
        changes["key_padding_mask"] = filled(key.new_zeros(()), is_real, torch.finfo(key.dtype).min)
    outputs, weights = call.run(**changes)
    return attach(outputs, _real_steps(query)), weights


RULES = {
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    **dict.fromkeys(("batch_norm", "instance_norm"), _batch_norm),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
}
ATTENTION = {
    "scaled_dot_product_attention": _dot_product_attention,
    "multi_head_attention_forward": _multi_head_attention,
}
