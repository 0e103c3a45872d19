"""`certify`: how far each input is from any that the model would classify otherwise."""

import contextlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.gains import before_log_softmax
from slopecap.bounds.magnitude import as_float
from slopecap.bounds.merge import merged
from slopecap.bounds.progress import Progress
from slopecap.bounds.propagate import Proof
from slopecap.bounds.report import list_blockers
from slopecap.errors import SlopecapError
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Pick, Subject, undisturbed

_ELEMENTS_AT_ONCE = 2**18
_ROUNDING_UNITS = 256  # allowed for in a score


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
    bound on that margin's slope. A single score is classified by its sign. If the model has no
    bound, the radii are 0 and a warning says why. The options are those of `measure`.
    """
    if isinstance(inputs, Tensor) and inputs.dim() and not len(inputs):
        return inputs.new_zeros(0, dtype=torch.float32)
    shown = Progress(progress)
    with undisturbed():
        subject = Subject(model, inputs, None, output)
        outputs = subject.outputs(subject.examples[:1])
        if subject.held or subject.embedding is not None:
            raise SlopecapError("certify needs a model of one float input, which all inputs share.")
        if len(outputs) > 1 or outputs[0].squeeze().dim() > 1:
            raise SlopecapError(
                "certify needs one row of class scores for each input; pick it with output=."
            )
        proof = Proof(merged(before_log_softmax(capture(subject))), effort, shown)
        upper = as_float(proof.upper)
        radii = torch.zeros(len(subject.examples), dtype=torch.float64)
        if upper < math.inf:
            slopes = proof.between_outputs() * upper
            exact, precision = subject.in_float64()
            batch = max(1, _ELEMENTS_AT_ONCE // exact.examples[0].numel())
            for start in range(0, len(radii), batch):
                shown("certifying", start / len(radii))
                rounding = _ROUNDING_UNITS * torch.finfo(precision).eps
                scores = _scores(exact, exact.examples[start : start + batch], rounding)
                radii[start : start + batch] = _radii(scores, slopes, upper, rounding)
    if upper == math.inf:
        reasons = " ".join(list_blockers(proof.blockers)) or "The bound is too large for a float."
        warnings.warn(f"Nothing is certified, so every radius is 0. {reasons}", stacklevel=2)
    # Less than half a float32 unit is added by rounding.
    radii = (radii * (1 - 2e-7)).to(subject.examples.dtype)
    return radii.to(inputs.device) if isinstance(inputs, Tensor) else radii


def _scores(subject: Subject, batch: Tensor, rounding: float) -> Tensor:
    """The bound is for one input at a time, so a batch is used only if it gives the same."""
    last = subject(batch[-1:])
    with contextlib.suppress(Exception):
        scores = subject(batch).view(len(batch), len(last))
        if (scores[-1] - last).abs().max() <= rounding * last.abs().max():
            return scores.double()
    return torch.stack([subject(x) for x in batch.split(1)]).double()


def _radii(scores: Tensor, slopes: Tensor, upper: float, rounding: float) -> Tensor:
    noise = rounding * scores.abs().amax(1, keepdim=True)
    if scores.shape[1] == 1:
        ratios = (scores.abs() - noise) / upper
    else:
        top, predicted = scores.max(1, keepdim=True)
        ratios = ((top - scores - noise) / slopes[predicted[:, 0]]).scatter(1, predicted, math.inf)
    return ratios.amin(1).nan_to_num(0, math.inf, 0).clamp_min(0)
