"""Two real processes on loopback, started once by torchrun. One is killed, and the restart runs every scenario."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kerasish.core import tree
from tests.training.distributed import torchrun_script as script

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="torchrun needs libuv, which torch lacks on Windows."
)


def launch(folder, **environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", script.__file__]
    loopback = socket.if_indextoname(1)
    environment |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, stderr=subprocess.PIPE) as job:
        try:
            errors = job.communicate(timeout=240)[1].decode()
        finally:
            job.terminate()  # torchrun passes this on to its workers.
    assert job.returncode == 0, errors
    return [pickle.loads((folder / f"results_{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("job"), CUDA_VISIBLE_DEVICES="")


def assert_same(actual, expected, tolerance):
    for ours, theirs in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        if isinstance(theirs, str):
            assert ours == theirs
        else:
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("name", script.SAME)
def test_two_processes_give_the_result_of_one(name, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, printed, _ = script.run(script.SAME[name])
    (first, first_printed, warned), (second, second_printed, _) = (results[name] for results in ranks)
    assert_same(first, expected, 2e-6)  # This covers the number of steps that were not replayed.
    assert_same(second, first, 0)
    assert (first_printed.count("\n"), second_printed) == (printed.count("\n"), "")
    assert len(warned) == (3 if name.endswith("cannot_be_split") else 0), warned


def test_the_step_is_still_recorded(ranks):
    for name in ("uneven_rows_down_to_one_in_generated_code", "masks_weights_penalties_and_two_outputs"):
        assert [results[name][0]["eager steps"] for results in ranks] == [0, 0]


def test_a_restart_resumes_exactly_after_a_process_is_killed(ranks):
    for results in ranks:
        had_backup, resumed, uninterrupted, left_over = results["restart"][0]
        assert had_backup and not left_over
        assert_same(resumed, uninterrupted, 0)


def test_one_process_stops_all(ranks):
    first, second = (results["one_process_stops_all"][0] for results in ranks)
    assert_same(first, second, 0)
    assert first[1] == 3


def test_all_skip_the_steps_that_overflow(ranks):
    first, second = (results["loss_scaling"][0] for results in ranks)
    assert_same(first, second, 0)
    assert 0 < first[1] < 14


def test_without_a_seed_the_first_process_decides(ranks):
    (together, alone), _, warned = ranks[0]["unseeded_weights_and_data"]
    assert_same(together, alone, 2e-6)
    assert_same(ranks[1]["unseeded_weights_and_data"][0][0], together, 0)
    assert ["set_random_seed" in message for message in warned] == [True]


def test_each_process_has_its_own_noise_and_batch_statistics(ranks):
    (first, first_masks), (second, second_masks) = (r["noise_and_local_statistics"][0] for r in ranks)
    assert_same(first, second, 0)
    assert len({mask.tobytes() for mask in first_masks + second_masks}) == 8
    halves = script.table(16)[0].reshape(2, 8, 5)
    assert_same(first["weights"][2:4], [halves.mean((0, 1)), halves.var(1).mean(0)], 1e-6)


def test_what_cannot_work_is_refused_in_every_process(ranks):
    causes = ["DistributedSampler", "size of their data", "their models", "does not exist"]
    for results in ranks:
        assert [cause in text for cause, text in zip(causes, results["refusals"][0], strict=True)] == [
            True
        ] * 4
