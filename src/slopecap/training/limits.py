"""A recipe's limits on a network: on its weights, and on its input gradient."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from slopecap.bounds.ops import TORCH
from slopecap.config.settings import Settings
from slopecap.maths.penalties import penalty
from slopecap.networks.gan import Critic
from slopecap.nn.constrain import constrain
from slopecap.nn.penalty import scores_and_slopes
from slopecap.nn.regularise import Projection, WeightPenalty

Terms = dict[str, Tensor]

_METHODS = {"normalise": "spectral", "orthogonal": "orthogonal"}


def constrain_forward(network: nn.Module, settings: Settings) -> None:
    """Applies the constraints that are part of the forward pass, and so of the trained model."""
    if settings.constraint in _METHODS:
        constrain(network, settings.cap, conv=settings.norm, method=_METHODS[settings.constraint])


class WeightLimit:
    """At most one of its three moments does anything: set-up, the loss, or after an update."""

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        kind, cap = settings.constraint, settings.cap
        conv = "kernel" if settings.norm == "kernel" else "true"
        norm = "spectral" if settings.norm in ("true", "kernel") else settings.norm
        self._weight = settings.constraint_weight
        self._penalty = WeightPenalty(network, norm, cap, conv=conv) if kind == "penalise" else None
        self._projection = None
        if kind in ("project", "clip"):
            self._projection = Projection(network, norm, cap, conv=conv, shrink_only=kind == "clip")
            self._projection()
        constrain_forward(network, settings)
        self.holder = self._penalty or self._projection or network  # of the power vectors

    def terms(self) -> Terms:
        return {"weight_penalty": self._weight * self._penalty()} if self._penalty else {}

    def after_update(self) -> None:
        if self._projection:
            self._projection()


def scores_and_penalty(
    critic: Critic, images: Tensor, labels: Tensor | None, kind: str, mixing: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Scores of `images`, which are real ones then as many fakes, and the gradient penalty.

    R1 and R2 take their slopes from the pass that gives the scores.
    """
    real, fake = images.chunk(2)
    score: Callable[[Tensor], Tensor] = lambda x: critic(x, labels)  # noqa: E731
    twice = None if labels is None else labels.repeat(2)
    if kind == "r1+r2":
        scores, slopes = scores_and_slopes(lambda x: critic(x, twice), images)
        return scores, 2 * penalty(TORCH, slopes, "r1")
    if kind in ("r1", "r2"):
        scores, slopes = scores_and_slopes(score, real if kind == "r1" else fake)
        both = [scores, score(fake)] if kind == "r1" else [score(real), scores]
        return torch.cat(both), penalty(TORCH, slopes, kind)
    # Batch statistics must not be shared between the real and the fake half.
    split = critic.couples_samples
    scores = torch.cat([score(real), score(fake)]) if split else critic(images, twice)
    if kind == "none":
        return scores, None
    between = fake.lerp(real, mixing.to(fake).view(-1, 1, 1, 1))
    return scores, penalty(TORCH, scores_and_slopes(score, between)[1], kind)
