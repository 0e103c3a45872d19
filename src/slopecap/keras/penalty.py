"""Penalties on the gradient of a critic with respect to its input."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from slopecap.errors import SlopecapError
from slopecap.keras.backend import BACKEND, KERAS, is_known, pull_back, working
from slopecap.keras.scope import Overlay
from slopecap.maths import penalties
from slopecap.maths.ops import Array


def gradient_penalty(
    critic: Callable[[Array], Array],
    real: Any,
    fake: Any = None,
    kind: str = "two-sided",
    seed: keras.random.SeedGenerator | None = None,
) -> Array:
    """A scalar: the mean over the batch of a function of each sample's gradient norm, g.

    two-sided: (g - 1)^2 and one-sided: max(g - 1, 0)^2, at a random point between each real
    sample and its fake one. r1: g^2 at `real`. r2: g^2 at `fake`. A sample with several scores
    is penalised on their sum. No gradient reaches `real` or `fake`, and this pass of the critic
    changes no statistics and adds no losses.
    """
    if penalties.known(kind) in ("r1", "r2"):
        inputs = _batch(real, "real") if kind == "r1" else _batch(fake, "fake")
    else:
        inputs = _between(_batch(real, "real"), _batch(fake, "fake"), seed)

    def scores_of(x: Array) -> Array:
        with Overlay((), keep=None):
            scores = critic(x)
        if not ops.is_tensor(scores) or not len(scores.shape):
            raise SlopecapError("The critic has to return one tensor of each sample's scores.")
        return scores

    scores, to_inputs = pull_back(scores_of, inputs)
    slopes = to_inputs(ops.ones_like(scores))
    squares = ops.reshape(slopes * slopes, (ops.shape(slopes)[0], -1))
    return penalties.penalty(KERAS, ops.sum(squares, 1), kind)


def _batch(samples: Any, name: str) -> Array:
    if not len(getattr(samples, "shape", ())) or not keras.backend.is_float_dtype(samples.dtype):
        raise SlopecapError(f"This penalty needs {name} as a batch of floating-point samples.")
    return ops.stop_gradient(working(samples))


def _between(real: Array, fake: Array, seed: Any) -> Array:
    sides = zip(real.shape, fake.shape, strict=False)
    if len(real.shape) != len(fake.shape) or any(a and b and a != b for a, b in sides):
        raise SlopecapError(
            f"This penalty mixes samples in pairs, but real is {tuple(real.shape)} and fake is "
            f"{tuple(fake.shape)}. Make them match."
        )
    if seed is None and BACKEND == "jax" and not is_known(total := ops.sum(real) + ops.sum(fake)):
        import jax

        # Compiled JAX has no global random state, but the samples differ at every step.
        bits = jax.lax.bitcast_convert_type(ops.cast(total, "float32"), "uint32")
        seed = ops.stack([bits, bits])
    shape = (ops.shape(real)[0], *[1] * (len(real.shape) - 1))
    return fake + keras.random.uniform(shape, dtype=real.dtype, seed=seed) * (real - fake)
