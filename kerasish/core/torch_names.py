"""The closed table of torch's functions that a config may name. All of them only compute."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_NAMES = """
    abs add amax amin argmax argmin bmm cat ceil celu chunk clamp clip clone concat contiguous cos
    cosine_similarity cumsum detach div double einsum elu erf exp expand flatten flip float floor gather gelu
    glu hardsigmoid hardswish hardtanh int leaky_relu log log1p log_softmax logsigmoid logsumexp long
    masked_fill matmul max maximum mean min minimum mish movedim mul narrow neg norm normalize ones_like pad
    permute pow prod reciprocal relu relu6 repeat reshape roll round rsqrt select selu sigmoid sign silu sin
    softmax softplus softsign split sqrt square squeeze stack std sub sum tanh to transpose tril triu unbind
    unflatten unsqueeze var view where zeros_like
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss l1_loss mse_loss nll_loss
    smooth_l1_loss
"""
_HOMES = {"torch": torch, "torch.nn.functional": nn.functional, "torch.Tensor": Tensor}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, home in _HOMES.items()
    for name in _NAMES.split()
    if callable(getattr(home, name, None))
}
NAME_OF = {id(function): name for name, function in FUNCTIONS.items()}
