"""report.html: one file with a run's curves, samples and settings."""

import base64
import html
import io
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from slopecap.config.settings import DataFacts, Settings
from slopecap.errors import printable
from slopecap.training.checkpoints import numbered
from slopecap.training.folder import RunFolder, write_text

_MOST_GRIDS = 12
_MOST_POINTS = 2000
_POINTS_IN_A_TREND = 60


def write_report(folder: RunFolder, settings: Settings, facts: DataFacts) -> None:
    metrics, grids = folder.read_metrics(), list(numbered(folder.samples, ".png"))
    if len(grids) > _MOST_GRIDS:  # closer together at the start, where samples change fastest
        places = np.linspace(0, 1, _MOST_GRIDS) ** 2 * (len(grids) - _MOST_GRIDS)
        grids = [grids[round(place) + index] for index, place in enumerate(places)]
    figures = [
        f"<figure>{_image(path.read_bytes(), f'samples at step {step}')}"
        f"<figcaption>step {step:,}</figcaption></figure>"
        for step, path in grids
    ]
    last = metrics[-1] if metrics else {"step": 0, "seconds": 0}
    summary = (
        f"{last['step']:,} steps in {last['seconds'] / 60:.1f} minutes, with recipe "
        f"{settings.recipe} on {facts.count:,} images of {settings.size}."
    )
    if settings.conditional:
        summary += f" Classes, in order: {', '.join(facts.classes[:100])}."
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        name=_text(folder.path.resolve().name),
        summary=_text(summary),
        latest=figures[-1],
        earlier="\n".join(figures),
        curves=_image(_curves(metrics), "each logged value against the step") if metrics else "",
        settings="\n".join(
            f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>"
            for name, value in asdict(settings).items()
            if value is not None
        ),
    )
    write_text(folder.report, page)


def _text(value: object) -> str:
    return html.escape(printable(value))


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _curves(metrics: list[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    series: dict[str, list[tuple[int, float]]] = {}
    for line in metrics:
        for name, value in line.items():
            if name != "seconds" and isinstance(value, float):
                series.setdefault(name, []).append((line["step"], value))
    rows = max(1, -(-len(series) // 2))
    figure = Figure(figsize=(10, 2.6 * rows))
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
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
