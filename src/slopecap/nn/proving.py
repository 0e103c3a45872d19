"""Proofs for eval mode: the bound on a weight as it will be stored, and word of slow ones."""

import math
import sys
import time
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from slopecap.bounds.layers import prove_norm
from slopecap.bounds.norm import Norm, Spectral, as_matrix, padding_gain, scaled
from slopecap.bounds.ops import TORCH
from slopecap.maths.caps import capping_scale
from slopecap.maths.power import noise

_SECONDS_BETWEEN_UPDATES = 2.0
_SLOW_SECONDS = 2.0
_SLOW_REPEATS = 3


@dataclass
class ProofLog:
    """Shared by the layers of one model."""

    weights: int = 0
    _done: int = 0
    _unreported: float = 0.0
    _reporting: bool = False
    _repeat_seconds: float = 0.0
    _warned: bool = False

    def record(self, seconds: float, repeats: int) -> None:
        """`repeats` counts the earlier proofs of the same weight."""
        if not repeats:
            self._show_progress(seconds)
            return
        self._repeat_seconds += seconds
        if repeats >= _SLOW_REPEATS and self._repeat_seconds > _SLOW_SECONDS and not self._warned:
            self._warned = True
            warnings.warn(
                "This model's weights keep changing between passes in eval mode, and proving "
                f"their norms again has taken {self._repeat_seconds:.0f} s so far. If estimates "
                "will do, call model.train() or use constrain(model, prove=False).",
                stacklevel=2,
            )

    def _show_progress(self, seconds: float) -> None:
        self._done += 1
        self._unreported += seconds
        finished = self._done == self.weights
        if self._unreported > _SECONDS_BETWEEN_UPDATES or (finished and self._reporting):
            self._unreported, self._reporting = 0.0, True
            message = f"slopecap: proved the norms of {self._done} of {self.weights} weights"
            print(message, file=sys.stderr, flush=True)


@dataclass
class Prover:
    """Gives a sigma for which the scaled weight, once rounded to its dtype, is within the cap."""

    operator: Spectral
    cap: float
    shrink_only: bool
    log: ProofLog
    inherited: bool = False  # the last sigma came from a checkpoint, and is no proof
    _last: tuple[Tensor, Norm] | None = None  # outlives copying and moving the model
    _proofs: int = 0

    def __call__(self, weight: Tensor) -> Norm:
        weight = weight.cpu()
        exact = weight.double()
        fingerprint = _fingerprint(exact)
        if self._last is None or not torch.equal(fingerprint, self._last[0]):
            started = time.perf_counter()
            self._last, self.inherited = (fingerprint, prove_norm(exact, self.operator)), False
            self.log.record(time.perf_counter() - started, self._proofs)
            self._proofs += 1
        value, terms = self._last[1]
        if self.inherited or not 0 < value < math.inf:
            return Norm(value, terms)
        allowed = self._allow_for_rounding(weight, float(value))
        return Norm(allowed, scaled(terms, allowed / float(value)))

    def inherit(self, weight: Tensor, norm: Norm) -> None:
        self._last, self.inherited = (_fingerprint(weight.cpu().double()), norm), True

    def _allow_for_rounding(self, weight: Tensor, sigma: float) -> float:
        rounding = torch.finfo(weight.dtype).eps
        if weight.element_size() >= 4:
            # Each entry moves by a rounding unit, and Frobenius norms bound each tap's share.
            reach = math.sqrt(math.prod(weight.shape[2:])) * float(weight.double().norm())
            return sigma + rounding * (sigma + reach * padding_gain(self.operator, weight.shape))
        # That argument is too coarse for 16 bits, so prove the rounded weight itself.
        while True:
            sigma *= 1 + rounding / 8
            rounded = weight * capping_scale(TORCH, sigma, self.cap, self.shrink_only)
            excess = float(prove_norm(rounded, self.operator).value) / self.cap
            if not excess > 1:
                return sigma
            sigma *= excess


def _fingerprint(weight: Tensor) -> Tensor:
    matrix = as_matrix(weight)
    return matrix.mv(TORCH.constant(noise((matrix.shape[1],)), matrix))
