"""From a raw weight to the weight that its layer computes with."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from slopecap.bounds.ops import TORCH
from slopecap.maths.caps import capping_scale, exact_norm
from slopecap.maths.operators import Operator

Number = TypeVar("Number", float, Tensor)


def constraints_of(module: nn.Module) -> dict[str, "Constraint"]:
    return module.__dict__.get("_constraints", {})


def raw_weight(layer: nn.Module, name: str) -> Tensor:
    raw = layer._parameters.get(name)
    if raw is None and name not in layer.__dict__:
        raise AttributeError(name)
    return layer.__dict__[name] if raw is None else raw


def effective_weight(layer: nn.Module, name: str) -> Tensor:
    """The weight as a forward pass would use it now, whether constrained or not."""
    constraint = constraints_of(layer).get(name)
    return getattr(layer, name) if constraint is None else constraint.weight(layer, name)


@dataclass(eq=False)
class Constraint:
    """One for each weight; tied weights share it."""

    operator: Operator
    cap: float
    shrink_only: bool
    scale_name: str | None  # of the layer's learned factor

    def weight(self, layer: nn.Module, name: str, proven: bool = False) -> Tensor:
        """`proven` asks for a proof of the cap, whatever the layer's mode."""
        weight = self.capped(layer, name, proven)
        return weight if self.scale_name is None else weight * getattr(layer, self.scale_name)

    def capped(self, layer: nn.Module, name: str, proven: bool) -> Tensor:
        raise NotImplementedError

    def raw_norm(self, weights: dict[str, Tensor], name: str, training: bool) -> tuple[float, str]:
        """With how it is known: "exact", "proven" or "estimate"."""
        raise NotImplementedError

    def input_scale(self, layer: nn.Module, x: Tensor) -> float | None:
        """A factor for the input that does the work of normalising, where that is cheaper."""
        return None

    def scale(self, norm: Number) -> Number:
        return capping_scale(TORCH, norm, self.cap, self.shrink_only)


@dataclass(eq=False)
class ExactConstraint(Constraint):
    """For norms with a closed form, which need neither state nor proof."""

    by_length: bool

    def capped(self, layer: nn.Module, name: str, proven: bool) -> Tensor:
        raw, other = raw_weight(layer, name), getattr(self.operator, "added_to", None)
        if other is None:
            return self._cap(raw)
        base = raw_weight(layer, other)
        return self._cap(raw + base) - self._cap(base)

    def raw_norm(self, weights: dict[str, Tensor], name: str, training: bool) -> tuple[float, str]:
        whole = weights[name] + weights.get(getattr(self.operator, "added_to", ""), 0)
        return float(exact_norm(TORCH, whole, self.operator, self.by_length).max()), "exact"

    def _cap(self, weight: Tensor) -> Tensor:
        return weight * self.scale(exact_norm(TORCH, weight, self.operator, self.by_length))
