"""Cascading rejection in closed form."""

from slopecap.maths.ops import TINY, Array, Ops


def cascade_scores(ops: Ops, features: Array, directions: Array) -> Array:
    """Scores (..., batch, n) of features (..., batch, size) along directions (..., n, size).

    The recursion D_i = <v_i, w_i>, v_(i+1) = v_i - D_i w_i / <w_i, w_i> is linear in v:
    D = (I + L)^-1 W v, with L_ij = <w_i, w_j> / <w_j, w_j> for j < i.
    """
    overlaps = directions @ ops.swapaxes(directions, -1, -2)
    coupling = overlaps / (ops.diagonal(overlaps)[..., None, :] + TINY)
    plain = features @ ops.swapaxes(directions, -1, -2)
    return ops.swapaxes(ops.solve_unit_lower(coupling, ops.swapaxes(plain, -1, -2)), -1, -2)
