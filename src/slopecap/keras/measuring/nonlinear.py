"""Rules for Keras's activations, normalisations and extremes."""

import inspect
import re
from typing import Any

import keras
import torch
from torch import Tensor

from slopecap.bounds import gains
from slopecap.bounds.activations import SLOPES, spanning
from slopecap.bounds.graph import (
    PRODUCT,
    Gain,
    Op,
    Scale,
    Step,
    Unbounded,
    broadcast,
    join,
)
from slopecap.keras.measuring.call import Call, ChannelsLast, padding_of, rule, to_torch

# Keras's names where they differ from those of `bounds`, and the defaults of its functions.
_ALIASES = {
    "hard_sigmoid": "hardsigmoid",
    "hard_silu": "hardswish",
    "hard_tanh": "hardtanh",
    "soft_shrink": "softshrink",
    "absolute": "abs",
    "clip": "clamp",
}
_DEFAULTS = {"negative_slope": 0.2, "alpha": 1.0}
_NEED_OTHER_SETTINGS = ("threshold", "hardshrink")


def _slopes(name: str, holder: Any = None) -> Op:
    name = _ALIASES.get(name, name)
    if name not in SLOPES or name in _NEED_OTHER_SETTINGS:
        raise Unbounded(f"no rule bounds the activation {name}")
    wanted = inspect.signature(SLOPES[name]).parameters
    return SLOPES[name](**{k: getattr(holder, k, v) for k, v in _DEFAULTS.items() if k in wanted})


@rule("Activation")
def activated(call: Call, step: Step | None = None) -> Step:
    """`step` through the layer's own `activation`."""
    function, step = call.layer.activation, step or call.x
    name = getattr(function, "__name__", type(function).__name__)
    if getattr(keras.activations, name, None) is not function:
        raise Unbounded(f"no rule bounds the activation {name}")
    if name == "linear":
        return step
    if name in ("softmax", "log_softmax"):
        return call.step(
            gains.SOFTMAX if name == "softmax" else gains.log_softmax(step.shape[-1]), step
        )
    return call.step(_slopes(name), step)


@rule(
    "LeakyReLU ELU Relu Relu6 LeakyRelu Elu Selu Celu Gelu Silu Sigmoid HardSigmoid HardSilu "
    "HardTanh LogSigmoid Softplus Softsign Tanh Absolute Abs Sin Cos Erf Clip"
)
def _elementwise(call: Call) -> Step:
    name = type(call.layer).__name__.replace("ReLU", "Relu").replace("ELU", "Elu")
    return call.step(_slopes(re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(), call.layer))


@rule("ReLU")
def _relu(call: Call) -> Step:
    if call.layer.threshold:
        raise Unbounded("it jumps at its threshold, so no slope bounds it")
    flat = [0.0] * (call.layer.max_value is not None)
    return call.step(spanning(1, float(call.layer.negative_slope), *flat))


@rule("PReLU")
def _prelu(call: Call) -> Step:
    return call.step(spanning(1, *map(float, to_torch(call.layer.alpha).aminmax())))


@rule("Softmax")
def _softmax(call: Call) -> Step:
    if len(call.steps) > 1:
        raise Unbounded("its mask depends on the input")
    return call.step(gains.SOFTMAX)


@rule("LogSoftmax")
def _log_softmax(call: Call) -> Step:
    axis = call.layer.axis
    return call.step(gains.log_softmax(call.shape[axis] if isinstance(axis, int) else call.x.size))


@rule("GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D Max Min Amax Amin Sort")
def _extreme(call: Call) -> Step:
    return call.step(gains.SORT)


@rule("Maximum Minimum")
def _either(call: Call) -> Step:
    if any(
        isinstance(call.layer, keras.Layer) and len(s.shape) != len(call.shape) for s in call.steps
    ):
        raise Unbounded("its inputs differ in rank")
    parts = [broadcast(step, call.shape, call.origin) for step in call.steps]
    if len(parts) == 1:
        return call.step(SLOPES["clamp"](), parts[0])
    return call.step(gains.SORT, join(parts, call.origin))


def windows_of(call: Call, x: Step) -> list[tuple[int, list[range]]]:
    """Of a pooling layer: each axis's length and windows. `x` has its channels first."""
    layer, found = call.layer, []
    axes = zip(
        x.shape[2:], call.shape_channels_first[2:], layer.pool_size, layer.strides, strict=True
    )
    for side, count, span, stride in axes:
        start = -padding_of(layer.padding, side, span, stride)[0]
        found.append(
            (side, [range(at, at + span) for at in range(start, start + count * stride, stride)])
        )
    return found


@rule("MaxPooling1D MaxPooling2D MaxPooling3D")
def _max_pool(call: Call) -> Step:
    return call.step(gains.window_maxima(windows_of(call, call.channels_first(call.x))))


def normalising_factors(layer: Any) -> Tensor:
    """The most that each feature can be amplified at inference, with gamma's sign."""
    gamma = getattr(layer, "gamma", None)
    factors = torch.ones(1, dtype=torch.float64) if gamma is None else to_torch(gamma).double()
    if isinstance(layer, keras.layers.BatchNormalization):
        return factors * (to_torch(layer.moving_variance).double() + layer.epsilon).rsqrt()
    return factors * gains.standardise(layer.epsilon).value


@rule("BatchNormalization")
def _batch_norm(call: Call) -> Step:
    x, factors, shape = call.x, normalising_factors(call.layer), [1] * len(call.shape)
    if isinstance(x.op, ChannelsLast) and call.layer.axis in (-1, len(shape) - 1):
        # Right beside the convolution before it, the two can merge.
        shape[1] = -1
        return call.step(x.op, call.step(Scale(factors.view(shape)), x.source, x.source.shape))
    shape[call.layer.axis] = -1
    return call.scale(x, factors.view(shape))


@rule("LayerNormalization GroupNormalization")
def _standardise(call: Call) -> Step:
    if getattr(call.layer, "rms_scaling", False) or len(call.operands) > 1:
        raise Unbounded("with a mask or rms_scaling it has no rule")
    return call.step(Gain(float(normalising_factors(call.layer).abs().max())))


@rule("UnitNormalization")
def _unit(call: Call) -> Step:
    return call.step(gains.unit_length(keras.config.epsilon()))


@rule("MultiHeadAttention GroupedQueryAttention Attention AdditiveAttention")
def _attention(call: Call) -> Step:
    raise Unbounded("attention has no global bound")


@rule("LSTM GRU Dot")
def _gate(call: Call) -> Step:
    raise Unbounded(PRODUCT)
