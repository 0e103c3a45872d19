"""Rules for the linear layers and operations. Keras's own code says where each element goes."""

import dataclasses
import functools
import math
from typing import Any

import keras
import torch
from keras import ops
from torch import Tensor

from slopecap.bounds.eigen import ROUNDING
from slopecap.bounds.graph import (
    PRODUCT,
    Conv,
    Dense,
    Mix,
    Step,
    Sum,
    Unbounded,
    broadcast,
    positions,
    rearrange,
    reshape,
    select,
)
from slopecap.keras.measuring.call import Call, padding_of, rule, to_torch
from slopecap.keras.measuring.nonlinear import activated, windows_of
from slopecap.keras.registry import Weight, einsum_axes, weights_of
from slopecap.maths.operators import Convolution

_EXACT_IN_FLOAT32 = 2**24


@rule(
    "Identity Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D GaussianNoise "
    "GaussianDropout AlphaDropout ActivityRegularization Copy StopGradient"
)
def _idle(call: Call) -> Step:
    return call.x


@rule("Cast")
def _cast(call: Call) -> Step:
    return call.x  # a result that is not a wide float was refused before it got here


@rule(
    "Reshape Flatten Permute RepeatVector Concatenate Cropping1D Cropping2D Cropping3D "
    "ZeroPadding1D ZeroPadding2D ZeroPadding3D UpSampling1D UpSampling2D UpSampling3D Transpose "
    "Moveaxis Swapaxes ExpandDims Squeeze Ravel GetItem Take TakeAlongAxis Stack Tile Repeat Flip "
    "Roll BroadcastTo Pad"
)
def _copies(call: Call) -> Step:
    """Run it on each element's number, and on zeros to see where it puts constants."""
    if getattr(call.layer, "interpolation", "nearest") != "nearest":
        raise Unbounded("only nearest-neighbour upsampling has a rule")
    steps = list(dict.fromkeys(call.steps))
    if sum(step.size for step in steps) >= _EXACT_IN_FLOAT32:
        raise Unbounded("its input is too large to follow")
    places = dict(zip(steps, positions(steps), strict=True))

    def run(factor: int) -> Tensor:
        def fill(value: Any) -> Any:
            if not isinstance(value, Step):
                return value
            return ops.convert_to_tensor(((places[value] + 1) * factor).float().numpy())

        args, kwargs = keras.tree.map_structure(fill, (call.args, call.kwargs))
        return to_torch(call.layer(*args, **kwargs))

    numbers = run(1)
    return select(steps, (numbers - 1).long().where(numbers != run(0), -1), call.origin)


@rule("Add Subtract Average")
def _sum(call: Call) -> Step:
    name, terms = type(call.layer).__name__, []
    for place, value in enumerate(call.operands):
        if isinstance(value, Step):
            if isinstance(call.layer, keras.Layer) and len(value.shape) != len(call.shape):
                raise Unbounded("its inputs differ in rank")
            term = broadcast(value, call.shape, call.origin)
            terms.append(call.scale(term, -1.0) if name == "Subtract" and place else term)
    total = terms[0] if len(terms) == 1 else Step(Sum(), tuple(terms), call.shape, call.origin)
    return (
        call.scale(total, torch.tensor(1 / len(call.operands), dtype=torch.float64))
        if name == "Average"
        else total
    )


@rule("Multiply Divide TrueDivide")
def _product(call: Call) -> Step:
    divides = type(call.layer).__name__ != "Multiply"
    if len(call.steps) > 1 or (divides and call.operands[0] is not call.x):
        raise Unbounded(PRODUCT)
    factors = [_constant(value) for value in call.operands if value is not call.x]
    if isinstance(call.layer, keras.Layer) and {f.dim() for f in factors} != {len(call.x.shape)}:
        raise Unbounded("its inputs differ in rank")
    factor = functools.reduce(torch.mul, factors)
    return call.scale(call.x, 1 / factor if divides else factor)


def _constant(value: Any) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64)
    return to_torch(value).double()


@rule("Negative")
def _negate(call: Call) -> Step:
    return call.scale(call.x, -1.0)


@rule("Rescaling")
def _rescale(call: Call) -> Step:
    factor = torch.tensor(call.layer.scale, dtype=torch.float64)
    if factor.dim() and keras.config.image_data_format() == "channels_first":
        factor = factor.view(*factor.shape, *[1] * (3 - factor.dim()))
    return call.scale(call.x, factor)


@rule("Normalization")
def _standardise(call: Call) -> Step:
    deviation = _constant(call.layer.variance).sqrt()
    if call.layer.invert:
        return call.scale(call.x, deviation.clamp_min(keras.config.epsilon()))
    return call.scale(call.x, 1 / deviation.clamp_min(keras.config.epsilon()))


@rule("GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D")
def _global_mean(call: Call) -> Step:
    x = call.channels_first(call.x)
    step = call.step(Mix(lambda maps: maps.flatten(2).mean(2)), x, x.shape[:2])
    return reshape(step, call.shape, call.origin)


@rule("Mean Sum")
def _reduce(call: Call) -> Step:
    reduce = torch.mean if type(call.layer).__name__ == "Mean" else torch.sum
    return call.step(Mix(lambda x: reduce(x, call.layer.axis).view(call.shape)))


