"""Whitened gradient steps, after Shampoo (Gupta, Koren and Singer, 2018).

A weight's gradient is whitened along each of its axes (outputs, inputs, taps) and scaled to a
fixed size. Directions with faint gradients then learn about as fast as the loud ones.
"""

import torch
from torch import Tensor

from slopecap.maths.ops import TINY

_EXPONENT = 0.4
_DAMPING = 0.02  # added to eigenvalues whose mean is 1
_NEW_SHARE = 0.15
_UPDATES_BETWEEN_STATISTICS, _UPDATES_BETWEEN_ROOTS = 4, 20
_LONGEST_WHITENED_AXIS = 512


class Shampoo:
    """For one dense or convolution weight. The products are taken in `dtype`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._weight, self._dtype = weight, dtype
        self._shape = weight.flatten(2).shape if weight.dim() > 2 else weight.shape
        sides = {axis: n for axis, n in enumerate(self._shape) if 1 < n <= _LONGEST_WHITENED_AXIS}
        self._covariances = {axis: weight.new_zeros(n, n) for axis, n in sides.items()}
        self._roots = {axis: weight.new_zeros(n, n, dtype=dtype) for axis, n in sides.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, so that copying into them restores the state."""
        return {f"covariance{axis}": value for axis, value in self._covariances.items()} | {
            f"root{axis}": value for axis, value in self._roots.items()
        }

    def update(self, number: int, rate: float) -> None:
        """Move each entry by `rate` on average (root mean square). `number` counts from 1."""
        assert self._weight.grad is not None
        step = self._weight.grad.to(self._dtype).reshape(self._shape)
        if number < _UPDATES_BETWEEN_ROOTS or number % _UPDATES_BETWEEN_STATISTICS == 0:
            self._observe(step, max(1 / number, _NEW_SHARE))
        if number <= _UPDATES_BETWEEN_STATISTICS or number % _UPDATES_BETWEEN_ROOTS == 0:
            self._take_roots()
        for axis, root in self._roots.items():
            if axis == step.dim() - 1:
                step = step @ root
            elif axis == 0:
                step = (root @ step.flatten(1)).view(self._shape)
            else:
                step = root.expand(len(step), -1, -1).bmm(step)
        step = step.float().view(self._weight.shape)
        flat = step.view(-1)
        self._weight.addcmul_(
            step, (flat.dot(flat) + TINY**2).rsqrt(), value=-rate * len(flat) ** 0.5
        )

    def _observe(self, gradient: Tensor, share: float) -> None:
        for axis, covariance in self._covariances.items():
            rows = gradient.movedim(axis, 0).flatten(1)
            latest = (rows @ rows.T).float()
            covariance.lerp_(latest / (latest.trace() / len(latest) + TINY**2), share)

    def _take_roots(self) -> None:
        for axis, covariance in self._covariances.items():
            # MPS has no eigh. A diverged run is left for the loop to report.
            matrix = (covariance.cpu() if covariance.is_mps else covariance).nan_to_num(0, 0, 0)
            matrix.diagonal().add_(_DAMPING)
            values, vectors = torch.linalg.eigh(matrix)
            self._roots[axis].copy_(vectors * values.clamp_min(_DAMPING) ** -_EXPONENT @ vectors.T)
