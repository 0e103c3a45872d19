"""slopecap predict"""

import csv
import decimal
import sys
from pathlib import Path

from slopecap.errors import printable

_FORMULA_STARTS = ("=", "+", "-", "@")
_DOWNWARDS = decimal.Context(prec=6, rounding=decimal.ROUND_FLOOR)


def predict(run: Path, data: Path, /) -> None:
    """Print each image's file, class and certified radius as CSV.

    Parameters
    ----------
    run
        A run folder of `slopecap classify`, or one checkpoint file.
    data
        The images, which need no labels.
    """
    from slopecap.cli.terminal import Terminal
    from slopecap.metrics.robustness import Labelled
    from slopecap.training import assessment, hardware
    from slopecap.training.run import load_shown
    from slopecap.training.saved import load_classifier

    hardware.tune_process()
    with Terminal() as terminal:
        model = load_classifier(run, terminal.say)
        channels, height, width = model.image_shape
        images = load_shown(data, (height, width), terminal, channels=channels)
        classes, radii = assessment.predict(model, Labelled.whole(images), terminal.progress)
    terminal.say(
        f"Each radius is an L2 distance from the image as resized to {height}x{width}, with "
        "pixels in [0, 1]. It does not apply to the original file."
    )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "class", "certified_radius"])
    for name, label, radius in zip(images.names, classes.tolist(), radii.tolist(), strict=True):
        rounded = _DOWNWARDS.create_decimal(radius)
        writer.writerow([_as_text(name), _as_text(model.classes[label]), f"{rounded:f}"])


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe makes it text."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
