"""The search for two inputs with a steep slope between them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slopecap.bounds.ops import TORCH
from slopecap.bounds.progress import Progress
from slopecap.maths.power import power_iteration

Function = Callable[[Tensor], Tensor]  # from a batch of one to a flat vector

_ROUNDS_TO_RANK = (5,)
_ROUNDS_TO_CONVERGE = (8, 20)
_LEAST_STEPS = 30  # of one ascent
_USUAL_STEPS = 100
# For each ascent, half the first distance between the two inputs, over the example's length.
_WIDTHS = (0.1, 0.3, 0.8, 0.2)
_NARROWING = 0.02  # of that distance, over an ascent
_HALVINGS = 6


class Witness(NamedTuple):
    slope: float
    first: Tensor
    second: Tensor


def search(
    function: Function,
    exact: Function,
    precision: torch.dtype,
    examples: Sequence[Tensor],
    steps: int,
    progress: Progress,
) -> Witness:
    """`exact` gives the slope: it is `function` in `precision`, which is float64 if possible.

    Power iteration finds the steepest direction at the examples, which settles a linear model.
    Ascent then moves the best of them, for about `steps` steps in all.
    """
    generator = torch.Generator().manual_seed(0)
    ranked = []
    for x in examples[: max(1, steps // 12)]:
        noise = torch.randn(x.numel(), generator=generator, dtype=x.dtype)
        ranked.append((*_steepest(function, x, noise, _ROUNDS_TO_RANK), x))
    ranked.sort(key=lambda entry: -entry[0])
    widths = _WIDTHS[: max(1, steps // _USUAL_STEPS)]
    segments = []
    for done, (width, (_, direction, x)) in enumerate(zip(widths, itertools.cycle(ranked))):

        def tick(part: float, done: int = done) -> None:
            progress("searching for the steepest slope", (done + part) / len(widths))

        tick(0.0)
        direction = _steepest(function, x, direction, _ROUNDS_TO_CONVERGE)[1].view_as(x)
        offset = direction * _resolvable(x)
        climbed = _ascend(
            function, x, direction, width, max(_LEAST_STEPS, steps // len(widths)), tick
        )
        segments += [(x, offset), (x, offset / 100), climbed, _halve(function, *climbed)]
    found = [_check(exact, precision, *segment) for segment in segments]
    # Of near equals take the widest, which rounding inside the model has flattered least.
    steepest = max(witness.slope for witness in found)
    near = [witness for witness in found if witness.slope >= steepest * (1 - 1e-5)]
    return max(near, key=lambda witness: float(torch.dist(witness.first, witness.second)))


def _spread(x: Tensor) -> float:
    size = float(x.double().square().mean().sqrt())
    return max(float(x.double().std(correction=0)), size / 10) or 1.0


def _resolvable(x: Tensor) -> float:
    """A distance that is short, yet long against the rounding of `x`."""
    return 1e-3 * max(float(x.double().norm()), 10 * _spread(x))


def _pull_back(output: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    """Zero where the model offers no gradient."""
    try:
        (gradient,) = torch.autograd.grad(output, x, cotangent, retain_graph=True)
    except RuntimeError:
        return torch.zeros_like(x)
    return gradient.nan_to_num(0, 0, 0)


def _steepest(
    function: Function, x: Tensor, direction: Tensor, schedule: tuple[int, ...]
) -> tuple[float, Tensor]:
    """Estimates the Jacobian's norm and its direction. Differences spare a second derivative."""
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        output = function(leaf)
    reach = _resolvable(x)

    def forward(vector: Tensor) -> Tensor:
        step = reach / (float(vector.norm()) or 1.0)
        return (function(x + step * vector.view_as(x)) - output.detach()) / step / size

    def backward(cotangent: Tensor) -> Tensor:
        return _pull_back(output, leaf, cotangent).flatten() / size

    size, direction = 1.0, direction / direction.norm()
    size = float(forward(direction).double().norm())  # keeps the iterates near 1
    if not 0 < size < math.inf:
        return 0.0, direction
    for rounds in schedule:
        better = power_iteration(TORCH, backward, forward, direction, rounds)
        direction = better if 0.5 < float(better.norm()) < 2 else direction
    return size * float(forward(direction).double().norm().nan_to_num()), direction


def _ascend(
    function: Function,
    x: Tensor,
    direction: Tensor,
    width: float,
    steps: int,
    tick: Callable[[float], None],
) -> tuple[Tensor, Tensor]:
    """Climb the slope between x - d and x + d while d shrinks; returns the best x and d.

    That slope is the Jacobian's norm, averaged along d. Unlike the norm at a point, it has a
    gradient in a ReLU network, and it needs no second derivative.
    """
    widest, momentum = width * _spread(x) * math.sqrt(x.numel()), torch.zeros_like(x)
    best, highest = (x, direction * _resolvable(x)), 0.0
    for done in range(steps):
        share = done / steps
        tick(share)
        radius = widest * _NARROWING**share
        with torch.enable_grad():
            ends = torch.stack([x + radius * direction, x - radius * direction]).requires_grad_()
            outputs = function(ends[0]), function(ends[1])
            change = outputs[0] - outputs[1]
        rise = float(change.detach().double().norm())
        noise = 8 * torch.finfo(x.dtype).eps * float(outputs[0].detach().double().norm())
        if not math.isfinite(rise):
            x, momentum = best[0], momentum / 2
            continue
        if (rise - noise) / radius > highest:
            best, highest = (x, radius * direction), (rise - noise) / radius
        ahead, behind = _pull_back(change, ends, change.detach() / (rise or 1.0))
        direction = _unit(_unit(ahead - behind) + 0.3 * direction)
        momentum = 0.7 * momentum + _unit(ahead + behind)
        x = x + radius * _unit(momentum)
    return best


def _halve(function: Function, x: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """One half of a segment is at least as steep as the whole."""
    ahead, behind = function(x + offset), function(x - offset)
    for _ in range(_HALVINGS):
        middle, offset = function(x), offset / 2
        if torch.dist(ahead, middle) > torch.dist(middle, behind):
            x, behind = x + offset, middle
        else:
            x, ahead = x - offset, middle
    return x, offset


def _unit(vector: Tensor) -> Tensor:
    return (vector.double() / (float(vector.double().norm()) or 1.0)).to(vector.dtype)


def _check(exact: Function, precision: torch.dtype, x: Tensor, offset: Tensor) -> Witness:
    """The slope in float64, less what the rounding of the outputs could have added to it."""
    first, second = ((x.double() + sign * offset).to(precision).double() for sign in (1, -1))
    outputs = exact(first), exact(second)
    size = max(float(output.abs().max()) for output in outputs) or 1.0
    ahead, behind = (output.double() / size for output in outputs)
    noise = 4 * torch.finfo(precision).eps * float(ahead.norm() + behind.norm())
    # Rounding inside the model acts like a small move of its inputs.
    run = torch.dist(first, second) + 4 * torch.finfo(precision).eps * first.norm()
    slope = size * float(((ahead - behind).norm() - noise) / run)
    return Witness(slope if 0 < slope < math.inf else 0.0, first, second)
