"""Estimates of a convolution's norm: the wave that it amplifies most, followed as it changes.

Kernels come as `Spectrum` takes them. `advance` returns new vectors, and the wave as `lefts`
(2, all outputs) and `rights` (2, taps, in), for which the sum of u^T K v is the estimate.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from slopecap.maths.operators import Convolution
from slopecap.maths.ops import Array, Ops
from slopecap.maths.power import nudge, power_iteration, unit
from slopecap.maths.spectrum import Spectrum, folded_taps, half_grid, tap_mixing

_FEWEST_CELLS = 4

Advanced = tuple[list[Array], Array, Array]


class Cells:
    """The frequencies are cut into coarse cells, and each cell's vector climbs to its peak."""

    def __init__(self, ops: Ops, like: Array, table: np.ndarray, groups: int, outputs: int) -> None:
        self._ops, self._shape = ops, (groups, *table.shape[:2])
        cells, offsets, mixed, unmixed = table.shape
        self._by_cell = ops.constant(table.reshape(cells, offsets * mixed, unmixed), like)
        self._mixing = ops.reshape(self._by_cell, (cells * offsets, mixed, unmixed))
        self._nudge = ops.constant(nudge((groups, cells, 2 * outputs)), like)
        self._centres = ops.constant(np.tile(np.arange(cells) * offsets, groups), like)
        self._owner = ops.constant(np.arange(groups)[:, None], like)

    def start(self) -> list[Array]:
        return [self._nudge, self._ops.reshape(self._centres * 0, self._shape[:2])]

    def advance(self, kernel: Array, vectors: Sequence[Array], rounds: int) -> Advanced:
        ops, (groups, cells, offsets), (left, offset) = self._ops, self._shape, vectors
        mixing = ops.take(self._mixing, self._centres + ops.reshape(offset, (-1,)))
        spectrum = Spectrum(ops, kernel, ops.reshape(mixing, (groups, cells, *mixing.shape[1:])))
        left = power_iteration(ops, spectrum.apply, spectrum.adjoint, left + self._nudge, rounds)
        # Where A(w) is zero but for rounding, as for a constant kernel, the rounds can overflow.
        left = ops.where(left == left, left, 0.0)

        rights = ops.reshape(self._by_cell @ spectrum.per_tap(left), (groups * cells * offsets, -1))
        gains = ops.length(rights)
        best = ops.argmax(ops.reshape(gains, (1, -1)))  # reading it would stall an accelerator
        mixing = ops.take(self._mixing, best % (cells * offsets))[0]
        right = ops.reshape(unit(ops, ops.take(rights, best)), (mixing.shape[0], -1))
        top = ops.take(ops.reshape(left, (groups * cells, -1)), best // offsets)
        mine = self._owner == best // (cells * offsets)
        wave = real_parts(ops, ops.where(mine, top, 0.0), ops.swapaxes(mixing, 0, 1) @ right)
        return [left, ops.argmax(ops.reshape(gains, self._shape))], *wave


class Thin:
    """Where A(w) is one row or column, as in a depthwise layer, its norm is just its length."""

    def __init__(self, ops: Ops, like: Array, table: np.ndarray, groups: int) -> None:
        table = table.reshape(-1, *table.shape[2:])
        self._ops, self._groups, self._taps = ops, groups, table.shape[2] // 2
        self._mixing = ops.constant(table, like)
        self._on_real_taps = ops.constant(table[..., : self._taps].reshape(-1, self._taps).T, like)
        self._one = ops.constant(np.array([[[1.0, 0.0]]]), like)
        self._owner = ops.constant(np.arange(groups)[:, None], like)

    def start(self) -> list[Array]:
        return [self._owner[0]]

    def advance(self, kernel: Array, vectors: Sequence[Array], rounds: int) -> Advanced:
        ops, (count, mixed, _) = self._ops, self._mixing.shape
        by_tap = ops.reshape(kernel, (self._groups * kernel.shape[1], self._taps, -1))
        entries = ops.reshape(ops.swapaxes(by_tap, 1, 2), (-1, self._taps)) @ self._on_real_taps
        entries = ops.reshape(entries, (self._groups, -1, count, mixed))
        best = ops.argmax(ops.reshape(ops.sum(ops.sum(entries * entries, 1), -1), (1, -1)))
        group, frequency = best // count, best % count
        spectrum = Spectrum(ops, ops.take(kernel, group), ops.take(self._mixing, frequency))
        # One side has a single entry, so starting there is exact.
        left = self._one if spectrum.outputs == 1 else unit(ops, spectrum.apply(self._one))
        spread = spectrum.spread(unit(ops, spectrum.adjoint(left)))
        lefts = ops.where(self._owner == group, left[0], 0.0)
        return list(vectors), *real_parts(ops, lefts, spread[0, 0])


def real_parts(ops: Ops, left: Array, spread: Array) -> tuple[Array, Array]:
    """Re(u^H A(w) v) as two real terms, from u as (groups, 2 out) and v spread as (2 taps, in)."""
    lefts = ops.swapaxes(ops.reshape(left, (left.shape[0], 2, -1)), 0, 1)
    return ops.reshape(lefts, (2, -1)), ops.reshape(spread, (2, -1, spread.shape[-1]))


def follower(
    ops: Ops, like: Array, shape: Sequence[int], operator: Convolution, offsets_an_axis: int = 3
) -> Cells | Thin:
    """For a kernel of `shape` (out, in / groups, *taps). More offsets come closer to each peak."""
    outputs, taps = shape[0] // operator.groups, tuple(shape[2:])
    if outputs == 1 or shape[1] * math.prod(operator.phases) == 1:
        table = mixing_table(taps, operator.phases, max(offsets_an_axis, 5))
        return Thin(ops, like, table, operator.groups)
    table = mixing_table(taps, operator.phases, offsets_an_axis)
    return Cells(ops, like, table, operator.groups, outputs)


@functools.cache
def mixing_table(
    taps: tuple[int, ...], phases: tuple[int, ...], offsets_an_axis: int
) -> np.ndarray:
    """`tap_mixing` at each offset in each cell, centre first: (cells, offsets, ...)."""
    sides = folded_taps(taps, phases)
    # With fewer cells, training grows a second peak in one, which its vector does not follow.
    cells = tuple(max(_FEWEST_CELLS, 3 * (side - 1)) if side > 1 else 1 for side in sides)
    steps = np.fft.fftfreq(offsets_an_axis)
    offsets = list(itertools.product(*(steps if side > 1 else [0] for side in sides)))
    frequencies = half_grid(cells)[:, None] + 2 * np.pi * np.array(offsets) / cells
    return tap_mixing(taps, phases, frequencies).astype(np.float32)
