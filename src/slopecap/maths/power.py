"""Power iteration. It approaches the norm from below, so it estimates and never proves."""

import functools
from collections.abc import Callable

import numpy as np

from slopecap.maths.ops import TINY, Array, Ops

# Iterates grow by up to (2 norm / estimate)^2 a round; this many rounds cannot overflow float32.
_ROUNDS_BETWEEN_RESCALING = 4
_NUDGE = 1e-3


def noise(shape: tuple[int, ...]) -> np.ndarray:
    """The same random values each time, leaving the user's random state alone."""
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


@functools.lru_cache(64)
def nudge(shape: tuple[int, ...]) -> np.ndarray:
    """Added to vectors before each use, so that none stays at zero or blind to a direction."""
    values = noise(shape)
    return values * (_NUDGE / np.linalg.norm(values, axis=-1, keepdims=True))


def probe(size: int) -> np.ndarray:
    """r for a weight's fingerprint, W r. Its variance is 1, and no entry is near zero."""
    values = noise((size,))
    return np.sign(values) * 0.5 + values * 0.57


def unit(ops: Ops, x: Array) -> Array:
    return x / (ops.length(x) + TINY)


def power_iteration(
    ops: Ops,
    apply: Callable[[Array], Array],
    adjoint: Callable[[Array], Array],
    left: Array,
    rounds: int,
) -> Array:
    """Move `left` towards the top left singular vector of A. Leading axes are a batch.

    One plain round gives s <= norm(A). The other rounds multiply by a Chebyshev polynomial in
    A A^T / s^2, which stays small below s and soars above it: m of them separate close singular
    values about as well as m^2 plain ones. Its recurrence, up to sign, is

        right += (2 / s) A^T left,    left -= (2 / s) A right.
    """
    left = unit(ops, apply(unit(ops, adjoint(left))))
    if rounds == 1:
        return left
    right = adjoint(left)
    step = 2 / (ops.length(right) + TINY)
    back = -step
    right = right * step
    for done in range(1, rounds - 1):
        left = ops.addcmul(left, apply(right), back)
        right = ops.addcmul(right, adjoint(left), step)
        if done % _ROUNDS_BETWEEN_RESCALING == _ROUNDS_BETWEEN_RESCALING - 1:
            size = ops.length(right) + TINY
            left, right = left / size, right / size
    return unit(ops, apply(right * step))
