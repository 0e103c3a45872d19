"""Limiting norms without changing the forward pass: a regulariser, and clipping after a step.

Keras hands these a bare variable, so they take a kernel as the matrix (taps * in, out).
"""

from typing import Any

import keras
from keras import ops

from slopecap.config.patterns import check_cap, check_threshold
from slopecap.errors import SlopecapError, check_choice
from slopecap.keras.backend import KERAS, working
from slopecap.keras.gauge import converged
from slopecap.maths.caps import capping_scale, excess, frobenius
from slopecap.maths.ops import Array


def spectral_norm(matrix: Any) -> Array:
    """The largest singular value, converged from below, as a scalar whose gradient is u v^T."""
    matrix = working(matrix)
    if len(matrix.shape) != 2 or 0 in matrix.shape:
        raise SlopecapError(
            f"spectral_norm takes a matrix, not shape {tuple(matrix.shape)}. For a kernel's "
            "flattened norm, reshape it to (-1, outputs)."
        )
    return converged(matrix, passes=16)


def _norm_of(weight: Array, norm: str) -> Array:
    if norm == "frobenius":
        return frobenius(KERAS, weight)
    return converged(KERAS.reshape(weight, (-1, weight.shape[-1])), passes=4)


@keras.saving.register_keras_serializable("slopecap")
class WeightPenalty(keras.Regularizer):
    """factor * max(norm - above, 0)^2, as in `Dense(8, kernel_regularizer=WeightPenalty())`.

    `norm` is "spectral", an estimate, or "frobenius", which at above=0 is L2 regularisation.
    """

    def __init__(self, norm: str = "spectral", above: float = 0.0, factor: float = 0.01) -> None:
        check_choice("norm", norm, "spectral", "frobenius")
        check_threshold(above)
        self.norm, self.above, self.factor = norm, float(above), float(factor)

    def __call__(self, weight: Any) -> Array:
        return self.factor * excess(KERAS, _norm_of(working(weight), self.norm), self.above)

    def get_config(self) -> dict[str, Any]:
        return {"norm": self.norm, "above": self.above, "factor": self.factor}


@keras.saving.register_keras_serializable("slopecap")
class Clip(keras.constraints.Constraint):
    """Brings a weight under `cap` after each step, as in `Dense(8, kernel_constraint=Clip())`.

    "max" clips every number to [-cap, cap]. "frobenius" and "spectral", an estimate, scale the
    weight down if its norm is above the cap.
    """

    def __init__(self, norm: str = "max", cap: float = 0.01) -> None:
        check_choice("norm", norm, "max", "frobenius", "spectral")
        check_cap(cap)
        self.norm, self.cap = norm, float(cap)

    def __call__(self, weight: Any) -> Array:
        value = working(weight)
        if self.norm == "max":
            return ops.cast(ops.clip(value, -self.cap, self.cap), weight.dtype)
        scale = capping_scale(KERAS, _norm_of(value, self.norm), self.cap, shrink_only=True)
        return ops.cast(value * scale, weight.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"norm": self.norm, "cap": self.cap}
