import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from slopecap.cli import main

FACTORY = """
import torch

def doubling():
    print("building")
    model = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.ReLU())
    model[0].weight.data = 2 * torch.eye(3)
    return model

def gated():
    return torch.nn.GLU()

def number():
    return 3
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "factories.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            main(line.split() + ["--effort", "0"] * line.startswith("measure"))
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("factories", None)


@pytest.mark.parametrize("model", ["factories:doubling", "factories.py:doubling"])
def test_a_factory_as_json(run, model):
    status, out, err = run(f"measure {model} --input 2x3 --json")
    whole = json.loads(out)
    assert status == 0 and "building" in err
    assert [whole["lower"], whole["upper"], whole["layers"]["0"]["upper"]] == pytest.approx([2] * 3)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_weights_and_plot(run, name):
    save = torch.save if name.endswith(".pt") else save_file
    save({"0.weight": 5 * torch.eye(3)}, name)
    status, out, _ = run(f"measure factories:doubling --input 1x3 --weights {name} --plot p.png")
    assert status == 0 and "at most 5" in out and "Frobenius" in out
    assert Image.open("p.png").format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ("doubling --input 1x3 --fail-above 2.01", None),
        ("doubling --input 1x3 --fail-above 1.99", "is above"),
        ("gated --input 1x4 --fail-above 1e9", "is not proven"),
    ],
)
def test_the_gate(run, arguments, verdict):
    status, out, err = run(f"measure factories:{arguments}")
    assert "Lipschitz constant" in out
    assert status == 0 if verdict is None else (status == 1 and verdict in err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("factories:doubling", "--input"),
        ("factories:doubling --input 1xx3", "such as"),
        ("factories:doubling --input 1x4", "shape (1, 4)"),
        ("factories:doubling --input 99999x99999", "too large"),
        ("factories:absent --input 1x3", "absent"),
        ("absent:model --input 1x3", "No module named"),
        ("factories:number --input 1x3", "not an nn.Module"),
        ("factories:doubling --input 1x3 --plot absent/p.png", "existing folder"),
        ("factories:doubling --input 1x3 --fail-above nan", "finite"),
        ("factories:doubling --input 1x3 --weights absent.pt", "not a file"),
        ("factories:doubling --input 1x3 --weights object.pt", "plain tensors"),
        ("factories:doubling --input 1x3 --weights other.pt", "Missing: 0.weight"),
        ("factories:doubling --input 1x3 --weights wide.pt", "size mismatch"),
        (". --weights other.pt", "goes with"),
        (".", "no config.toml"),
        ("./absent/run", "does not exist"),
    ],
)
def test_mistakes_get_a_line_or_two(run, arguments, message):
    torch.save({"0.weight": range(3)}, "object.pt")
    torch.save({"other": torch.eye(3)}, "other.pt")
    torch.save({"0.weight": torch.eye(4)}, "wide.pt")
    status, out, err = run(f"measure {arguments}")
    complaint = err.removeprefix("building\n")
    assert (status, out) == (1, "")
    assert message in complaint and complaint.count("\n") <= 2


def test_a_run_folder(run):
    images = torch.randint(256, (8, 8, 8, 1), dtype=torch.uint8)
    np.savez("data.npz", images=images.numpy(), labels=np.arange(8) % 2)
    assert run("train data.npz --out run --steps 1 --batch 4 --conditional")[0] == 0
    status, out, _ = run("measure run --json")
    whole = json.loads(out)
    assert status == 0 and 0 < whole["lower"] <= whole["upper"] and "labels" in whole["notes"][0]


def test_a_hugging_face_folder(run):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=4, n_layers=1, n_heads=1, hidden_dim=4)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("saved")
    status, out, _ = run("measure saved --json")
    whole = json.loads(out)
    assert status == 0 and whole["upper"] is None and whole["lower"] > 0
    assert "classifier" in whole["layers"] and "attention" in whole["blockers"][0]["operator"]
