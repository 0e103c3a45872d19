"""Power vectors for one weight: a single one for a matrix, one a frequency for a convolution."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from slopecap.bounds.norm import (
    Spectral,
    Terms,
    as_matrix,
    multiplier,
    needs_frequencies,
    taps_outermost,
    wave_terms,
)
from slopecap.bounds.ops import TORCH
from slopecap.maths.operators import Convolution
from slopecap.maths.power import power_iteration, unit
from slopecap.maths.spectrum import Spectrum, folded_taps, half_grid, tap_mixing

# Added to the vectors before each use, so that none stays at zero or blind to a direction.
_NUDGE = 1e-3
_FEWEST_CELLS = 4


def noise(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The same random values each time, leaving the user's random state alone."""
    values = np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)
    return torch.from_numpy(values).to(like)


class MatrixPower:
    def __init__(self, weight: Tensor) -> None:
        self._nudge = _NUDGE * unit(TORCH, noise((len(weight),), weight))

    def start(self) -> list[Tensor]:
        return [self._nudge]

    def advance(
        self, weight: Tensor, vectors: list[Tensor], rounds: int
    ) -> tuple[list[Tensor], Terms]:
        matrix = as_matrix(weight)
        apply, adjoint = multiplier(matrix), multiplier(matrix.T)
        left = power_iteration(TORCH, apply, adjoint, vectors[0] + self._nudge, rounds)
        return [left], ((left, unit(TORCH, adjoint(left))),)


class ConvolutionPower:
    """The frequencies are cut into coarse cells, and each cell's vector climbs to its peak."""

    def __init__(self, weight: Tensor, operator: Convolution) -> None:
        self._groups = operator.groups
        table = _mixing_table(tuple(weight.shape[2:]), operator.phases, offsets_an_axis=3)
        self._mixing = torch.from_numpy(table).to(weight)
        shape = (self._groups, len(table), 2 * len(weight) // self._groups)
        self._nudge = _NUDGE * unit(TORCH, noise(shape, weight))
        self._cells = torch.arange(len(table), device=weight.device)
        self._owner = torch.arange(self._groups, device=weight.device)[:, None]

    def start(self) -> list[Tensor]:
        return [self._nudge, torch.zeros_like(self._nudge[..., 0], dtype=torch.long)]

    def advance(
        self, weight: Tensor, vectors: list[Tensor], rounds: int
    ) -> tuple[list[Tensor], Terms]:
        left, offset = vectors
        kernel = taps_outermost(weight, self._groups)
        spectrum = Spectrum(TORCH, kernel, self._mixing[self._cells, offset])
        left = power_iteration(TORCH, spectrum.apply, spectrum.adjoint, left + self._nudge, rounds)

        rights = self._mixing.flatten(1, 2) @ spectrum.per_tap(left)
        rights = rights.view(*offset.shape, self._mixing.shape[1], -1)
        gains, offset = TORCH.length(rights)[..., 0].max(-1)
        best = gains.argmax()[None]  # kept as a tensor: reading it would stall an accelerator
        group, cell = best // len(self._cells), best % len(self._cells)
        mixing = self._mixing[cell, offset[group, cell]][0]
        right = unit(TORCH, rights[group, cell, offset[group, cell]])
        spread = mixing.T @ right.view(len(mixing), -1)
        return [left, offset], wave_terms(left[group, cell] * (self._owner == group), spread)


class ThinConvolutionPower:
    """Where A(w) is one row or column, as in a depthwise layer, its norm is just its length."""

    def __init__(self, weight: Tensor, operator: Convolution) -> None:
        self._groups = operator.groups
        table = _mixing_table(tuple(weight.shape[2:]), operator.phases, offsets_an_axis=5)
        self._mixing = torch.from_numpy(table).to(weight).flatten(0, 1)
        self._on_real_taps = self._mixing.chunk(2, -1)[0].flatten(0, 1).contiguous()
        self._one = weight.new_tensor([[[1, 0]]])
        self._owner = torch.arange(self._groups, device=weight.device)[:, None]

    def start(self) -> list[Tensor]:
        return [self._owner[0]]

    def advance(
        self, weight: Tensor, vectors: list[Tensor], rounds: int
    ) -> tuple[list[Tensor], Terms]:
        entries = weight.reshape(-1, self._on_real_taps.shape[1]) @ self._on_real_taps.T
        entries = entries.view(self._groups, -1, len(self._mixing), self._mixing.shape[1])
        best = entries.square().sum(1).sum(-1).argmax()[None]
        group, frequency = best // len(self._mixing), best % len(self._mixing)
        kernel = taps_outermost(weight, self._groups)[group]
        spectrum = Spectrum(TORCH, kernel, self._mixing[frequency])
        # One side has a single entry, so starting there is exact.
        left = self._one if spectrum.outputs == 1 else unit(TORCH, spectrum.apply(self._one))
        spread = spectrum.spread(unit(TORCH, spectrum.adjoint(left)))
        return vectors, wave_terms(left[0] * (self._owner == group), spread[0, 0])


def power_for(
    weight: Tensor, operator: Spectral
) -> MatrixPower | ConvolutionPower | ThinConvolutionPower:
    if not needs_frequencies(operator, weight.shape):
        return MatrixPower(weight)
    assert isinstance(operator, Convolution)
    if len(weight) == operator.groups or weight.shape[1] * math.prod(operator.phases) == 1:
        return ThinConvolutionPower(weight, operator)
    return ConvolutionPower(weight, operator)


@functools.cache
def _mixing_table(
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
