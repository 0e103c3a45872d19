"""The compositional bound on dense layers with elementwise activations between them.

For a unit change of the input, the change at each layer lies in an ellipsoid {S^(1/2) u}. A weight
turns S into W S W^T. An activation with slopes within r of m turns it into

    r^2 T + m^2 (S + S (T - S)^-1 S),    for any diagonal T above S.

For slopes in [0, 1], T = 2 lambda_max(S) I gives ECLipsE-Fast (Xu and Sivaranjani, 2024). Here
descent chooses every diagonal, and a second pass proves the result with rounding allowed for.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING, Ceiling
from slopecap.bounds.graph import Activation, Chain, Dense
from slopecap.bounds.magnitude import root_of_sum, times

_MOST_STEPS = 60
_WORK = 3e9  # in cubed widths, over all steps
_FIRST_STEP = 0.2
_LEAST_ROOM = 1e-3  # between T and S
_SOFT_MAXIMUM = 32  # the descent lowers this norm of the last eigenvalues, as the largest has kinks


class Ellipsoid(NamedTuple):
    """S = `scale` * `matrix`."""

    matrix: Tensor
    scale: Decimal

    def radius(self) -> Decimal:
        ceiling = Ceiling()
        ceiling.raise_over(self.matrix[None])
        return root_of_sum([times(self.scale, ceiling.bound)])

    def widths(self, rows: Tensor) -> Tensor:
        """The reach of `matrix` along e_i - e_j, for each i in `rows` and every j."""
        return _widths(self.matrix.diagonal(), self.matrix[rows], rows)


def row_distances(layer: Dense, rows: Tensor) -> Tensor:
    """The widths of the unit ball's image, without a matrix of all pairs of outputs."""
    weight = layer.weight.double()
    return _widths(weight.square().sum(1) + _gram_error(layer), weight[rows] @ weight.T, rows)


def _widths(diagonal: Tensor, entries: Tensor, rows: Tensor) -> Tensor:
    return (diagonal + diagonal[rows, None] - 2 * entries + 16 * ROUNDING * diagonal.max()).sqrt()


def _gram_error(layer: Dense) -> float:
    """Bounds the norm of the error in W W^T, from rounding and from the weight's own."""
    size = float(layer.weight.double().norm())
    rounding = (2 * layer.weight.shape[1] + 16) * ROUNDING * size**2
    return rounding + layer.error * (2 * size + layer.error) + 1e-300


def ellipsoids(chain: Chain, effort: float, tick: Callable[[float], None]) -> list[Ellipsoid]:
    """Proven, after each layer. The list stops short where rounding defeats the proof."""
    layers = [step.op for step in chain.layers if isinstance(step.op, Dense)]
    found = [through_weight(None, layers[0])]
    choices = _optimise(found[0].matrix, layers[1:], chain.activations, effort, tick)
    for layer, slopes, choice in zip(layers[1:], chain.activations, choices, strict=True):
        matrix = _prove_activation(found[-1].matrix, slopes, choice)
        if matrix is None:
            break
        found.append(through_weight(Ellipsoid(matrix, found[-1].scale), layer))
    return found


def through_weight(before: Ellipsoid | None, layer: Dense) -> Ellipsoid:
    """`before` is the unit ball if None."""
    weight = layer.weight.double()
    inner, scale = (None, Decimal(1)) if before is None else before
    matrix = weight @ weight.T if inner is None else weight @ inner @ weight.T
    matrix = (matrix + matrix.T) / 2
    stretch = 1.0 if inner is None else float(inner.norm())
    matrix.diagonal().add_(stretch * _gram_error(layer) + 1e-300)
    largest = float(matrix.diagonal().max())
    return Ellipsoid(matrix / largest, times(scale, largest))


def _diagonal(matrix: Tensor, choice: Tensor) -> Tensor:
    """T, from the logarithms of its shape and, last, of its room above S."""
    shape = choice[:-1].exp()
    shrink = shape.rsqrt()
    top = torch.linalg.eigvalsh(matrix * shrink * shrink[:, None])[-1]
    return shape * top * (1 + _LEAST_ROOM + choice[-1].exp())


