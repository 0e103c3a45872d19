"""Limiting norms without changing the forward pass: penalties, and clipping after a step."""

import weakref
from collections.abc import MutableMapping

import torch
from torch import Tensor, nn

from slopecap.bounds.layers import prove_norm
from slopecap.bounds.norm import rows_first
from slopecap.bounds.ops import TORCH
from slopecap.config.patterns import Caps, Patterns, check_threshold
from slopecap.errors import SlopecapError, check_choice
from slopecap.maths.caps import capping_scale, exact_norm, excess, frobenius
from slopecap.maths.operators import Convolution, Matrix
from slopecap.nn.gauge import Gauge, differentiable
from slopecap.nn.precision import plain_arithmetic, working_copy
from slopecap.nn.selection import Weight, select

_kept_gauges: MutableMapping[nn.Module, dict[object, Gauge]] = weakref.WeakKeyDictionary()


def spectral_norm(matrix: Tensor) -> Tensor:
    """The largest singular value, converged, as a scalar whose gradient is u v^T."""
    if matrix.dim() != 2 or not matrix.is_floating_point() or not matrix.numel():
        raise SlopecapError(
            f"spectral_norm takes a real floating-point matrix, not {matrix.dtype} of shape "
            f"{tuple(matrix.shape)}. For a kernel's flattened norm, pass kernel.flatten(1)."
        )
    with plain_arithmetic(matrix.device):
        norm = prove_norm(matrix, Matrix()).like(working_copy(matrix))
    return differentiable(matrix, norm)


class LayerNorms:
    """The norms of a model's raw weights, with the power vectors that spectral ones need."""

    def __init__(self, model: nn.Module, norm: str, cap: Caps, exclude: Patterns, conv: str):
        self.norm, self._by_length = norm, conv == "kernel"
        self.selection = select(model, cap, exclude, conv)
        self.weights = self.selection.distinct
        if not (self.selection.included if norm == "max" else self.weights):
            raise SlopecapError("This model has no weight to limit.")
        self.gauges = {
            weight.key: Gauge(weight.operator)
            for weight in self.weights
            if norm == "spectral" and isinstance(weight.operator, Matrix | Convolution)
        }

    def _norm_of(self, weight: Weight, thorough: bool = False) -> Tensor:
        if self.norm == "frobenius":
            return frobenius(TORCH, weight.raw.to(working_copy(weight.raw).dtype))
        gauge = self.gauges.get(weight.key)
        if gauge is None:
            return exact_norm(TORCH, weight.raw, weight.operator, self._by_length).max()
        matrix = rows_first(weight.raw, gauge.operator)
        return gauge.settle(matrix) if thorough else gauge.sigma(matrix, proven=False)


class WeightPenalty(LayerNorms):
    """Calling it gives the sum over the model's layers of max(norm - above, 0)^2.

    `norm` is "spectral" (an estimate, from power vectors kept between calls) or "frobenius",
    which at above=0 is L2 regularisation. `exclude` and `conv` are as in `constrain`.
    """

    def __init__(
        self,
        model: nn.Module,
        norm: str = "spectral",
        above: float = 0.0,
        *,
        exclude: Patterns = (),
        conv: str = "true",
    ) -> None:
        check_choice("norm", norm, "spectral", "frobenius")
        check_threshold(above)
        super().__init__(model, norm, 1.0, exclude, conv)
        self.above = above

    def __call__(self) -> Tensor:
        norms = torch.stack([self._norm_of(weight) for weight in self.weights])
        return excess(TORCH, norms, self.above)


class Projection(LayerNorms):
    """`project` for one model, as an object that holds its own power vectors."""

    def __init__(
        self,
        model: nn.Module,
        norm: str,
        cap: Caps,
        exclude: Patterns = (),
        conv: str = "true",
        shrink_only: bool = True,
    ) -> None:
        check_choice("norm", norm, "max", "frobenius", "spectral")
        super().__init__(model, norm, cap, exclude, conv)
        self._shrink_only = shrink_only

    @torch.no_grad()
    def __call__(self) -> None:
        if self.norm == "max":
            for parameter, limit in self.selection.included:
                parameter.clamp_(-limit, limit)
            return
        for weight in self.weights:
            norm = self._norm_of(weight, thorough=True)
            weight.raw.mul_(capping_scale(TORCH, norm, weight.cap, self._shrink_only))


def project(
    model: nn.Module,
    norm: str = "max",
    cap: Caps = 0.01,
    *,
    exclude: Patterns = (),
    conv: str = "true",
    shrink_only: bool = True,
) -> None:
    """Bring the weights back under `cap`, in place. Call it after each optimiser step.

    "max" clips every parameter, biases too, to [-cap, cap]. "frobenius" and "spectral" scale down
    each weight whose norm is above the cap, or scale it either way if `shrink_only` is false.
    The spectral norm is an estimate, from power vectors kept between calls.
    """
    projection = Projection(model, norm, cap, exclude, conv, shrink_only)
    kept = _kept_gauges.setdefault(model, {})
    for key, gauge in projection.gauges.items():
        projection.gauges[key] = kept.setdefault((key, gauge.operator), gauge)
    projection()
