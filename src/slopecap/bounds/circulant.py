"""A convolution's bound at one input size, from a circular convolution that contains it."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn import functional

from slopecap.bounds.graph import Shape
from slopecap.bounds.layers import (
    every_size_grid,
    fold,
    norm_under,
    prove_norm,
    widest,
    work_a_point,
)
from slopecap.bounds.series import cover
from slopecap.maths.operators import Convolution
from slopecap.maths.spectrum import folded_taps, needs_frequencies

# Up to this, the size's own grid is used even where the one for every size is smaller.
_AFFORDABLE_WORK = 1e7


def bound_at_size(weight: Tensor, operator: Convolution, before: Shape, after: Shape) -> float:
    """For a float64 kernel that is not transposed, from and to maps with these sides."""
    taps, gain, offset = tuple(weight.shape[2:]), 1.0, 0.5
    plain = set(operator.stride) | set(operator.dilation) == {1}
    if operator.padding_mode == "circular" and plain and operator.padding_gain(taps) == 1:
        points, offset = before, 0.0  # it is circular already
    elif operator.padding_mode == "zeros":
        points = _enclosing(operator, taps, before, after)
    else:
        padded = tuple(n + sum(pair) for n, pair in zip(before, operator.padding, strict=True))
        unpadded = dataclasses.replace(operator, padding=((0, 0),) * len(taps))
        points, gain = _enclosing(unpadded, taps, padded, after), _repeats(operator, before)
    sides = folded_taps(taps, operator.phases)
    points = tuple(n if side > 1 else 1 for n, side in zip(points, sides, strict=True))
    affordable = 2 * _AFFORDABLE_WORK / work_a_point(weight, operator)
    costly = math.prod(points) > max(affordable, math.prod(every_size_grid(weight, operator)))
    if (
        costly
        or gain > operator.padding_gain(taps)
        or not needs_frequencies(operator, weight.shape)
    ):
        return float(prove_norm(weight, operator).value)
    wide, _ = widest(fold(weight, operator))
    return gain * norm_under(cover(wide, points, offset)[0], wide)


def _enclosing(operator: Convolution, taps: Shape, before: Shape, after: Shape) -> Shape:
    """Frequencies an axis, for a period so long that whatever wraps around reads a zero.

    Those reads may as well change sign, which moves the grid by half a step. That keeps it off
    frequency 0, where most trained kernels peak and which no zero-padded input can reach.
    """
    points = []
    axes = zip(
        before, after, taps, operator.padding, operator.stride, operator.dilation, strict=True
    )
    for inputs, outputs, count, (start, _), stride, dilation in axes:
        last_read = stride * (outputs - 1) + dilation * (count - 1) - start
        period = max(outputs, math.ceil(max(inputs + start, last_read + 1) / stride))
        # Dilation splits the signal into this many that never meet.
        points.append(math.ceil(period / (dilation // math.gcd(stride, dilation))))
    return tuple(points)


def _repeats(operator: Convolution, before: Shape) -> float:
    """The norm of the padding alone: the root of the most copies of one pixel."""
    copies = 1
    for side, pair in zip(before, operator.padding, strict=True):
        numbers = torch.arange(side, dtype=torch.float64)[None, None]
        copies *= int(
            functional.pad(numbers, pair, operator.padding_mode).long().flatten().bincount().max()
        )
    return math.sqrt(copies)
