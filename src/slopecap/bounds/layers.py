"""Proven bounds on the norm of a matrix, or of a convolution at every input size."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING, Ceiling
from slopecap.bounds.norm import (
    Norm,
    Spectral,
    Terms,
    as_matrix,
    padding_gain,
    scaled,
    taps_outermost,
    wave_terms,
)
from slopecap.bounds.ops import TORCH
from slopecap.bounds.series import cover
from slopecap.maths.operators import Convolution
from slopecap.maths.power import unit
from slopecap.maths.spectrum import Spectrum, folded_taps, needs_frequencies, tap_mixing
from slopecap.maths.waves import real_parts

# How far above the truth a convolution's bound may lie: the first that fits the work allowed.
_SLACKS = (0.002, 0.005, 0.015)
_WORK_FOR_TIGHTER_SLACK = 4e6
_ROWS_A_BLOCK = 512


def prove_norm(weight: Tensor, operator: Spectral) -> Norm:
    """An upper bound that depends on the weight alone, given with its rows first.

    The terms are float64 on the CPU. A weight that is not finite gets NaN.
    """
    weight = weight.detach().cpu().double()
    size = float(weight.abs().max())
    spatial = needs_frequencies(operator, weight.shape)
    if not 0 < size < math.inf:
        term = tuple(map(weight.new_zeros, as_matrix(weight).shape))
        return Norm(0.0 if size == 0 else math.nan, ((term[0], term[1]),) * (1 + spatial))
    weight = weight / size  # so that squares neither overflow nor vanish
    if spatial:
        assert isinstance(operator, Convolution)
        value, terms = _prove_convolution(weight, operator)
    else:
        value, terms = _prove_matrix(as_matrix(weight))
    gain = padding_gain(operator, weight.shape)
    return Norm(value * size * gain, scaled(terms, gain))


def _prove_matrix(matrix: Tensor) -> tuple[float, Terms]:
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    ceiling = Ceiling()
    ceiling.raise_over(_gram(wide)[None])
    assert ceiling.vector is not None
    short, long = ceiling.vector.clone(), unit(TORCH, ceiling.vector @ wide)
    term = (short, long) if wide is matrix else (long, short)
    return norm_under(ceiling, wide[None, None]), (term,)


def _gram(wide: Tensor) -> Tensor:
    """W W^T, with the blocks above the diagonal copied from those below it."""
    gram = wide.new_empty(len(wide), len(wide))
    for start in range(0, len(wide), _ROWS_A_BLOCK):
        end = start + _ROWS_A_BLOCK
        gram[start:end, :end] = block = wide[start:end] @ wide[:end].T
        gram[:start, start:end] = block[:, :start].T
    return gram


def norm_under(ceiling: Ceiling, kernel: Tensor) -> float:
    """From eigenvalue to norm, allowing for the rounding in the Gram matrices' sums."""
    taps = math.prod(kernel.shape[:-3])
    summands = kernel.shape[-1] + 32 * taps + 64
    return math.sqrt(ceiling.bound + summands * ROUNDING * taps * float(kernel.square().sum()))


def _prove_convolution(weight: Tensor, operator: Convolution) -> tuple[float, Terms]:
    """Bound every frequency by the largest value that a sharpened kernel takes on a grid."""
    taps = tuple(weight.shape[2:])
    sides = folded_taps(taps, operator.phases)
    points = every_size_grid(weight, operator)
    per_axis = [
        _sharpening(side, count)[np.arange(k) // stride]
        for k, stride, side, count in zip(taps, operator.phases, sides, points, strict=True)
    ]
    sharpening = torch.from_numpy(functools.reduce(np.multiply.outer, per_axis))
    sharpened = weight * sharpening
    wide, tall = widest(fold(sharpened, operator))
    ceiling, group, frequency = cover(wide, points)
    assert ceiling.vector is not None
    mixing = torch.from_numpy(tap_mixing(taps, operator.phases, np.array([frequency])))
    mixing = mixing * sharpening.flatten().repeat(2)
    spectrum = Spectrum(TORCH, taps_outermost(weight, operator.groups)[group, None], mixing)
    # For a tall A the Gram matrix was A^T conj(A), whose eigenvector is conj(v).
    vector = torch.cat([ceiling.vector.real, ceiling.vector.imag * (-1 if tall else 1)])[None, None]
    left = unit(TORCH, spectrum.apply(vector)) if tall else vector
    spread = spectrum.spread(unit(TORCH, spectrum.adjoint(left)))
    in_group = weight.new_zeros(operator.groups, left.shape[-1])
    in_group[group] = left[0, 0]
    return norm_under(ceiling, wide), wave_terms(*real_parts(TORCH, in_group, spread[0, 0]))


def _sharpening(side: int, points: int) -> np.ndarray:
    """Tap factors that make the maximum over `points` frequencies bound the maximum over all.

    P(x) = |sum of s_a exp(i a x)|^2 is never negative, and its Fourier coefficients are the
    autocorrelation k of s. Centre the taps at t = 2 j - (side - 1), put x = w / 2 and divide tap t
    by k(t). If s is short enough to rule out aliasing, A at any x is the P-weighted mean of the
    sharpened A at the 2 * points grid values of x, and a mean is no longer than its longest term.
    A half sine wave for s keeps k nearest to 1.
    """
    count = 2 * points - side + 1
    wave = np.sin(np.pi * np.arange(1, count + 1) / (count + 1))
    lags = np.abs(2 * np.arange(side) - (side - 1))
    return wave @ wave / np.array([wave[lag:] @ wave[: count - lag] for lag in lags])


def work_a_point(weight: Tensor, operator: Convolution) -> int:
    smaller = min(len(weight) // operator.groups, weight.shape[1] * math.prod(operator.phases))
    return operator.groups * (smaller + 4) ** 2


def every_size_grid(weight: Tensor, operator: Convolution) -> tuple[int, ...]:
    """Points an axis. The outermost tap's factor is about 1 + (pi (side - 1) / 2 points)^2 / 2."""
    sides = folded_taps(tuple(weight.shape[2:]), operator.phases)
    axes = sum(side > 1 for side in sides)
    for slack in _SLACKS:
        density = math.pi / 2 * math.sqrt(axes / (2 * slack))
        points = tuple(max(1, math.ceil((side - 1) * density)) for side in sides)
        if math.prod(points) / 2 * work_a_point(weight, operator) <= _WORK_FOR_TIGHTER_SLACK:
            break
    return points


def widest(kernel: Tensor) -> tuple[Tensor, bool]:
    """Transposed if that makes its Gram matrices smaller, and whether it was."""
    tall = kernel.shape[-2] > kernel.shape[-1]
    return (kernel.mT if tall else kernel), tall


def fold(weight: Tensor, operator: Convolution) -> Tensor:
    """The stride-1 kernel with the same norm: (*sides, groups, out, residues * in)."""
    taps = tuple(weight.shape[2:])
    residues = tuple(map(min, taps, operator.phases))
    sides = folded_taps(taps, operator.phases)
    split = [n for pair in zip(sides, residues, strict=True) for n in pair]
    padded = weight.new_zeros(*weight.shape[:2], *map(int.__mul__, sides, residues))
    padded[tuple(map(slice, weight.shape))] = weight
    padded = padded.reshape(*weight.shape[:2], *split)
    order = (*range(2, padded.dim(), 2), 0, *range(3, padded.dim(), 2), 1)
    return padded.permute(order).reshape(
        *sides, operator.groups, len(weight) // operator.groups, -1
    )
