"""What attention remembers between the steps of decoding."""

import functools

import torch
from torch import Tensor


class KeyValueCache:
    """The keys and values that one attention layer has seen, so that it needs only the new steps.

    Pass the same one as `cache=` to each call of that layer. `length` counts the steps so far.
    """

    def __init__(self) -> None:
        self.length = 0
        self._stores: list[Tensor] = []
        self._owner: object = None
        self._has_padding = False

    def extend(
        self, owner: object, keys: Tensor, values: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Add steps (batch, heads, steps, depth), and masks (batch, 1, 1, steps). Return all so far."""
        if self._stores and owner is not self._owner:
            raise ValueError("This KeyValueCache belongs to another layer. Give each layer its own.")
        if self._stores and keys.shape[:-2] != self._stores[0].shape[:-2]:
            raise ValueError(
                f"This KeyValueCache holds a batch of {self._stores[0].shape[0]}, but got {keys.shape[0]} "
                "rows. Make a new one for each batch."
            )
        real = keys.new_ones((*keys.shape[:-3], 1, 1, keys.shape[-2]), dtype=torch.bool)
        news = keys, values, functools.reduce(torch.logical_and, masks, real).mT
        start, end = self.length, self.length + keys.shape[-2]
        if not self._stores or end > self._stores[0].shape[-2]:
            # Doubling copies each step twice on average, where concatenating would copy it at every call.
            larger = [new.new_empty((*new.shape[:-2], 2 * end, new.shape[-1])) for new in news]
            for store, old in zip(larger, self._stores, strict=False):
                store[..., :start, :] = old[..., :start, :]
            self._stores = larger
        for store, new in zip(self._stores, news, strict=True):
            store[..., start:end, :] = new
        self.length, self._owner, self._has_padding = end, owner, self._has_padding or bool(masks)
        keys, values, real = (store[..., :end, :] for store in self._stores)
        return keys, values, [real.mT] if self._has_padding else []
