"""Runs each entry of a comparison over its seeds. Every run is an ordinary run folder."""

import itertools
import os
from pathlib import Path

from slopecap.config import resolve
from slopecap.config.gan import GanSettings
from slopecap.config.settings import Settings
from slopecap.config.variants import Variant
from slopecap.errors import SlopecapError, printable
from slopecap.training.classify import classify
from slopecap.training.comparison_report import RESULTS, Runs, write_comparison
from slopecap.training.folder import RunFolder
from slopecap.training.hardware import choose_device
from slopecap.training.loop import NotFinite, Outcome
from slopecap.training.recorder import Display
from slopecap.training.run import load_training_images
from slopecap.training.train import train

_USUAL_STEPS = 2000
_JUDGE = {"recipe": "plain", "steps": 1500, "augment": True, "evaluate_every": 0}


class Interrupted(Exception):
    """By the signal whose number it holds."""


def compare(
    kind: type[Settings],
    entries: list[Variant],
    seeds: int,
    data: Path | None,
    test: Path | None,
    out: Path,
    display: Display,
) -> list[list[str]]:
    """Returns the table. The entries take turns, so that they share any drift of the machine."""
    out = out.expanduser()
    _refuse_unsuitable(out, data)
    first = entries[0].given
    shared: resolve.Given = {} if {"steps", "minutes"} & first.keys() else {"steps": _USUAL_STEPS}
    if kind is GanSettings and "extractor" not in first:
        shared |= _judge(data, first, out / "judge", display)
    if kind is not GanSettings and "evaluate_every" not in first:  # ten points for the curves
        shared["evaluate_every"] = max(1, first.get("steps", _USUAL_STEPS) // 10)
    runs: Runs = {entry.name: [] for entry in entries}
    for number, (seed, entry) in enumerate(itertools.product(range(seeds), entries), 1):
        display.say(f"Run {number} of {seeds * len(entries)}: {printable(entry.name)}, seed {seed}")
        folder = RunFolder(out / entry.folder / f"seed-{seed}")
        given = entry.given | shared | {"seed": seed}
        try:
            if kind is GanSettings:
                _go_on(train(data, folder.path, given, display, scored=True))
            else:
                _go_on(classify(data, test, folder.path, given, display))
        except NotFinite as error:  # a result too, which the table counts
            display.say(str(error))
        runs[entry.name].append(folder)
        _refuse_past_budget(folder, given)
    return write_comparison(out, kind.task, runs)


def _go_on(outcome: Outcome) -> None:
    if outcome.signal:
        raise Interrupted(outcome.signal)


def _refuse_unsuitable(out: Path, data: Path | None) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise SlopecapError("compare runs in one process. Start it without torchrun.")
    if out.is_file() or (data and out.resolve().is_relative_to(data.expanduser().resolve())):
        raise SlopecapError("--out is a file, or is inside DATA. Name a folder of its own.")
    if (out / "report.html").exists() and not (out / RESULTS).exists():
        raise SlopecapError(f"{printable(out)} holds another report.html. Choose another --out.")


def _refuse_past_budget(folder: RunFolder, given: resolve.Given) -> None:
    """A run cannot be wound back, and a longer one would flatter its recipe."""
    lines = folder.read_metrics()
    if len(lines) > 1 and (
        lines[-1]["step"] > given.get("steps", lines[-1]["step"])
        or lines[-2]["seconds"] > 60 * given.get("minutes", float("inf")) + 1e-3
    ):
        raise SlopecapError(
            f"{printable(folder.path)} has trained past this budget. Raise the budget, or choose "
            "another --out."
        )


def _judge(data: Path | None, given: resolve.Given, out: Path, display: Display) -> resolve.Given:
    """Trains a small classifier to take features from, where DATA has classes."""
    place = {key: value for key, value in given.items() if key in ("size", "device")}
    device = choose_device(given.get("device", "auto"))
    images = load_training_images(data, GanSettings(**place), device, display)
    if len(images.classes) < 2 or len(images) < 2 * len(images.classes):
        return {}
    display.say("The judge: a classifier whose features the samples are scored in")
    _go_on(classify(data, None, out, _JUDGE | place, display))
    return {"extractor": str(out)}
