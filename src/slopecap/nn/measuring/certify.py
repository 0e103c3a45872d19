"""`certify`: how far each input is from any that the model would classify otherwise."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.progress import Progress
from slopecap.bounds.radii import Radii, rounding_in
from slopecap.errors import SlopecapError
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Pick, Subject, undisturbed

_ELEMENTS_AT_ONCE = 2**18


def certify(
    model: nn.Module,
    inputs: Any,
    *,
    output: Pick | None = None,
    effort: float = 1.0,
    progress: bool = True,
) -> Tensor:
    """For each input, an L2 radius within which eval mode's predicted class cannot change.

    The radius is the least, over the other classes, of the margin to that class over the proven
    bound on that margin's slope. A single score is classified by its sign, or after a sigmoid by
    its side of 0.5. If the model has no bound, the radii are 0 and a warning says why. The
    options are those of `measure`.
    """
    if isinstance(inputs, Tensor) and inputs.dim() and not len(inputs):
        return inputs.new_zeros(0, dtype=torch.float32)
    certifier = Certifier(model, inputs, output, effort, Progress(progress))
    radii = certifier(certifier.examples)[1]
    return radii.to(inputs.device) if isinstance(inputs, Tensor) else radii


class Certifier:
    """Proves the bound once, for any number of batches that are shaped like `example`."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        output: Pick | None = None,
        effort: float = 1.0,
        progress: Progress | None = None,
    ) -> None:
        self._progress = progress or Progress(False)
        with undisturbed():
            subject = Subject(model, example, None, output)
            outputs = subject.outputs(subject.examples[:1])
            if subject.held or subject.embedding is not None:
                raise SlopecapError(
                    "certify needs a model of one float input, which all inputs share."
                )
            if len(outputs) > 1 or outputs[0].squeeze().dim() > 1:
                raise SlopecapError(
                    "certify needs one row of class scores for each input; pick it with output=."
                )
            self.examples = subject.examples
            self._batch = _ELEMENTS_AT_ONCE // max(self.examples[0].numel(), outputs[0].numel())
            self._radii = Radii(capture(subject), effort, self._progress)
            self._exact, self._precision = subject.in_float64()

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The index of each input's highest score, and its radius."""
        classes, radii = [], []
        batches = inputs.split(max(1, self._batch))
        with undisturbed():
            for done, batch in enumerate(batches):
                self._progress("certifying", done / len(batches))
                batch = batch.to(self._exact.examples.dtype)
                scores = _scores(self._exact, batch, rounding_in(self._precision))
                classes.append(scores.argmax(1))
                radii.append(self._radii(scores, self._precision))
        return torch.cat(classes), torch.cat(radii).to(self.examples.dtype)


def _scores(subject: Subject, batch: Tensor, rounding: float) -> Tensor:
    """The bound is for one input at a time, so a batch is used only if it gives the same."""
    last = subject(batch[-1:])
    with contextlib.suppress(Exception):
        scores = subject(batch).view(len(batch), len(last))
        if (scores[-1] - last).abs().max() <= rounding * last.abs().max():
            return scores.double()
    return torch.stack([subject(x) for x in batch.split(1)]).double()
