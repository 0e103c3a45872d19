"""Follows one weight's norm inside the graph, so that it needs no Python once compiled."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from slopecap.keras.backend import KERAS, is_known, repeat
from slopecap.maths.operators import Convolution, Matrix
from slopecap.maths.ops import TINY, Array
from slopecap.maths.power import nudge, power_iteration, probe, unit
from slopecap.maths.spectrum import folded_taps, needs_frequencies
from slopecap.maths.waves import follower

_ROUNDS_A_PASS, _PASSES_FROM_SCRATCH = 10, 6
# Drift is the weight's movement since its vectors last advanced, as a share of its norm.
_DRIFT_IN_TRAINING, _DRIFT_A_PASS, _DRIFT_OF_A_NEW_WEIGHT = 0.04, 0.15, 0.5
_DRIFT_OF_ROUNDING = 1e-4
_FALL_AS_DRIFT = 3  # training pushes down the direction being followed, while others rise unseen
_LARGEST_WATCHED_CLOSELY = 32768
_LARGEST_TABLE = 2**23


class _Dense:
    """Like the followers of `maths.waves`, for a kernel that is one matrix."""

    def __init__(self, like: Array, rows: int) -> None:
        self._nudge = KERAS.constant(nudge((1, rows)), like)

    def start(self) -> list[Array]:
        return [self._nudge]

    def advance(
        self, kernel: Array, vectors: Sequence[Array], rounds: int
    ) -> tuple[list[Array], Array, Array]:
        matrix, flipped = kernel[0], KERAS.swapaxes(kernel[0], 0, 1)
        start = vectors[0] + self._nudge
        left = power_iteration(KERAS, lambda v: v @ flipped, lambda u: u @ matrix, start, rounds)
        return [left], left, unit(KERAS, left @ matrix)


class Gauge:
    """Reads kernels as (*taps, in, out), where `shape` is (out, in, *taps).

    Outside training the estimate starts from scratch, so it depends on the weight alone. `state`
    only saves work: it is checked against the weight at each reading.
    """

    def __init__(self, operator: Matrix | Convolution, shape: Sequence[int]) -> None:
        self._operator, self._shape = operator, tuple(shape)
        self._spatial = needs_frequencies(operator, shape)
        self._rows, self._columns = shape[0], math.prod(shape[1:])
        self._reach = 1.0  # how far a change of Frobenius length 1 can move the norm
        if isinstance(operator, Convolution) and math.prod(shape) <= _LARGEST_WATCHED_CLOSELY:
            self._reach = math.prod(folded_taps(self._shape[2:], operator.phases)) ** 0.5
        self._probe = probe(self._columns)[None]
        start = self._follower(ops.zeros(())).start()
        rank = 1 + self._spatial
        # Whether it is from scratch, the norm and the fingerprint then, u, v, and the vectors.
        self._layout = [(), (), (1, self._rows), (rank, self._rows), (rank, self._columns)]
        self._layout += [tuple(vector.shape) for vector in start]
        self._ends = np.cumsum([0, *map(math.prod, self._layout)]).tolist()
        self.size = self._ends[-1]

    def _follower(self, like: Array) -> Any:
        operator = self._operator
        if not (self._spatial and isinstance(operator, Convolution)):
            return _Dense(like, self._rows)
        sides = folded_taps(self._shape[2:], operator.phases)
        cells = math.prod(3 * side for side in sides if side > 1)
        entries = 2 * cells * math.prod(operator.phases) * math.prod(self._shape[2:])
        axes = sum(side > 1 for side in sides)
        offsets = next((n for n in (7, 5) if entries * n**axes <= _LARGEST_TABLE), 3)
        return follower(KERAS, like, self._shape, operator, offsets)

    def _part(self, state: Array, index: int) -> Array:
        start, end = self._ends[index : index + 2]
        return KERAS.reshape(state[start:end], self._layout[index])

    def read(self, kernel: Array, state: Array, training: bool) -> tuple[Array, Array | None]:
        """The norm as a differentiable scalar, and the new state if it may have changed."""
        matrix = KERAS.reshape(kernel, (self._columns, self._rows))
        settled, before, anchor, lefts, rights = (self._part(state, i) for i in range(5))
        # One read of the weight gives both its fingerprint and the norm along the old vectors.
        images = ops.concatenate([KERAS.constant(self._probe, matrix), rights]) @ matrix
        fingerprint, value = ops.stop_gradient(images[:1]), _dot(images[1:], lefts)
        moved = KERAS.length(fingerprint - anchor)[0, 0] * self._reach
        fallen = _FALL_AS_DRIFT * abs(ops.stop_gradient(value) - before)
        drift = KERAS.where(fallen > moved, fallen, moved) / (before + TINY)
        if training:
            holds = drift < _DRIFT_IN_TRAINING
        else:
            holds = (drift < _DRIFT_OF_ROUNDING) & (settled == 1)
        if is_known(holds) and holds:
            return value, None
        fixed = ops.stop_gradient(matrix)  # outside the branch, or TensorFlow differentiates it

        def advance() -> Array:
            afresh = ops.logical_not(ops.logical_and(training, drift < _DRIFT_OF_A_NEW_WEIGHT))
            passes = ops.where(afresh, _PASSES_FROM_SCRATCH, ops.ceil(drift / _DRIFT_A_PASS))
            return self._advance(fixed, fingerprint, state, afresh, ops.cast(passes, "int32"))

        state = advance() if is_known(holds) else ops.cond(~holds, advance, lambda: state)
        return _bilinear(matrix, self._part(state, 3), self._part(state, 4)), state

    def _advance(
        self, matrix: Array, fingerprint: Array, state: Array, afresh: Array, passes: Array
    ) -> Array:
        power, groups = self._follower(matrix), getattr(self._operator, "groups", 1)
        kernel = KERAS.reshape(KERAS.swapaxes(matrix, 0, 1), (groups, -1, self._columns))
        vectors = [
            ops.where(afresh, start, ops.cast(self._part(state, index), start.dtype))
            for index, start in enumerate(power.start(), 5)
        ]

        def one_pass(lefts: Array, rights: Array, *vectors: Array) -> list[Array]:
            advanced, lefts, spread = power.advance(kernel, vectors, _ROUNDS_A_PASS)
            return [lefts, KERAS.reshape(spread, tuple(rights.shape)), *advanced]

        found = repeat(passes, one_pass, [self._part(state, 3), self._part(state, 4), *vectors])
        parts = [afresh, _bilinear(matrix, *found[:2]), fingerprint, *found]
        return ops.concatenate([KERAS.reshape(ops.cast(p, state.dtype), (-1,)) for p in parts])


def _bilinear(matrix: Array, lefts: Array, rights: Array) -> Array:
    return _dot(rights @ matrix, lefts)


def _dot(first: Array, second: Array) -> Array:
    return KERAS.sum(KERAS.reshape(first * second, (-1,)), 0)


def converged(matrix: Array, passes: int) -> Array:
    """A matrix's norm as a differentiable scalar, from scratch and with no state."""
    size = ops.stop_gradient(KERAS.max(abs(matrix))) + TINY  # so that no square overflows
    kernel = KERAS.swapaxes(ops.stop_gradient(matrix) / size, 0, 1)[None]
    power = _Dense(kernel, matrix.shape[1])

    def one_pass(left: Array, right: Array) -> tuple[Array, Array]:
        return power.advance(kernel, [left], _ROUNDS_A_PASS)[1:]

    times = ops.cast(size > 0, "int32") * passes  # known exactly when the matrix is
    return _bilinear(matrix, *repeat(times, one_pass, [*power.start(), kernel[0, :1]]))
