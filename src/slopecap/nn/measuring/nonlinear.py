"""Translations of torch's activations, products, normalisations and extremes."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, fx

from slopecap.bounds import gains
from slopecap.bounds.activations import SLOPES, spanning
from slopecap.bounds.graph import (
    PRODUCT,
    Gain,
    Step,
    Unbounded,
    broadcast,
    join,
    rearrange,
    reshape,
)
from slopecap.nn.measuring.call import Call, named_arguments, operator_name, per_axis, translates
from slopecap.nn.measuring.linear import scale

_ALIASES = {"clip": "clamp", "clamp_min": "clamp", "clamp_max": "clamp", "absolute": "abs"}


@translates(" ".join([*SLOPES, *_ALIASES]))
def _activation(call: Call) -> Step:
    slopes = SLOPES[_ALIASES.get(call.name, call.name)]
    wanted = inspect.signature(slopes).parameters
    op = slopes(**{name: value for name, value in call.args.items() if name in wanted})
    return call.step(op, broadcast(call.x, call.shape, call.origin))


@translates("prelu _prelu_kernel")
def _prelu(call: Call) -> Step:
    return call.step(spanning(1, *map(float, call.args["weight"].aminmax())))


@translates("rrelu rrelu_with_noise_functional")
def _rrelu(call: Call) -> Step:
    return call.step(SLOPES["leaky_relu"]((call.args["lower"] + call.args["upper"]) / 2))


@translates("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
def _idle_dropout(call: Call) -> Step:
    # Dropout that is switched on was refused, as random, before it got here.
    return call.x


@translates("pow")
def _power(call: Call) -> Step:
    if not isinstance(call.args["exponent"], int | float) or call.args["exponent"] != 1:
        raise Unbounded("a power has no global bound on its slope")
    return call.x


def _operands(node: Any, *names: str) -> dict[str, Any]:
    """The arguments of `node` if it calls one of these operators, and otherwise nothing."""
    return named_arguments(node) if operator_name(node).removeprefix("aten::") in names else {}


def _is_sigmoid_of(gate: Any, x: fx.Node) -> bool:
    """sigmoid(x) or sigmoid(c x): times x, that is SiLU stretched alike in both directions."""
    inner = _operands(gate, "sigmoid").get("self")
    stretch = _operands(inner, "mul")
    return inner is x or (stretch.get("self") is x and isinstance(stretch["other"], int | float))


@translates("mul", varying="self other")
def _multiply(call: Call) -> Step:
    (a, b), (left, right) = call.args.values(), call.nodes.values()
    if not (isinstance(a, Step) and isinstance(b, Step)):
        return scale(call, call.x, b if isinstance(a, Step) else a)
    if _is_sigmoid_of(right, left) or _is_sigmoid_of(left, right):
        return call.step(SLOPES["silu"](), a if _is_sigmoid_of(right, left) else b)
    raise Unbounded(PRODUCT)


@translates("div", varying="self other")
def _divide(call: Call) -> Step:
    x, below = call.nodes["self"], call.nodes["other"]
    if call.args.get("rounding_mode"):
        raise Unbounded("it jumps, so no slope bounds it")
    if not isinstance(call.args["other"], Step):
        return scale(call, call.x, 1 / torch.as_tensor(call.args["other"], dtype=torch.float64))
    # F.softsign and F.normalize arrive in pieces.
    plus = _operands(below, "add")
    if _operands(plus.get("self"), "abs").get("self") is x and plus["other"] == plus["alpha"] == 1:
        return call.step(SLOPES["softsign"]())
    floor = _operands(_operands(below, "expand").get("self", below), "clamp_min", "clamp")
    length = _operands(floor.get("self"), "linalg_vector_norm")
    if length.get("self") is x and length["ord"] == 2 and length["keepdim"]:
        plain = isinstance(floor["min"], int | float) and floor.get("max") is None
        if plain and call.x.shape == call.shape:
            return call.step(gains.unit_length(floor["min"]))
    raise Unbounded("it divides by a value that depends on the input")


@translates("glu bilinear lstm gru lstm_cell gru_cell", varying=None)
def _gate(call: Call) -> Step:
    raise Unbounded(PRODUCT)


@translates(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu "
    "_native_multi_head_attention _transformer_encoder_layer_fwd",
    varying=None,
)
def _attention(call: Call) -> Step:
    raise Unbounded("attention has no global bound")


def _reduced(call: Call) -> int:
    """How many inputs go into each result."""
    return call.x.size // math.prod(call.shape)


@translates("softmax _softmax _safe_softmax")
def _softmax(call: Call) -> Step:
    return call.step(gains.SOFTMAX)


@translates("log_softmax _log_softmax")
def _log_softmax(call: Call) -> Step:
    return call.step(gains.log_softmax((call.shape or (1,))[call.args["dim"]]))


@translates("logsumexp")
def _log_sum_exp(call: Call) -> Step:
    return call.step(gains.LOG_SUM_EXP)


@translates("linalg_vector_norm")
def _length(call: Call) -> Step:
    return call.step(gains.vector_norm(call.args["ord"], _reduced(call)))


@translates("std")
def _deviation(call: Call) -> Step:
    correction = call.args.get("correction", call.args.get("unbiased"))
    return call.step(gains.deviation(_reduced(call), 1 if correction is None else correction))


@translates("max min maximum minimum amax amin sort topk median kthvalue", varying="self other")
def _extreme(call: Call) -> Step:
    if "other" not in call.args:
        return call.step(gains.SORT)
    pair = [v for v in call.args.values() if isinstance(v, Step)]
    pair = [broadcast(step, call.shape, call.origin) for step in pair]
    if len(pair) == 1:
        return call.step(SLOPES["clamp"](), pair[0])
    # The maximum and minimum of the same two values are one sort, which makes MaxMin cost 1.
    key = frozenset(call.nodes.values())
    if key not in call.shared:
        call.shared[key] = call.step(gains.SORT, join(pair, call.origin), (2, *call.shape))
    return rearrange(call.shared[key], lambda index: index[int("max" in call.name)], call.origin)


@translates("max_pool1d max_pool2d max_pool3d")
@translates("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(call: Call) -> Step:
    axes, args = int(call.name[len("max_pool")]), call.args
    given = args["kernel_size"], args["stride"] or args["kernel_size"], args["padding"]
    settings = [per_axis(value, axes) for value in (*given, args["dilation"])]
    sides = zip(call.x.shape[-axes:], call.shape[-axes:], *settings, strict=True)
    windows = [
        (
            length,
            [range(i * stride - pad, i * stride - pad + taps * gap, gap) for i in range(count)],
        )
        for length, count, taps, stride, pad, gap in sides
    ]
    return call.step(gains.window_maxima(windows))


@translates("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: Call) -> Step:
    axes = int(call.name[-2])
    windows = [
        (n, [range(i * n // count, -(-(i + 1) * n // count)) for i in range(count)])
        for n, count in zip(call.x.shape[-axes:], call.shape[-axes:], strict=True)
    ]
    return call.step(gains.window_maxima(windows))


def _per_channel(call: Call, vector: Tensor) -> Tensor:
    return vector.double().view(-1, *(1,) * (len(call.shape) - 2))


@translates(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional _batch_norm_no_update instance_norm layer_norm "
    "native_layer_norm rms_norm group_norm native_group_norm"
)
def _normalise(call: Call) -> Step:
    args, weight = call.args, call.args["weight"]
    if call.item:
        raise Unbounded("its statistics are used further on")
    if args.get("training"):
        raise Unbounded("it uses the batch's statistics, so there is no bound for one sample")
    if "batch_norm" in call.name or not args.get("use_input_stats", True):
        step = scale(call, call.x, (_per_channel(call, args["running_var"]) + args["eps"]).rsqrt())
    else:
        default = torch.finfo(call.values[call.nodes["input"]].dtype).eps
        step = call.step(gains.standardise(default if args["eps"] is None else args["eps"]))
    if weight is None:
        return step
    return scale(call, step, weight if "normalized_shape" in args else _per_channel(call, weight))


def known(call: Call, steps: list[Step], gain: float) -> Step:
    """A function of all of `steps` together, with this Lipschitz constant."""
    whole = steps[0] if len(steps) == 1 else join(steps, call.origin)
    return reshape(call.step(Gain(gain), whole), call.shape, call.origin)
