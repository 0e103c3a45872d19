"""A comparison's table, curves and samples."""

import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slopecap.training.checkpoints import numbered
from slopecap.training.folder import RunFolder, write_text
from slopecap.training.page import as_png, image, new_figure, table, text, write_page

RESULTS = "results.json"
Runs = dict[str, list[RunFolder]]  # by entry, one a seed


class Column(NamedTuple):
    title: str
    read: Callable[[dict[str, Any]], float | None]
    decimals: int | None = None  # None is three significant figures of the mean


_COST = [
    Column("steps", lambda s: s["step"], 0),
    Column("ms a step", lambda s: 1000 * s["seconds"] / s["step"]),
]
_COLUMNS = {
    "gan": [
        Column("Frechet", lambda s: s["frechet"]),
        Column("precision", lambda s: s["precision"], 2),
        Column("recall", lambda s: s["recall"], 2),
        *_COST,
    ],
    "classifier": [
        Column("test %", lambda s: 100 * s["test_accuracy"], 1),
        Column("gap", lambda s: 100 * (s["train_accuracy"] - s["test_accuracy"]), 1),
        Column("certified %", lambda s: 100 * s["certified_accuracy"], 1),
        Column("attacked %", lambda s: 100 * s["attacked_accuracy"], 1),
        Column("Lipschitz from", lambda s: s["lipschitz_lower"]),
        Column("to", lambda s: s["lipschitz_upper"]),
        *_COST,
    ],
}
_CURVES = {"gan": ("quick_frechet", "log"), "classifier": ("test_accuracy", "linear")}
_NOTES = {
    "gan": "Scores are in the features of {extractor}, from {sample_count:,} samples and "
    "{real_count:,} real images. The curves use fewer samples, which raises them.",
    "classifier": "The gap is training less test accuracy. Certified and attacked accuracy are at "
    "an L2 radius of 36/255, the first on {test_images:,} test images and the second on up to 500.",
}


def write_comparison(out: Path, task: str, runs: Runs) -> list[list[str]]:
    """Writes results.json and report.html, and returns the table."""
    results = {name: [run.read_summary() for run in seeds] for name, seeds in runs.items()}
    write_text(out / RESULTS, json.dumps(results, indent=2) + "\n")
    rows = [["recipe", "finished", *(column.title for column in _COLUMNS[task])]]
    for name, summaries in results.items():
        finished = list(filter(None, summaries))
        cells = [_spread([*map(c.read, finished)], c.decimals) for c in _COLUMNS[task]]
        rows.append([name, f"{len(finished)} of {len(summaries)}", *cells])
    note = "Each cell is the mean and the standard deviation over the seeds that finished. "
    if example := next(filter(None, itertools.chain(*results.values())), None):
        note += _NOTES[task].format(**example)
    pictures = [
        f"<figure>{image(grids[-1][1].read_bytes(), name)}"
        f"<figcaption>{text(name)}</figcaption></figure>"
        for name, seeds in runs.items()
        if (grids := list(numbered(seeds[0].samples, ".png")))
    ]
    curves = image(_curves(runs, *_CURVES[task]), "each run's score against steps and seconds")
    parts = [table(rows), f"<p>{text(note)}</p>", "<h2>Curves</h2>", curves]
    shown = f'<h2>The first seed\'s pictures</h2><div class="earlier">{"".join(pictures)}</div>'
    write_page(out / "report.html", [*parts, shown])
    return rows


def _spread(values: list[Any], decimals: int | None) -> str:
    if not values or None in values:
        return "-"
    mean = statistics.fmean(values)
    if decimals is None:
        decimals = max(0, 2 - int(np.floor(np.log10(abs(mean) or 1))))
    if len(set(values)) == 1:
        return f"{mean:.{decimals}f}"
    return f"{mean:.{decimals}f} +/- {statistics.stdev(values):.{decimals}f}"


def _curves(runs: Runs, key: str, scale: str) -> bytes:
    figure = new_figure(10, 4.2 + 0.12 * len(runs))
    figure.set_layout_engine("constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, along in zip(panels, ("step", "seconds"), strict=True):
        axes.set(xlabel=along, yscale=scale)
        for index, (name, seeds) in enumerate(runs.items()):
            style = {"color": f"C{index}", "marker": ".o"[index // 10 % 2], "alpha": 0.8}
            for seed, run in enumerate(seeds):
                points = [(line[along], line[key]) for line in run.read_metrics() if key in line]
                label = name if along == "step" and not seed else None
                axes.plot(*np.reshape(points, (-1, 2)).T, label=label, linewidth=1, **style)
    panels[0].set_ylabel(key.replace("_", " "))
    for entry in figure.legend(loc="outside lower center", ncols=2).get_texts():
        entry.set_parse_math(False)
    return as_png(figure)
