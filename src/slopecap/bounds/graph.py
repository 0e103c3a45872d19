"""The graph format that every framework is translated into.

A step says how a change in its inputs becomes a change in its output. Biases and other added
constants cancel in that difference, so they do not appear.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from slopecap.maths.operators import Convolution

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Input:
    """The value that the bound is taken with respect to."""


@dataclass(frozen=True, eq=False)
class Reshape:
    """The same elements in the same row-major order."""


@dataclass(frozen=True, eq=False)
class Select:
    """Copies. `index` points into the flattened inputs laid end to end; -1 is a constant."""

    index: Tensor


@dataclass(frozen=True, eq=False)
class Sum:
    """Of inputs of one shape."""


@dataclass(frozen=True, eq=False)
class Scale:
    """Elementwise, by a float64 constant that broadcasts to the input."""

    factor: Tensor


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix on the last axis. The true one is within `error` of `weight`, in norm."""

    weight: Tensor
    error: float = 0.0


@dataclass(frozen=True, eq=False)
class Conv:
    """On (batch, channels, *sides). `operator.padding` is given whatever the padding mode.

    A product of convolutions keeps them as `factors`.
    """

    weight: Tensor
    operator: Convolution
    error: float = 0.0
    factors: tuple["Step", ...] = ()


@dataclass(frozen=True, eq=False)
class Mix:
    """A linear map with no negative entry, as a differentiable function of a float64 tensor."""

    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Activation:
    """Elementwise and continuous, with every slope between `low` and `high`."""

    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Chain:
    """Dense steps with an activation between each two."""

    layers: tuple["Step", ...]
    activations: tuple[Activation, ...]


@dataclass(frozen=True, eq=False)
class Gain:
    """Any function with a known Lipschitz constant."""

    value: float


@dataclass(frozen=True, eq=False)
class Blocked:
    reason: str


Op: TypeAlias = (
    Input
    | Reshape
    | Select
    | Sum
    | Scale
    | Dense
    | Conv
    | Mix
    | Activation
    | Chain
    | Gain
    | Blocked
)


class Unbounded(Exception):
    """Raised by a rule, with the reason why it has no bound to give."""


PRODUCT = "it multiplies values that both depend on the input, which has no global bound"


@dataclass(frozen=True)
class Origin:
    """Where a step is in the user's model, and the names of the stored tensors that it reads."""

    module: str = ""
    operator: str = ""
    reads: frozenset[str] = frozenset()
    last: bool = False  # its result is the module's; `merge.merged` sets this


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    op: Op
    inputs: tuple["Step", ...]
    shape: Shape
    origin: Origin = Origin()
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def source(self) -> "Step":
        (only,) = self.inputs
        return only


def ancestry(output: Step) -> list[Step]:
    """`output` and every step that it depends on, inputs first."""
    seen, pending = {output}, [output]
    while pending:
        fresh = set(pending.pop().inputs) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda step: step.serial)


def reshape(step: Step, shape: Sequence[int], origin: Origin) -> Step:
    step = step.source if isinstance(step.op, Reshape) else step
    return step if step.shape == tuple(shape) else Step(Reshape(), (step,), tuple(shape), origin)


def positions(steps: Sequence[Step]) -> list[Tensor]:
    """For each step, where its elements are once all are laid end to end."""
    sizes = [step.size for step in steps]
    parts = torch.arange(sum(sizes)).split(sizes)
    return [part.view(step.shape) for part, step in zip(parts, steps, strict=True)]


def select(steps: Sequence[Step], index: Tensor, origin: Origin) -> Step:
    size = sum(step.size for step in steps)
    if len(steps) == 1 and index.numel() == size and index.flatten().equal(torch.arange(size)):
        return reshape(steps[0], index.shape, origin)
    return Step(Select(index), tuple(steps), tuple(index.shape), origin)


def rearrange(step: Step, move: Callable[[Tensor], Tensor], origin: Origin) -> Step:
    return select([step], move(positions([step])[0]), origin)


def broadcast(step: Step, shape: Shape, origin: Origin) -> Step:
    return step if step.shape == shape else rearrange(step, lambda x: x.expand(shape), origin)


def join(steps: Sequence[Step], origin: Origin) -> Step:
    """The steps flattened and laid end to end."""
    return select(steps, torch.arange(sum(step.size for step in steps)), origin)
