"""The README's Python and the examples run as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import slopecap as sc

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore:.*reproduce this checkpoint")
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example(example, monkeypatch, capsys):
    if example.stem == "hugging_face":
        pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert "proven" in capsys.readouterr().out


def test_readme():
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(snippet, names)
    assert 0 < names["report"].lower <= names["report"].upper <= 1


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in sc.__all__ if not re.search(rf"`@?{name}\b", reference)] == []
