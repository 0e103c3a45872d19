import pytest
import torch
from runs import TINY, final_state, metrics, slopecap
from torch import nn

from slopecap.training.saved import open_checkpoint


def test_evaluation_keeps_the_best_and_leaves_training_alone(data, run, tmp_path):
    features = nn.Sequential(nn.AvgPool2d(6), nn.Flatten()).eval()
    torch.export.save(
        torch.export.export(features, (torch.rand(4, 3, 12, 12),)), tmp_path / "f.pt2"
    )
    command = ("train", data, *TINY, "--out", run, "--extractor", tmp_path / "f.pt2")
    for steps in (6, 12):
        assert slopecap(*command, "--evaluate-every", 2, "--steps", steps) == 0
    scored = [line for line in metrics(run) if "frechet" in line]
    assert [line["step"] for line in scored] == [2, 4, 6, 8, 10, 12]
    best = min(scored, key=lambda line: line["frechet"])
    assert best["real_count"] == 20
    assert open_checkpoint(run / "best.safetensors", print).step == best["step"]
    slopecap("train", data, *TINY, "--out", tmp_path / "plain", "--steps", 12)
    torch.testing.assert_close(final_state(run), final_state(tmp_path / "plain"), atol=0, rtol=0)


def test_tensorboard_gets_the_metrics(data, run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in (2, 4):
        assert slopecap("train", data, *TINY, "--out", run, "--tensorboard", "--steps", steps) == 0
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("critic_loss")
    expected = [(line["step"], pytest.approx(line["critic_loss"])) for line in metrics(run)]
    assert [(event.step, event.value) for event in logged] == expected
