"""Power vectors for one weight: a single one for a matrix, one a frequency for a convolution."""

from torch import Tensor

from slopecap.bounds.norm import Spectral, Terms, as_matrix, multiplier, taps_outermost, wave_terms
from slopecap.bounds.ops import TORCH
from slopecap.maths.operators import Convolution
from slopecap.maths.power import nudge, power_iteration, unit
from slopecap.maths.spectrum import needs_frequencies
from slopecap.maths.waves import follower


class MatrixPower:
    def __init__(self, weight: Tensor) -> None:
        self._nudge = TORCH.constant(nudge((len(weight),)), weight)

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
    def __init__(self, weight: Tensor, operator: Convolution) -> None:
        self._groups = operator.groups
        self._follower = follower(TORCH, weight, weight.shape, operator)

    def start(self) -> list[Tensor]:
        return self._follower.start()

    def advance(
        self, weight: Tensor, vectors: list[Tensor], rounds: int
    ) -> tuple[list[Tensor], Terms]:
        kernel = taps_outermost(weight, self._groups)
        vectors, lefts, rights = self._follower.advance(kernel, vectors, rounds)
        return vectors, wave_terms(lefts, rights)


def power_for(weight: Tensor, operator: Spectral) -> MatrixPower | ConvolutionPower:
    if isinstance(operator, Convolution) and needs_frequencies(operator, weight.shape):
        return ConvolutionPower(weight, operator)
    return MatrixPower(weight)
