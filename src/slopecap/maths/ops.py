"""The array operations that a framework supplies, beyond arithmetic, indexing and `@`."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any

# Added to a divisor that may be zero. Its reciprocal squared still fits in float32.
TINY = 1e-18


class Ops(Protocol):
    def constant(self, values: np.ndarray, like: Array, /) -> Array:
        """On the device of `like`; in its dtype too, unless the values are integers."""

    def take(self, x: Array, indices: Array, /) -> Array:
        """Along the first axis."""

    def where(self, condition: Array, x: Array, y: Array, /) -> Array: ...

    def argmax(self, x: Array, /) -> Array:
        """Along the last axis."""

    def max(self, x: Array, /) -> Array: ...

    def sum(self, x: Array, axis: int, /) -> Array: ...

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
