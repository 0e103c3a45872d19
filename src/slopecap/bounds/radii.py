"""Certified radii, from class scores and the graph that computes them."""

import math
import warnings

import torch
from torch import Tensor

from slopecap.bounds.activations import SLOPES
from slopecap.bounds.gains import before_log_softmax
from slopecap.bounds.graph import Activation, Reshape, Step
from slopecap.bounds.magnitude import as_float
from slopecap.bounds.merge import merged
from slopecap.bounds.progress import Progress
from slopecap.bounds.propagate import Proof
from slopecap.bounds.report import list_blockers

_ROUNDING_UNITS = 256  # allowed for in a score
_SIGMOIDS = [(op.low, op.high) for op in (SLOPES["sigmoid"](), SLOPES["hardsigmoid"]())]


def rounding_in(precision: torch.dtype) -> float:
    """How far a score may be off, as a share of the largest one."""
    return _ROUNDING_UNITS * torch.finfo(precision).eps


class Radii:
    """Proves the model's bound once, for any number of batches. Warns if there is none."""

    def __init__(self, scores: Step, effort: float, progress: Progress) -> None:
        last = scores.source if isinstance(scores.op, Reshape) else scores
        is_sigmoid = isinstance(last.op, Activation) and (last.op.low, last.op.high) in _SIGMOIDS
        self._threshold = 0.5 if is_sigmoid else 0.0  # for a single score
        self._proof = proof = Proof(merged(before_log_softmax(scores)), effort, progress)
        self._upper = as_float(proof.upper)
        if self._upper == math.inf:
            why = " ".join(list_blockers(proof.blockers)) or "The bound is too large for a float."
            warnings.warn(f"Nothing is certified, so every radius is 0. {why}", stacklevel=4)

    def __call__(self, scores: Tensor, precision: torch.dtype) -> Tensor:
        """For float64 scores (batch, classes) that were computed in `precision`."""
        if self._upper == math.inf:
            return scores.new_zeros(len(scores))
        noise = rounding_in(precision) * scores.abs().amax(1, keepdim=True)
        if scores.shape[1] == 1:
            ratios = ((scores - self._threshold).abs() - noise) / self._upper
        else:
            top, predicted = scores.max(1, keepdim=True)
            slopes = self._proof.between_outputs(predicted[:, 0]) * self._upper
            ratios = (top - scores - noise) / slopes
            ratios = ratios.scatter(1, predicted, math.inf)
        # Rounding to float32 later adds less than this takes away.
        return ratios.amin(1).nan_to_num(0, math.inf, 0).clamp_min(0) * (1 - 2e-7)
