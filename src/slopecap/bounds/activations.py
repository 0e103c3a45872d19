"""The range of slopes of each elementwise function, from its name and arguments."""

import math
from collections.abc import Callable

from slopecap.bounds.graph import Activation, Unbounded

# From here on the jump in softplus, exp(-threshold), is far below a float32 rounding unit.
_SMOOTH_SOFTPLUS_THRESHOLD = 20


def spanning(*slopes: float) -> Activation:
    if not all(map(math.isfinite, slopes)):
        raise Unbounded("one of its slopes is not finite")
    return Activation(min(slopes), max(slopes))


def _elu(alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Activation:
    # Below zero the slope is alpha scale input_scale exp(input_scale x).
    if input_scale < 0:
        raise Unbounded("its slope grows exponentially below zero")
    return spanning(0, scale, alpha * scale * input_scale)


def _softplus(beta: float = 1.0, threshold: float = 20.0) -> Activation:
    # The slope is sigmoid(beta x), until the function switches to x itself.
    if threshold < _SMOOTH_SOFTPLUS_THRESHOLD:
        raise Unbounded(f"it jumps at its threshold, {threshold:g}; the default of 20 does not")
    return spanning(0, 1)


def _joined(gap: float) -> Activation:
    # Pieces of slope 0 and 1, which have to meet.
    if gap:
        raise Unbounded("it jumps, so no slope bounds it")
    return spanning(0, 1)


_FIXED = {
    "relu relu6 hardtanh clamp softshrink": (0.0, 1.0),  # pieces of slope 0 and 1
    "sigmoid": (0.0, 0.25),  # s (1 - s)
    "log_sigmoid": (0.0, 1.0),  # 1 - s
    "tanh": (0.0, 1.0),  # 1 - tanh^2
    "softsign atan asinh": (0.0, 1.0),  # 1 / (1 + |x|)^2, 1 / (1 + x^2) and its root
    "erf": (0.0, 1.12838),  # 2 exp(-x^2) / sqrt(pi)
    "abs sin cos": (-1.0, 1.0),  # a sign, a cosine and a sine
    "hardsigmoid": (0.0, 1 / 6),  # clamp(x / 6 + 1 / 2)
    "hardswish": (-0.5, 1.5),  # (2 x + 3) / 6 on [-3, 3]
    "gelu": (-0.129, 1.129),  # extremes near +-1.414, of 1.128904, or 1.128993 in the tanh form
    "silu": (-0.09984, 1.09984),  # extremes at +-2.399
    "mish": (-0.11254, 1.08850),  # extremes at -2.256 and 1.491
}

SLOPES: dict[str, Callable[..., Activation]] = {
    **{
        name: lambda ends=ends, **_: spanning(*ends)
        for names, ends in _FIXED.items()
        for name in names.split()
    },
    "leaky_relu": lambda negative_slope: spanning(negative_slope, 1),  # its two pieces
    "elu": _elu,
    "celu": lambda alpha: _elu(alpha, 1, 1 / alpha),
    "selu": lambda: _elu(1.6732632423543773, 1.0507009873554805),
    "softplus": _softplus,
    "threshold": lambda threshold, value: _joined(value - threshold),
    "hardshrink": lambda lambd: _joined(max(lambd, 0)),
}
