"""Stopping, failing and resuming."""

import errno
import math
import signal
from pathlib import Path

import pytest
import torch
from runs import (
    TINY,
    checkpoints,
    final_state,
    make_data,
    metrics,
    slopecap,
    snapshot,
    spawn,
    wait_until,
)

import slopecap as sc
from slopecap.training import checkpoints as checkpoint_files
from slopecap.training.folder import RunFolder
from slopecap.training.gan import GanTask


def assert_identical(first, second):
    torch.testing.assert_close(final_state(first), final_state(second), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        ("--precision", "fp32"),
        ("--precision", "bf16", "--conditional", "--recipe", "cascade", "--mirror"),
        ("--norm", "true"),
        ("--recipe", "sngan", "--critic-steps", 2),
        ("--recipe", "wgan-sn-projected", "--critic-steps", 1),
        ("--recipe", "wgan-gp", "--critic-steps", 2, "--penalty-every", 2),
        ("--constraint", "penalise", "--cap", 0.5),
    ],
    ids=lambda options: " ".join(map(str, options)),
)
def test_resuming_is_bit_identical(data, tmp_path, options):
    def train(out, steps, *more):
        assert slopecap("train", data, "--out", tmp_path / out, "--steps", steps, *more) == 0

    train("whole", 23, *TINY, *options)
    train("parts", 7, *TINY, *options, "--save-every", 3)
    train("parts", 23, "--device", "cpu", "--save-every", 100)
    assert_identical(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals(data, run, tmp_path, stop):
    command = ("train", data, *TINY, "--log-every", 1, "--save-every", 15)
    process = spawn(*command, "--out", run, "--steps", 100_000)
    try:
        wait_until(lambda: checkpoints(run) and len(metrics_text(run)) > 18, process)
        process.send_signal(stop)
        output, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    saved = int(checkpoints(run)[-1].stem[5:])
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop and "Traceback" not in errors
        assert f"saved at step {saved}" in output and saved == metrics(run)[-1]["step"]
    for out in (run, tmp_path / "whole"):
        assert slopecap(*command, "--out", out, "--steps", saved + 4) == 0
    assert_identical(run, tmp_path / "whole")
    assert [line["step"] for line in metrics(run)] == list(range(1, saved + 5))
    seconds = [line["seconds"] for line in metrics(run)]
    assert seconds == sorted(seconds)


def metrics_text(run):
    return (run / "metrics.jsonl").read_text().splitlines()


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-4] + b"abcd"]
)
def test_damaged_checkpoint(data, run, tmp_path, capsys, damage):
    command = ("train", data, *TINY, "--save-every", 2, "--log-every", 1)
    slopecap(*command, "--out", run, "--steps", 6)
    older, newest = checkpoints(run)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        sc.load(run)
    for out in (run, tmp_path / "whole"):
        assert slopecap(*command, "--out", out, "--steps", 7) == 0
    errors = capsys.readouterr().err
    assert f"{newest.name} is damaged" in errors and "checkpoint at step 4" in errors
    assert_identical(run, tmp_path / "whole")
    assert [line["step"] for line in metrics(run)] == list(range(1, 8)) and not older.exists()


def test_no_whole_checkpoint_is_not_overwritten(data, run, capsys):
    slopecap("train", data, *TINY, "--out", run, "--steps", 1)
    checkpoints(run)[0].write_bytes(b"x")
    before = snapshot(run)
    assert slopecap("train", data, "--out", run, "--steps", 2) == 1
    assert "No checkpoint" in capsys.readouterr().err and snapshot(run) == before


def test_full_disk(data, run, monkeypatch, capsys):
    command = ("train", data, *TINY, "--out", run, "--save-every", 2)
    slopecap(*command, "--steps", 2)
    write = Path.write_bytes

    def write_half(path, content):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        assert slopecap(*command, "--steps", 6) == 1
    assert "No space left on device.\nThe checkpoint at step 2 is kept" in capsys.readouterr().err
    assert len(list((run / "checkpoints").iterdir())) == 1
    assert slopecap(*command, "--steps", 6) == 0


