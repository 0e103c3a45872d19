"""Weights with orthonormal rows or columns, which keep a gradient's length."""

from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.norm import Spectral, padding_gain, rows_first
from slopecap.maths.ops import TINY
from slopecap.maths.spectrum import needs_frequencies
from slopecap.nn.gauge import is_recorded
from slopecap.nn.precision import without_autocast
from slopecap.nn.spectral import SpectralConstraint
from slopecap.nn.weights import raw_weight

# Of the rows' mean squared length. With it, dependent rows shrink and the factorisation holds.
_RIDGE = 1e-4


class OrthogonalConstraint(SpectralConstraint):
    """A kernel whose windows overlap is orthonormal only when flattened, so it is also divided by
    its true norm. In eval mode every weight is, which turns rounding into a proof.
    """

    def capped(self, layer: nn.Module, name: str, proven: bool) -> Tensor:
        proven = proven or (self.prove and not layer.training)
        raw = raw_weight(layer, name)
        divided = proven or needs_frequencies(self.operator, raw.shape)
        weight = orthonormal(rows_first(raw, self.operator), self.operator, exact=divided)
        if divided:
            weight = self._divide(weight, self.gauge.sigma(weight, proven))
        elif (scale := self.cap / padding_gain(self.operator, weight.shape)) != 1:
            weight = weight * scale
        return rows_first(weight, self.operator)

    def input_scale(self, layer: nn.Module, x: Tensor) -> None:
        return None

    def raw_norm(self, weights: dict[str, Tensor], name: str, training: bool) -> tuple[float, str]:
        weight = orthonormal(rows_first(weights[name], self.operator), self.operator, exact=True)
        return super().raw_norm({name: rows_first(weight, self.operator)}, name, training)


def orthonormal(weight: Tensor, operator: Spectral, exact: bool) -> Tensor:
    """Gram-Schmidt on each group's rows, or its columns if they are fewer, in closed form.

    Unless `exact`, bf16 autocast gets the result in bf16, to which it would be cast anyway.
    """
    groups = getattr(operator, "groups", 1)
    matrix = weight.reshape(groups, len(weight) // groups, -1)
    matrix = matrix.to(torch.promote_types(weight.dtype, torch.float32))
    tall = matrix.shape[1] > matrix.shape[2]
    wide = matrix.mT if tall else matrix
    kind = weight.device.type
    lowered = not exact and kind != "meta" and torch.is_autocast_enabled(kind)
    quick = lowered and torch.get_autocast_dtype(kind) == torch.bfloat16
    with without_autocast(weight.device):
        wide = _factorise(wide)[0] if is_recorded() else _Orthonormal.apply(wide, quick)
    return (
        (wide.mT if tall else wide).reshape(weight.shape).to(wide.dtype if quick else weight.dtype)
    )


def _factorise(wide: Tensor) -> tuple[Tensor, Tensor]:
    """Q = L^-1 W and L^-1, where L L^T = W W^T + ridge. So Q Q^T is at most the identity."""
    gram = wide @ wide.mT
    diagonal = gram.diagonal(0, -2, -1)
    diagonal.add_(_RIDGE * diagonal.mean(-1, keepdim=True) + TINY)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    inverse = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)
    return inverse @ wide, inverse


class _Orthonormal(torch.autograd.Function):
    """A gradient G becomes L^-T (G - S Q), where S is G Q^T with its lower half mirrored.

    Under bf16 autocast G has only that precision, so these products are taken in it too.
    """

    @staticmethod
    def forward(ctx: Any, wide: Tensor, in_bf16: bool) -> Tensor:
        rows, inverse = _factorise(wide)
        dtype = torch.bfloat16 if in_bf16 and wide.dtype == torch.float32 else wide.dtype
        rows = rows.to(dtype)
        ctx.save_for_backward(wide, rows, inverse.to(dtype))
        return rows

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        wide, rows, inverse = ctx.saved_tensors
        with without_autocast(wide.device):
            if torch.is_grad_enabled():
                again = _factorise(wide)[0].to(rows.dtype)
                return torch.autograd.grad(again, wide, incoming, create_graph=True)[0], None
            overlaps = incoming @ rows.mT
            mirrored = overlaps.tril() + overlaps.tril(-1).mT
            return inverse.mT @ torch.baddbmm(incoming, mirrored, rows, alpha=-1), None
