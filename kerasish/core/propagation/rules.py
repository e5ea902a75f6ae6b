"""What each kind of torch function does to a mask, and how it leaves padding out where it combines steps."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kerasish.core import tags, tree
from kerasish.core.propagation import masks, modules
from kerasish.core.propagation.calls import CASTS, JOINS, MOVES, RESHAPES, Call, moved, varying_rank
from kerasish.core.propagation.masks import attach, filled, real_in, remaining

# These take only sizes or types from a tensor, or write it into another one.
IGNORED = frozenset(
    """shape size dim ndim dtype device numel stride is_floating_point is_cpu is_cuda requires_grad grad _base
    zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full
    new_tensor copy_ nonzero _pack_padded_sequence""".split()
)
# What stands in for padding in a function along axes. None where nothing can.
_NEUTRAL: dict[str, float | None] = {
    **dict.fromkeys("sum nansum mean nanmean var std var_mean std_mean count_nonzero any cumsum".split(), 0),
    **dict.fromkeys("norm linalg_norm linalg_vector_norm normalize cosine_similarity".split(), 0),
    **dict.fromkeys("prod all cumprod".split(), 1),
    **dict.fromkeys("max amax argmax logsumexp softmax log_softmax".split(), -math.inf),
    **dict.fromkeys("min amin argmin softmin".split(), math.inf),
    **dict.fromkeys("sort argsort topk median quantile kthvalue mode".split(), None),
    **dict.fromkeys("cummax cummin logcumsumexp fft_fft fft_rfft".split(), None),
}
_AXIS_THIRD = (
    "norm linalg_norm linalg_vector_norm normalize cosine_similarity topk quantile kthvalue fft_fft fft_rfft"
)
_LAST_AXIS_BY_DEFAULT = "topk sort argsort kthvalue mode fft_fft fft_rfft"
_KEEPING_AXES = "normalize softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp"
_MOMENTS = frozenset("mean nanmean var std var_mean std_mean".split())
_MASKING = frozenset("mul mul_ multiply __mul__ __rmul__ __imul__ where masked_fill masked_fill_".split())
_PRODUCTS = frozenset("linear matmul mm bmm mv addmm baddbmm einsum tensordot".split())


def run(call: Call) -> Any:
    """Make a call that has a masked argument, and return its results with their masks."""
    if "input" in call.kwargs and not call.args:
        others = {key: value for key, value in call.kwargs.items() if key != "input"}
        call = call._replace(args=(call.kwargs["input"],), kwargs=others)
    return note_masking_by_hand(call, _by_rule(call))


def _by_rule(call: Call) -> Any:
    name, first = call.name, call.args[0] if call.args else None
    if name == "__setitem__":
        return _assignment(call)
    if name in _PRODUCTS:
        return _product(call)
    if name in JOINS and first is not None:
        return _join(call)
    if name in modules.ATTENTION and first is not None:
        return modules.ATTENTION[name](call)
    rule = _rule_for(call)
    if rule is None or not isinstance(first, Tensor):
        return stepwise((call.args, call.kwargs), call.run())
    real = real_in(first)
    if real is None and name == "cosine_similarity":
        return _by_rule(call._replace(args=(call.args[1], first, *call.args[2:])))
    return call.run() if real is None else rule(call, first, real)


def note_masking_by_hand(call: Call, result: Any) -> Any:
    """Return a call's result, marked if the program has dealt with the padding itself."""
    for out in filter(tags.is_padded, tree.flatten(result)) if _masks_by_hand(call, result) else ():
        if not masks.is_masked_by_hand(out):
            masks.note_masked_by_hand(out)
    return result


def _masks_by_hand(call: Call, result: Any) -> bool:
    """Whether a call applies a tensor with one plain value for each step, or goes on from the result of that."""
    tensors = [leaf for leaf in tree.flatten((call.args, call.kwargs)) if isinstance(leaf, Tensor)]
    if any(map(masks.is_masked_by_hand, tensors)):
        return True
    if call.name not in _MASKING or (real := real_in(result)) is None:
        return False
    plain = (x for x in tensors if not (tags.is_padded(x) or x.requires_grad))
    return any(x.shape == real.shape or (x.dtype is torch.bool and x.shape == result.shape) for x in plain)


