"""Translations of torch's linear operators."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING
from slopecap.bounds.graph import (
    PRODUCT,
    Conv,
    Dense,
    Mix,
    Scale,
    Step,
    Sum,
    Unbounded,
    broadcast,
    positions,
    rearrange,
    reshape,
    select,
)
from slopecap.bounds.sized import transposed
from slopecap.maths.operators import Convolution
from slopecap.nn.measuring.call import (
    Call,
    named_arguments,
    operator_name,
    per_axis,
    steps_in,
    translates,
)

SHAPE_ALONE = {  # these read their first argument's shape, but not its values
    f"aten::{form.format(kind)}"
    for form in ("{}_like", "new_{}")
    for kind in ("zeros", "ones", "full", "empty")
}
_MOST_WRITTEN_OUT = 2**23  # entries
_MOST_PROBES = 4096


@translates(
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze clone contiguous alias detach "
    "lift_fresh_copy positive resolve_conj resolve_neg"
)
def _same_elements(call: Call) -> Step:
    if "dtype" in call.args:
        raise Unbounded("it reinterprets bits")
    return reshape(call.x, call.shape, call.origin)


@translates("_to_copy to")
def _cast(call: Call) -> Step:
    # Results of fewer than 32 bits were refused before they got here.
    return call.x


@translates(
    "t transpose permute movedim numpy_T mT expand repeat tile repeat_interleave select slice "
    "narrow index index_select gather take split split_with_sizes unsafe_split chunk tensor_split "
    "unbind cat stack flip roll rot90 diagonal diag_embed tril triu unfold im2col pixel_shuffle "
    "pixel_unshuffle channel_shuffle native_channel_shuffle pad constant_pad_nd reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "select_scatter slice_scatter diagonal_scatter copy fill zero where masked_fill index_fill "
    "index_put index_copy scatter masked_scatter",
    varying="self input tensors src source other values value",
)
def _copies(call: Call) -> Step | None:
    """Moving numbered elements shows where each one goes."""
    if call.args.get("accumulate") or call.args.get("reduce"):
        raise Unbounded("only its form that overwrites has a rule")
    steps = steps_in(call.args)
    numbered = dict(zip(steps, positions(steps), strict=True))
    moved = call.run(lambda step: numbered[step].double() + 1)
    constant = call.run(lambda step: torch.zeros(step.shape, dtype=torch.float64)) != 0
    index = moved.masked_fill(constant, 0).long().contiguous() - 1
    return select(steps, index, call.origin) if (index >= 0).any() else None


@translates(
    "sum mean cumsum trace col2im grid_sampler grid_sampler_2d grid_sampler_3d avg_pool1d "
    "avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa"
)
def _weighted_sums(call: Call) -> Step:
    if call.args.get("interpolation_mode") == 2:
        raise Unbounded("its bicubic mode has no rule")
    if (call.args.get("divisor_override") or 1) < 0:
        raise Unbounded("a negative divisor has no rule")
    return call.step(Mix(call.on))


@translates("upsample_bicubic2d _upsample_bicubic2d_aa")
def _bicubic(call: Call) -> Step:
    """One matrix an axis. Each keeps a constant as it is, so stripes reveal the other."""
    step = call.x
    for axis in (-1, -2):
        side = call.x.shape[axis]
        stripes = torch.eye(side, dtype=torch.float64).unsqueeze(-3 - axis)[None]
        stripes = stripes.expand(1, side, *call.x.shape[-2:]).contiguous()
        matrix = call.on(stripes)[0].select(-3 - axis, 0).T
        step = _dense(call, step, matrix, 64 * ROUNDING * float(matrix.norm()))
        step = rearrange(step, lambda index: index.mT, call.origin)
    return step


def scale(call: Call, step: Step, factor: Any) -> Step:
    factor = torch.as_tensor(factor, dtype=torch.float64)
    step = broadcast(step, call.shape, call.origin)
    return step if (factor == 1).all() else call.step(Scale(factor), step)


def add(call: Call, *terms: tuple[Any, Any]) -> Step:
    """Of (value, factor) pairs; the constant values drop out."""
    steps = tuple(scale(call, value, factor) for value, factor in terms if isinstance(value, Step))
    return steps[0] if len(steps) == 1 else Step(Sum(), steps, call.shape, call.origin)


@translates("add sub rsub", varying="self other")
def _add(call: Call) -> Step:
    a, b, alpha = call.args["self"], call.args["other"], call.args["alpha"]
    a, b = (b, a) if call.name == "rsub" else (a, b)
    return add(call, (a, 1), (b, alpha if call.name == "add" else -alpha))


@translates("neg")
def _negate(call: Call) -> Step:
    return scale(call, call.x, -1)


@translates("lerp", varying="self end")
def _blend(call: Call) -> Step:
    share = torch.as_tensor(call.args["weight"], dtype=torch.float64)
    return add(call, (call.args["self"], 1 - share), (call.args["end"], share))


def _dense(call: Call, step: Step, weight: Tensor, error: float = 0.0) -> Step:
    return call.step(Dense(weight.detach(), error), step, (*step.shape[:-1], len(weight)))


def _product(call: Call, left: Any, right: Any) -> Step:
    if isinstance(left, Step) and isinstance(right, Step):
        raise Unbounded(f"{PRODUCT} (attention does this)")
    if isinstance(left, Step) and math.prod(right.shape[:-2]) == 1:
        weight = right.reshape(left.shape[-1], -1).T
        return reshape(_dense(call, left, weight), call.shape, call.origin)
    if isinstance(right, Step) and len(right.shape) > 1 and math.prod(left.shape[:-2]) == 1:
        columns = rearrange(right, lambda index: index.mT, call.origin)
        step = _dense(call, columns, left.reshape(-1, right.shape[-2]))
        return reshape(rearrange(step, lambda i: i.mT, call.origin), call.shape, call.origin)
    if isinstance(left, Step):
        return _by_probing(call, lambda x: x @ right.double(), left)
    return _by_probing(call, lambda x: left.double() @ x, right)


@translates("matmul mm bmm mv dot", varying=None)
def _matmul(call: Call) -> Step:
    return _product(call, *call.args.values())


@translates("linear addmm baddbmm", varying=None)
def _affine(call: Call) -> Step:
    if call.name == "linear":
        left, weight, bias = call.args.values()
        flip = len(weight.shape) > 1
        if flip and isinstance(weight, Step):
            weight = rearrange(weight, lambda index: index.T, call.origin)
        right, beta, alpha = weight.T if flip and torch.is_tensor(weight) else weight, 1, 1
    else:
        bias, left, right, beta, alpha = call.args.values()
    product = _product(call, left, right) if steps_in([left, right]) else None
    return add(call, (product, alpha), (bias, beta))


@translates("linalg_solve_triangular", varying="B")
def _solve(call: Call) -> Step:
    step = _by_probing(call, call.on, call.x)
    dense = step if isinstance(step.op, Dense) else step.source
    assert isinstance(dense.op, Dense)
    # Substitution is backward stable, so the inverse is off by rounding times its norm squared.
    matrix, inverse = call.args["self"].double(), dense.op.weight
    error = (
        4 * len(inverse) * ROUNDING * float((matrix.norm() + len(inverse)) * inverse.norm() ** 2)
    )
    if not error < 1e-3 * float(inverse.norm()):
        raise Unbounded("its matrix is too near to singular")
    return reshape(_dense(call, dense.source, inverse, error), call.shape, call.origin)


def _by_probing(call: Call, linear: Callable[[Tensor], Tensor], x: Step) -> Step:
    """Any linear function of `x`, as one matrix."""
    outputs = math.prod(call.shape)
    if x.size * outputs > _MOST_WRITTEN_OUT or min(x.size, outputs) > _MOST_PROBES:
        raise Unbounded("it is linear, but too large to write out; use nn.Linear or a convolution")
    basis = torch.eye(min(x.size, outputs), dtype=torch.float64)
    if x.size <= outputs:
        weight = torch.stack([linear(row.view(x.shape)).flatten() for row in basis], dim=1)
    else:
        adjoint = transposed(linear, basis.new_zeros(x.shape))
        weight = torch.stack([adjoint(row.view(call.shape)).flatten() for row in basis])
    flat = reshape(x, (1, x.size), call.origin)
    return reshape(_dense(call, flat, weight), call.shape, call.origin)


@translates("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(call: Call) -> Step:
    args, x, mode = call.args, call.x, "zeros"
    weight, axes = args["weight"].detach(), args["weight"].dim() - 2
    stride, dilation = per_axis(args["stride"], axes), per_axis(args["dilation"], axes)
    is_transposed = args.get("transposed", "transpose" in call.name)
    if args["padding"] == "same":
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        padding = tuple((span // 2, span - span // 2) for span in spans)
    else:
        amounts = per_axis(0 if args["padding"] == "valid" else args["padding"], axes)
        padding = tuple(zip(amounts, amounts, strict=True))
    # A layer with a padding mode is two calls, but their joint norm is lower.
    before = call.nodes["input"]
    if operator_name(before) == "aten::pad" and not (is_transposed or any(map(any, padding))):
        pad = call.resolve(named_arguments(before))
        if pad["mode"] != "constant" and len(pad["pad"]) == 2 * axes and min(pad["pad"]) >= 0:
            x, mode = pad["self"], pad["mode"]
            padding = tuple(zip(pad["pad"][-2::-2], pad["pad"][::-2], strict=True))
    operator = Convolution(stride, dilation, args["groups"], padding, mode, is_transposed)
    batch = (1,) * (axes + 2 - len(x.shape))
    x = reshape(x, batch + x.shape, call.origin)
    whole = x.shape == (1, *weight.shape[1:]) and not any(map(any, padding))
    if whole and not is_transposed:
        # A kernel as large as its input is a dense layer, as in many classifiers' heads.
        step = _dense(call, reshape(x, (1, x.size), call.origin), weight.flatten(1))
    else:
        step = call.step(Conv(weight, operator), x, batch + call.shape)
    return reshape(step, call.shape, call.origin)
