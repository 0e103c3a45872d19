"""Adversarial losses. Scores are (batch, scores); a higher score means more real."""

from slopecap.errors import SlopecapError, check_choice
from slopecap.maths.ops import Array, Ops

KINDS = ("hinge", "logistic", "wasserstein", "relativistic")


def critic_loss(ops: Ops, real: Array, fake: Array, kind: str, weights: Array | None) -> Array:
    check_choice("loss", kind, *KINDS)
    if kind == "relativistic":
        return _mean(ops, ops.softplus(fake - _paired(real, fake)), weights)
    if kind == "hinge":
        on_real, on_fake = ops.relu(1 - real), ops.relu(1 + fake)
    elif kind == "logistic":
        on_real, on_fake = ops.softplus(-real), ops.softplus(fake)
    else:
        on_real, on_fake = -real, fake
    return _mean(ops, on_real, weights) + _mean(ops, on_fake, weights)


def generator_loss(
    ops: Ops, fake: Array, real: Array | None, kind: str, weights: Array | None
) -> Array:
    check_choice("loss", kind, *KINDS)
    if kind == "relativistic":
        return _mean(ops, ops.softplus(_paired(real, fake) - fake), weights)
    return _mean(ops, ops.softplus(-fake) if kind == "logistic" else -fake, weights)


def _mean(ops: Ops, losses: Array, weights: Array | None) -> Array:
    """The mean over the batch of the weighted mean over the scores."""
    if weights is None:
        return ops.mean(losses)
    scores = losses.shape[-1] if len(losses.shape) > 1 else 1
    if tuple(weights.shape) != (scores,):
        raise SlopecapError(
            f"weights has shape {tuple(weights.shape)}; give one weight for each of the "
            f"{scores} scores."
        )
    return ops.mean(losses * weights) / ops.mean(weights)


def _paired(real: Array | None, fake: Array) -> Array:
    if real is None or tuple(real.shape) != tuple(fake.shape):
        raise SlopecapError(
            "The relativistic loss pairs samples: give real_scores of the same shape as "
            "fake_scores."
        )
    return real
