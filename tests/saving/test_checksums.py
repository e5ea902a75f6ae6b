import zlib

import numpy as np
import pytest

from kerasish.saving import checksums


@pytest.mark.parametrize("size", [0, 1, 64, 65, 128, 1000])
def test_parts_combine_to_zlibs_checksum(size, monkeypatch):
    monkeypatch.setattr(checksums, "_PART_BITS", 6)
    data = np.random.default_rng(size).bytes(size)
    assert checksums.crc32(memoryview(data)) == zlib.crc32(data)
