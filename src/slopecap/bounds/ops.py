"""`maths.ops.Ops` for torch tensors."""

from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from slopecap.maths.ops import Ops


def _constant(values: np.ndarray, like: Tensor) -> Tensor:
    dtype = like.dtype if values.dtype.kind == "f" else torch.int64
    return torch.from_numpy(values).to(like.device, dtype).contiguous()


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, 2, -1, True)


def _solve_unit_lower(matrix: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(matrix, right, upper=False, unitriangular=True)


TORCH = cast(
    Ops,
    SimpleNamespace(
        constant=_constant,
        take=lambda x, indices: x.index_select(0, indices),
        where=torch.where,
        argmax=lambda x: x.argmax(-1),
        max=torch.amax,
        sum=torch.sum,
        reshape=torch.reshape,
        swapaxes=torch.transpose,
        length=_length,
        addcmul=torch.addcmul,
        diagonal=torch.linalg.diagonal,
        mean=torch.mean,
        relu=torch.relu,
        softplus=torch.nn.functional.softplus,
        solve_unit_lower=_solve_unit_lower,
    ),
)
