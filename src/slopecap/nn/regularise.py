"""Limiting norms without changing the forward pass: penalties, and clipping after a step."""

import math
import weakref

import torch
from torch import Tensor, nn

from slopecap.bounds.layers import prove_norm
from slopecap.bounds.norm import rows_first
from slopecap.errors import SlopecapError
from slopecap.maths.operators import Convolution, Matrix, Operator
from slopecap.nn.gauge import Gauge, differentiable
from slopecap.nn.selection import Caps, Patterns, Weight, select
from slopecap.nn.tracker import Tracker, plain_arithmetic, working_copy
from slopecap.nn.weights import capping_scale, exact_norm

_trackers: weakref.WeakKeyDictionary[nn.Module, dict[object, Tracker]] = weakref.WeakKeyDictionary()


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


class WeightPenalty:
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
        _check_choice(norm, "spectral", "frobenius")
        if not 0 <= above < math.inf:
            raise SlopecapError(f"`above` must be finite and at least 0; got {above}.")
        self.norm, self.above = norm, above
        self._by_length = conv == "kernel"
        self._weights = [
            (weight, Gauge(operator) if isinstance(operator, Matrix | Convolution) else None)
            for weight in select(model, 1.0, exclude, conv).distinct
            for operator in [weight.operator]
        ]
        if not self._weights:
            raise SlopecapError("This model has no weight to penalise.")

    def __call__(self) -> Tensor:
        norms = torch.stack([self._norm_of(weight, gauge) for weight, gauge in self._weights])
        return (norms - self.above).relu().square().sum()

    def _norm_of(self, weight: Weight, gauge: Gauge | None) -> Tensor:
        if self.norm == "frobenius":
            return _frobenius(weight.raw)
        if gauge is None:
            return exact_norm(weight.raw, weight.operator, self._by_length).max()
        return gauge.sigma(rows_first(weight.raw, gauge.operator), proven=False)


@torch.no_grad()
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
    _check_choice(norm, "max", "frobenius", "spectral")
    selection = select(model, cap, exclude, conv)
    if norm == "max":
        for parameter, limit in selection.included:
            parameter.clamp_(-limit, limit)
        return
    for weight in selection.distinct:
        size = _frobenius(weight.raw) if norm == "frobenius" else _estimate(weight, conv)
        weight.raw.mul_(capping_scale(size, weight.cap, shrink_only))


def _estimate(weight: Weight, conv: str) -> Tensor:
    operator: Operator = weight.operator
    if not isinstance(operator, Matrix | Convolution):
        return exact_norm(weight.raw, operator, by_length=conv == "kernel")
    working = rows_first(working_copy(weight.raw), operator)
    trackers = _trackers.setdefault(weight.layer, {})
    key = (weight.name, operator, working.shape, working.dtype, working.device)
    with plain_arithmetic(working.device):
        if key not in trackers:
            trackers[key] = Tracker(working, operator)
        return torch.as_tensor(trackers[key].settle(working).value, dtype=working.dtype)


def _frobenius(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32))


def _check_choice(norm: str, *choices: str) -> None:
    if norm not in choices:
        raise SlopecapError(f"There is no norm {norm!r} here. Choose from: {', '.join(choices)}.")
