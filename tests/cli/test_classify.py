import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import TINY, final_state, make_data, metrics, slopecap, snapshot, spawn
from safetensors.torch import load_file

import slopecap as sc
from slopecap.config.classifier import RECIPES
from slopecap.data import SAMPLE
from slopecap.metrics.robustness import withstands


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "default"])
def test_each_recipe_learns(recipe, run):
    options = "--size", 14, "--width", 8, "--batch", 32, "--no-augment", "--steps", 100
    assert slopecap("classify", "--recipe", recipe, "--out", run, *options) == 0
    found, model = summary(run), sc.load(run)
    assert found["test_accuracy"] > 0.5 and found["test_images"] == 400
    assert 0 < found["lipschitz_lower"] <= found["lipschitz_upper"]
    curves = found["robustness"]
    assert all(map(float.__le__, curves["certified"], curves["attacked"]))
    assert all(type(m).__module__.startswith(("torch.", "slopecap.")) for m in model.modules())
    assert not sc.status(model)
    if recipe == "certified":
        assert found["lipschitz_upper"] <= 1 and found["certified_accuracy"] > 0.3


def test_the_summary_and_predictions_agree_with_the_loaded_model(tmp_path, run, capsys):
    sample, test = np.load(SAMPLE), tmp_path / "test.npz"
    np.savez(
        test, images=sample["images"][:99], labels=sample["labels"][:99], classes=sample["classes"]
    )
    options = "--recipe", "certified", "--width", 8, "--batch", 32, "--steps", 60
    assert slopecap("classify", SAMPLE, "--test", test, "--out", run, *options) == 0
    model, data = sc.load(run), sc.load_images(test)
    pixels = data.images / 255
    predicted, radii = model(pixels).argmax(1), sc.certify(model, pixels)
    right = predicted == data.labels
    assert summary(run)["test_accuracy"] == pytest.approx(right.double().mean())
    certified = (right & (radii >= 36 / 255)).double().mean()
    assert summary(run)["certified_accuracy"] == pytest.approx(certified)

    capsys.readouterr()
    assert slopecap("predict", run, test) == 0
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["class"] for row in rows] == [model.classes[i] for i in predicted]
    printed = torch.tensor([float(row["certified_radius"]) for row in rows])
    assert (printed <= radii).all() and torch.allclose(printed, radii, rtol=1e-4)
    assert "resized to 28x28" in err
    assert withstands(model, pixels, predicted, radii).all()
    assert not withstands(model, pixels, predicted, 20 * radii + 1).any()


def test_the_search_finds_a_linear_boundary():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    pixels = 0.5 + 0.02 * torch.randn(30, 3, 4, 4)
    with torch.no_grad():
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        scores, normal = model(pixels), model[1].weight.diff(dim=0)
    distances = scores.diff(dim=1)[:, 0].abs() / normal.norm()
    assert withstands(model, pixels, scores.argmax(1), 0.98 * distances).all()
    assert not withstands(model, pixels, scores.argmax(1), 1.02 * distances).any()


def test_names_stay_text(tmp_path, run, capsys):
    for name in ("<script>", "[red]", "=1+1"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (9, 9), (80 * number, len(name) * 30, 0)).save(
                tmp_path / "data" / name / f"{number}.png"
            )
    assert slopecap("classify", tmp_path / "data", "--out", run, *TINY, "--steps", 2) == 0
    assert summary(run)["test_images"] == 3
    page = (run / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    capsys.readouterr()
    assert slopecap("predict", run, tmp_path / "data") == 0
    cells = [cell for row in csv.reader(io.StringIO(capsys.readouterr().out)) for cell in row]
    assert {"'=1+1/0.png", "[red]/0.png"} <= set(cells)
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("recipe", ["certified", "spectral-penalty"])
def test_resuming_is_bit_identical(recipe, data, tmp_path):
    for name, budgets in (("whole", [7]), ("broken", [3, 7])):
        for steps in budgets:
            options = "--recipe", recipe, "--mirror", "--steps", steps, *TINY
            assert slopecap("classify", data, "--out", tmp_path / name, *options) == 0
    whole, broken = final_state(tmp_path / "whole"), final_state(tmp_path / "broken")
    assert all(whole[key].equal(broken[key]) for key in whole)
    assert summary(tmp_path / "broken")["step"] == 7


def test_two_ranks_train_as_one(data, tmp_path):
    options = data, "--recipe", "gradient-penalty", "--steps", 2, "--precision", "fp32", *TINY
    process = spawn("classify", *options, "--out", tmp_path / "two", ranks=2)
    assert slopecap("classify", *options, "--out", tmp_path / "one") == 0
    out, err = process.communicate(timeout=180)
    assert process.returncode == 0 and out.count("Test accuracy") == 1, err
    one, two = final_state(tmp_path / "one"), final_state(tmp_path / "two")
    for key in (key for key in one if key.endswith("exp_avg")):
        torch.testing.assert_close(one[key], two[key], atol=1e-5, rtol=1e-3)


def test_mistakes_are_named_and_lose_nothing(data, run, tmp_path, capsys):
    options = "--steps", 1, *TINY
    assert slopecap("classify", data, "--recipe", "certified", "--out", run, *options) == 0
    assert slopecap("train", data, "--out", tmp_path / "gan", *options) == 0
    before, other = snapshot(run), tmp_path / "other"
    single = make_data(tmp_path / "single.npz", classes=["cat"])
    foreign = make_data(tmp_path / "foreign.npz", classes=["cat", "emu"])
    for words, arguments in {
        "run of `slopecap classify`": ("train", data, "--out", run),
        "run of `slopecap train`": ("classify", data, "--out", tmp_path / "gan"),
        "other data": ("classify", data, "--test", data, "--out", run),
        "other settings": ("classify", data, "--recipe", "plain", "--out", run),
        "two classes": ("classify", single, "--out", other),
        "emu": ("classify", data, "--test", foreign, "--out", other),
        "holds a classifier": ("sample", run, "--out", tmp_path / "grid.png"),
        "holds a GAN": ("predict", tmp_path / "gan", data),
    }.items():
        assert slopecap(*arguments) == 1
        assert words in capsys.readouterr().err
    assert snapshot(run) == before and not other.exists()
    assert slopecap("measure", run, "--effort", 0, "--fail-above", 1) == 0


def test_the_released_format_opens(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    run = shutil.copytree(fixtures / "classifier-1", tmp_path / "run")
    expected = load_file(fixtures / "classifier-outputs-1.safetensors")
    torch.testing.assert_close(sc.load(run)(expected["x"]), expected["scores"], atol=1e-4, rtol=0)
    data = make_data(tmp_path / "data.npz", size=(8, 8), channels=1)
    assert slopecap("classify", data, "--out", run, "--steps", 4, "--device", "cpu") == 0
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
