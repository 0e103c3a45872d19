"""slopecap train and slopecap classify"""

# The groups of flags are types made at run time.
# mypy: disable-error-code="valid-type"

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from slopecap.cli.flags import flag_groups, given_by
from slopecap.config.classifier import ClassifierSettings
from slopecap.config.gan import GanSettings
from slopecap.errors import printable

if TYPE_CHECKING:
    from slopecap.cli.terminal import Terminal
    from slopecap.training.loop import Outcome

GanBasics, GanSitting, GanRecipe = flag_groups(GanSettings)
ClassifierBasics, ClassifierSitting, ClassifierRecipe = flag_groups(ClassifierSettings)


def train(
    data: Path | None = None,
    /,
    *,
    out: Path | None = None,
    config: Path | None = None,
    basics: GanBasics = None,
    sitting: GanSitting = None,
    recipe_options: GanRecipe = None,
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
    given = given_by(GanSettings, config, basics, sitting, recipe_options)
    out = out or Path("runs", _name_of(data))

    from slopecap.cli.terminal import Terminal
    from slopecap.training import hardware
    from slopecap.training.train import train

    hardware.tune_process()
    with Terminal() as terminal:
        outcome = train(data, out, given, terminal)
    _conclude(outcome, out, terminal)


def classify(
    data: Path | None = None,
    /,
    *,
    test: Path | None = None,
    out: Path | None = None,
    config: Path | None = None,
    basics: ClassifierBasics = None,
    sitting: ClassifierSitting = None,
    recipe_options: ClassifierRecipe = None,
) -> None:
    """Train a classifier, and measure its accuracy and robustness. The same command resumes it.

    The default recipe resists attacks best. For large proven radii, use --recipe certified.

    Parameters
    ----------
    data
        Labelled images: a folder with a sub-folder for each class, a zip of one, an .npz or an IDX
        file. Without it, a bundled sample of Fashion-MNIST.
    test
        Images to test on. Without it, a tenth of each class is held out.
    out
        The run folder. Without it, a folder named after DATA under runs/.
    config
        A TOML file with these options as keys. Flags override it.
    """
    given = given_by(ClassifierSettings, config, basics, sitting, recipe_options)
    out = out or Path("runs", f"{_name_of(data)}-classifier")

    from slopecap.cli.terminal import Terminal
    from slopecap.training import hardware
    from slopecap.training.assessment import headlines
    from slopecap.training.classify import classify
    from slopecap.training.folder import RunFolder

    hardware.tune_process()
    with Terminal() as terminal:
        outcome = classify(data, test, out, given, terminal)
    _conclude(outcome, out, terminal)
    if not terminal.silent:
        for name, value in headlines(RunFolder(out).read_summary()).items():
            print(f"{name:<30}{value}")


def _name_of(data: Path | None) -> str:
    return data.resolve().name.partition(".")[0] or "run" if data else "demo"


def _conclude(outcome: "Outcome", out: Path, terminal: "Terminal") -> None:
    at, signal = outcome
    if not terminal.silent:
        state = "Interrupted and saved" if signal else "Finished"
        report = printable(out / "report.html")
        print(f"{state} at step {at.step:,} after {at.seconds:.0f} s of training. See {report}")
    if signal:
        terminal.say("Run the same command again to resume.")
        sys.exit(128 + signal)
