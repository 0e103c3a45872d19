import os
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from PIL import Image
from runs import TINY, checkpoints, final_state, make_data, metrics, slopecap, spawn
from torch.utils._python_dispatch import TorchDispatchMode

import slopecap as sc
from slopecap.config.gan import RECIPES
from slopecap.nn import tracker


def config(run):
    return tomllib.loads((run / "config.toml").read_text(encoding="utf-8"))


def test_help_needs_no_torch():
    script = (
        "import atexit, sys; from slopecap.cli import main;"
        "atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules)));"
        "main(['train', '--help'])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "--critic-steps" in output and output.endswith("set()\n")


def test_bare_train_and_sample_need_no_compiler(tmp_path):
    bare = {"cwd": tmp_path, "env": os.environ | {"PATH": "", "CXX": "none"}}
    output, errors = spawn("train", "--steps", 3, **bare).communicate()
    assert "Plan: recipe default on 4,000 grey images of 28x28" in errors
    assert "Finished at step 3" in output
    assert spawn("sample", "runs/demo", **bare).wait() == 0
    assert Image.open(tmp_path / "samples.png").mode == "L"


def test_run_folder(data, run):
    assert slopecap("train", data, *TINY, "--out", run, "--steps", 7, "--save-every", 2) == 0
    assert [path.stem for path in checkpoints(run)] == ["step-00000006", "step-00000007"]
    assert set(metrics(run)[-1]) == {"step", "seconds", "critic_loss", "generator_loss"}
    assert config(run)["precision"] in ("fp32", "bf16") and config(run)["size"] == "12x12"
    sources = re.findall(r'(?:src|href)="([^",]*)', (run / "report.html").read_text())
    assert sources == ["data:image/png;base64"] * 6  # the latest grid, curves, and four grids
    assert len(list((run / "samples").glob("*.png"))) == 4


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_moves_both_networks(data, run, recipe):
    command = ("train", data, *TINY, "--out", run, "--recipe", recipe, "--size", "9x14")
    assert slopecap(*command, "--conditional", "--steps", 1) == 0
    before = final_state(run)
    assert slopecap(*command, "--steps", 3) == 0
    after = final_state(run)
    weights = [k for k in before if re.match(r"(generator|critic)/.*weight$", k)]
    assert [k for k in weights if torch.equal(before[k], after[k])] == []
    assert sc.load(run)(torch.randn(2, sc.load(run).latent_size)).shape == (2, 3, 9, 14)


@pytest.mark.parametrize(("count", "batch"), [(1, 2), (3, 64), (65, 8), (5, 1)])
def test_few_images(tmp_path, run, count, batch):
    data = make_data(tmp_path / "few.npz", count, (8, 8), classes=["a"])
    assert slopecap("train", data, "--out", run, "--width", 4, "--batch", batch, "--steps", 10) == 0
    assert np.isfinite([list(line.values()) for line in metrics(run)]).all()


def test_conditional_run_learns_its_classes(tmp_path, run):
    images = np.random.default_rng(0).integers(0, 30, (64, 8, 8), dtype=np.uint8)
    images[::2, :4] += 200
    images[1::2, 4:] += 200
    np.savez(tmp_path / "d.npz", images=images, labels=np.arange(64) % 2, classes=["top", "low"])
    command = ("train", tmp_path / "d.npz", "--out", run, "--width", 8, "--batch", 16)
    assert slopecap(*command, "--conditional", "--no-augment", "--steps", 300) == 0
    for name, expected in (("top", images[::2]), ("low", images[1::2])):
        slopecap("sample", run, "--class", name, "--out", tmp_path / "s.npz")
        drawn = np.load(tmp_path / "s.npz")["images"][..., 0]
        assert np.abs(drawn.mean(0) - expected.mean(0)).mean() < 25


def test_bad_files_are_named_and_user_text_stays_text(tmp_path, capsys):
    for name in ("<script>", "[red]\x1b[2J"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (30, 20), "teal").save(tmp_path / "data" / name / "a.png")
        (tmp_path / "data" / name / "bad.png").write_text("not a picture")
    run = tmp_path / "<b>run"
    assert (
        slopecap("train", tmp_path / "data", *TINY, "--out", run, "--conditional", "--steps", 1)
        == 0
    )
    errors, page = capsys.readouterr().err, (run / "report.html").read_text()
    assert errors.index(r"[red]\x1b[2J/bad.png") < errors.index("Plan:") and "\x1b" not in errors
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_toml(data, run, tmp_path):
    text = 'recipe = "wgan-gp"\r\ncritic-steps = 2\r\nminutes = 5\r\nsize = 8\r\nbatch = 4\r\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="")
    slopecap("train", data, *TINY, "--out", run, "--config", tmp_path / "c.toml", "--steps", 2)
    expected = {"penalty": "two-sided", "critic_steps": 2, "size": "8x8", "batch": 8, "steps": 2}
    assert config(run).items() >= expected.items() and "minutes" not in config(run)
    slopecap("train", data, "--out", tmp_path / "again", "--config", run / "config.toml")
    torch.testing.assert_close(final_state(run), final_state(tmp_path / "again"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--size", 4), "from 8 to 256"),
        (("--size", "big"), "from 8 to 256"),
        (("--steps", 0), "--steps must be"),
        (("--minutes", "nan"), "--minutes must be"),
        (("--steps", 1, "--minutes", 1), "not both"),
        (("--batch", 10**9), "--batch must be"),
        (("--batch", 9, "--accumulate", 2), "multiple of 2"),
        (("--batch", 65536, "--size", 64), "at most 32,768 images"),
        (("--width", 1024, "--size", 256), "the limit is 500,000,000"),
        (("--recipe", "stylegan"), "stylegan"),
        (("--device", "cuda:99"), "no device"),
        (("--stpes", 1), "--stpes"),
        (("--recipe", "wgan-gp", "--scores", 8), "collapse"),
        (("--recipe", "wgan-gp", "--penalty", "none"), "without limit"),
        (("--recipe", "wgan-sn", "--penalty", "r1"), "couples"),
        (("--norm", "frobenius"), "spectral norm"),
        (("--start-from", "nowhere"), "does not exist"),
        ("stpes = 3", "Did you mean steps?"),
        ('steps = "3"', "--steps must be"),
        ("conditional = 1", "true or false"),
        ("steps = ", "line 1"),
    ],
)
def test_mistakes(data, run, tmp_path, capsys, options, message):
    if isinstance(options, str):
        (tmp_path / "c.toml").write_text(options + "\n")
        options = ("--config", tmp_path / "c.toml")
    assert slopecap("train", data, "--out", run, *options) != 0
    output, errors = capsys.readouterr()
    assert message in errors and len(errors.splitlines()) <= 2 and not output and not run.exists()


def test_conditional_needs_classes(tmp_path, run, capsys):
    np.save(tmp_path / "d.npy", np.zeros((4, 8, 8), np.uint8))
    assert slopecap("train", tmp_path / "d.npy", "--out", run, "--conditional") == 1
    assert "--conditional needs classes" in capsys.readouterr().err


def test_fine_tuning(data, run, tmp_path, capsys):
    slopecap(
        "train", data, *TINY, "--out", run, "--steps", 5, "--recipe", "cascade", "--conditional"
    )
    other = make_data(tmp_path / "other.npz", size=(20, 20), channels=1, classes="xyz")
    command = ("train", other, "--start-from", run, "--steps", 1)
    assert slopecap(*command, "--out", tmp_path / "tuned", "--generator-rate", 1e-9) == 0
    key, tuned = "generator/body.0.weight", tmp_path / "tuned"
    torch.testing.assert_close(final_state(tuned)[key], final_state(run)[key])
    assert sc.load(tuned).classes == ["x", "y", "z"] and config(tuned)["scores"] == 8
    assert slopecap("train", other, "--out", tuned, "--steps", 2) == 0
    assert slopecap(*command, "--out", tmp_path / "wide", "--width", 8) == 1
    assert "do not fit" in capsys.readouterr().err


def test_lazy_penalty_is_weighted_by_its_interval(data, tmp_path):
    frozen = ("--critic-rate", 1e-12, "--generator-rate", 1e-12, "--precision", "fp32")
    for every in (1, 3):
        options = ("--recipe", "r3gan", "--penalty-every", every, "--steps", 3, "--log-every", 1)
        slopecap("train", data, *TINY, *frozen, *options, "--out", tmp_path / str(every))
    each, lazy = ([line.get("gradient_penalty") for line in metrics(tmp_path / n)] for n in "13")
    assert lazy == [None, None, pytest.approx(3 * each[2], rel=1e-4)]


def test_a_step_makes_no_float64_tensor(data, run, monkeypatch):
    """Apple's MPS has none."""
    from slopecap.training.gan import GanTask

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            made.add(getattr(result, "dtype", None))
            return result

    def step(task, number, original=GanTask.step):
        with Watch():
            return original(task, number)

    made = set()
    monkeypatch.setattr(GanTask, "step", step)
    monkeypatch.setattr(tracker, "READABLE_DEVICES", ())
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    assert slopecap("train", data, *TINY, "--out", run, "--steps", 2, "--norm", "true") == 0
    assert torch.float32 in made and torch.float64 not in made
