"""The report as a figure. It needs no display and leaves pyplot's state alone."""

import math
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from slopecap.errors import printable

if TYPE_CHECKING:
    from slopecap.bounds.report import Report

_MOST_NAMES = 130
_LONGEST_NAME = 48


def draw(report: "Report") -> Figure:
    layers = list(report.layers.values())
    rows = range(len(layers))
    named = rows[:: max(1, math.ceil(len(rows) / _MOST_NAMES))]
    figure = Figure(figsize=(11, 2.4 + 0.14 * len(named)), layout="constrained")
    gains, running = figure.subplots(1, 2, sharey=True)
    figure.suptitle(report.interval)

    gains.barh(rows, [_log(layer.upper) for layer in layers], color="#9ecae1", label="proven")
    gains.plot([_log(layer.lower) for layer in layers], rows, "|", color="k", label="witnessed")
    flattened = [_log(layer.flattened) for layer in layers]
    gains.plot(flattened, rows, ".", color="#e6550d", markersize=4, label="flattened weight")
    gains.axvline(0, color="grey", linewidth=0.8)
    gains.use_sticky_edges = False
    gains.set_xlabel("gain of the layer alone")
    labels = [_shorten(printable(name or "(model)")) for name in report.layers]
    gains.set_yticks(named, [labels[row] for row in named], fontsize=7, parse_math=False)
    gains.set_ylim(max(len(rows), 1) - 0.3, -0.7)

    known = {row: layer.log10_running for row, layer in enumerate(layers)}
    finite = {row: at for row, at in known.items() if at is not None and math.isfinite(at)}
    running.plot(list(finite.values()), list(finite), ".-", color="#08519c", label="running bound")
    if blocked := [row for row, at in known.items() if at == math.inf]:
        running.axhspan(min(blocked) - 0.5, len(rows), color="#eeeeee", label="no bound")
    if report.lower > 0:
        running.axvline(_log(report.lower), color="k", linestyle="--", label="model's lower bound")
    running.set_xlabel("bound from the input up to this layer")

    for axes in (gains, running):
        # Logarithms on a linear axis, since the bound itself may not fit in a float.
        low, high = axes.get_xlim()
        axes.set_xlim(min(low, -0.1), max(high, 0.1))
        if high - low > 3:
            axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        else:
            ticks = [
                n + math.log10(m) for n in range(int(low) - 2, int(high) + 2) for m in (1, 2, 5)
            ]
            axes.set_xticks([tick for tick in ticks if min(low, -0.1) <= tick <= max(high, 0.1)])
        axes.xaxis.set_major_formatter(FuncFormatter(_power_of_ten))
        axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure


def _log(value: float) -> float:
    return math.log10(value) if 0 < value < math.inf else math.nan


def _power_of_ten(exponent: float, _: object) -> str:
    return (
        f"{10**exponent:.4g}"
        if abs(exponent) < 3.9
        else f"{10 ** (exponent % 1):.0f}e{exponent // 1:.0f}"
    )


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]
