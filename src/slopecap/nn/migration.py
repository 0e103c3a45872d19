"""Loads checkpoints saved under torch's `spectral_norm` and `weight_norm`, old style or new."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from slopecap.bounds.norm import Norm, as_matrix, bilinear, rows_first
from slopecap.errors import SlopecapError, listing, printable
from slopecap.nn.spectral import SpectralConstraint
from slopecap.nn.tracker import Tracker
from slopecap.nn.weights import constraints_of

_Keys = tuple[tuple[str, ...], ...]
_SPECTRAL_NORM_KEYS: _Keys = (
    ("{}_orig", "{}_u", "{}_v"),
    ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
)
_WEIGHT_NORM_KEYS: _Keys = (
    ("{}_g", "{}_v"),
    ("parametrizations.{}.original0", "parametrizations.{}.original1"),
)
_EXCESS_WORTH_A_WARNING = 1.001


def accept_foreign_keys(layer: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    """Rewrite the entries of `state` for this layer's constrained weights, in place."""
    for name, constraint in constraints_of(layer).items():
        if constraint.scale_name:
            learned = getattr(layer, constraint.scale_name)
            state.setdefault(prefix + constraint.scale_name, learned)
        key = prefix + name
        if key in state:
            continue
        for patterns in _WEIGHT_NORM_KEYS:
            keys = [prefix + pattern.format(name) for pattern in patterns]
            if all(k in state for k in keys):
                state[key] = _with_lengths(*map(state.pop, keys))
        for patterns in _SPECTRAL_NORM_KEYS:
            raw, *vectors = (prefix + pattern.format(name) for pattern in patterns)
            if raw not in state or f"{prefix}{name}_mask" in state:  # pruning has an _orig too
                continue
            state[key] = state.pop(raw)
            found = [state.pop(k) for k in vectors if k in state]
            if len(found) == 2 and isinstance(constraint, SpectralConstraint):
                _inherit_sigma(constraint, key, state[key], *found)


def parameters_in_order(model: nn.Module, state: Mapping[str, Tensor]) -> list[nn.Parameter]:
    """The model's parameters in the order that the model which saved `state` had them.

    An optimiser's state goes by position, and torch's `spectral_norm` moves a weight to the end.
    """
    by_key = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        path, dot, name = key.rpartition(".")
        for pattern in ("{}", *(raw for raw, *_ in _SPECTRAL_NORM_KEYS)):
            by_key[path + dot + pattern.format(name)] = parameter
    ordered = dict.fromkeys(by_key[key] for key in state if key in by_key)
    if missing := [key for key, found in model.named_parameters() if found not in ordered]:
        raise SlopecapError(
            f"The checkpoint has no single parameter for {listing(missing)}, so its optimiser's "
            "state cannot fit. Start a new optimiser."
        )
    return list(ordered)


def _with_lengths(lengths: Tensor, directions: Tensor) -> Tensor:
    axes = [i for i in range(directions.dim()) if lengths.dim() == 0 or lengths.shape[i] == 1]
    return directions * lengths / torch.linalg.vector_norm(directions, dim=axes, keepdim=True)


def _inherit_sigma(
    constraint: SpectralConstraint, key: str, weight: Tensor, left: Tensor, right: Tensor
) -> None:
    """The source's outputs depend on its own estimate of sigma, however far off that is."""
    weight = rows_first(weight.detach(), constraint.operator).cpu().double()
    if not constraint.like_torch or as_matrix(weight).shape != (len(left), len(right)):
        return
    terms = ((left.to(weight), right.to(weight)),)
    sigma = float(bilinear(as_matrix(weight), terms))
    if not sigma > 0:
        return
    constraint.prover.inherit(weight, Norm(sigma, terms))
    constraint.gauge.load_state_dict({})
    tracker = Tracker(weight, constraint.operator)
    excess = tracker.converge(weight, tracker.fingerprint(weight)).value / sigma
    if excess > _EXCESS_WORTH_A_WARNING:
        warnings.warn(
            f"{printable(key)}: to reproduce this checkpoint's outputs, eval mode keeps its "
            f"estimate of the norm, which leaves the weight at {excess:.3f} times the cap until it "
            "next changes.",
            stacklevel=2,
        )
