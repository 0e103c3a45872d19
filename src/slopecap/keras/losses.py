"""Adversarial losses for one score a sample or several. The formulas are those of PyTorch's."""

from typing import Any

from keras import ops

from slopecap.keras.backend import KERAS, working
from slopecap.maths import losses
from slopecap.maths.ops import Array


def critic_loss(
    real_scores: Any, fake_scores: Any, kind: str = "hinge", weights: Any = None
) -> Array:
    """The mean over the batch of the `weights`-weighted mean over the scores, in float32."""
    fake = working(fake_scores)
    return losses.critic_loss(KERAS, working(real_scores), fake, kind, _like(weights, fake))


def generator_loss(
    fake_scores: Any, real_scores: Any = None, kind: str = "hinge", weights: Any = None
) -> Array:
    """Averaged as in `critic_loss`. Only the relativistic loss needs `real_scores`."""
    fake = working(fake_scores)
    return losses.generator_loss(KERAS, fake, _like(real_scores, fake), kind, _like(weights, fake))


def _like(values: Any, scores: Array) -> Array | None:
    return None if values is None else ops.cast(ops.convert_to_tensor(values), scores.dtype)
