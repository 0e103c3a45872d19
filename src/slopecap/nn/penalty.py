"""Penalties on the gradient of a critic with respect to its input."""

from collections.abc import Callable

import torch
from torch import Tensor

from slopecap.bounds.ops import TORCH
from slopecap.errors import SlopecapError
from slopecap.maths import penalties
from slopecap.nn.double_backward import squared_slopes
from slopecap.nn.penalty_forward import twice_differentiable

Critic = Callable[[Tensor], Tensor]


def gradient_penalty(
    critic: Critic, real: Tensor | None, fake: Tensor | None = None, kind: str = "two-sided"
) -> Tensor:
    """A scalar: the mean over the batch of a function of each sample's gradient norm, g.

    two-sided: (g - 1)^2 and one-sided: max(g - 1, 0)^2, at a random point between each real
    sample and its fake one. r1: g^2 at `real`. r2: g^2 at `fake`. A sample with several scores
    is penalised on their sum. No gradient reaches `real` or `fake`.
    """
    if penalties.known(kind) == "r1":
        inputs = _batch(real, "real")
    elif kind == "r2":
        inputs = _batch(fake, "fake")
    else:
        inputs = _between(_batch(real, "real"), _batch(fake, "fake"))
    return penalties.penalty(TORCH, scores_and_slopes(critic, inputs)[1], kind)


def scores_and_slopes(critic: Critic, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`critic(inputs)` and each sample's squared gradient norm, from one forward pass.

    Both are differentiable in whatever the critic uses, but not in `inputs`.
    """
    if torch.compiler.is_compiling():  # compiled graphs have no second derivative
        return torch.compiler.disable(scores_and_slopes)(critic, inputs)
    if torch.is_inference_mode_enabled():
        raise SlopecapError("A gradient penalty needs autograd: use no_grad, not inference_mode.")
    inputs = _batch(inputs, "inputs")
    inputs = (inputs.clone() if inputs.is_inference() else inputs).requires_grad_()
    with torch.enable_grad(), twice_differentiable():
        scores = _scores(critic(inputs), len(inputs))
    squared_norms = squared_slopes(scores, inputs)
    return scores if torch.is_grad_enabled() else scores.detach(), squared_norms


def _batch(samples: object, name: str) -> Tensor:
    if not isinstance(samples, Tensor):
        raise SlopecapError(f"This penalty needs {name} as a tensor, not {type(samples).__name__}.")
    if not samples.is_floating_point() or samples.ndim == 0 or len(samples) == 0:
        raise SlopecapError(
            f"{name} must be a batch of at least one floating-point sample, not {samples.dtype} "
            f"of shape {tuple(samples.shape)}."
        )
    return samples.detach()


def _between(real: Tensor, fake: Tensor) -> Tensor:
    if real.shape != fake.shape or real.device != fake.device:
        raise SlopecapError(
            f"This penalty mixes samples in pairs, but real is {tuple(real.shape)} on "
            f"{real.device} and fake is {tuple(fake.shape)} on {fake.device}. Make them match."
        )
    dtype = torch.promote_types(real.dtype, fake.dtype)
    share = torch.rand(len(real), *[1] * (real.ndim - 1), dtype=dtype, device=real.device)
    return torch.lerp(fake.to(dtype), real.to(dtype), share)


def _scores(scores: object, count: int) -> Tensor:
    if not isinstance(scores, Tensor):
        raise SlopecapError(
            f"The critic returned a {type(scores).__name__}, not a tensor of scores. "
            "Pick them out, as in `lambda x: critic(x)[0]`."
        )
    # A mean over the batch would shrink every gradient without a sign.
    if scores.numel() == 0 or scores.numel() % count:
        raise SlopecapError(
            f"The critic returned shape {tuple(scores.shape)} for {count} samples. "
            "Return each sample's scores, not their mean or sum."
        )
    return scores