@rule("AveragePooling1D AveragePooling2D AveragePooling3D")
def _average(call: Call) -> Step:
    """Padding is left out of each mean, so it is one matrix for each axis."""
    x, matrices = call.channels_first(call.x), []
    for side, windows in windows_of(call, x):
        inside = torch.tensor([[at in window for at in range(side)] for window in windows]).double()
        matrices.append(inside / inside.sum(1, keepdim=True))

    def pool(maps: Tensor) -> Tensor:
        for matrix in matrices:
            maps = maps.movedim(2, -1) @ matrix.T
        return maps

    return call.channels_back(call.step(Mix(pool), x, call.shape_channels_first))


def the_weight(layer: Any) -> Weight:
    if not (found := weights_of(layer)):
        raise Unbounded("no rule covers this equation, LoRA or quantised weights")
    return found[0]


def kernel_of(weight: Weight) -> Tensor:
    """As (out, in, *taps). A separable layer's is multiplied out in float64."""
    if weight.partner is None:
        return to_torch(weight.kernel()).movedim((-1, -2), (0, 1))
    depthwise, pointwise = (to_torch(v).double() for v in (weight.partner, weight.variable))
    return torch.einsum("...im,imo->oi...", depthwise, pointwise.view(*depthwise.shape[-2:], -1))


@rule("Dense")
def _dense(call: Call) -> Step:
    return activated(call, call.step(Dense(kernel_of(the_weight(call.layer)))))


@rule("EinsumDense")
def _einsum(call: Call) -> Step:
    """Sort the input's axes into (others, groups, summed), and sort the result's back."""
    weight, (before, letters, after) = the_weight(call.layer), einsum_axes(call.layer)
    spare = "".join(map(chr, range(0x3B1, 0x3B1 + len(call.x.shape) - len(before) + 1)))
    before, after = before.replace(".", spare), after.replace(".", spare)
    others = [letter for letter in before if letter not in letters]
    kept = [letter for letter in letters if letter in before and letter in after]
    summed = [letter for letter in letters if letter not in after]
    order = [*others, *kept, *(letter for letter in letters if letter not in before)]
    kernel, groups = kernel_of(weight), getattr(weight.operator, "groups", 1)
    inward = [before.index(letter) for letter in (*others, *kept, *summed)]
    x = rearrange(
        call.x, lambda i: i.permute(inward).reshape(-1, groups * kernel.shape[1]), call.origin
    )
    if groups == 1:
        step = call.step(Dense(kernel), x, (x.shape[0], len(kernel)))
    else:
        conv = Conv(kernel, Convolution((1,), (1,), groups, ((0, 0),)))
        x = rearrange(x, lambda index: index.T[None], call.origin)
        step = call.step(conv, x, (1, len(kernel), x.shape[2]))
        step = rearrange(step, lambda index: index[0].T, call.origin)
    sides = [call.shape[after.index(letter)] for letter in order]
    outward = [order.index(letter) for letter in after]
    return activated(
        call, rearrange(step, lambda i: i.reshape(sides).permute(outward), call.origin)
    )


def convolution_of(call: Call, x: Step) -> Conv:
    """`x` has its channels first."""
    layer, weight = call.layer, the_weight(call.layer)
    operator, kernel = weight.operator, kernel_of(weight)
    assert isinstance(operator, Convolution)
    spans = [gap * (k - 1) + 1 for gap, k in zip(operator.dilation, kernel.shape[2:], strict=True)]
    axes = list(zip(x.shape[2:], spans, operator.stride, strict=True))
    padding = [padding_of(layer.padding, *axis) for axis in axes]
    if operator.transposed:
        extras = layer.output_padding
        extras = extras if isinstance(extras, tuple | list) else [extras] * len(axes)
        results = zip(axes, extras, call.shape_channels_first[2:], strict=True)
        padding = [_cropped(layer.padding, *axis, *rest) for axis, *rest in results]
    error = 0.0
    if weight.partner is not None:
        sizes = math.prod(float(to_torch(v).norm()) for v in (weight.partner, weight.variable))
        error = 2 * (weight.partner.shape[-1] + 2) * ROUNDING * math.prod(kernel.shape[2:]) * sizes
    return Conv(kernel, dataclasses.replace(operator, padding=tuple(padding)), error)


def _cropped(
    kind: str, side: int, span: int, stride: int, extra: int | None, wanted: int
) -> tuple[int, int]:
    """What a transposed convolution cuts from each end of its full result."""
    added = stride + span - 2 if extra is None else span + span % 2 - 2 + extra
    start = 0 if kind == "valid" else max(span - 1 - (added + 1) // 2, 0)
    return start, max((side - 1) * stride + span - start - wanted, 0)


@rule(
    "Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose DepthwiseConv1D "
    "DepthwiseConv2D SeparableConv1D SeparableConv2D"
)
def _convolution(call: Call) -> Step:
    x = call.channels_first(call.x)
    step = call.step(convolution_of(call, x), x, call.shape_channels_first)
    return activated(call, call.channels_back(step))
