"""Gradient penalties, from each sample's squared gradient norm."""

from slopecap.errors import check_choice
from slopecap.maths.ops import TINY, Array, Ops

KINDS = ("two-sided", "one-sided", "r1", "r2")


def known(kind: str) -> str:
    check_choice("penalty", kind, *KINDS)
    return kind


def penalty(ops: Ops, squared_norms: Array, kind: str) -> Array:
    """The mean of (norm - 1)^2, of max(norm - 1, 0)^2 if one-sided, or of norm^2 for r1 and r2."""
    if known(kind) in ("r1", "r2"):
        return ops.mean(squared_norms)
    # The root has no finite slope at zero.
    excess = (squared_norms + TINY) ** 0.5 - 1
    return ops.mean((ops.relu(excess) if kind == "one-sided" else excess) ** 2)
