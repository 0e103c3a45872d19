"""The largest eigenvalue of Hermitian matrices: estimated by Lanczos, proven by Cholesky."""

import torch
from torch import Tensor

ROUNDING = torch.finfo(torch.float64).eps
_LARGEST_FOR_EIGH = 160
_STEPS_BETWEEN_CHECKS = 12
_CONVERGED = 1e-11


def top_eigenpair(matrices: Tensor) -> tuple[int, float, Tensor]:
    """Which of a batch has the largest eigenvalue, an estimate of it, and its unit vector."""
    if matrices.shape[-1] > _LARGEST_FOR_EIGH:
        pairs = [(index, *_lanczos(matrix)) for index, matrix in enumerate(matrices)]
        return max(pairs, key=lambda pair: pair[1])
    index = int(torch.linalg.eigvalsh(matrices)[:, -1].argmax()) if len(matrices) > 1 else 0
    values, vectors = torch.linalg.eigh(matrices[index])
    return index, float(values[-1]), vectors[:, -1]


def _lanczos(matrix: Tensor) -> tuple[float, Tensor]:
    size = len(matrix)
    basis = matrix.new_empty(size, size)  # rows that are never written take no memory
    vector = torch.empty_like(basis[0]).normal_(generator=torch.Generator().manual_seed(0))
    vector /= vector.norm()
    diagonal, beside, value = [], [], 0.0
    for steps in range(1, size + 1):
        basis[steps - 1] = vector
        known, image = basis[:steps], matrix @ vector
        diagonal.append(float(torch.vdot(vector, image).real))
        for _ in range(2):  # a second pass removes what rounding left of the first
            image -= (known @ image.conj()).conj() @ known
        beside.append(float(image.norm()))
        exhausted = steps == size or beside[-1] <= _CONVERGED * max(diagonal)
        if exhausted or steps % _STEPS_BETWEEN_CHECKS == 0:
            bands = torch.tensor([diagonal, beside], dtype=torch.float64, device="cpu")
            values, vectors = torch.linalg.eigh(bands[0].diag() + bands[1, :-1].diag(-1))
            previous, value = value, float(values[-1])
            if exhausted or value - previous <= _CONVERGED * value:
                break
        vector = image / beside[-1]
    return value, vectors[:, -1].to(matrix.dtype) @ known


class Ceiling:
    """A proven upper bound on the eigenvalues of every float64 matrix it has been raised over.

    Estimates only choose the level c. The proof is that c I - G has a Cholesky factor, which
    holds for a matrix within (n + 1) n c rounding units of it (Higham, Accuracy and Stability of
    Numerical Algorithms, theorem 10.3).
    """

    def __init__(self) -> None:
        self._level = 0.0
        self._size = 0
        self.vector: Tensor | None = None  # of the matrix that last raised the level

    @property
    def bound(self) -> float:
        return self._level * (1 + 8 * (self._size + 1) ** 2 * ROUNDING)

    def raise_over(self, matrices: Tensor) -> int | None:
        """Cover a batch of finite matrices; returns the index of one that raised the level."""
        self._size = max(self._size, matrices.shape[-1])
        highest, margin = None, 1e-9
        pending = torch.arange(len(matrices), device="cpu")
        while True:
            if self._level > 0:
                failed = self._not_below_level(matrices)
                if not failed.any():
                    return highest
                pending, matrices = pending[failed], matrices[failed]
            index, value, self.vector = top_eigenpair(matrices)
            highest = int(pending[index])
            self._level = max(value, self._level, 1e-100) * (1 + margin)
            margin *= 10

    def _not_below_level(self, matrices: Tensor) -> Tensor:
        shifted = -matrices
        shifted.diagonal(dim1=-2, dim2=-1).add_(self._level)
        # The transpose has the same eigenvalues and is already in LAPACK's order.
        shifted, info = shifted.mT, shifted.new_empty(len(shifted), dtype=torch.int32)
        torch.linalg.cholesky_ex(shifted, out=(shifted, info))
        return info != 0
