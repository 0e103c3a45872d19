"""slopecap measure"""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from slopecap.errors import SlopecapError, printable

_PLOT_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def measure(
    model: str,
    /,
    *,
    shape: Annotated[str | None, Parameter(name="--input")] = None,
    weights: Path | None = None,
    json: bool = False,
    plot: Path | None = None,
    fail_above: float | None = None,
    effort: Annotated[float, Parameter(validator=Number(gte=0))] = 1.0,
) -> None:
    """Bracket a model's Lipschitz constant: a proven upper bound and a witnessed lower one.

    Parameters
    ----------
    model
        A run folder; module:factory or file.py:factory, which is imported and called; or a
        Hugging Face name or folder.
    shape
        The shape of a random example, batch first, such as 1x3x224x224, or 1x16 for token ids.
        Only a factory needs it.
    weights
        A state dict to load into a factory's model: .safetensors, or a torch file of tensors.
    json
        Print JSON in place of the table.
    plot
        Also draw each layer's gain and the running bound in this .png, .svg or .pdf file.
    fail_above
        Exit with status 1 unless the upper bound is at most this.
    effort
        Scales the time spent on narrowing the interval.
    """
    sides = None if shape is None else _parse_shape(shape)
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise SlopecapError(f"--fail-above takes a finite number of at least 0, not {fail_above}.")
    if plot and not (plot.suffix.lower() in _PLOT_FORMATS and plot.parent.is_dir()):
        raise SlopecapError(
            f"--plot takes a .png, .svg or .pdf file in an existing folder, not {printable(plot)}."
        )

    from slopecap.cli.models import open_model
    from slopecap.nn.measuring.measure import measure

    with redirect_stdout(sys.stderr):  # whatever the model's own code prints is not a result
        report = measure(*open_model(model, sides, weights), effort=effort)
    print(report.to_json() if json else report)
    if plot:
        report.plot(plot)
    if fail_above is not None and not report.upper <= fail_above:
        verdict = "is above" if report.lower > fail_above else "is not proven to be within"
        raise SlopecapError(f"The model {verdict} --fail-above {fail_above:g}. {report.interval}.")


def _parse_shape(text: str) -> tuple[int, ...]:
    sides = text.lower().replace(",", "x").split("x")
    if not all(side.strip().isdecimal() and int(side) > 0 for side in sides):
        raise SlopecapError(f"--input takes a shape such as 1x3x224x224, not {text!r}.")
    return tuple(map(int, sides))
