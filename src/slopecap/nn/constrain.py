"""Putting a model under a cap, and taking it out again."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.config.patterns import Caps, Patterns
from slopecap.errors import SlopecapError, check_choice, listing
from slopecap.maths.operators import Convolution, Diagonal, Matrix
from slopecap.nn import subclass
from slopecap.nn.copying import Model, duplicate
from slopecap.nn.measuring.total import GainConstraint, factor_for_total
from slopecap.nn.orthogonal import OrthogonalConstraint
from slopecap.nn.proving import ProofLog
from slopecap.nn.selection import Weight, select
from slopecap.nn.spectral import SpectralConstraint
from slopecap.nn.weights import Constraint, ExactConstraint, constraints_of, raw_weight

_METHODS = {"spectral": SpectralConstraint, "orthogonal": OrthogonalConstraint}


def constrain(
    model: Model,
    cap: Caps = 1.0,
    *,
    shrink_only: bool = False,
    exclude: Patterns = (),
    conv: str = "true",
    method: str = "spectral",
    learn_scale: bool = False,
    prove: bool = True,
    total: float | None = None,
    example: Any = None,
) -> Model:
    """Make each layer compute with W * cap / norm(W). Changes `model` in place and returns it.

    Args:
        cap: One number, or {pattern: number} where the first match wins.
        shrink_only: Leave a weight alone while its norm is below the cap.
        exclude: Shell-style patterns for modules or weights to leave as they are.
        conv: "true" for a convolution's own norm; "kernel" for its flattened kernel's, which
            is what torch's `spectral_norm` takes and does not cap the layer.
        method: "spectral" divides a weight by its norm. "orthogonal" first makes its rows (or its
            columns, if they are fewer) orthonormal, so that gradients keep their length.
        learn_scale: Multiply each weight by a trained scalar that starts at 1.
        prove: Prove the norms in eval mode. If false, eval mode estimates them as training does.
        total: Multiply all caps by one factor, so that `measure` proves at most this for the
            whole model at the size of `example`. Normalisation layers get their real gain capped.
    """
    exclude = exclude if isinstance(exclude, str) else list(exclude)  # it is read again for total
    check_choice("method", method, *_METHODS)
    if method == "orthogonal" and shrink_only:
        raise SlopecapError('shrink_only leaves a weight as it is; method="orthogonal" cannot.')
    kind, selection = _METHODS[method], select(model, cap, exclude, conv)
    _refuse_unsuitable(selection.weights)
    if selection.unknown:
        warnings.warn(
            f"These weights are not constrained: {listing(selection.unknown, most=50)}. Cover "
            "them with `cap` or slopecap.register_layer, or name them in `exclude`.",
            stacklevel=2,
        )
    if total is None and example is None:
        _install(model, selection.weights, kind, shrink_only, learn_scale, prove, conv == "kernel")
        return model
    if total is None or example is None or not 0 < total < math.inf:
        raise SlopecapError("Give both a positive, finite total= and example=, a batch of inputs.")
    if learn_scale or not prove or conv != "true":
        raise SlopecapError('total= cannot hold with learn_scale, prove=False or conv="kernel".')

    def scale_caps(target: nn.Module, factor: float) -> None:
        weights = select(target, cap, exclude, conv).weights
        scaled = [replace(weight, cap=weight.cap * factor) for weight in weights]
        _install(target, scaled, kind, shrink_only, real_gain=True)

    scale_caps(model, factor_for_total(model, selection.weights, total, example, scale_caps))
    return model


def _install(
    model: nn.Module,
    weights: list[Weight],
    kind: type[SpectralConstraint],
    shrink_only: bool,
    learn_scale: bool = False,
    prove: bool = True,
    like_torch: bool = False,
    real_gain: bool = False,
) -> None:
    log = ProofLog()
    shared: dict[int, tuple[Constraint, nn.Parameter | None]] = {}
    for weight in weights:
        if id(weight.raw) not in shared:
            scale_name = _scale_name(weight) if learn_scale else None
            limit = (weight.cap, shrink_only, scale_name)
            constraint: Constraint
            if isinstance(weight.operator, Matrix | Convolution):
                constraint = kind(weight.operator, *limit, prove, like_torch, log)
                log.weights += 1
            elif real_gain and isinstance(weight.operator, Diagonal):
                constraint = GainConstraint(weight.operator, *limit, False, weight.layer)
            else:
                constraint = ExactConstraint(weight.operator, *limit, by_length=like_torch)
            # One element, not a scalar, which FSDP cannot shard.
            scale = nn.Parameter(weight.raw.new_ones(1)) if learn_scale else None
            shared[id(weight.raw)] = constraint, scale
        constraint, scale = shared[id(weight.raw)]
        if constraint.scale_name and not hasattr(weight.layer, constraint.scale_name):
            weight.layer.register_parameter(constraint.scale_name, scale)
        subclass.install(weight.layer, {weight.name: constraint})
    for module in model.modules():
        if any(constraints_of(below) for below in module.modules()):
            subclass.install(module, {})


def _scale_name(weight: Weight) -> str:
    return f"{getattr(weight.operator, 'added_to', None) or weight.name}_scale"


def _refuse_unsuitable(weights: list[Weight]) -> None:
    if not weights:
        raise SlopecapError(
            "This model has no weight to constrain: each is excluded or in a type of layer that "
            "slopecap.register_layer has not been told about."
        )
    reasons = {
        "already constrained; call slopecap.unconstrain first, or exclude it": lambda weight: (
            weight.name in constraints_of(weight.layer)
        ),
        "its norm's gradient is dense; build it with sparse=False, or exclude it": lambda weight: (
            getattr(weight.layer, "sparse", False) is True
        ),
        "its forward was replaced, as by a device map; constrain before that": lambda weight: (
            "forward" in vars(weight.layer)
        ),
    }
    problems = [
        f"{listing(paths)}: {reason}."
        for reason, applies in reasons.items()
        if (paths := dict.fromkeys(weight.path for weight in weights if applies(weight)))
    ]
    if problems:
        raise SlopecapError("Nothing was changed. " + "\n".join(problems))


def unconstrain(model: Model) -> Model:
    """Go back to computing with the raw weights, in place. Learned scales are dropped."""
    for module in model.modules():
        for constraint in constraints_of(module).values():
            module._parameters.pop(constraint.scale_name or "", None)
        subclass.remove(module)
    return model


def bake(model: Model) -> Model:
    """A copy made of ordinary layers, whose weights are the ones that eval mode computes with."""
    baked: dict[int, Tensor] = {}
    with torch.no_grad():
        for module in model.modules():
            for name, constraint in constraints_of(module).items():
                raw = raw_weight(module, name)
                if id(raw) not in baked:
                    weight = constraint.weight(module, name, proven=True)
                    baked[id(raw)] = nn.Parameter(raw.clone().copy_(weight), raw.requires_grad)
    return unconstrain(duplicate(model, baked))