@pytest.mark.parametrize(("when", "message"), [("before", "critic_loss"), ("after", "generator/")])
def test_non_finite(data, run, monkeypatch, capsys, when, message):
    original = GanTask.step

    def step(task, number):
        weight = next(task.generator.parameters()).data
        if number == 4 and when == "before":
            weight.fill_(math.nan)
        terms = original(task, number)
        if number == 4:
            weight.fill_(math.nan)
        return terms

    monkeypatch.setattr(GanTask, "step", step)
    assert slopecap("train", data, *TINY, "--out", run, "--steps", 9, "--save-every", 2) == 1
    assert f"step 4: {message}" in capsys.readouterr().err
    assert [path.stem for path in checkpoints(run)] == ["step-00000002"]
    assert all(tensor.isfinite().all() for tensor in final_state(run).values())


def test_other_settings_or_data_are_refused(data, run, tmp_path, capsys):
    slopecap("train", data, *TINY, "--out", run, "--steps", 2)
    before = snapshot(run)
    for arguments, message in [
        ((data, "--batch", 4), "--batch is 8 there, not 4"),
        ((data, "--recipe", "cascade"), "--recipe is default there, not cascade"),
        ((data, "--size", 16), "--size is 12x12 there, not 16x16"),
        ((make_data(tmp_path / "more.npz", 21),), "it had 20 images, not 21"),
        ((make_data(tmp_path / "other.npz", seed=1),), "other data: the pixels"),
    ]:
        assert slopecap("train", *arguments, "--out", run, "--steps", 4) == 1
        assert message in capsys.readouterr().err
    assert snapshot(run) == before
    assert slopecap("train", data.rename(tmp_path / "moved.npz"), "--out", run, "--steps", 4) == 0


def test_other_files_are_not_overwritten(data, run, capsys):
    run.mkdir()
    (run / "config.toml").write_text("steps = 3\n")
    assert slopecap("train", data, "--out", run) == slopecap("train", data, "--out", data) == 1
    assert "Nothing was overwritten" in capsys.readouterr().err
    assert snapshot(run) == {run / "config.toml": b"steps = 3\n"}


def test_two_runs_in_one_folder(data, run, capsys):
    with RunFolder(run).locked():
        assert slopecap("train", data, *TINY, "--out", run, "--steps", 1) == 1
    assert "Another process is training" in capsys.readouterr().err and not snapshot(run)


def test_budgets_are_cumulative(data, run):
    command = ("train", data, *TINY, "--out", run)
    slopecap(*command, "--steps", 3)
    before = final_state(run)
    assert slopecap(*command, "--steps", 2) == slopecap(*command, "--minutes", 1e-6) == 0
    torch.testing.assert_close(final_state(run), before, atol=0, rtol=0)
    budget = metrics(run)[-1]["seconds"] + 0.2
    slopecap(*command, "--minutes", budget / 60, "--log-every", 1)
    assert metrics(run)[-2]["seconds"] - 1e-3 <= budget <= metrics(run)[-1]["seconds"] + 1e-3


def test_newer_format_is_refused(data, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_files, "FORMAT_VERSION", 99)
        slopecap("train", data, *TINY, "--out", run, "--steps", 1)
    with pytest.raises(sc.SlopecapError, match="Upgrade slopecap"):
        sc.load(run)


def test_running_out_of_memory_keeps_the_checkpoint(data, run, monkeypatch, capsys):
    assert slopecap("train", data, "--out", run, "--steps", 2, *TINY) == 0
    before = checkpoints(run)
    monkeypatch.setattr("slopecap.training.gan.GanTask.step", lambda *_: torch.empty(2**50))
    assert slopecap("train", data, "--out", run, "--steps", 4, *TINY) == 1
    assert "--accumulate" in capsys.readouterr().err and checkpoints(run) == before
