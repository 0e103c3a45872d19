"""Which weights each type of layer has, and the operator that each of them is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from slopecap.keras.backend import KERAS, working
from slopecap.keras.cascade import CascadeHead
from slopecap.maths.operators import Convolution, Diagonal, Matrix, Operator, Rows
from slopecap.maths.ops import Array

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
NORMS = (layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization)
_CELLS = (layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell)


@dataclass(frozen=True, eq=False)
class Weight:
    """`variable` is what gets scaled, and `partner` is another that its operator depends on.

    For a matrix or convolution, `arrange` gives the operator's kernel as (*taps, in, out), whose
    `shape` in the order that `Convolution` states is (out, in, *taps).
    """

    variable: keras.Variable
    operator: Operator
    shape: tuple[int, ...] = ()
    arrange: Callable[..., Array] = lambda weight: weight
    partner: keras.Variable | None = None
    is_dense: bool = False  # a `Convolution` only for its groups, so conv="kernel" leaves it be

    def kernel(self, value: Array | None = None) -> Array:
        own = working(self.variable) if value is None else value
        return (
            self.arrange(own) if self.partner is None else self.arrange(own, working(self.partner))
        )


def weights_of(layer: keras.Layer) -> list[Weight]:
    """Of a built layer itself, not of its sublayers. Empty for an unknown layer."""
    if getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None):
        return []
    if isinstance(layer, layers.Dense):
        return [_laid_out(layer.kernel, Matrix())]
    if isinstance(layer, layers.Embedding):
        return [_laid_out(layer.embeddings, Matrix())]
    if isinstance(layer, _CELLS):
        return [_laid_out(layer.kernel, Matrix()), _laid_out(layer.recurrent_kernel, Matrix())]
    if isinstance(layer, layers.EinsumDense):
        return _einsum(layer)
    if isinstance(layer, CONVOLUTIONS):
        return [_laid_out(layer.kernel, _convolution(layer, layer.groups))]
    if isinstance(layer, TRANSPOSED):
        return [_laid_out(layer.kernel, _convolution(layer, transposed=True))]
    if isinstance(layer, DEPTHWISE):
        *taps, inputs, copies = layer.kernel.shape
        shape, operator = (inputs * copies, 1, *taps), _convolution(layer, inputs)
        return [Weight(layer.kernel, operator, shape, lambda k: KERAS.reshape(k, (*taps, 1, -1)))]
    if isinstance(layer, SEPARABLE):
        *taps, inputs, _ = layer.depthwise_kernel.shape
        shape, operator = (layer.filters, inputs, *taps), _convolution(layer)
        return [Weight(layer.pointwise_kernel, operator, shape, _compose, layer.depthwise_kernel)]
    if isinstance(layer, NORMS) and getattr(layer, "gamma", None) is not None:
        return [Weight(layer.gamma, Diagonal())]
    if isinstance(layer, CascadeHead):
        own = Weight(layer.weight, Rows())
        if layer.class_weight is None:
            return [own]
        return [own, Weight(layer.class_weight, Rows("weight"), (), ops.add, layer.weight)]
    return []


def _laid_out(variable: keras.Variable, operator: Operator) -> Weight:
    *taps, inputs, outputs = variable.shape
    return Weight(variable, operator, (outputs, inputs, *taps))


def _convolution(layer: Any, groups: int = 1, transposed: bool = False) -> Convolution:
    stride, dilation = tuple(layer.strides), tuple(layer.dilation_rate)
    return Convolution(stride, dilation, groups, transposed=transposed)


def _compose(pointwise: Array, depthwise: Array) -> Array:
    """The one kernel that does the work of a separable layer's two."""
    mixing = KERAS.reshape(pointwise, (*depthwise.shape[-2:], -1))
    return KERAS.sum(depthwise[..., None] * mixing, -2)


def einsum_axes(layer: Any) -> tuple[str, str, str]:
    """The letters of the input, the kernel and the output, with "." for an ellipsis."""
    left, output = layer.equation.replace("...", ".").replace(" ", "").split("->")
    return *left.split(","), output


def _einsum(layer: Any) -> list[Weight]:
    """Axes that are in the input and the output too index separate matrices, as groups do."""
    before, letters, after = einsum_axes(layer)
    summed = [i for i, letter in enumerate(letters) if letter in before and letter not in after]
    kept = [i for i, letter in enumerate(letters) if letter in before and letter in after]
    made = [i for i, letter in enumerate(letters) if letter not in before and letter in after]
    order = [*summed, *kept, *made]
    if len(set(letters)) != len(order) or not set(before) <= set(letters + after):
        return []
    inputs, groups, outputs = (
        math.prod(layer.kernel.shape[i] for i in axes) for axes in (summed, kept, made)
    )

    def arrange(kernel: Array) -> Array:
        moved = kernel if order == sorted(order) else ops.transpose(kernel, order)
        return KERAS.reshape(moved, (*[1] * (groups > 1), inputs, -1))

    if groups == 1:
        return [Weight(layer.kernel, Matrix(), (outputs, inputs), arrange)]
    operator = Convolution((1,), (1,), groups)
    return [Weight(layer.kernel, operator, (groups * outputs, inputs, 1), arrange, is_dense=True)]