def _assignment(call: Call) -> None:
    """A buffer that is given some features of all steps gets their mask."""
    call.run()
    target, keys, value = call.args
    mask, keys = tags.get_mask(value), keys if isinstance(keys, tuple) else (keys,)
    if mask is not None and not tags.is_padded(target) and target.shape[: mask.ndim] == mask.shape:
        is_whole = all(
            key is Ellipsis or (isinstance(key, slice) and key == slice(None)) for key in keys[:-1]
        )
        if is_whole and mask.ndim < target.ndim and not isinstance(target, torch.nn.Parameter):
            tags.set_masks(target, mask)


def _rule_for(call: Call) -> Callable[[Call, Tensor, Tensor], Any] | None:
    """The rule of a function whose first argument alone decides its mask."""
    name = call.name
    if name in _NEUTRAL:
        is_pairwise = name in ("max", "min") and isinstance(call.argument(1, "other"), Tensor)
        return None if is_pairwise else _along_axes
    if name in MOVES or name in CASTS:
        return _move if call.is_move() else _cast if name in CASTS else None
    if name[-2:] in ("1d", "2d", "3d"):
        name = name[:-2]
    return _RULES.get(name)


def stepwise(arguments: Any, result: Any) -> Any:
    """Mask the result of a function that treats each step by itself, as any is taken to that has no rule."""
    tensors = [leaf for leaf in tree.flatten(arguments) if isinstance(leaf, Tensor)]
    for out in tree.flatten(result):
        if isinstance(out, Tensor):
            broadcasts = any(x.ndim == out.ndim for x in tensors)
            reals = [_lined_up(x, out, broadcasts) for x in tensors]
            attach(out, masks.combined([real for real in reals if real is not None]))
    return result


def _lined_up(x: Tensor, out: Tensor, broadcasts: bool) -> Tensor | None:
    real = real_in(x)
    if real is None or varying_rank(real) > out.ndim:
        return None
    ones = (1,) * (out.ndim - x.ndim)
    shape = (*ones, *real.shape) if broadcasts and ones else (*real.shape, *ones)[: out.ndim]
    is_stretched = out.ndim > 2 and out.shape[1] != 1 and not masks.has_steps(real) and x.shape != out.shape
    if is_stretched or any(size != 1 and size != full for size, full in zip(shape, out.shape, strict=True)):
        return None
    return remaining(x, real, real.reshape(shape), out)


def _cast(call: Call, x: Tensor, real: Tensor) -> Any:
    result = call.run()
    if isinstance(result, Tensor) and result is not x:
        both = tags.get_mask(x), tags.get_fine_mask(x)
        tags.set_masks(result, *[None if mask is None else mask.to(result.device) for mask in both])
    return result


def _move(call: Call, x: Tensor, real: Tensor) -> Any:
    result = call.run()
    if result is x or (call.name == "view" and result.numel() != x.numel()):
        return result
    for out, after in zip(tree.flatten(result), moved(call, real, result), strict=True):
        # A row of all steps' features has a fixed length, and one picked by indices has no steps.
        is_flattened = call.name in RESHAPES and after.numel() > real.numel()
        if not (out.ndim == 2 and (is_flattened or (x.ndim > 2 and call.picks_by_indices()))):
            kept = after if _runs_to_end(call) else remaining(x, real, after, out)
            if kept is not None:
                is_rolled = call.name == "roll" and _rolls_steps(call, real)
                attach(out, masks.derived(kept, real, "shifted") if is_rolled else masks.derived(kept, real))
    return result


def _rolls_steps(call: Call, real: Tensor) -> bool:
    return any(axis is None or real.shape[axis] != 1 for axis in tree.flatten(call.argument(2, "dims")))


def _runs_to_end(call: Call) -> bool:
    """Whether this is a slice like `x[:, 1:]`, which has steps even if only one is left."""
    return call.name == "__getitem__" and all(
        key is Ellipsis or (isinstance(key, slice) and key.stop is None and (key.start or 0) >= 0)
        for key in tree.flatten(call.args[1])
    )


