"""One call of a Keras layer or operation, as its rule sees it, and the registry of rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import numpy as np
import torch
from keras import ops
from torch import Tensor

from slopecap.bounds.graph import (
    Op,
    Origin,
    Scale,
    Select,
    Shape,
    Step,
    broadcast,
    positions,
    rearrange,
)

Rule = Callable[["Call"], Step]
SomeRule = TypeVar("SomeRule", bound=Rule)
# By class name, and only for Keras's own classes: a subclass may compute anything.
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    def register(translate: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names.split(), translate))
        return translate

    return register


def to_torch(x: Any) -> Tensor:
    return torch.from_numpy(np.array(ops.convert_to_numpy(x)))


@dataclass(frozen=True, eq=False)
class ChannelsLast(Select):
    """Moves the second axis to the end."""


@dataclass
class Call:
    """In `args`, whatever depends on the model's input is a `Step`; the rest are plain values."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: Shape
    origin: Origin

    @property
    def operands(self) -> list[Any]:
        return keras.tree.flatten((self.args, self.kwargs))

    @property
    def steps(self) -> list[Step]:
        return [value for value in self.operands if isinstance(value, Step)]

    @property
    def x(self) -> Step:
        return self.steps[0]

    def step(self, op: Op, source: Step | None = None, shape: Shape | None = None) -> Step:
        return Step(op, (source or self.x,), self.shape if shape is None else shape, self.origin)

    def scale(self, step: Step, factor: Any) -> Step:
        factor = factor if isinstance(factor, Tensor) else to_torch(factor)
        return self.step(Scale(factor.double()), broadcast(step, self.shape, self.origin))

    def channels_first(self, step: Step) -> Step:
        if self.layer.data_format == "channels_first":
            return step
        if isinstance(step.op, ChannelsLast):
            return step.source
        return rearrange(step, lambda index: index.movedim(-1, 1), self.origin)

    @property
    def shape_channels_first(self) -> Shape:
        if self.layer.data_format == "channels_first":
            return self.shape
        return (self.shape[0], self.shape[-1], *self.shape[1:-1])

    def channels_back(self, step: Step) -> Step:
        if self.layer.data_format == "channels_first":
            return step
        return self.step(ChannelsLast(positions([step])[0].movedim(1, -1).contiguous()), step)


def padding_of(kind: str, side: int, span: int, stride: int) -> tuple[int, int]:
    """What Keras adds before and after an axis, for a window that covers `span` positions."""
    if kind == "causal":
        return span - 1, 0
    total = max((-(-side // stride) - 1) * stride + span - side, 0) if kind == "same" else 0
    return total // 2, total - total // 2
