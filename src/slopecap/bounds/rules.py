"""The proven gain of each operator of the graph that has one input."""

import functools
import math

import torch
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING
from slopecap.bounds.graph import (
    Activation,
    Blocked,
    Conv,
    Dense,
    Gain,
    Mix,
    Reshape,
    Scale,
    Step,
    Unbounded,
)
from slopecap.bounds.sized import convolution_bound, matrix_bracket, transposed

_MIX_ROUNDS = 30
_MIX_CLOSE_ENOUGH = 1.002


def gain(step: Step) -> float:
    """Finite, and right to within a few rounding units; otherwise raises `Unbounded`."""
    value = _rule(step.op, step)
    if not 0 <= value < math.inf:
        raise Unbounded("its weights or constants are not finite")
    return value


@functools.singledispatch
def _rule(op: object, step: Step) -> float:
    raise TypeError(f"{type(op).__name__} is not an operator of one input.")


@_rule.register
def _blocked(op: Blocked, step: Step) -> float:
    raise Unbounded(op.reason)


@_rule.register
def _known(op: Gain, step: Step) -> float:
    return op.value


@_rule.register
def _reshape(op: Reshape, step: Step) -> float:
    return 1.0


@_rule.register
def _scale(op: Scale, step: Step) -> float:
    # A diagonal matrix's norm is its largest entry.
    return float(op.factor.abs().max())


@_rule.register
def _activation(op: Activation, step: Step) -> float:
    # Each element's change is its input's change times a mean slope.
    return max(-op.low, op.high)


@_rule.register
def _dense(op: Dense, step: Step) -> float:
    # The same matrix acts on each row by itself.
    return matrix_bracket(op.weight)[1] + op.error


@_rule.register
def _conv(op: Conv, step: Step) -> float:
    whole = convolution_bound(op, step.source.shape, step.shape) + op.error
    # The factors are proven on other grids of frequencies, which may suit them better.
    return min(whole, math.prod(map(gain, op.factors))) if op.factors else whole


@_rule.register
def _mix(op: Mix, step: Step) -> float:
    # Collatz and Wielandt: for any positive p, no eigenvalue of A^T A exceeds max(A^T A p / p).
    probe: Tensor = torch.ones(step.source.shape, dtype=torch.float64)
    adjoint, best = transposed(op.apply, probe), math.inf
    for _ in range(_MIX_ROUNDS):
        image = adjoint(op.apply(probe))
        best = min(float((image / probe).max()), best)
        if not best > _MIX_CLOSE_ENOUGH * float((image * probe).sum() / probe.square().sum()):
            break
        probe = (image / image.max()).clamp_min(1e-100)
    return math.sqrt(best * (1 + (step.size + step.source.size + 16) * ROUNDING))