def _centre_and_radius(slopes: Activation) -> tuple[float, float]:
    centre, radius = (slopes.high + slopes.low) / 2, (slopes.high - slopes.low) / 2
    return centre, radius + 4 * ROUNDING * (abs(centre) + radius)


def _bulge(matrix: Tensor, diagonal: Tensor) -> Tensor:
    """S (T - S)^-1 S."""
    factor = torch.linalg.cholesky_ex(diagonal.diag() - matrix).L
    half = torch.linalg.solve_triangular(factor, matrix, upper=False)
    return half.T @ half


def _prove_activation(matrix: Tensor, slopes: Activation, choice: Tensor) -> Tensor | None:
    # B >= S (T - S)^-1 S exactly when [[T - S, S], [S, B]] has no negative eigenvalue.
    diagonal, eye = _diagonal(matrix, choice), torch.eye(len(matrix), dtype=torch.float64)
    largest = float(diagonal.max() + _bulge(matrix, diagonal).diagonal().max())
    margin = 8 * (2 * len(matrix) + 2) ** 2 * ROUNDING * largest
    bulge = _bulge(matrix, diagonal)
    bulge = (bulge + bulge.T) / 2 + 2 * margin * eye
    diagonal = diagonal + 2 * margin
    blocks = [[diagonal.diag() - matrix, matrix], [matrix, bulge]]
    whole = torch.cat([torch.cat(row, dim=1) for row in blocks])
    whole.diagonal().sub_(margin)
    if not whole.isfinite().all() or torch.linalg.cholesky_ex(whole).info != 0:
        return None
    centre, radius = _centre_and_radius(slopes)
    return centre**2 * (matrix + bulge + margin * eye) + radius**2 * (diagonal + margin).diag()


def _optimise(
    start: Tensor,
    layers: list[Dense],
    activations: tuple[Activation, ...],
    effort: float,
    tick: Callable[[float], None],
) -> list[Tensor]:
    """The best choices seen. The first is ECLipsE-Fast's, so the result is never above that."""
    weights = [layer.weight.double() for layer in layers]
    sizes = [weight.shape[1] + 1 for weight in weights]
    work = sum(size**3 for size in sizes) + len(weights[-1]) ** 3
    steps = int(effort * min(_MOST_STEPS, _WORK / work))
    choices = torch.zeros(sum(sizes), dtype=torch.float64, requires_grad=True)
    best, lowest = choices.detach().clone(), torch.inf
    mean, square = torch.zeros_like(best), torch.zeros_like(best)
    for done in range(steps if steps > 1 else 0):
        tick(done / steps)
        with torch.enable_grad():
            matrix, logarithm = start, start.new_zeros(())
            for weight, slopes, choice in zip(
                weights, activations, choices.split(sizes), strict=True
            ):
                (centre, radius), diagonal = _centre_and_radius(slopes), _diagonal(matrix, choice)
                matrix = centre**2 * (matrix + _bulge(matrix, diagonal))
                matrix = weight @ (matrix + radius**2 * diagonal.diag()) @ weight.T
                size = matrix.detach().diagonal().max()
                matrix, logarithm = matrix / size, logarithm + size.log()
                if not matrix.isfinite().all():
                    return list(best.split(sizes))
            values = torch.linalg.eigvalsh(matrix)
            (gradient,) = torch.autograd.grad(values.norm(_SOFT_MAXIMUM).log(), choices)
        reached = float(logarithm + values[-1].detach().log())
        if reached < lowest:
            best, lowest = choices.detach().clone(), reached
        # Adam, written out because torch's optimisers take seconds to import.
        mean.lerp_(gradient.nan_to_num(), 0.3)
        square.lerp_(gradient.nan_to_num().square(), 0.05)
        direction = mean / (1 - 0.7 ** (done + 1))
        direction /= (square / (1 - 0.95 ** (done + 1))).sqrt() + 1e-12
        choices.data -= _FIRST_STEP * (1 - done / steps) * direction
    return list(best.split(sizes))
