"""Adversarial losses for one score a sample or several, and a classifier's margin loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slopecap.bounds.ops import TORCH
from slopecap.errors import SlopecapError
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


def margin_loss(
    logits: Tensor,
    labels: Tensor,
    margin: float = 0.2,
    temperature: float = 0.1,
    reduction: str = "mean",
) -> Tensor:
    """A smooth hinge on how far each label's score is from leading the others by `margin`.

    It is t * cross_entropy((logits - margin * one_hot(labels)) / t) at temperature t. A network
    with a small Lipschitz constant cannot grow its logits, so the loss has to set their scale.
    """
    if not (margin >= 0 and temperature > 0):
        raise SlopecapError("margin_loss needs a margin of at least 0 and a temperature above 0.")
    if logits.dim() < 2 or labels.shape != logits[:, 0].shape or labels.is_floating_point():
        raise SlopecapError(
            f"margin_loss takes logits (batch, classes) and one class index a sample, not shapes "
            f"{tuple(logits.shape)} and {tuple(labels.shape)} of {labels.dtype}."
        )
    logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.long()
    behind = torch.zeros_like(logits).scatter_(1, labels[:, None], margin)
    sharp = (logits - behind) / temperature
    return temperature * torch.nn.functional.cross_entropy(sharp, labels, reduction=reduction)


def _like(weights: Weights, scores: Tensor) -> Tensor | None:
    if weights is None:
        return None
    return torch.as_tensor(weights, dtype=scores.dtype, device=scores.device)
