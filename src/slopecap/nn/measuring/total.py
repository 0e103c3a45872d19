"""Caps under which a whole model's bound is at most a total, however training moves the weights."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from slopecap.bounds.graph import Step, ancestry
from slopecap.bounds.magnitude import as_float
from slopecap.bounds.propagate import Proof
from slopecap.bounds.report import list_blockers
from slopecap.bounds.rules import gain
from slopecap.errors import SlopecapError, listing
from slopecap.maths.operators import Diagonal, Rows
from slopecap.nn.cascade import CascadeHead
from slopecap.nn.copying import duplicate
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.custom import REGISTERED, Rule
from slopecap.nn.measuring.subject import Subject, undisturbed, unwrap
from slopecap.nn.measuring.table import NORMS, statistics_gain
from slopecap.nn.selection import Weight
from slopecap.nn.weights import ExactConstraint, raw_weight

# Layers whose gain is their cap. A subclass counts if it has not changed what they compute.
_CONVOLUTIONS = tuple(
    getattr(nn, f"Conv{kind}{axes}d") for kind in ("", "Transpose") for axes in (1, 2, 3)
)
_STOCK = (nn.Linear, *_CONVOLUTIONS, nn.BatchNorm2d, nn.InstanceNorm2d, *NORMS[1:], CascadeHead)
_COMPUTING = ("forward", "_conv_forward")
_SAFETY = 1e-7  # a layer, for proofs that reach the same norm by another road
_FACTORS = (1e-6, 1e6)


@dataclass(eq=False)
class GainConstraint(ExactConstraint):
    """Caps a normalisation layer's real gain in eval mode, as its running variance moves."""

    layer: nn.Module

    def capped(self, layer: nn.Module, name: str, proven: bool) -> Tensor:
        raw = raw_weight(layer, name)
        return (raw * self.scale(self._gain(layer, raw))).to(raw.dtype)

    def raw_norm(self, weights: dict[str, Tensor], name: str, training: bool) -> tuple[float, str]:
        return float(self._gain(self.layer, weights[name])), "exact"

    @staticmethod
    def _gain(layer: nn.Module, gamma: Tensor) -> Tensor:
        working = torch.promote_types(gamma.dtype, torch.float32)
        return (gamma.to(working) * statistics_gain(layer, working)).abs().amax()


def factor_for_total(
    model: nn.Module,
    weights: list[Weight],
    total: float,
    example: Any,
    constrain: Callable[[nn.Module, float], object],
) -> float:
    """What to multiply every cap by. `constrain(copy, factor)` tries a factor on a copy."""
    gammas = [id(weight.raw) for weight in weights if isinstance(weight.layer, NORMS)]
    if len(set(gammas)) < len(gammas):
        raise SlopecapError("Nothing was changed. With total=, exclude tied normalisation layers.")
    inner = unwrap(model)
    paths = {layer: path for path, layer in inner.named_modules()}
    limits = {paths[weight.layer]: weight for weight in weights}
    stored = dict(inner.named_parameters(remove_duplicate=False))
    with undisturbed():
        budget = _Budget(model, limits, example)
        read = {id(stored[name]) for name in budget.reads & stored.keys()}
        if not any(id(weight.raw) in read for weight in weights):
            factor = _largest(budget.bound, total, 1e-9)
        else:
            # Some weights are not simply applied by their layers, so see each factor's effect.
            def bound(factor: float) -> float:
                trial = duplicate(model)
                constrain(trial, factor)
                return _Budget(trial, limits, example).bound(factor)

            factor = _largest(bound, total, 1e-2)
    trained = {name for name, raw in stored.items() if raw.requires_grad and "bias" not in name}
    if moving := sorted(n for n in budget.reads if n in trained or n.endswith("running_var")):
        warnings.warn(
            f"total= counts these at their present values, so measure again after training: "
            f"{listing(moving)}.",
            stacklevel=3,
        )
    return factor


class _Budget:
    """The bound as a function of the caps alone: no merging, no credit for the present weights."""

    def __init__(self, model: nn.Module, limits: dict[str, Weight], example: Any) -> None:
        rules = {path: _cap_rule(weight) for path, weight in limits.items() if _is_stock(weight)}
        subject = Subject(model, example, None, None)
        self._output, layer_at = capture(subject, rules), subject.model.get_submodule
        steps, capped = ancestry(self._output), set(map(layer_at, rules))
        marks = [step for step in steps if step.origin.operator == REGISTERED]
        self._capped = {step for step in marks if layer_at(step.origin.module) in capped}
        self._gain = functools.cache(gain)
        self.reads = frozenset().union(*(step.origin.reads for step in steps))

    def bound(self, factor: float) -> float:
        def capped_gain(step: Step) -> float:
            return self._gain(step) * (factor * (1 + _SAFETY) if step in self._capped else 1)

        proof = Proof(self._output, gain=capped_gain)
        if proof.blockers:
            lines = ["Nothing was changed. total= needs a bound.", *list_blockers(proof.blockers)]
            raise SlopecapError("\n".join(lines))
        return as_float(proof.upper)


def _is_stock(weight: Weight) -> bool:
    layer = weight.layer
    if isinstance(layer, NORMS):
        batch_statistics = isinstance(layer, _BatchNorm) and layer.running_var is None
        if batch_statistics or layer.eps == 0:
            return False
    methods = [getattr(type(layer), name, None) for name in _COMPUTING]
    return any(methods == [getattr(cls, name, None) for name in _COMPUTING] for cls in _STOCK)


def _cap_rule(weight: Weight) -> Rule:
    # A closed-form constraint rounds its result; a proof has allowed for that already.
    exact = isinstance(weight.operator, Diagonal | Rows)
    cap = weight.cap * (1 + exact * (4 * torch.finfo(weight.raw.dtype).eps + 1e-6))

    def rule(layer: nn.Module, *args: Any, **kwargs: Any) -> float:
        labelled = [*args[1:], kwargs.get("labels")][0] is not None
        every_class = isinstance(layer, CascadeHead) and layer.classes and not labelled
        return cap * math.sqrt(layer.classes if every_class else 1)  # type: ignore[arg-type]

    return rule


def _largest(bound: Callable[[float], float], total: float, tolerance: float) -> float:
    """The largest factor found, by bisection, whose bound is within the total."""
    low, high = _FACTORS
    if (least := bound(low)) > total:
        raise SlopecapError(
            f"Nothing was changed. No caps bring the bound to {total:g}: paths that skip every "
            f"constrained layer give {least:.4g} by themselves. Raise total, or put a layer before "
            "or after the residual blocks."
        )
    if bound(high) <= total and bound(1.0) <= total:  # the caps hardly matter
        return 1.0
    while high > low * (1 + tolerance):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if bound(middle) <= total else (low, middle)
    return low
