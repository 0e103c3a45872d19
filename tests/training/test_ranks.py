"""Two gloo ranks over loopback."""

import os
import signal
from pathlib import Path

import pytest
import torch
from runs import TINY, checkpoints, final_state, metrics, slopecap, spawn, wait_until


def finish(process):
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def gradients(run):
    """Without momentum, Adam's first moment is the last gradient."""
    state = final_state(run)
    return {name: value for name, value in state.items() if name.endswith("exp_avg")}


# Rates so small that the generator meets the same critic, whatever rounding does to Adam.
EXACT = (*TINY, "--precision", "fp32", "--optimiser", "adam", "--critic-rate", 1e-9, "--steps", 1)


@pytest.mark.parametrize("recipe", [("wgan-gp", "--conditional"), ("wgan-sn", "--beta1", 0)])
def test_gradients_equal_one_process(data, tmp_path, recipe):
    command = ("train", data, *EXACT, "--recipe", *recipe, "--critic-steps", 2, "--augment")
    slopecap(*command, "--out", tmp_path / "one")
    output, errors = finish(spawn(*command, "--out", tmp_path / "two", ranks=2))
    assert output.count("Finished") == errors.count("Plan:") == len(metrics(tmp_path / "two")) == 1
    expected = gradients(tmp_path / "one")
    assert sum(bool(value.any()) for value in expected.values()) > 8
    torch.testing.assert_close(gradients(tmp_path / "two"), expected, atol=2e-5, rtol=1e-3)


def test_rank_count_may_change_on_resume(data, run):
    command = ("train", data, *TINY, "--out", run, "--log-every", 1)
    slopecap(*command, "--steps", 2)
    assert "Resuming" in finish(spawn(*command, "--steps", 4, "--accumulate", 2, ranks=2))[1]
    assert slopecap(*command, "--steps", 6) == 0
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_one_rank_failing_ends_all(data, run):
    process = spawn(
        "train", data, *TINY, "--out", run, "--steps", 10**6, "--save-every", 5, ranks=2
    )
    try:
        wait_until(lambda: checkpoints(run), process)
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        workers = sorted(int(pid) for task in tasks for pid in task.read_text().split())
        os.kill(workers[-1], signal.SIGKILL)
        process.communicate(timeout=60)
    finally:
        process.terminate()
    assert len(workers) == 2 and process.returncode != 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)
