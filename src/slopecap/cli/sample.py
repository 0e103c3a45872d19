"""slopecap sample"""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from slopecap.errors import SlopecapError, printable

if TYPE_CHECKING:
    from torch import Tensor

MOST_SAMPLES = 10_000_000
_FRAMES_BETWEEN_STOPS, _STOPS = 16, 4


def sample(
    run: Path,
    /,
    *,
    out: str | None = None,
    count: Annotated[int, Parameter(validator=Number(gte=1, lte=MOST_SAMPLES))] = 64,
    seed: Annotated[int, Parameter(validator=Number(gte=0))] = 0,
    class_name: Annotated[str | None, Parameter(name="--class")] = None,
    interpolate: bool = False,
    device: str = "auto",
) -> None:
    """Draw images from a trained generator.

    Parameters
    ----------
    run
        A run folder, or one checkpoint file.
    out
        A picture file for a grid, a folder for one PNG each, or an .npz. Without it, a new grid
        in the current folder.
    count
        How many images.
    seed
        The same seed gives the same images.
    class_name
        Draw this class only. Without it, the classes of a conditional run take turns.
    interpolate
        Write a looping animation (.gif, .webp or .png) in which the images morph.
    device
        auto, cpu, cuda, cuda:N or mps.
    """
    from slopecap.cli.terminal import Terminal
    from slopecap.data import save_animation, save_images
    from slopecap.training import hardware, sampling
    from slopecap.training.saved import load_generator

    hardware.tune_process()
    out = out or _unused_name(".gif" if interpolate else ".png")
    with Terminal() as terminal:
        generator = load_generator(run, terminal.say).to(hardware.choose_device(device))
        label = None if class_name is None else _label(class_name, generator.classes)

        def drawn() -> Iterator["Tensor"]:
            done = 0
            for batch in sampling.draw(generator, count, seed, label):
                done += len(batch)
                terminal.progress("drawing", done / count)
                yield batch

        if interpolate:
            frames = sampling.walk(generator, count, seed, label, _FRAMES_BETWEEN_STOPS, _STOPS)
            path = save_animation(frames, (count, *generator.image_shape), out)
        else:
            classes = len(generator.classes) if label is None else 0
            path = save_images(drawn(), count, out, columns=sampling.grid_columns(count, classes))
    print(f"Wrote {count:,} samples to {printable(path)}")


def _unused_name(suffix: str) -> str:
    name, number = f"samples{suffix}", 1
    while Path(name).exists():
        number += 1
        name = f"samples-{number}{suffix}"
    return name


def _label(name: str, classes: list[str]) -> int:
    if not classes:
        raise SlopecapError("This run has no classes. Train with --conditional to use --class.")
    composed = [unicodedata.normalize("NFC", text) for text in (name, *classes)]
    if composed[0] not in composed[1:]:
        known = ", ".join(classes[:50]) + (", ..." if len(classes) > 50 else "")
        raise SlopecapError(printable(f"This run has no class {name!r}. Choose from: {known}."))
    return composed[1:].index(composed[0])
