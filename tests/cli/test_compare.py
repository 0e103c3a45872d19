import json
import signal
import statistics

from runs import TINY, checkpoints, make_data, metrics, slopecap, spawn, wait_until

from slopecap.training import comparison


def test_classifiers_are_tabulated_with_their_spread(tmp_path, capsys):
    data, out = make_data(tmp_path / "data.npz", count=60), tmp_path / "out"
    options = "--recipes", "plain", "cascade:scores=2", "--seeds", 2, "--out", out, *TINY
    assert slopecap("compare", "classifier", data, *options, "--steps", 3) == 0
    row = capsys.readouterr().out.splitlines()[2]
    results = json.loads((out / "results.json").read_text())["cascade:scores=2"]
    slopes = [summary["lipschitz_lower"] for summary in results]
    assert row.startswith("cascade:scores=2  2 of 2") and slopes[0] != slopes[1]
    assert f"{statistics.mean(slopes):.4f}"[:4] in row
    assert "scores = 2" in (out / "cascade_scores=2" / "seed-1" / "config.toml").read_text()
    assert "<table>" in (out / "report.html").read_text()

    assert slopecap("compare", "classifier", data, *options, "--steps", 2) == 1
    assert "past this budget" in capsys.readouterr().err


def test_gans_are_judged_by_a_classifier_and_a_diverged_run_is_counted(data, tmp_path, monkeypatch):
    monkeypatch.setitem(comparison._JUDGE, "steps", 3)
    out, wild = tmp_path / "out", "default:generator_rate=1e29,optimiser=adam"
    options = "--recipes", "wgan-gp", wild, "--seeds", 1, "--steps", 10, "--out", out, *TINY
    assert slopecap("compare", "gan", data, *options) == 0
    results = json.loads((out / "results.json").read_text())
    assert results[wild] == [{}]
    assert results["wgan-gp"][0]["extractor"] == str(out / "judge")
    assert sum("quick_frechet" in line for line in metrics(out / "wgan-gp" / "seed-0")) == 9


def test_an_interrupted_comparison_resumes(data, tmp_path):
    out = tmp_path / "out"
    command = "compare", "classifier", data, "--recipes", "plain", "l2", "--seeds", 1, "--out", out
    process = spawn(*command, *TINY, "--steps", 10**6, "--save-every", 5)
    wait_until(lambda: checkpoints(out / "plain" / "seed-0"), process)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and not (out / "l2").exists()
    steps = metrics(out / "plain" / "seed-0")[-1]["step"] + 1
    assert slopecap(*command, *TINY, "--steps", steps, "--save-every", 1000) == 0
    results = json.loads((out / "results.json").read_text())
    assert [runs[0]["step"] for runs in results.values()] == [steps, steps]


def test_every_entry_is_checked_before_any_trains(data, tmp_path, capsys):
    for entry, words in {
        "nope": "no recipe",
        "default": "twice",
        "default:steps=5": "same for every entry",
        "default:scores": "option=value",
        "wgan-gp:scores=2": "collapse",
    }.items():
        arguments = "compare", "gan", data, "--recipes", "default", entry, "--out", tmp_path / "out"
        assert slopecap(*arguments) == 1
        assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
