"""Continuing sequences of tokens, one token at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import random
from kerasish.core import arguments
from kerasish.core.tensors import to_numpy
from kerasish.layers import KeyValueCache

# From ids (batch, steps), their mask, the first one's position and any caches, to the next token's logits.
NextLogits = Callable[[Tensor, Tensor | None, int | Tensor, Sequence[KeyValueCache] | None], Tensor]


@dataclasses.dataclass
class Sampler:
    """Draws from softmax(logits / temperature), cut to the `top_k` likeliest tokens and then to `top_p`."""

    temperature: float
    top_k: int | None
    top_p: float | None
    seed: random.Seed

    def __post_init__(self) -> None:
        self.temperature = arguments.number("temperature", self.temperature, 0)
        self.top_k = None if self.top_k is None else arguments.integer("top_k", self.top_k)
        self.top_p = None if self.top_p is None else arguments.number("top_p", self.top_p, 0, 1, "(]")
        if not isinstance(self.seed, random.SeedGenerator):
            self.seed = random.SeedGenerator(self.seed)  # A bare integer would repeat its first draw.

    def __call__(self, logits: Tensor) -> Tensor:
        """Return one token for each row of logits, as a column."""
        best, likeliest = logits.max(-1, keepdim=True)
        if not best.isfinite().all():
            raise ValueError("The model's logits are not finite, so its training has probably diverged.")
        if self.temperature == 0:
            return likeliest
        tokens = None
        if self.top_k is not None or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        logits = (logits - best).float() / max(self.temperature, torch.finfo(torch.float32).tiny)
        if self.top_p is not None and self.top_p < 1:
            chances = logits.softmax(-1)
            logits = logits.masked_fill(chances.cumsum(-1) - chances >= self.top_p, -torch.inf)
        drawn = random.categorical(logits, 1, "int64", self.seed)
        return drawn if tokens is None else tokens.gather(-1, drawn)


def read_prompts(prompt: Any) -> tuple[list[np.ndarray], bool]:
    """Return each prompt as a vector of ids, and whether there was a batch of them."""
    items = list(to_numpy(prompt) if isinstance(prompt, Tensor) else prompt) if np.iterable(prompt) else []
    is_batch = bool(items) and np.ndim(items[0]) > 0
    rows = [to_numpy(row) for row in (items if is_batch else [items])]
    if not all(row.ndim == 1 and row.size and row.dtype.kind in "iu" for row in rows):
        raise ValueError(
            f"A prompt must be a sequence of at least one integer id, or a batch of those, but got "
            f"{prompt!r:.80}. Encode text with the model's tokenizer first."
        )
    return [row.astype(np.int64) for row in rows], is_batch


def continued(
    next_logits: NextLogits,
    prompts: list[np.ndarray],
    count: int,
    sample: Sampler,
    stop_token: int | None,
    window: int,
    caches: Sequence[KeyValueCache] | None,
    device: torch.device,
) -> list[np.ndarray]:
    """Return each prompt with up to `count` more tokens, each chosen from the `window` tokens before it."""
    longest = max(map(len, prompts))
    pads = [longest - len(prompt) for prompt in prompts]
    padded = [np.pad(prompt, (pad, 0)) for prompt, pad in zip(prompts, pads, strict=True)]
    ids, firsts = torch.tensor(np.stack(padded), device=device), torch.tensor(pads, device=device)
    has_stopped = torch.zeros_like(firsts, dtype=torch.bool)
    for end in range(longest, longest + count):
        left = max(end - window, 0)
        if left:  # Every position shifts with the window, so what was cached no longer holds.
            caches = None
        begin = caches[0].length if caches else left
        if max(pads) > left:
            mask = torch.arange(begin, end, device=device) >= firsts[:, None]
            logits = next_logits(ids[:, begin:], mask, begin - firsts.clamp(min=left), caches)
        else:
            logits = next_logits(ids[:, begin:], None, begin - left, caches)
        ids = torch.cat((ids, sample(logits)), 1)
        if stop_token is not None and has_stopped.logical_or_(ids[:, -1] == stop_token).all():
            break
    results = []
    for prompt, new in zip(prompts, to_numpy(ids[:, longest:]), strict=True):
        stops = np.flatnonzero(new == stop_token)
        results.append(np.concatenate((prompt, new[: stops[0] + 1] if stops.size else new)))
    return results
