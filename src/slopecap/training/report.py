"""report.html: one file with a run's curves, samples and settings."""

from dataclasses import asdict
from typing import Any

import numpy as np

from slopecap.config.settings import DataFacts, Settings
from slopecap.training.assessment import USUAL_RADIUS, headlines
from slopecap.training.checkpoints import numbered
from slopecap.training.folder import RunFolder
from slopecap.training.page import as_png, image, new_figure, table, text, write_page

_PICTURES = {"gan": "Samples", "classifier": "The test images that score highest for each class"}
_MOST_GRIDS = 12
_MOST_POINTS = 2000
_POINTS_IN_A_TREND = 60


def write_report(folder: RunFolder, settings: Settings, facts: DataFacts) -> None:
    metrics, grids = folder.read_metrics(), list(numbered(folder.samples, ".png"))
    if len(grids) > _MOST_GRIDS:  # closer together at the start, where samples change fastest
        places = np.linspace(0, 1, _MOST_GRIDS) ** 2 * (len(grids) - _MOST_GRIDS)
        grids = [grids[round(place) + index] for index, place in enumerate(places)]
    figures = [
        f"<figure>{image(path.read_bytes(), f'samples at step {step}')}"
        f"<figcaption>step {step:,}</figcaption></figure>"
        for step, path in grids
    ]
    last = metrics[-1] if metrics else {"step": 0, "seconds": 0}
    summary = (
        f"{last['step']:,} steps in {last['seconds'] / 60:.1f} minutes, with recipe "
        f"{settings.recipe} on {facts.count:,} images of {settings.size}."
    )
    if settings.uses_classes:
        summary += f" Classes, in order: {', '.join(facts.classes[:100])}."
    results, kind = folder.read_summary(), _PICTURES[settings.task]
    parts = [f"<p>{text(summary)}</p>"]
    if found := headlines(results):
        parts += [table([(name, value) for name, value in found.items()], header=False)]
        parts += ["<h2>Robustness</h2>", _robustness(results["robustness"])]
    parts += [f'<h2>{kind}</h2><div class="latest">{figures[-1]}</div>']
    if metrics:
        parts += ["<h2>Curves</h2>", image(_curves(metrics), "each logged value against the step")]
    parts += [f'<h2>Over time</h2><div class="earlier">{"".join(figures)}</div>']
    entries = "".join(
        f"<div><dt>{name}</dt><dd>{text(value)}</dd></div>"
        for name, value in asdict(settings).items()
        if value is not None
    )
    write_page(folder.report, [*parts, f"<h2>Settings</h2><dl>{entries}</dl>"])


def _robustness(curves: dict[str, Any]) -> str:
    figure = new_figure(6.5, 3.4)
    axes = figure.add_subplot(xlabel="L2 radius, for pixels in [0, 1]", ylabel="accuracy")
    axes.plot(curves["radii"], curves["attacked"], "o-", label="under a search (at most)")
    axes.plot(curves["radii"], curves["certified"], "s-", label="certified (at least)")
    axes.axvline(USUAL_RADIUS, color="0.7", linestyle=":", label="36/255")
    axes.set_ylim(-0.02, 1.02)
    axes.legend()
    figure.subplots_adjust(0.1, 0.15, 0.98, 0.97)
    return image(as_png(figure), "accuracy against radius") + (
        f"<p>On {curves['images']:,} of the test images. Accuracy under the worst change of each "
        "size lies between the curves. The search flipped no prediction inside its radius.</p>"
    )


def _curves(metrics: list[dict[str, Any]]) -> bytes:
    series: dict[str, list[tuple[int, float]]] = {}
    for line in metrics:
        for name, value in line.items():
            if name != "seconds" and isinstance(value, float):
                series.setdefault(name, []).append((line["step"], value))
    rows = max(1, -(-len(series) // 2))
    figure = new_figure(10, 2.6 * rows)
    figure.subplots_adjust(0.07, 0.17 / rows, 0.98, 1 - 0.11 / rows, 0.2, 0.5)
    for place, (name, points) in enumerate(series.items(), 1):
        axes = figure.add_subplot(rows, 2, place, title=name.replace("_", " "), xlabel="step")
        values = np.array(points)
        noisy = len(values) >= 2 * _POINTS_IN_A_TREND
        thinned = values[:: -(-len(values) // _MOST_POINTS)]
        axes.plot(*thinned.T, "-" if noisy else ".-", color="C0", alpha=0.25 if noisy else 1)
        if noisy:
            trend = [part.mean(0) for part in np.array_split(values, _POINTS_IN_A_TREND)]
            axes.plot(*np.array(trend).T, color="C0")
    return as_png(figure)
