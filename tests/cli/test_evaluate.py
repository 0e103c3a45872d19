import json

import pytest
from metrics.extractor_files import noise, saved, scripted
from PIL import Image

from slopecap.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds real.npz and net.pt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slopecap.training.hardware.tune_process", lambda: None)
    saved("real.npz", noise(24, side=16))
    scripted("net.pt")

    def command(text):
        try:
            main(text.split(" "))
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return command


def test_a_set_against_itself(run, tmp_path):
    status, out, _ = run("evaluate real.npz real.npz --extractor net.pt --json --count 20")
    record = json.loads(out)
    assert status == 0 and record["frechet"] < 1e-9
    assert [record[key] for key in ("precision", "recall", "copied")] == [1, 1, 1]
    assert (record["sample_count"], record["real_count"], record["searched_count"]) == (20, 20, 24)
    assert not list(tmp_path.glob("*.png"))


def test_the_table_names_the_extractor_as_text_and_does_not_say_fid(run):
    scripted("[red]\x1b.pt")
    _, out, err = run("evaluate real.npz real.npz --extractor [red]\x1b.pt --neighbours n.png")
    assert "Frechet distance" in out and "FID" not in out
    assert r"[red]\x1b.pt" in out and "\x1b" not in out + err
    assert "24 samples with 24 real images, at 16x16" in out
    with Image.open("n.png") as picture:
        assert picture.size == (16 * 18 - 2, 6 * 18 - 2)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [("grey.npz real.npz", [3, 8, 8]), ("real.npz grey.npz --size 12x20", [3, 12, 20])],
)
def test_sets_are_brought_to_one_size_and_colour(run, arguments, shape):
    saved("grey.npz", noise(5, 1))
    _, out, _ = run(f"evaluate {arguments} --extractor net.pt --json")
    assert json.loads(out)["image_shape"] == shape


def test_a_run_scores_as_its_saved_samples_do(run, tmp_path):
    assert run("train real.npz --out run --steps 1 --batch 4")[0] == 0
    assert run("sample run --count 24 --seed 3 --out samples.npz")[0] == 0
    direct = run("evaluate run real.npz --extractor net.pt --json --seed 3")[1]
    assert direct == run("evaluate samples.npz real.npz --extractor net.pt --json")[1]
    assert json.loads(direct)["frechet"] > 0 and (tmp_path / "run" / "neighbours.png").is_file()
    assert "own size" in run("evaluate run real.npz --extractor net.pt --size 8")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent real.npz --extractor net.pt", "absent does not exist"),
        ("real.npz one.npz --extractor net.pt", "at least 2 real images"),
        ("real.npz real.npz --extractor absent.pt", "absent.pt does not exist"),
        ("real.npz real.npz --extractor real.npz", "cannot be an extractor"),
        ("real.npz real.npz --extractor net.pt --count 1", "--count"),
    ],
)
def test_mistakes_get_a_message_and_no_result(run, arguments, message):
    saved("one.npz", noise(1))
    status, out, err = run(f"evaluate {arguments}")
    assert status and not out and message in err
