"""Files that released versions wrote. Never regenerate them: add a migration instead."""

import shutil
from pathlib import Path

import torch
from runs import make_data, metrics, slopecap
from safetensors.torch import load_file
from torch import nn

import slopecap as sc

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = load_file(FIXTURES / "outputs-1.safetensors")


def constrained_net():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), sc.CascadeHead(8, 2)
    return sc.constrain(nn.Sequential(*layers), cap=2.0, learn_scale=True).eval()


def test_constrained_state_dict():
    model = constrained_net()
    model.load_state_dict(load_file(FIXTURES / "state-dict-1.safetensors"))
    # A tighter proof may move the outputs by its slack.
    torch.testing.assert_close(model(EXPECTED["x"]), EXPECTED["scores"], atol=0, rtol=5e-3)


def test_run_folder_samples_and_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    images = sc.load(run)(EXPECTED["z"], torch.tensor([0, 1]))
    torch.testing.assert_close(images, EXPECTED["images"], atol=1e-4, rtol=0)
    data = make_data(tmp_path / "data.npz", size=(8, 8), channels=1)
    assert slopecap("train", data, "--out", run, "--steps", 4, "--device", "cpu") == 0
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
