import itertools
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from slopes import jacobian_norm
from torch import nn

from slopecap.bounds import sized
from slopecap.bounds.circulant import bound_at_size
from slopecap.bounds.eigen import Ceiling
from slopecap.bounds.graph import Conv
from slopecap.bounds.layers import prove_norm
from slopecap.bounds.norm import as_matrix, bilinear
from slopecap.bounds.series import cover
from slopecap.nn.registry import operators_of


def parts(layer, sides):
    x = torch.zeros(1, layer.in_channels, *sides)
    conv = Conv(layer.weight.detach(), operators_of(layer)["weight"])
    return conv, tuple(x.shape), tuple(layer(x).shape)


@st.composite
def layers(draw):
    axes, groups = draw(st.sampled_from([1, 1, 2, 2, 3])), draw(st.integers(1, 2))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    mode = draw(st.sampled_from(["zeros", "transposed", "reflect", "replicate", "circular"]))
    channels = [groups * draw(st.integers(1, 4 - axes)) for _ in range(2)]
    kernel, stride, dilation = each(1, 6 - axes), each(1, 3), each(1, 4 - axes)
    options = {"padding": each(0, 3), "dilation": dilation, "groups": groups, "bias": False}
    torch.manual_seed(draw(st.integers(0, 999)))
    if mode == "transposed":
        extra = tuple(draw(st.integers(0, max(p) - 1)) for p in zip(stride, dilation, strict=True))
        kind, options["output_padding"] = f"ConvTranspose{axes}d", extra
    else:
        kind, options["padding_mode"] = f"Conv{axes}d", mode
    layer = getattr(nn, kind)(*channels, kernel, stride, **options)
    if draw(st.booleans()):  # peaks at frequency 0, as trained kernels do
        layer.weight.data.abs_()
    sides = each(1, (24, 7 - 2 * (mode == "transposed"), 3)[axes - 1])
    try:
        assume(layer(torch.zeros(1, channels[0], *sides)).numel())
    except RuntimeError:
        assume(False)
    return layer, sides


@settings(max_examples=200)
@given(layers())
def test_any_convolution_is_bracketed_by_either_method(case):
    layer, sides = case
    conv, before, after = parts(layer, sides)
    truth = jacobian_norm(layer, torch.zeros(before))
    assert truth <= sized.convolution_bound(conv, before, after) <= truth * (1 + 1e-6) + 1e-9
    assert truth * 0.97 <= sized.convolution_witnessed(conv, before, after) <= truth
    wide, narrow = (after, before) if layer.transposed else (before, after)
    by_frequencies = bound_at_size(conv.weight.double(), conv.operator, wide[2:], narrow[2:])
    assert truth <= by_frequencies <= prove_norm(conv.weight, conv.operator).value * (1 + 1e-8)


def test_all_ones_kernel():
    layer = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.ones_(layer.weight)
    assert sized.convolution_bound(*parts(layer, (8, 8))) == pytest.approx(8.2909, abs=1e-4)


def test_circular_padding_costs_where_the_stride_does_not_divide_the_size():
    layer = nn.Conv1d(1, 1, 2, 2, padding=1, padding_mode="circular")
    nn.init.ones_(layer.weight)
    conv, before, after = parts(layer, (47,))
    assert bound_at_size(conv.weight.double(), conv.operator, before[2:], after[2:]) >= 3**0.5


@pytest.mark.parametrize(("side", "slack"), [(7, 1.1), (14, 1.03), (40, 1.03)])
@pytest.mark.parametrize("stride", [1, 2])
def test_wide_layers_are_tight(side, slack, stride):
    layer = nn.Conv2d(32, 24, 3, stride, padding=1)
    layer.weight.data += 0.02 * torch.randn(24, 32, 1, 1)
    arguments = parts(layer, (side, side))
    lower, upper = sized.convolution_witnessed(*arguments), sized.convolution_bound(*arguments)
    assert lower <= upper <= slack * lower


@pytest.mark.parametrize("offset", [0.0, 0.5])
@pytest.mark.parametrize("shape", [(3, 3, 1, 16, 20), (2, 3, 2, 12, 12), (3, 3, 3, 2, 5)])
@pytest.mark.parametrize("peaked", [0, 1])
def test_cover_is_the_largest_singular_value_on_its_grid(shape, offset, peaked):
    kernel = torch.randn(shape).double() + peaked * torch.randn(shape[2:]).double()
    points, largest = (6, 5), 0.0
    for index in itertools.product(*map(range, points)):
        w = [2 * math.pi * (j + offset) / n for j, n in zip(index, points, strict=True)]
        waves = [torch.exp(1j * w[a] * torch.arange(shape[a]).double()) for a in (0, 1)]
        symbol = torch.einsum("a,b,abgoi->goi", *waves, kernel + 0j)
        largest = max(largest, float(torch.linalg.svdvals(symbol).max()))
    assert largest**2 <= cover(kernel, points, offset)[0].bound <= largest**2 * (1 + 1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(16, 20, 3),
        lambda: nn.Conv2d(20, 16, 4, 2),
        lambda: nn.Conv2d(4, 4, 3, groups=4),
        lambda: nn.Conv1d(12, 24, 5, groups=2),
    ],
)
def test_the_bound_for_every_size_is_close_and_has_its_gradient(layer):
    layer = layer().double()
    weight, operator = layer.weight.detach(), operators_of(layer)["weight"]
    value, terms = prove_norm(weight, operator)
    conv, before, after = parts(layer.float(), (48,) * (weight.dim() - 2))
    assert 1 <= value / sized.convolution_witnessed(conv, before, after) <= 1.025
    assert prove_norm(weight, operator).value == value
    nudge = 1e-5 * torch.randn_like(weight)
    change = prove_norm(weight + nudge, operator).value - prove_norm(weight - nudge, operator).value
    assert change / 2 == pytest.approx(float(bilinear(as_matrix(nudge), terms)), rel=2e-2)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (200, 170)])
@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_matrix_bracket(shape, scale):
    matrix = torch.randn(shape).double()
    truth = float(torch.linalg.matrix_norm(matrix, 2)) * scale
    lower, upper = sized.matrix_bracket(matrix * scale)
    assert truth * (1 - 1e-6) <= lower <= truth <= upper <= truth * (1 + 1e-6)


def test_a_ceiling_does_not_trust_its_estimate(monkeypatch):
    def half_the_truth(matrices):
        return 0, 2.0, torch.ones(2)

    monkeypatch.setattr("slopecap.bounds.eigen.top_eigenpair", half_the_truth)
    ceiling = Ceiling()
    ceiling.raise_over(torch.tensor([[[4.0, 0], [0, 1]]]).double())
    assert ceiling.bound >= 4


def test_a_changed_weight_is_proven_again():
    weight = torch.eye(3)
    assert sized.matrix_bracket(weight)[1] == pytest.approx(1)
    weight.data[2, 2] = 5
    assert sized.matrix_bracket(weight)[1] == pytest.approx(5)
