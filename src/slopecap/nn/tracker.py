"""Follows a changing weight's norm, with effort in proportion to how far the weight has moved."""

import math

import torch
from torch import Tensor

from slopecap.bounds.norm import (
    Norm,
    Spectral,
    Terms,
    as_matrix,
    bilinear,
    multiplier,
    padding_gain,
    scaled,
)
from slopecap.bounds.ops import TORCH
from slopecap.maths.operators import Convolution
from slopecap.maths.power import probe
from slopecap.maths.spectrum import folded_taps
from slopecap.nn.power import power_for

# Drift is the weight's movement since its vectors last advanced, as a share of its norm. They
# advance once it passes a budget, which adapts so that they are then this far from the truth:
_TOLERATED_ERROR = 0.018
_SMALLEST_BUDGET, _LARGEST_BUDGET = 0.025, 0.07
# Training pushes down the direction that is being followed, while others rise unseen.
_TOLERATED_FALL = 0.012
_ROUNDS_PER_ROOT_DRIFT = 46
_MOST_ROUNDS = 16
_MOST_CHANGES_UNATTENDED = 16
_DRIFT_OF_A_NEW_WEIGHT = 1.0
_ROUNDS_FROM_SCRATCH = (4, 8, 12, 24)
_ROUNDS_WITHOUT_LOOKING = 8
# A small kernel moves along so few directions that one probe can miss most of its drift.
_LARGEST_KEPT_WHOLE = 8192
_LARGEST_WATCHED_CLOSELY = 32768

# Where a number can be read without waiting for a queue of kernels.
READABLE_DEVICES = ("cpu",)


class Tracker:
    """Estimates a norm from below. Weights come as `working_copy`, with their rows first."""

    def __init__(self, weight: Tensor, operator: Spectral) -> None:
        self._power = power_for(weight, operator)
        self._gain = padding_gain(operator, weight.shape)
        # How far a change of Frobenius length 1 can move the norm. A large kernel's changes spread
        # over so many directions that they come nowhere near this.
        self._reach = self._gain
        if isinstance(operator, Convolution) and weight.numel() <= _LARGEST_WATCHED_CLOSELY:
            self._reach *= math.prod(folded_taps(tuple(weight.shape[2:]), operator.phases)) ** 0.5
        self._is_own_fingerprint = self._reach > 1 and weight.numel() <= _LARGEST_KEPT_WHOLE
        self._probe = TORCH.constant(probe(weight.numel() // len(weight)), weight)
        self.readable = weight.device.type in READABLE_DEVICES
        self._vectors: list[Tensor] = []
        self._terms: Terms = ()
        self._anchor = self._latest = self._probe[:0]  # fingerprints: last advance, last look
        self._anchor_value = 0.0
        self._changes = 0
        self._budget = _SMALLEST_BUDGET

    def fingerprint(self, weight: Tensor) -> Tensor:
        """Shows a change in one read. Version counters miss `.data` and fused optimisers."""
        if self._is_own_fingerprint:
            return weight.flatten().clone()
        return multiplier(as_matrix(weight))(self._probe)

    def estimate(self, weight: Tensor, fingerprint: Tensor) -> Norm:
        """Asking twice about the same weight gives the same answer, as checkpointing needs."""
        if not self._vectors:
            return self.converge(weight, fingerprint)
        if not self.readable:
            self._advance_where_changed(weight, fingerprint)
            return Norm(bilinear(as_matrix(weight), self._terms), self._terms)
        self._changes += not torch.equal(fingerprint, self._latest)
        self._latest = fingerprint
        # With a random probe of unit variance, this distance estimates the Frobenius one.
        moved = torch.dist(fingerprint, self._anchor).item() * self._reach
        before, value = self._anchor_value, bilinear(as_matrix(weight), self._terms).item()
        if (
            moved <= self._budget * before
            and value >= (1 - _TOLERATED_FALL) * before
            and self._changes < _MOST_CHANGES_UNATTENDED
        ):
            return Norm(value, self._terms)
        moved = max(moved, 2 * abs(value - before))
        if not moved < _DRIFT_OF_A_NEW_WEIGHT * before:
            return self.converge(weight, fingerprint)
        rounds = math.ceil(_ROUNDS_PER_ROOT_DRIFT * math.sqrt(moved / before))
        norm = self._advance(weight, fingerprint, (min(max(rounds, 1), _MOST_ROUNDS),))
        error = max(1 - value / (self._anchor_value or before), 1e-9)
        affordable = moved / before * _TOLERATED_ERROR / error
        self._budget = max(_SMALLEST_BUDGET, min(affordable, 1.25 * self._budget, _LARGEST_BUDGET))
        return norm

    def settle(self, weight: Tensor) -> Norm:
        """A thorough estimate, for a caller that writes the result into the weight."""
        fingerprint = self.fingerprint(weight)
        self.estimate(weight, fingerprint)
        return self._advance(weight, fingerprint, (_MOST_ROUNDS,))

    def converge(self, weight: Tensor, fingerprint: Tensor) -> Norm:
        self._vectors, self._budget = self._power.start(), _SMALLEST_BUDGET
        return self._advance(weight, fingerprint, _ROUNDS_FROM_SCRATCH)

    def _advance(self, weight: Tensor, fingerprint: Tensor, schedule: tuple[int, ...]) -> Norm:
        for rounds in schedule:
            self._vectors, terms = self._power.advance(weight, self._vectors, rounds)
        self._terms = scaled(terms, self._gain)
        self._anchor = self._latest = fingerprint
        self._changes = 0
        value = bilinear(as_matrix(weight), self._terms)
        if not self.readable:
            return Norm(value, self._terms)
        self._anchor_value = value.item()
        return Norm(self._anchor_value, self._terms)

    def _advance_where_changed(self, weight: Tensor, fingerprint: Tensor) -> None:
        changed = (fingerprint != self._anchor).any()
        vectors, terms = self._power.advance(weight, self._vectors, _ROUNDS_WITHOUT_LOOKING)
        self._vectors = [
            new.nan_to_num().where(changed, old)
            for new, old in zip(vectors, self._vectors, strict=True)
        ]
        self._terms = tuple(
            (new[0].where(changed, old[0]), new[1].where(changed, old[1]))
            for new, old in zip(scaled(terms, self._gain), self._terms, strict=True)
        )
        self._anchor = fingerprint

    def state_dict(self) -> dict[str, Tensor]:
        if not self._vectors:
            return {}
        lefts, rights = zip(*self._terms, strict=True)
        return {
            **{f"vectors.{i}": vector for i, vector in enumerate(self._vectors)},
            "lefts": torch.stack(lefts),
            "rights": torch.stack(rights),
            "fingerprints": torch.stack([self._anchor, self._latest]),
            "numbers": torch.tensor(
                [self._anchor_value, self._budget, self._changes], dtype=torch.float64
            ),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """State of another layout is dropped: it only saves converging afresh."""
        start = self._power.start()
        shapes = [getattr(state.get(f"vectors.{i}"), "shape", None) for i in range(len(start))]
        if shapes != [vector.shape for vector in start]:
            self._vectors = []
            return
        self._vectors = [state[f"vectors.{i}"].to(like) for i, like in enumerate(start)]
        # Copies have the alignment of freshly computed vectors, which rounding depends on.
        lefts, rights, prints = (
            [row.to(self._probe, copy=True) for row in state[key]]
            for key in ("lefts", "rights", "fingerprints")
        )
        self._terms = tuple(zip(lefts, rights, strict=True))
        self._anchor, self._latest = prints
        self._anchor_value, self._budget, changes = state["numbers"].tolist()
        self._changes = int(changes)
