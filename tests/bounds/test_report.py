import json
import math

import torch
from PIL import Image

from slopecap.bounds import progress
from slopecap.bounds.report import Blocker, Layer, Report, figures

HOSTILE = "<b>$\\frac{$[red]\x1b[2J"


def report(upper=math.inf, log10_upper=math.inf):
    layers = {
        "stem": Layer("Conv2d", 1.23456, 1.23456, 0.5, 4.0, 0.1),
        HOSTILE: Layer("Linear", 2.0, 2.0, 2.0, 3.0, log10_upper),
        "broken": Layer("Linear", math.nan, math.nan, 0.0, 0.0),
    }
    blockers = [Blocker(HOSTILE, "exp", "no rule")] * 10
    return Report(1.5, upper, log10_upper, (torch.ones(1),) * 2, layers, blockers, [HOSTILE])


def test_printed_bounds_are_rounded_outwards():
    assert (figures(1.23456, up=False), figures(1.23416, up=True)) == ("1.234", "1.235")
    assert figures(8 + 1e-12, up=True) == figures(8 - 1e-12, up=False) == "8"
    assert "1.234  1.235" in repr(report())


def test_text_names_blockers_and_keeps_names_inert():
    text = str(report())
    assert "at least 1.5, no upper bound proven" in text
    assert "(exp): no rule" in text and "and 2 more" in text
    assert "\x1b" not in text and "[red]\\x1b[2J" in text


def test_html_escapes_names():
    page = report()._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;" in page and page.count("<tr>") == 4


def test_json_is_strict():
    def refuse(constant):
        raise AssertionError(constant)

    whole = json.loads(report().to_json(), parse_constant=refuse)
    assert (whole["lower"], whole["upper"], whole["layers"]["broken"]["upper"]) == (1.5, None, None)
    assert whole["blockers"][0] == {"module": HOSTILE, "operator": "exp", "reason": "no rule"}


def test_a_bound_beyond_floats_is_printed_and_plotted(tmp_path):
    beyond = report(log10_upper=400.5)
    assert "at most 3.163e+400" in repr(beyond)
    gains, running = beyond.plot(tmp_path / "plot.png").axes
    assert list(running.lines[0].get_xdata()) == [0.1, 400.5]
    assert gains.patches[1].get_width() == math.log10(2)
    assert Image.open(tmp_path / "plot.png").width > 500


def test_progress_goes_to_stderr_once_work_is_slow(monkeypatch, capsys):
    shown, hidden = progress.Progress(True), progress.Progress(False)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_UPDATES", math.inf)
    shown("early", 0.1)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_UPDATES", -1)
    shown("late", 0.5)
    hidden("hidden", 0.5)
    assert capsys.readouterr() == ("", "slopecap: late, 50%\n")
