"""Lipschitz constants of the functions that are neither linear nor elementwise."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slopecap.bounds.graph import Gain, Reshape, Step, Unbounded

# The Jacobian diag(p) - p p^T is a covariance: of a unit vector's entries, which span sqrt(2).
SOFTMAX = Gain(0.5)
# The gradient is a vector of probabilities, and each result has its own inputs.
LOG_SUM_EXP = Gain(1.0)
# Piece by piece a sort is a permutation; maxima, medians and the top k are parts of one.
SORT = Gain(1.0)


@dataclass(frozen=True, eq=False)
class LogSoftmax(Gain):
    count: int


def log_softmax(count: int) -> Gain:
    # The Jacobian I - 1 p^T is a projection, so it has the norm of 1 p^T.
    return LogSoftmax(math.sqrt(count), count)


def before_log_softmax(scores: Step) -> Step:
    """A last log-softmax over all the scores leaves their differences as they were."""
    last = scores.source if isinstance(scores.op, Reshape) else scores
    whole = isinstance(last.op, LogSoftmax) and last.op.count == last.size > 1
    return last.source if whole else scores


def standardise(eps: float) -> Gain:
    # The Jacobian is a contraction over sqrt(variance + eps), and the variance can be zero.
    if not eps > 0:
        raise Unbounded("with eps = 0 its slope is unlimited near a constant input")
    return Gain(1 / math.sqrt(eps))


def unit_length(eps: float) -> Gain:
    # x / max(|x|, eps) is the projection on a ball, over eps.
    return standardise(max(eps, 0) ** 2)


def vector_norm(order: float, count: int) -> Gain:
    # The triangle inequality, then Hoelder's.
    if order < 1:
        raise Unbounded("a norm of order below 1 has no rule")
    return Gain(count ** max(1 / order - 0.5, 0))


def deviation(count: int, correction: float) -> Gain:
    # The length of a projection, over sqrt(count - correction).
    return standardise(count - correction)


def window_maxima(axes: Iterable[tuple[int, Iterable[Sequence[int]]]]) -> Gain:
    """From each axis's length and the positions in each of its windows."""
    # A maximum moves no further than its window does, so count the windows that share an element.
    shared = 1
    for length, windows in axes:
        counts = Counter(at for window in windows for at in window if 0 <= at < length)
        shared *= max(counts.values(), default=0)
    return Gain(math.sqrt(shared))
