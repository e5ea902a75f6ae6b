"""What is known of a tensor before there is data."""

import numpy as np
import torch

from kerasish.core import tags
from kerasish.core.tensors import Shape, torch_dtype


class Spec:
    """A shape with None for unknown sizes, a type name ("string" for text), and the rank of its mask."""

    def __init__(self, shape: Shape, dtype: str, mask_rank: int | None = None) -> None:
        self._shape, self._dtype, self.mask_rank = tuple(shape), dtype, mask_rank

    def sized(self, *sizes: int) -> tuple[int, ...]:
        """Return the shape with these numbers for unknown sizes, by axis. The last serves all later axes."""
        return tuple(
            sizes[min(axis, len(sizes) - 1)] if size is None else size
            for axis, size in enumerate(self._shape)
        )

    def zeros(
        self, sizes: tuple[int, ...], device: torch.device, placeholder: bool = False
    ) -> torch.Tensor | np.ndarray:
        """Return a real tensor of this kind. A placeholder takes no memory, and cannot be written to."""
        shape = self.sized(*sizes)
        if self._dtype == "string":
            return np.full(shape, "", object)
        tensor = torch.zeros((), dtype=torch_dtype(self._dtype), device=device).expand(shape)
        tensor = tensor if placeholder else tensor.contiguous()
        if self.mask_rank is None:
            return tensor
        return tags.with_mask(tensor, torch.ones(shape[: self.mask_rank], dtype=torch.bool, device=device))
