"""The array operations that a framework supplies, beyond arithmetic, indexing and `@`."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any

# Added to a divisor that may be zero. Its reciprocal squared still fits in float32.
TINY = 1e-18


class Ops(Protocol):
    def reshape(self, x: Array, shape: Sequence[int], /) -> Array: ...

    def swapaxes(self, x: Array, first: int, second: int, /) -> Array: ...

    def length(self, x: Array, /) -> Array:
        """Euclidean length along the last axis, which is kept."""

    def addcmul(self, x: Array, a: Array, b: Array, /) -> Array:
        """x + a b."""

    def diagonal(self, x: Array, /) -> Array:
        """Of the last two axes."""

    def mean(self, x: Array, /) -> Array: ...

    def relu(self, x: Array, /) -> Array: ...

    def softplus(self, x: Array, /) -> Array: ...

    def solve_unit_lower(self, matrix: Array, right: Array, /) -> Array:
        """(I + L)^-1 right, where L is the part of `matrix` below its diagonal."""
