"""The CPU that code is generated for."""

from typing import NamedTuple

# The float32 lanes and the number of vector registers, by the feature that brings them, widest first.
_VECTOR_UNITS = {"+avx512f": (16, 32), "+avx": (8, 16)}
_NEON, _SSE = (4, 32), (4, 16)


class Target(NamedTuple):
    """LLVM's names for a system, a CPU and its features, and the sizes that tiles have to fit."""

    triple: str
    name: str
    features: str
    lanes: int
    registers: int
    # The bytes of the second-level cache.
    cache: int

    @classmethod
    def of(cls, triple: str, name: str, features: str, cache: int) -> "Target":
        """Describe a CPU. Every 64-bit ARM has NEON and every x86-64 has SSE, whether listed or not."""
        baseline = _NEON if triple.startswith(("aarch64", "arm64")) else _SSE
        units = (unit for feature, unit in _VECTOR_UNITS.items() if feature in features.split(","))
        return cls(triple, name, features, *next(units, baseline), cache)
