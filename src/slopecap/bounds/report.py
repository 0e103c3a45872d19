"""What a measurement found, as text, HTML, JSON and a plot."""

import html
import json
import math
import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from slopecap.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BLOCKERS_SHOWN = 8
_MOST_BLAMED = 3
_HEADINGS = ("layer", "type", "lower", "upper", "flattened", "Frobenius", "running")


class Blocker(NamedTuple):
    module: str
    operator: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.module or 'the model'} ({self.operator}): {self.reason}")


@dataclass(frozen=True)
class Layer:
    """One layer by itself. The flattened and Frobenius norms are not bounds on a convolution."""

    kind: str
    lower: float
    upper: float
    flattened: float
    frobenius: float
    # Of the bound from the model's input to this layer's output; None if merged into a later one.
    log10_running: float | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The Lipschitz constant lies between `lower`, the slope of `witness`, and `upper`."""

    lower: float
    upper: float
    log10_upper: float  # finite even where `upper` is too large for a float
    witness: tuple[Any, Any]  # torch tensors, or NumPy arrays for a Keras model
    layers: dict[str, Layer]
    blockers: list[Blocker]
    notes: list[str]
    # Each module's largest factor in the bound. A merged step counts for the last module in it.
    gains: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = "<<".ljust(len(widths), ">")
        layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip(sides, widths, strict=True))
        table = [layout.format(*row).rstrip() for row in rows]
        return "\n".join(([*table, ""] if self.layers else []) + self._summary())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        summary = "<br>".join(map(html.escape, self._summary()))
        body = "".join(line("td", row) for row in self._rows())
        table = f"<table><thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
        # Without these classes, notebooks typeset a name that holds dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>{table}</div>'

    def to_json(self) -> str:
        """Strict JSON, in which a number that is not finite is null. The witness is left out."""
        whole = {
            "lower": self.lower,
            "upper": self.upper,
            "log10_upper": self.log10_upper,
            "blockers": [blocker._asdict() for blocker in self.blockers],
            "notes": self.notes,
            "gains": _finite(self.gains),
            "layers": {name: _finite(asdict(layer)) for name, layer in self.layers.items()},
        }
        return json.dumps(_finite(whole), indent=2, allow_nan=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each layer's gain and the running bound; also saved, if given a path."""
        from slopecap.bounds.plot import draw

        figure = draw(self)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    @property
    def interval(self) -> str:
        upper = figures(self.upper, up=True)
        if self.upper == math.inf and self.log10_upper < math.inf:
            upper = _from_log(self.log10_upper)
        return f"Lipschitz constant: at least {figures(self.lower, up=False)}, " + (
            "no upper bound proven" if upper == "inf" else f"at most {upper}"
        )

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                printable(name or "(model)"),
                printable(layer.kind),
                figures(layer.lower, up=False),
                figures(layer.upper, up=True),
                f"{layer.flattened:.4g}",
                f"{layer.frobenius:.4g}",
                "" if layer.log10_running is None else _from_log(layer.log10_running),
            )
            for name, layer in self.layers.items()
        ]

    def _summary(self) -> list[str]:
        lines = [self.interval]
        gains = [(gain, name or "(model)") for name, gain in self.gains.items() if gain > 1.001]
        if len(self.layers) > _MOST_BLAMED and gains:
            blamed = sorted(gains, key=lambda pair: -pair[0])[:_MOST_BLAMED]
            named = (f"{printable(name)} ({figures(gain, up=True)})" for gain, name in blamed)
            lines.append(f"Largest gains: {', '.join(named)}")
        return lines + [printable(note) for note in self.notes] + list_blockers(self.blockers)


def list_blockers(blockers: list[Blocker]) -> list[str]:
    lines = [f"Blocked by {blocker}" for blocker in blockers[:_MOST_BLOCKERS_SHOWN]]
    hidden = len(blockers) - len(lines)
    return lines + [f"and {hidden} more"] * (hidden > 0)


def figures(value: float, up: bool) -> str:
    """Four significant figures, rounded away from the truth unless within 1e-9 of them."""
    if not 1e-300 < value < 1e300:
        return f"{value:.4g}"
    unit = 10.0 ** (math.floor(math.log10(value)) - 3)
    count = math.ceil(value / unit * (1 - 1e-9)) if up else math.floor(value / unit * (1 + 1e-9))
    return f"{count * unit:.4g}"


def _from_log(log10: float) -> str:
    if abs(log10) < 300 or not math.isfinite(log10):
        return figures(10**log10, up=True)
    return f"{figures(10 ** (log10 % 1), up=True)}e{math.floor(log10):+}"


def _finite(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in entries.items()
    }
