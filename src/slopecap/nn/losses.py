"""Adversarial losses for one score a sample or several."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slopecap.bounds.ops import TORCH
from slopecap.maths import losses

Weights = Tensor | Sequence[float] | None


def critic_loss(
    real_scores: Tensor, fake_scores: Tensor, kind: str = "hinge", weights: Weights = None
) -> Tensor:
    """The mean over the batch of the `weights`-weighted mean over the scores.

    hinge: relu(1 - real) + relu(1 + fake). logistic: softplus(-real) + softplus(fake).
    wasserstein: fake - real. relativistic: softplus(fake - real), on pairs.
    """
    return losses.critic_loss(TORCH, real_scores, fake_scores, kind, _like(weights, fake_scores))


def generator_loss(
    fake_scores: Tensor,
    real_scores: Tensor | None = None,
    kind: str = "hinge",
    weights: Weights = None,
) -> Tensor:
    """hinge and wasserstein: -fake. logistic: softplus(-fake). relativistic: softplus(real - fake).

    Averaged as in `critic_loss`.
    """
    return losses.generator_loss(TORCH, fake_scores, real_scores, kind, _like(weights, fake_scores))


def _like(weights: Weights, scores: Tensor) -> Tensor | None:
    if weights is None:
        return None
    return torch.as_tensor(weights, dtype=scores.dtype, device=scores.device)
