"""slopecap compare"""

# The groups of flags are types made at run time.
# mypy: disable-error-code="valid-type"

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from cyclopts.validators import Number

from slopecap.cli.flags import flag_groups, given_by
from slopecap.config.classifier import ClassifierSettings
from slopecap.config.gan import GanSettings
from slopecap.config.resolve import Given
from slopecap.config.settings import Settings
from slopecap.config.variants import variants
from slopecap.errors import aligned, printable

compare = App(
    name="compare",
    help="Train recipes over seeds at an equal budget, and tabulate them.",
)

_SET_FOR_EACH_RUN = ("recipe", "seed")
GanBasics, GanSitting, GanRecipe = flag_groups(GanSettings, _SET_FOR_EACH_RUN)
ClassifierBasics, ClassifierSitting, ClassifierRecipe = flag_groups(
    ClassifierSettings, _SET_FOR_EACH_RUN
)
Recipes = Annotated[
    list[str],
    Parameter(
        consume_multiple=True,
        help="Names, each perhaps with options of its own, as in cascade:scores=2,width=16.",
    ),
]
Seeds = Annotated[int, Parameter(validator=Number(gte=1, lte=1000), help="Runs of each recipe.")]
Data = Annotated[Path | None, Parameter(help="Without it, a bundled sample of Fashion-MNIST.")]
Out = Annotated[Path, Parameter(help="The folder for the runs, report.html and results.json.")]
Config = Annotated[Path | None, Parameter(help="A TOML file of options for every run.")]


@compare.command
def gan(
    data: Data = None,
    /,
    *,
    recipes: Recipes,
    out: Out,
    seeds: Seeds = 3,
    config: Config = None,
    basics: GanBasics = None,
    sitting: GanSitting = None,
    recipe_options: GanRecipe = None,
) -> None:
    """Compare GANs. Without --extractor, labelled DATA is judged by a classifier trained on it."""
    given = given_by(GanSettings, config, basics, sitting, recipe_options)
    _compare(GanSettings, recipes, given, out, data, None, seeds)


@compare.command
def classifier(
    data: Data = None,
    /,
    *,
    recipes: Recipes,
    out: Out,
    test: Annotated[Path | None, Parameter(help="Without it, a tenth is held out.")] = None,
    seeds: Seeds = 3,
    config: Config = None,
    basics: ClassifierBasics = None,
    sitting: ClassifierSitting = None,
    recipe_options: ClassifierRecipe = None,
) -> None:
    """Compare classifiers."""
    given = given_by(ClassifierSettings, config, basics, sitting, recipe_options)
    _compare(ClassifierSettings, recipes, given, out, data, test, seeds)


def _compare(
    kind: type[Settings],
    recipes: list[str],
    given: Given,
    out: Path,
    data: Path | None,
    test: Path | None,
    seeds: int,
) -> None:
    entries = variants(kind, recipes, given)

    from slopecap.cli.terminal import Terminal
    from slopecap.training import comparison, hardware

    hardware.tune_process()
    with Terminal() as terminal:
        try:
            rows = comparison.compare(kind, entries, seeds, data, test, out, terminal)
        except comparison.Interrupted as stop:
            terminal.say("Interrupted and saved. Run the same command again to resume.")
            sys.exit(128 + stop.args[0])
    print(aligned(rows))
    print(f"See {printable(out / 'report.html')}")