def _join(call: Call) -> Tensor:
    result, parts = call.run(), call.args[0]
    axis, reals = call.join_axis(result.ndim), list(map(real_in, parts))
    ranks = [mask.ndim for mask in map(tags.get_mask, parts) if mask is not None]
    is_whole = all(real is not None for real in reals)
    if call.name == "stack":
        parts = [part.unsqueeze(axis) for part in parts]
        reals = [None if real is None else masks.derived(real.unsqueeze(axis), real) for real in reals]
    present = [real for real in reals if real is not None and real.ndim == result.ndim]
    is_along_steps = axis < max(ranks, default=0) or any(real.shape[axis] != 1 for real in present)
    if present and is_along_steps and (is_whole or call.name != "stack"):
        sizes = [full if any(r.shape[i] != 1 for r in present) else 1 for i, full in enumerate(result.shape)]
        pieces = [
            (present[0].new_ones(()) if real is None else real).expand(
                *sizes[:axis], part.shape[axis], *sizes[axis + 1 :]
            )
            for part, real in zip(parts, reals, strict=True)
        ]
        joined = masks.derived(torch.cat(pieces, axis), present[0])
        return attach(result, joined if is_whole else masks.derived(joined, joined, "shifted"))
    # A row that lacks some of its features is not padding.
    has_steps = max(ranks, default=2) > 1
    return attach(result, masks.combined(present) if is_whole or has_steps else None)


def _axes(call: Call, rank: int) -> list[int]:
    default = -1 if call.name in _LAST_AXIS_BY_DEFAULT.split() else None
    default = 1 if call.name in ("normalize", "cosine_similarity") else default
    axes = call.argument(2 if call.name in _AXIS_THIRD.split() else 1, "dim axis", default)
    if axes is None or isinstance(axes, bool):
        return list(range(rank))
    return [axis % rank for axis in tree.flatten(axes)] or list(range(rank))


def _along_axes(call: Call, x: Tensor, real: Tensor) -> Any:
    """Reductions, softmaxes and running totals."""
    name, axes, neutral = call.name, tuple(_axes(call, x.ndim)), _NEUTRAL[call.name]
    over_steps = any(real.shape[axis] != 1 for axis in axes)
    is_settled = (name in _MOMENTS or neutral is None) and masks.is_masked_by_hand(x)
    counts = neutral == 0 and name not in _MOMENTS
    fills = over_steps and call.fills and (x.is_floating_point() or counts) and not is_settled
    if fills and name == "topk":
        return _top_steps(call, x, real)
    if fills and neutral is None:
        warn_of_mixing(name)
    if not fills or neutral is None:
        result = call.run()
    elif name == "nanmean":
        result = call.run(filled(x, real, math.nan))
    elif name in _MOMENTS:
        result = _moment(call, x, real, axes)
    elif not x.is_floating_point():
        result = call.run(x.masked_fill(~real, 0))
    else:
        limits = torch.finfo(x.dtype)  # Infinities would make NaN of a row that is all padding.
        x = filled(x, real, min(max(neutral, limits.min), limits.max))
        result = call.run(x)
    if name in _KEEPING_AXES.split():
        if name == "softmax" and fills:
            tags.with_logits(result, tags.Logits(x, "softmax"), axes[0])
        # A softmax over a row's steps is one distribution, which a loss must not mask in parts.
        is_distribution = over_steps and "softm" in name and x.ndim == 2
        return tree.map_structure(lambda out: attach(out, real, is_distribution), result)
    outs, any_real = tree.flatten(result), real.any(axes, keepdim=True)
    if outs[0].ndim < x.ndim:
        any_real = any_real.squeeze(axes)
    if fills and neutral is not None and math.isinf(neutral):
        outs = [filled(out, any_real) for out in outs]
        result = outs[0] if isinstance(result, Tensor) else type(result)(outs)
    for out in outs:
        attach(out, remaining(x, real, any_real, out))
    return result


def _top_steps(call: Call, x: Tensor, real: Tensor) -> Any:
    """Padding comes last, and gives 0 in a row with fewer than k steps."""
    limits = torch.finfo(x.dtype)
    last = limits.min if call.argument(3, "largest", True) else limits.max
    values, indices = result = call.run(filled(x, real, last))
    return type(result)((values.masked_fill(values == last, 0), indices))


