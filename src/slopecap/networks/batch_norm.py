"""BatchNorm with statistics over all ranks. torch's SyncBatchNorm does not run on a CPU."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


class BatchNorm(nn.BatchNorm2d):
    over_ranks = False  # set for networks that every rank runs in step

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.over_ranks and distributed.is_initialized()):
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        # Without float32 buffers to update, this would give bf16 statistics for a bf16 input.
        scratch = self.running_mean.clone(), self.running_var.clone()
        mean, variance = torch.batch_norm_update_stats(x.detach(), *scratch, 0.0)
        mean, square = _mean_over_ranks(mean, variance + mean.square())
        variance = (square - mean.square()).clamp_min(0)
        count = distributed.get_world_size() * x[:, 0].numel()
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        return _Normalise.apply(x, self.weight, self.bias, mean, variance, self.eps)


def _mean_over_ranks(*parts: Tensor) -> Tensor:
    total = torch.stack(parts)
    distributed.all_reduce(total)
    return total / distributed.get_world_size()


class _Normalise(torch.autograd.Function):
    """Eval mode's fused kernels, plus the gradient that flows through the statistics.

    With g the incoming gradient and z the standardised input, that part is
    -(mean(g) + z mean(g z)) gamma / deviation, which is one more affine map of the input.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gamma, mean, variance)
        return functional.batch_norm(x, mean, variance, gamma, beta, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, mean, variance = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        direct, to_gamma, to_beta = torch.ops.aten.native_batch_norm_backward(
            incoming, x, gamma, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        slope, shift = _mean_over_ranks(to_gamma, to_beta) * (gamma * inverse / x[:, 0].numel())
        direct -= functional.batch_norm(x, mean, variance, slope, shift, eps=ctx.eps)
        return direct, to_gamma, to_beta, None, None, None
