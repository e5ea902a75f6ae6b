"""zlib's CRC-32 on several threads: checking a large file takes longer than copying its numbers."""

import concurrent.futures
import functools
import zlib

import torch

_PART_BITS = 24
# Polynomials are held as zlib holds them: the highest bit stands for 1, and the next for x.
_MODULUS, _X = 0xEDB88320, 1 << 30


def _product(first: int, second: int) -> int:
    result = 0
    for bit in reversed(range(32)):
        result ^= second * (first >> bit & 1)
        second = second >> 1 ^ _MODULUS * (second & 1)
    return result


def crc32(data: memoryview) -> int:
    """Return `zlib.crc32(data)`, by crc(a + b) = crc(a) · x^(bits of b) + crc(b)."""
    size = 2**_PART_BITS
    if len(data) <= size:
        return zlib.crc32(data)
    shift = _X
    for _ in range(_PART_BITS + 3):
        shift = _product(shift, shift)
    # Only the first part is short, so one shift serves all.
    parts = [data[max(end - size, 0) : end] for end in reversed(range(len(data), 0, -size))]
    with concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(zlib.crc32, parts)
    return functools.reduce(lambda left, right: _product(left, shift) ^ right, sums)
