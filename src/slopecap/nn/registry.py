"""Which weights each type of layer has, and the operator that each of them is."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from slopecap.maths.operators import Convolution, Diagonal, Matrix, Operator, Rows
from slopecap.nn.cascade import CascadeHead

Describe = TypeVar("Describe", bound=Callable[[Any], Mapping[str, Operator]])

_REGISTRY: dict[type | str, Callable[[Any], Mapping[str, Operator]]] = {}


def register_layer(*layer_types: type | str) -> Callable[[Describe], Describe]:
    """Decorate a function from a layer to {parameter name: operator}. Subclasses are covered.

    A type may be given by its dotted name, so that its library need not be imported.
    """

    def register(describe: Describe) -> Describe:
        _REGISTRY.update(dict.fromkeys(layer_types, describe))
        return describe

    return register


def operators_of(layer: nn.Module) -> Mapping[str, Operator]:
    """Empty for an unknown layer. A name may stand for None, as a norm's weight may."""
    for cls in type(layer).__mro__:
        describe = _REGISTRY.get(cls) or _REGISTRY.get(f"{cls.__module__}.{cls.__qualname__}")
        if describe:
            return describe(layer)
    return {}


@register_layer(nn.Linear, nn.Embedding, nn.EmbeddingBag, "transformers.pytorch_utils.Conv1D")
def _dense(layer: nn.Module) -> dict[str, Operator]:
    return {"weight": Matrix()}


@register_layer(_ConvNd)
def _convolution(layer: _ConvNd) -> dict[str, Operator]:
    last_axis_first = layer._reversed_padding_repeated_twice
    padding = tuple(zip(last_axis_first[-2::-2], last_axis_first[::-2], strict=True))
    axes = len(layer.kernel_size)
    # torch lets one entry stand for every axis.
    stride, dilation = (tuple(v) * (axes // len(v)) for v in (layer.stride, layer.dilation))
    operator = Convolution(
        stride, dilation, layer.groups, padding, layer.padding_mode, layer.transposed
    )
    return {"weight": operator}


@register_layer(_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
def _affine_norm(layer: nn.Module) -> dict[str, Operator]:
    return {"weight": Diagonal()}


@register_layer(nn.MultiheadAttention)
def _attention(layer: nn.Module) -> dict[str, Operator]:
    return {f"{part}_proj_weight": Matrix() for part in ("in", "q", "k", "v")}


@register_layer(nn.RNNBase)
def _recurrent(layer: nn.RNNBase) -> dict[str, Operator]:
    return {name: Matrix() for name in layer._flat_weights_names if name.startswith("weight")}


@register_layer(nn.RNNCellBase)
def _recurrent_cell(layer: nn.Module) -> dict[str, Operator]:
    return {"weight_ih": Matrix(), "weight_hh": Matrix()}


@register_layer(CascadeHead)
def _cascade(layer: nn.Module) -> dict[str, Operator]:
    return {"weight": Rows(), "class_weight": Rows(added_to="weight")}
