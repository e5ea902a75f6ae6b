import pytest
import torch

from kerasish.core.rollback import Rollback


def test_tensors_come_back_in_their_own_memory_and_shape():
    same, grown = torch.zeros(2), torch.zeros(2)
    address, rollback = same.data_ptr(), Rollback()
    rollback.keep_tensors([same, grown])
    for _ in range(2):
        same += 1
        grown.data = torch.ones(3)
        rollback.keep_tensors([same])  # The earliest values win.
        rollback.restore()
        assert same.tolist() == grown.tolist() == [0, 0] and same.data_ptr() == address
        grown += 1


def test_on_error_restores_only_after_a_failure_and_skips_no_step():
    members = {1}
    with Rollback().on_error() as rollback:
        rollback.keep_contents(members)
        members.add(2)
    with pytest.raises(KeyError), Rollback().on_error() as rollback:
        rollback.keep_contents(members)
        rollback.add({}.pop, "absent")
        members ^= {1, 3}
        raise ValueError
    assert members == {1, 2}
