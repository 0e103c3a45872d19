"""From a weight's norm to the factor that brings it to its cap, and to a penalty on it."""

from slopecap.maths.operators import Operator, Rows
from slopecap.maths.ops import Array, Ops


def capping_scale(ops: Ops, norm: Array, cap: float, shrink_only: bool) -> Array:
    """`norm` may be a float. Any factor suits a zero weight; cap lets it train away."""
    if isinstance(norm, float):
        return cap / (max(norm, cap) if shrink_only else norm or 1.0)
    return cap / (
        ops.where(norm < cap, cap, norm) if shrink_only else ops.where(norm == 0, 1, norm)
    )


def exact_norm(ops: Ops, weight: Array, operator: Operator, by_length: bool) -> Array:
    """Of a `Diagonal`, or of each of `Rows`. `by_length` is the article's norm of a gamma."""
    if isinstance(operator, Rows):
        return ops.length(weight)
    return frobenius(ops, weight) if by_length else ops.max(abs(weight))


def frobenius(ops: Ops, weight: Array) -> Array:
    return ops.length(ops.reshape(weight, (-1,)))[0]


def excess(ops: Ops, norms: Array, above: float) -> Array:
    """The sum of max(norm - above, 0)^2."""
    return ops.sum(ops.relu(ops.reshape(norms, (-1,)) - above) ** 2, 0)
