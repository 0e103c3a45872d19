"""Self-contained HTML pages. A user's words pass through `text`."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from slopecap.errors import printable
from slopecap.training.folder import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_page(path: Path, parts: Iterable[str]) -> None:
    """Its title is the name of its folder."""
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    name = text(path.resolve().parent.name)
    write_text(path, template.substitute(name=name, body="\n".join(parts)))


def text(value: object) -> str:
    return html.escape(printable(value))


def table(rows: Sequence[Sequence[str]], header: bool = True) -> str:
    tags = ["th" if header and not index else "td" for index in range(len(rows))]
    lines = [
        "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(tags, rows, strict=True)
    ]
    return f"<table>{''.join(lines)}</table>"


def image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{text(description)}" src="{source}">'


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height))


def as_png(figure: "Figure") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
