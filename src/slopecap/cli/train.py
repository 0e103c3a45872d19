"""slopecap train"""

import sys
from dataclasses import asdict, field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from cyclopts import Group, Parameter

from slopecap.config.recipes import RECIPES
from slopecap.config.resolve import gather
from slopecap.config.settings import Basics, Recipe, Sitting
from slopecap.errors import printable


def _as_flags(settings: type, title: str) -> Any:
    """The same fields, None unless given, so that a recipe or a stored run can supply the rest."""
    flags = []
    for original in fields(settings):
        kind = Literal[tuple(RECIPES)] if original.name == "recipe" else original.type
        switch = Parameter(negative=f"--no-{original.name}" if original.name == "augment" else ())
        flags.append((original.name, Annotated[Optional[kind], switch], field(default=None)))  # noqa: UP045
    optional = make_dataclass(settings.__name__, flags, namespace={"__doc__": settings.__doc__})
    optional.__module__ = __name__  # or cyclopts takes it for a built-in type
    return Annotated[optional | None, Parameter(name="*", group=Group.create_ordered(title))]


BasicFlags = _as_flags(Basics, "The run")
SittingFlags = _as_flags(Sitting, "Budget, device and records (these may change on resume)")
RecipeFlags = _as_flags(Recipe, "Recipe options (these override the recipe)")


def train(
    data: Path | None = None,
    /,
    *,
    out: Path | None = None,
    config: Path | None = None,
    basics: BasicFlags = None,  # type: ignore[valid-type]
    sitting: SittingFlags = None,  # type: ignore[valid-type]
    recipe_options: RecipeFlags = None,  # type: ignore[valid-type]
) -> None:
    """Train a GAN. The same command again resumes it.

    Parameters
    ----------
    data
        A folder of pictures (sub-folders are classes), a zip of one, an .npz or .npy, or an IDX
        file. Without it, a bundled sample of Fashion-MNIST.
    out
        The run folder. Without it, a folder named after DATA under runs/.
    config
        A TOML file with these options as keys. Flags override it.
    """
    groups: list[Any] = [basics, sitting, recipe_options]
    given = gather({k: v for flags in groups if flags for k, v in asdict(flags).items()}, config)
    out = out or Path("runs", data.resolve().name.partition(".")[0] or "run" if data else "demo")

    from slopecap.cli.terminal import Terminal
    from slopecap.training import hardware
    from slopecap.training import train as training

    hardware.tune_process()
    with Terminal() as terminal:
        at, signal = training.train(data, out, given, terminal)
    if not terminal.silent:
        state = "Interrupted and saved" if signal else "Finished"
        report = printable(out / "report.html")
        print(f"{state} at step {at.step:,} after {at.seconds:.0f} s of training. See {report}")
    if signal:
        terminal.say("Run the same command again to resume.")
        sys.exit(128 + signal)
