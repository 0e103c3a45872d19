"""The command line: argument parsing and terminal output. Commands import torch when they run."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from slopecap.cli.compare import compare
from slopecap.cli.evaluate import evaluate
from slopecap.cli.measure import measure
from slopecap.cli.predict import predict
from slopecap.cli.sample import sample
from slopecap.cli.train import classify, train
from slopecap.errors import SlopecapError, is_out_of_memory, printable

app = App(
    name="slopecap",
    help="Measure and limit a neural network's Lipschitz constant, and train on that footing.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
app.command(train)
app.command(sample)
app.command(evaluate)
app.command(classify)
app.command(predict)
app.command(measure)
app.command(compare)


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            app(arguments, print_error=False, exit_on_error=False)
        except CycloptsError as error:
            _complain("error", error)
            sys.exit(2)
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (SlopecapError, OSError) as error:
            _complain("error", error)
            sys.exit(1)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            _complain("error", "Out of memory. Use a smaller model, size or count, or free some.")
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)