def _moment(call: Call, x: Tensor, real: Tensor, axes: tuple[int, ...]) -> Any:
    cells = math.prod([x.shape[axis] for axis in axes])
    spread = [full if axis in axes else real.shape[axis] for axis, full in enumerate(x.shape)]
    count = real.expand(spread).sum(axes, True)
    if call.name == "mean":
        result, share = call.run(filled(x, real)), cells / count.clamp(min=1)
    else:
        result = call.run(filled(x, real, (filled(x, real).sum(axes, True) / count.clamp(min=1)).to(x.dtype)))
        correction = int(call.argument(2, "unbiased correction", True))
        power = 0.5 if "std" in call.name else 1
        share = ((cells - correction) / (count - correction).clamp(min=1)) ** power
    first, *mean = tree.flatten(result)
    first = (first * (share if first.ndim == x.ndim else share.squeeze(axes))).to(first.dtype)
    return (first, *mean) if mean else first


def warn_of_mixing(name: str) -> None:
    """Say that a function has no way to leave padding out."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"`{name}` runs along the steps of a masked tensor, and counts their padding as data. To handle "
            "padding yourself, call it in a layer whose `call` takes `mask`.",
            stacklevel=1,
        )


def _product(call: Call) -> Tensor:
    """Padding adds nothing to a sum of products. The same product of the masks is the result's."""
    start = int(call.name in ("addmm", "baddbmm", "einsum"))
    given = call.args[start : None if call.name == "einsum" else start + 2]
    operands = tree.flatten(given)
    reals = list(map(real_in, operands))
    found = [(x, real) for x, real in zip(operands, reals, strict=True) if real is not None]
    if not found or (len(operands) < 2 and call.name != "einsum"):
        return stepwise((call.args, call.kwargs), call.run())
    values, marks = [], []
    for x, real, axes in zip(operands, reals, _summed_axes(call, operands), strict=True):
        over_steps = real is not None and any(real.shape[axis] != 1 for axis in axes)
        values.append(filled(x, real) if over_steps and call.fills else x)
        mark = x.new_ones((1,) * x.ndim) if real is None else real.any(axes, keepdim=True) if axes else real
        marks.append(mark.float())
    result = call.run(*call.args[:start], *tree.pack_as(given, values))
    if call.name in ("einsum", "tensordot"):
        after = call.run(*call.args[:start], *tree.pack_as(given, marks))
    else:
        after = functional.linear(*marks) if call.name == "linear" else marks[0] @ marks[1]
    return attach(result, remaining(*found[0], after > 0, result))


