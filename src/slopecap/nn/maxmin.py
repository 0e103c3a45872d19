"""The MaxMin activation (Anil, Lucas and Grosse, 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from slopecap.errors import SlopecapError
from slopecap.nn.gauge import is_recorded


class MaxMin(nn.Module):
    """Sorts pairs of features, which keeps the length of every input and every gradient.

    Feature i of the first half along `dim` is paired with feature i of the second. The maxima come
    first in the result, then the minima.
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[self.dim] % 2:
            raise SlopecapError(
                f"MaxMin needs an even number of features along axis {self.dim}; the input has "
                f"shape {tuple(x.shape)}."
            )
        if x.requires_grad and not is_recorded():
            return _Sorted.apply(x, self.dim)
        return _sorted(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def _sorted(x: Tensor, dim: int) -> Tensor:
    first, second = x.chunk(2, dim)
    return torch.cat([first.maximum(second), first.minimum(second)], dim)


class _Sorted(torch.autograd.Function):
    """Autograd's own rules take a dozen passes here, and halve the gradient at a tie."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        first, second = x.chunk(2, dim)
        ctx.dim, ctx.swapped = dim, torch.lt(first, second, out=torch.empty_like(first))
        return _sorted(x, dim)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        high, low = incoming.chunk(2, ctx.dim)
        return torch.cat([high.lerp(low, ctx.swapped), low.lerp(high, ctx.swapped)], ctx.dim), None
