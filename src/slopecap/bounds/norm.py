"""A weight's norm together with its derivative, and the views of a weight that both need."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from slopecap.maths.operators import Convolution, Matrix

_WORTH_TWO_THREADS = 2**18  # entries

Spectral: TypeAlias = Matrix | Convolution

# Pairs (u, v). Their outer products sum to a matrix with the shape of `as_matrix(weight)`.
Terms: TypeAlias = tuple[tuple[Tensor, Tensor], ...]


class Norm(NamedTuple):
    """`value` is the sum of u^T W v over `terms`; with them constant, that gives its gradient."""

    value: float | Tensor
    terms: Terms

    def like(self, weight: Tensor) -> "Norm":
        return Norm(self.value, tuple((u.to(weight), v.to(weight)) for u, v in self.terms))


def rows_first(weight: Tensor, operator: Spectral) -> Tensor:
    """Its own inverse."""
    if isinstance(operator, Matrix) and operator.row_axis:
        return weight.transpose(0, operator.row_axis)
    return weight


def as_matrix(weight: Tensor) -> Tensor:
    return weight if weight.dim() == 2 else weight.reshape(weight.shape[0], -1)


def multiplier(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """`matrix.mv`, in two halves if it is large: MKL gives one such product a single thread."""
    if matrix.numel() < _WORTH_TWO_THREADS or not matrix.is_cpu or len(matrix) % 2:
        return matrix.mv
    halves = matrix.unflatten(0, (2, -1)).mT
    return lambda vector: vector.expand(2, 1, -1).bmm(halves).view(-1)


def bilinear(matrix: Tensor, terms: Terms) -> Tensor:
    total = None
    for left, right in terms:
        term = left.dot(matrix.mv(right) if matrix.requires_grad else multiplier(matrix)(right))
        total = term if total is None else total + term
    assert total is not None
    return total


def scaled(terms: Terms, factor: float) -> Terms:
    return terms if factor == 1 else tuple((left * factor, right) for left, right in terms)


def padding_gain(operator: Spectral, shape: torch.Size) -> float:
    return 1.0 if isinstance(operator, Matrix) else operator.padding_gain(tuple(shape[2:]))


def taps_outermost(weight: Tensor, groups: int) -> Tensor:
    """The kernel as `maths.spectrum.Spectrum` takes it."""
    return weight.movedim(1, -1).reshape(groups, weight.shape[0] // groups, -1)


def wave_terms(lefts: Tensor, rights: Tensor) -> Terms:
    """From a wave as `maths.waves` gives it."""
    return tuple((u.clone(), v.clone()) for u, v in zip(lefts, rights.mT.flatten(1), strict=True))
