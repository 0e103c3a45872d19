"""A convolution in the frequency domain.

With its stride folded into the input channels, a kernel is one complex matrix a frequency,
A(w) = sum over t of K_t exp(i w t). The largest singular value over all w is the layer's norm
on an unlimited input, and bounds it at every size under zero padding.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from slopecap.maths.operators import Convolution, Matrix
from slopecap.maths.ops import Array, Ops


def folded_taps(taps: tuple[int, ...], phases: tuple[int, ...]) -> tuple[int, ...]:
    """The kernel's side once each residue of the stride has become a channel."""
    return tuple(math.ceil(k / s) for k, s in zip(taps, phases, strict=True))


def needs_frequencies(operator: Matrix | Convolution, shape: Sequence[int]) -> bool:
    """False where the flattened kernel is the whole story, as in 1x1 and patch convolutions."""
    if isinstance(operator, Matrix):
        return False
    return operator.groups > 1 or math.prod(folded_taps(tuple(shape[2:]), operator.phases)) > 1


def half_grid(points: tuple[int, ...]) -> np.ndarray:
    """One of each pair w, -w of a regular grid: a real kernel has the same norm at both."""
    kept = [
        index
        for index in itertools.product(*map(range, points))
        if index <= tuple(-i % n for i, n in zip(index, points, strict=True))
    ]
    return 2 * np.pi * np.array(kept) / points


def tap_mixing(
    taps: tuple[int, ...], phases: tuple[int, ...], frequencies: np.ndarray
) -> np.ndarray:
    """Real matrices (..., 2 residues, 2 taps) that sum each residue's taps with exp(-i w t).

    A complex vector is stored as its real part followed by its imaginary part.
    """
    position = np.indices(taps).reshape(len(taps), -1)
    shift, residue = np.divmod(position, np.array(phases)[:, None])
    residue_index = np.ravel_multi_index(tuple(residue), residue.max(axis=1) + 1)
    member = residue_index == np.arange(residue_index.max() + 1)[:, None]
    angle = (frequencies @ shift)[..., None, :]
    cos, sin = member * np.cos(angle), member * np.sin(angle)
    return np.block([[cos, sin], [-sin, cos]])


class Spectrum:
    """Products with A(w) at many frequencies, without forming the matrices.

    `kernel` is (groups, out, taps * in) with taps outermost and `mixing` is (..., frequencies,
    2 residues, 2 taps). Vectors are (groups, frequencies, size).
    """

    def __init__(self, ops: Ops, kernel: Array, mixing: Array) -> None:
        self.ops, self.kernel, self.mixing = ops, kernel, mixing
        self.groups, self.outputs, self.columns = kernel.shape
        self.frequencies, self.mixed, self.unmixed = mixing.shape[-3:]
        self._kernel_t = ops.swapaxes(kernel, -1, -2)
        self._mixing_t = ops.swapaxes(mixing, -1, -2)

    def apply(self, right: Array) -> Array:
        taps = self.ops.reshape(self.spread(right), (self.groups, -1, self.columns))
        return self.ops.reshape(taps @ self._kernel_t, (self.groups, self.frequencies, -1))

    def adjoint(self, left: Array) -> Array:
        right = self.mixing @ self.per_tap(left)
        return self.ops.reshape(right, (self.groups, self.frequencies, -1))

    def per_tap(self, left: Array) -> Array:
        """K_t^T left for every tap: (groups, frequencies, 2 taps, in)."""
        taps = self.ops.reshape(left, (self.groups, -1, self.outputs)) @ self.kernel
        return self.ops.reshape(taps, (self.groups, self.frequencies, self.unmixed, -1))

    def spread(self, right: Array) -> Array:
        """What each tap reads of the wave `right`: (groups, frequencies, 2 taps, in)."""
        shape = (self.groups, self.frequencies, self.mixed, -1)
        return self._mixing_t @ self.ops.reshape(right, shape)
