"""The constraint on a matrix or convolution: estimated in training, proven in eval mode."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.norm import Norm, Spectral, as_matrix, rows_first
from slopecap.nn.gauge import Gauge, Reading, differentiable, is_traced
from slopecap.nn.proving import ProofLog, Prover
from slopecap.nn.weights import Constraint, raw_weight


@dataclass(eq=False)
class SpectralConstraint(Constraint):
    operator: Spectral
    prove: bool
    like_torch: bool  # conv="kernel"
    log: ProofLog

    def __post_init__(self) -> None:
        self.prover = Prover(self.operator, self.cap, self.shrink_only, self.log)
        self.gauge = Gauge(self.operator, self.prover)

    def capped(self, layer: nn.Module, name: str, proven: bool) -> Tensor:
        raw = raw_weight(layer, name)
        weight = rows_first(raw, self.operator)
        proven = proven or (self.prove and not layer.training)
        if is_traced(raw):
            capped = self._divide(weight, self.gauge.sigma(weight, proven))
        else:
            capped = self._from_reading(layer, weight, self.gauge.read(weight, proven))
        return capped if weight is raw else rows_first(capped, self.operator)

    def _from_reading(self, layer: nn.Module, weight: Tensor, reading: Reading) -> Tensor:
        if not isinstance(reading.norm.value, float):
            return self.in_plain_ops(weight, reading.norm)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            if reading.detached is None:
                with torch.inference_mode(False):
                    reading.detached = weight.detach() * self.scale(reading.norm.value)
            return reading.detached
        shared = reading.shared
        if shared and shared[1] is weight and shared[2] == weight._version:
            return shared[0]
        capped = _Rescale.apply(weight, self, reading)
        # FSDP frees a weight after each pass's backward, so passes cannot share a node.
        if "_is_fsdp_managed_module" not in layer.__dict__:
            reading.shared, reading.detached = (capped, weight, weight._version), None
        return capped

    def input_scale(self, layer: nn.Module, x: Tensor) -> float | None:
        raw = raw_weight(layer, "weight")
        if (raw.requires_grad and torch.is_grad_enabled()) or is_traced(raw):
            return None
        proven = self.prove and not layer.training
        if 2 * x.numel() > raw.numel() or raw.element_size() < 4 or not (proven or raw.is_cpu):
            return None
        value = self.gauge.read(raw, proven).norm.value
        return self.scale(value) if isinstance(value, float) else None

    def raw_norm(self, weights: dict[str, Tensor], name: str, training: bool) -> tuple[float, str]:
        proven = self.prove and not training
        weight = rows_first(weights[name], self.operator)
        value = float(self.gauge.read(weight, proven).norm.value)
        return value, "proven" if proven and not self.prover.inherited else "estimate"

    def in_plain_ops(self, weight: Tensor, norm: Norm) -> Tensor:
        return self._divide(weight, differentiable(weight, norm))

    def _divide(self, weight: Tensor, sigma: Tensor) -> Tensor:
        return (weight.to(sigma.dtype) * self.scale(sigma)).to(weight.dtype)


class _Rescale(torch.autograd.Function):
    """W -> s W with s = cap / sigma. A gradient G becomes s (G - <G, W> u v^T / sigma).

    It saves nothing that autograd frees, so the forward passes of one step can share a node.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, constraint: SpectralConstraint, reading: Reading
    ) -> Tensor:
        scale = constraint.scale(float(reading.norm.value))
        ctx.kept = weight, weight._version, scale, reading.norm, constraint, weakref.ref(reading)
        return weight * scale

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        weight, version, scale, norm, constraint, reference = ctx.kept
        if weight._version != version:
            raise RuntimeError(
                "A constrained weight was modified in place between its forward and backward "
                "passes. Call backward() before the optimiser's step."
            )
        if reading := reference():
            reading.shared = None
        if torch.is_grad_enabled():
            capped = constraint.in_plain_ops(weight, norm)
            return torch.autograd.grad(capped, weight, incoming, create_graph=True)[0], None, None
        sigma, terms = norm
        if sigma == 0 or (constraint.shrink_only and sigma < constraint.cap):
            return incoming * scale, None, None
        if weight.element_size() < 4:
            incoming, weight = incoming.float(), weight.float()
        incoming = incoming.contiguous()
        push = -scale / sigma * incoming.view(-1).dot(weight.reshape(-1)).item()
        gradient = torch.addr(as_matrix(incoming), *terms[0], beta=scale, alpha=push)
        for left, right in terms[1:]:
            gradient.addr_(left, right, alpha=push)
        return gradient if weight.dim() == 2 else gradient.view(weight.shape), None, None