def _summed_axes(call: Call, operands: Sequence[Tensor]) -> list[tuple[int, ...]]:
    if call.name == "einsum":
        left, arrow, right = call.args[0].replace(" ", "").partition("->")
        kept = right if arrow else [letter for letter in left if left.count(letter) == 1]
        terms = [
            term.replace("...", "." * (x.ndim + 3 - len(term)))
            for term, x in zip(left.split(","), operands, strict=True)
        ]
        return [tuple(i for i, letter in enumerate(term) if letter not in (*kept, ".")) for term in terms]
    if call.name == "tensordot":
        axes = call.argument(2, "dims", 2)
        return list(map(tuple, (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes))
    return [(-1,), (-1 if call.name == "linear" or operands[1].ndim == 1 else -2,)]


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = tree.flatten(value)
    return values * rank if len(values) == 1 else values


def _windows(call: Call, x: Tensor, real: Tensor) -> Any:
    """Convolutions and poolings see padding as they see what lies beyond the ends."""
    rank, is_convolution, is_maximum = int(call.name[-2]), "conv" in call.name, "max" in call.name
    before = real
    if "avg" in call.name and _spans_all_steps(call, x, real, rank):
        return _adaptive_pool(call, x, real)
    fills = call.fills and any(size != 1 for size in real.shape[-rank - is_convolution :])
    result = call.run(filled(x, real, torch.finfo(x.dtype).min if is_maximum else 0)) if fills else call.run()
    if is_convolution:
        sizes, real = call.argument(1, "weight").shape[2:], real.any(-rank - 1, keepdim=True)
    else:
        sizes = call.argument(1, "kernel_size")
    first = 3 if is_convolution else 2
    strides = call.argument(first, "stride") or (1 if is_convolution else sizes)
    margins = call.argument(first + 1, "padding", 0)
    dilations = 1 if "avg" in call.name else call.argument(first + 2, "dilation", 1)
    settings = [_per_axis(value, rank) for value in (sizes, strides, margins, dilations)]
    for axis, size, stride, margin, dilation in zip(range(-rank, 0), *settings, strict=True):
        if real.shape[axis] == 1:
            continue
        span = (size - 1) * dilation + 1
        width = {"same": 1, "valid": span}[margin] if isinstance(margin, str) else span - 2 * margin
        if "transpose" in call.name:
            real = real.repeat_interleave(stride, axis)
            real = _resized(real, axis, result.shape[axis] - real.shape[axis])
        else:
            if call.kwargs.get("ceil_mode"):  # The last window may hang over the end.
                real = _resized(real, axis, stride - 1)
            real = masks.of_windows(real, axis, width, stride).narrow(axis, 0, result.shape[axis])
    result = filled(result, real) if fills and is_maximum else result
    return attach(result, remaining(x, before, real, result))


def _spans_all_steps(call: Call, x: Tensor, real: Tensor, rank: int) -> bool:
    sizes = zip(range(-rank, 0), _per_axis(call.argument(1, "kernel_size"), rank), strict=True)
    spans = [size == x.shape[axis] for axis, size in sizes if real.shape[axis] != 1]
    return bool(spans) and all(spans) and not any(tree.flatten(call.argument(3, "padding", 0)))


def _resized(real: Tensor, axis: int, growth: int) -> Tensor:
    """Add steps after each run of real ones, or take some from its end."""
    return masks.of_windows(real, axis, 1 - growth)


def _adaptive_pool(call: Call, x: Tensor, real: Tensor) -> Tensor:
    rank = int(call.name[-2])
    share = call.run(real.expand(*real.shape[:-rank], *x.shape[-rank:]).to(x.dtype))
    if not call.fills or ("max" not in call.name and masks.is_masked_by_hand(x)):
        return call.run()
    if "max" in call.name:
        return filled(call.run(filled(x, real, torch.finfo(x.dtype).min)), share > 0)
    return call.run(filled(x, real)) / share.clamp(min=torch.finfo(x.dtype).tiny)


def _pad(call: Call, x: Tensor, real: Tensor) -> Tensor:
    """The new steps adjoin the real ones, as they would without padding."""
    widths, before = call.argument(1, "pad"), real
    pairs = [(-1 - i, *widths[2 * i : 2 * i + 2]) for i in range(len(widths) // 2)]
    pairs = [(axis, front, back) for axis, front, back in pairs if real.shape[axis] != 1]
    is_constant = call.argument(2, "mode", "constant") == "constant"
    fills = call.fills and is_constant and any(max(front, back) > 0 for _, front, back in pairs)
    result = call.run(filled(x, real, call.argument(3, "value") or 0)) if fills else call.run()
    for axis, front, back in pairs:
        cut = max(-front, 0)
        real = _resized(real.narrow(axis, cut, real.shape[axis] - cut), axis, max(front, 0) + back)
    return attach(result, remaining(x, before, real, result))


def _difference(call: Call, x: Tensor, real: Tensor) -> Tensor:
    result, axis = call.run(), call.argument(2, "dim", -1)
    if real.shape[axis] == 1:
        return attach(result, real)
    after = real
    for _ in range(x.shape[axis] - result.shape[axis]):
        count = after.shape[axis] - 1
        after = after.narrow(axis, 0, count) & after.narrow(axis, 1, count)
    return attach(result, masks.derived(after, real) if after.shape[axis] == result.shape[axis] else None)


_RULES = {
    **dict.fromkeys(("conv", "conv_transpose", "max_pool", "avg_pool"), _windows),
    **dict.fromkeys(("adaptive_max_pool", "adaptive_avg_pool"), _adaptive_pool),
    "pad": _pad,
    "diff": _difference,
    **modules.RULES,
}
