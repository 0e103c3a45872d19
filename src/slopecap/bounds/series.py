"""A kernel's Gram matrices A(w) A(w)^H over a grid of frequencies, and a ceiling on them all.

They form a short Fourier series in the kernel's autocorrelation, so no frequency costs a matrix
product. Kernels come from `layers.fold`, as (*sides, groups, rows, columns).
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING, Ceiling

Batches = Iterator[tuple[list[tuple[float, ...]], Tensor]]

_ENTRIES_AT_ONCE = 2**18
# Screening pays where a factorisation costs more than summing the series term by term.
_MOST_LAGS_A_ROW = 2


def cover(
    kernel: Tensor, points: tuple[int, ...], offset: float = 0.0
) -> tuple[Ceiling, int, tuple[float, ...]]:
    """A ceiling over the frequencies 2 pi (j + offset) / points, with its group and frequency.

    `offset` is 0 or 1/2, so that the grid is its own mirror image and half of it is enough.
    """
    # Shuffled, a running maximum is overtaken only a few times.
    shuffle = np.random.default_rng(0).permutation
    counts = (math.floor(points[0] / 2 - offset) + 1, *points[1:])
    axes = [2 * np.pi * (shuffle(c) + offset) / n for c, n in zip(counts, points, strict=True)]
    lags, ceiling = _autocorrelation(kernel), Ceiling()
    groups, rows = kernel.shape[-3:-1]
    if math.prod(lags.shape[:-3]) <= _MOST_LAGS_A_ROW * rows:
        batches = _screened(lags, axes, ceiling)
    else:
        batches = _sum_series(lags.to(torch.complex128), axes, ())
    peak = 0, (0.0,) * len(points)
    for frequencies, grams in batches:
        raised = ceiling.raise_over(grams.flatten(0, 1))
        if raised is not None:
            peak = raised % groups, frequencies[raised // groups]
    return ceiling, *peak


def _autocorrelation(kernel: Tensor) -> Tensor:
    """Lag l holds the sum of K_(t + l) K_t^T; lag -l is its transpose."""
    sides, (groups, rows, _) = kernel.shape[:-3], kernel.shape[-3:]
    spans = [2 * side - 1 for side in sides]
    lags, middle = kernel.new_zeros(math.prod(spans), groups, rows, rows), math.prod(spans) // 2
    taps = kernel.flatten(0, -4).contiguous()
    places = np.arange(len(lags)).reshape(spans)[tuple(map(slice, sides))].flatten()
    for index, place in enumerate(places):
        later = torch.from_numpy(places[index:] - place + middle)
        lags.index_add_(0, later, taps[index:] @ taps[index].mT)
    lags[:middle] = lags[middle + 1 :].flip(0).mT
    return lags.view(*spans, groups, rows, rows)


def _screened(lags: Tensor, axes: list[np.ndarray], ceiling: Ceiling) -> Batches:
    """Only the frequencies whose Frobenius norm, which is nearly free, exceeds the ceiling.

    That norm is at least the largest eigenvalue. In a trained kernel it rules out most
    frequencies, and the first in its order is usually the peak.
    """
    spans, shape = lags.shape[:-3], lags.shape[-3:]
    frequencies = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    steps = np.indices(spans).reshape(len(spans), -1) - np.array(spans)[:, None] // 2
    angles = torch.from_numpy(frequencies @ steps)
    waves, terms = torch.stack([angles.cos(), angles.sin()], 1), lags.flatten(0, -4).flatten(2)
    squares = torch.zeros(len(waves), dtype=torch.float64, device=lags.device)
    for group in terms.unbind(1):
        products = group @ group.T
        rounding = (group.shape[1] + 64 * len(group)) * len(group) * ROUNDING * products.trace()
        squares = squares.maximum(((waves @ products) * waves).sum((1, 2)) + 2 * rounding)
    norms, order = squares.sqrt().sort(descending=True, stable=True)
    done, most = 0, max(4, _ENTRIES_AT_ONCE // math.prod(shape))
    while (left := max(int((norms > ceiling.bound).sum()), 1) - done) > 0:
        chosen = order[done : done + min(left, done + 1, most)]
        parts = (waves[chosen].flatten(0, 1) @ terms.flatten(1)).view(len(chosen), 2, *shape)
        yield list(map(tuple, frequencies[chosen.numpy()])), torch.complex(*parts.unbind(1))
        done += len(chosen)


def _sum_series(lags: Tensor, axes: list[np.ndarray], fixed: tuple[float, ...]) -> Batches:
    """One axis at a time, and all the remaining ones together once they fit in a batch."""
    entries = math.prod(lags.shape[-3:]) * math.prod(map(len, axes[1:]))
    batch = max(1, _ENTRIES_AT_ONCE // entries)
    for start in range(0, len(axes[0]), batch):
        first = axes[0][start : start + batch]
        sums = _sum_axis(lags, 0, first)
        if entries > _ENTRIES_AT_ONCE and len(axes) > 1:
            yield from _sum_series(sums[0], axes[1:], (*fixed, first[0]))
            continue
        for axis in range(1, len(axes)):
            sums = _sum_axis(sums, axis, axes[axis])
        frequencies = [(*fixed, *rest) for rest in itertools.product(first, *axes[1:])]
        yield frequencies, sums.reshape(-1, *lags.shape[-3:])


def _sum_axis(lags: Tensor, axis: int, frequencies: np.ndarray) -> Tensor:
    reach = lags.shape[axis] // 2
    waves = torch.from_numpy(np.exp(1j * np.outer(frequencies, np.arange(-reach, reach + 1))))
    return torch.tensordot(waves, lags, dims=([1], [axis])).movedim(0, axis)
