"""Every rule against exact Jacobians: by itself, and in random graphs."""

import copy
import math
import os

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from slopes import (
    Function,
    jacobian_norm,
    proven,
    residual,
    slope_of,
    steepest_jacobian,
    with_statistics,
)
from torch import nn
from torch.nn import functional as F

import slopecap as sc
from slopecap.bounds.graph import Activation
from slopecap.bounds.merge import merged
from slopecap.bounds.propagate import Proof
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Subject, undisturbed

SHAPE = (1, 4, 4, 4)
NOISE = torch.randn(64, generator=torch.Generator().manual_seed(1))


def constant(*shape):
    return NOISE[: math.prod(shape)].view(shape)


def max_min(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


def written(write):
    def function(x):
        x = x.clone()
        write(x)
        return x

    return function


def assign(x):
    x[:, :, [0, 2]] = x[:, :, 1:2] * 2
    x[..., 0] = 1.0


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.LeakyReLU(-3), nn.RReLU(0.5, 4)),
    *(nn.PReLU(init=2.5), nn.ELU(), nn.ELU(3), nn.ELU(-2), nn.CELU(0.3), nn.SELU(), nn.GELU()),
    *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid()),
    *(nn.Hardtanh(-2, 3), nn.Tanh(), nn.Softplus(), nn.Softplus(5), nn.LogSigmoid(), nn.Softsign()),
    *(nn.Softshrink(), nn.Tanhshrink(), nn.Threshold(0.5, 0.5), nn.Dropout()),
    *(torch.abs, torch.sin, torch.cos, torch.atan, torch.asinh, torch.erf, torch.neg),
    lambda x: x.clamp(min=-1),
    lambda x: x.clamp_max(2),
    lambda x: torch.maximum(x, x.new_ones(1)),
    lambda x: x * torch.sigmoid(1.7 * x),
    lambda x: x - 3 * x.relu(),
    lambda x: (2 - x**1) / 4,
]

# These keep SHAPE, so any may follow any other. The number is the bound, if in closed form.
KEEPING = {
    "conv": (lambda: nn.Conv2d(4, 4, 3, padding=1), None),
    "conv same": (lambda: nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2)), None),
    "pointwise": (lambda: nn.Conv2d(4, 4, 1), None),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), None),
    "reflect": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2), None),
    "circular": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), None),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2), None),
    "linear": (lambda: nn.Linear(4, 4), None),
    "wide linear": (
        lambda: Function(lambda x, f: f(x.flatten(1)).view(SHAPE), nn.Linear(64, 64)),
        None,
    ),
    "batch norm": (lambda: with_statistics(nn.BatchNorm2d(4)), None),
    "tracked instance norm": (
        lambda: with_statistics(nn.InstanceNorm2d(4, 1e-5, 0.1, True, True)),
        None,
    ),
    "instance norm": (lambda: nn.InstanceNorm2d(4, eps=0.25), 2),
    "group norm": (lambda: with_statistics(nn.GroupNorm(2, 4, eps=0.1)), None),
    "layer norm": (lambda: nn.LayerNorm([4, 4], eps=0.01), 10),
    "rms norm": (lambda: with_statistics(nn.RMSNorm(4, eps=0.3)), None),
    "cascade": (
        lambda: Function(
            lambda x, f: f(x.flatten(1)).view(1, 4, 1, 1).expand(SHAPE), sc.CascadeHead(64, 4)
        ),
        None,
    ),
    "softmax": (lambda: nn.Softmax(1), 0.5),
    "softmin": (lambda: nn.Softmin(2), 0.5),
    "log softmax": (lambda: nn.LogSoftmax(-1), 2),
    "max pool": (lambda: nn.MaxPool2d(3, 1, 1), 3),
    "average pool": (lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False), None),
    "shuffle": (lambda: Function(lambda x: x.view(1, 2, 2, 4, 4).transpose(1, 2).flatten(1, 2)), 1),
} | {
    name: (lambda function=function: Function(function), bound)
    for name, (function, bound) in {
        "max min": (max_min, 1),
        "sort": (lambda x: x.sort(1).values, 1),
        "normalize": (lambda x: F.normalize(x, eps=0.5), 2),
        "flip and roll": (lambda x: x.flip(2).roll(1, 3).mT, 1),
        "index": (lambda x: x[:, [0, 0, 0, 1]], 3**0.5),
        "gather": (lambda x: x.gather(3, torch.zeros(SHAPE, dtype=torch.long)), 2),
        "broadcast": (lambda x: x[:, :1] + constant(4, 1, 1).to(x), 2),
        "broadcast scale": (lambda x: x[..., :1] * torch.tensor([1.0, -2, 2, 2]).to(x), 4),
        "scale": (lambda x: x * constant(4, 1, 1).to(x), None),
        "divide": (lambda x: x / constant(4).to(x), None),
        "alpha": (lambda x: torch.sub(x, x.flip(1), alpha=-3), 4),
        "lerp": (lambda x: x.lerp(x.mT, 1.5), 2),
        "centre": (lambda x: x - x.mean((2, 3), keepdim=True), 2),
        "cumsum": (lambda x: x.cumsum(2), None),
        "mask": (lambda x: x.masked_fill(constant(4) > 0, -7).tril(), 1),
        "where": (lambda x: torch.where(constant(4, 4) > 0, x, x.tanh()), 1),
        "write": (written(lambda x: x[:, 0].mul_(3).add_(1)), 3),
        "write across": (written(lambda x: x[:, :2].add_(x[:, 2:].tanh())), None),
        "assign": (written(assign), None),
        "split and join": (lambda x: torch.cat([x[:, :1].relu(), x[:, 1:] / 2], 1), 1),
        "overlap and join": (lambda x: torch.cat([x[:, :2].tanh(), x[:, 1:3]], 1), 2**0.5),
        "matmul": (lambda x: constant(4, 4).to(x) @ x @ constant(4, 4).to(x), None),
        "batched matmul": (lambda x: x @ constant(4, 4, 4).to(x), None),
        "einsum": (lambda x: torch.einsum("bchw,dc->bdhw", x, constant(4, 4).to(x)), None),
        "addmm": (
            lambda x: torch.addmm(
                x.view(16, 4), x.view(16, 4), constant(4, 4).to(x), beta=2, alpha=3
            ).view(SHAPE),
            None,
        ),
    }.items()
}

RESIZING = {
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), 2),
    "uneven nearest": (lambda x: F.interpolate(x, (5, 9), mode="nearest-exact"), 6**0.5),
    "bilinear": (lambda x: F.interpolate(x, (7, 3), mode="bilinear", align_corners=True), None),
    "antialiased": (lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), None),
    "bicubic": (lambda x: F.interpolate(x, (7, 5), mode="bicubic"), None),
    "trilinear": (lambda x: F.interpolate(x[None], scale_factor=1.5, mode="trilinear"), None),
    "area": (lambda x: F.interpolate(x, 3, mode="area"), None),
    "warp": (lambda x: F.grid_sample(x, constant(1, 3, 3, 2).to(x), align_corners=False), None),
    "zero pad": (lambda x: F.pad(x, (1, 2, -1, 0), value=5.0), 1),
    "reflect pad": (lambda x: F.pad(x, (2, 2, 1, 0), "reflect"), 6**0.5),
    "replicate pad": (lambda x: F.pad(x, (3, 1, 0, 0), "replicate"), 2),
    "circular pad": (lambda x: F.pad(x, (1, 1, 1, 1), "circular"), 2),
    "unfold": (lambda x: F.unfold(x, 2), 2),
    "fold": (lambda x: F.fold(x.view(1, 16, 4), 3, 2), 2),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), 1),
    "repeat": (lambda x: x.repeat(1, 3, 1, 1).repeat_interleave(2, 2), 6**0.5),
    "stack": (lambda x: torch.stack([x, -x, torch.ones_like(x)], 1), 2**0.5),
    "unbind": (lambda x: torch.cat(x.unbind(1)[::-1], 1), 1),
    "sum": (lambda x: x.sum(), 8),
    "mean": (lambda x: x.mean((1, 3)), 0.25),
    "pool": (lambda x: F.avg_pool2d(x, 2), 0.5),
    "sum pool": (lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=1), None),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 1), 0.25),
    "1-d pools": (lambda x: F.avg_pool1d(F.max_pool1d(x.flatten(2), 2), 4), 0.5),
    "strided max": (lambda x: F.max_pool2d(x, 3, 2, 1), 2),
    "dilated max": (lambda x: F.max_pool2d(x, 2, 1, 1, 2, return_indices=True)[0], 2),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (3, 1)), 2**0.5),
    "extremes": (lambda x: x.amax(1).min(1).values.topk(3).values.median(), 1),
    "logsumexp": (lambda x: x.logsumexp(1), 1),
    "norms": (lambda x: x.norm(dim=1).norm(p=1, dim=1), 2),
    "std": (lambda x: x.std(1), 3**-0.5),
    "composite": (lambda x: torch.hstack([x.type_as(x), x.diff(dim=1)]), 5**0.5),
    "constant": (lambda x: torch.ones_like(x, dtype=torch.bool) + 0 * x, 0),
}
LINEAR = {
    *("conv", "conv same", "pointwise", "depthwise", "reflect", "circular", "transposed", "linear"),
    *("wide linear", "batch norm", "tracked instance norm", "cascade", "average pool", "scale"),
    *(
        "divide",
        "cumsum",
        "batched matmul",
        "einsum",
        "bilinear",
        "antialiased",
        "bicubic",
    ),
    *("trilinear", "area", "warp", "sum pool"),
}


def as_module(activation):
    return activation if isinstance(activation, nn.Module) else Function(activation)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=range(len(ACTIVATIONS)))
def test_an_activation_has_its_true_range_of_slopes(activation):
    model = as_module(activation).eval()
    with undisturbed():
        graph = merged(capture(Subject(model, torch.randn(1, 3), None, None)))
    x = torch.linspace(-12, 12, 240_001, dtype=torch.float64)
    slopes = copy.deepcopy(model).double()(x.clone()).detach().diff() / x.diff()
    op = graph.op if isinstance(graph.op, Activation) else None
    if op is not None:
        assert op.low - 1e-9 <= slopes.min() and slopes.max() <= op.high + 1e-9
    assert 1 - 1e-9 <= float(Proof(graph).upper) / slopes.abs().max() <= 1.001


@pytest.mark.parametrize("name", [*KEEPING, *RESIZING])
def test_an_operator_is_bounded_and_no_looser_than_known(name):
    make, expected = KEEPING.get(name) or RESIZING[name]
    model = make() if name in KEEPING else Function(make)
    upper, blockers = proven(model, torch.randn(SHAPE))
    steepest = steepest_jacobian(model, SHAPE, (1,) if name in LINEAR else (1e-4, 1))
    assert not blockers and steepest <= upper < math.inf
    if expected is not None:
        assert upper == pytest.approx(expected, rel=1e-6)
    if name in LINEAR:
        assert upper <= steepest * 1.002


def test_overlapping_maxima_reach_their_bound():
    peak = torch.zeros(1, 1, 5, 5)
    peak[..., 2, 2] = 1
    pool = nn.MaxPool2d(3, 1, 1)
    assert jacobian_norm(pool, peak + 0.01 * torch.rand(5, 5)) == pytest.approx(
        proven(pool, peak)[0]
    )


COMBINATIONS = [
    lambda x, f, g: g(f(x)),
    lambda x, f, g: f(x.clone()) + g(x),
    lambda x, f, g: g(x.clone()) - f(x) / 2,
    lambda x, f, g: torch.cat([f(x.clone())[:, :2], g(x)[:, 1:3]], 1),
    lambda x, f, g: torch.maximum(f(x.clone()), g(x)),
    lambda x, f, g: g(x + f(x.clone())),
]
leaves = (
    st.sampled_from(range(len(ACTIVATIONS)))
    | st.sampled_from(list(KEEPING))
    | st.sampled_from(sorted(LINEAR & set(KEEPING)))
)
trees = st.recursive(leaves, lambda t: st.tuples(st.sampled_from(COMBINATIONS), t, t), max_leaves=4)


def build(tree):
    if isinstance(tree, tuple):
        return Function(tree[0], build(tree[1]), build(tree[2]))
    return KEEPING[tree][0]() if tree in KEEPING else as_module(ACTIVATIONS[tree])


# Each graph takes a capture, so shrinking a failure would take minutes.
@settings(max_examples=int(os.environ.get("SLOPECAP_RANDOM_GRAPHS", 20)), phases=[Phase.generate])
@given(
    st.lists(trees, min_size=2, max_size=4), st.sampled_from(list(RESIZING)), st.integers(0, 999)
)
def test_no_slope_of_a_random_graph_exceeds_its_bound(parts, last, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*map(build, parts), Function(RESIZING[last][0]))
    report = sc.measure(model, torch.randn(SHAPE), effort=0.05)
    # A searched slope above the bound would be a blocker.
    assert not report.blockers
    found = (
        jacobian_norm(model, sum(report.witness) / 2),
        steepest_jacobian(model, SHAPE, (1e-3, 1)),
    )
    assert max(*found, slope_of(model, report.witness) - 1e-9) <= report.upper < math.inf


def pair(first, second):
    return lambda: nn.Sequential(KEEPING[first][0](), KEEPING[second][0]())


MERGED = [
    *(
        pair(*names)
        for names in [("conv", "batch norm"), ("batch norm", "conv"), ("linear", "linear")]
    ),
    *(
        pair(*names)
        for names in [("transposed", "scale"), ("scale", "transposed"), ("scale", "depthwise")]
    ),
    *(
        pair(*names)
        for names in [("pointwise", "conv"), ("circular", "pointwise"), ("divide", "linear")]
    ),
    *(pair("wide linear", name) for name in ["batch norm", "index", "mask", "wide linear"]),
    pair("batch norm", "scale"),
    lambda: nn.Sequential(KEEPING["reflect"][0](), nn.AdaptiveAvgPool2d(1)),
    lambda: nn.Sequential(
        *pair("transposed", "average pool")(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    ),
    lambda: nn.Sequential(KEEPING["batch norm"][0](), nn.Flatten(), nn.Linear(64, 3)),
    lambda: nn.Sequential(KEEPING["conv"][0](), nn.Conv2d(4, 2, 4)),
    lambda: residual(nn.Linear(4, 4), nn.Linear(4, 4)),
]


@pytest.mark.parametrize("make", MERGED)
def test_neighbouring_linear_steps_are_bounded_as_one(make):
    model, x = make(), torch.randn(SHAPE)
    assert 1 <= proven(model, x)[0] / jacobian_norm(model, x) <= 1 + 1e-6


@pytest.mark.parametrize(
    ("function", "operator", "reason"),
    [
        (torch.exp, "exp", "no rule"),
        (lambda x: x * x, "mul", "no global bound"),
        (lambda x: x * torch.sigmoid(x + 30), "mul", "no global bound"),
        (lambda x: x**2, "pow", "no global bound"),
        (lambda x: 1 / (x.abs() + 1e-3), "reciprocal", "no rule"),
        (lambda x: x / (x.abs() + 1e-3), "div", "divides"),
        (lambda x: F.glu(x, 1), "glu", "no global bound"),
        (lambda x: x @ x, "matmul", "attention"),
        (lambda x: F.conv2d(x, x), "conv2d", "weight depends on the input"),
        (lambda x: torch.where(x > 0, x, 1.0), "gt", "comparison"),
        (lambda x: x.max(1).indices.float(), "max", "comparison"),
        (lambda x: x.half().float(), "_to_copy", "rounds"),
        (lambda x: x.div(2, rounding_mode="floor"), "div", "jumps"),
        (lambda x: x + (x.round() - x).detach(), "round", "no rule"),
        (F.hardshrink, "", "jumps"),
        (lambda x: F.threshold(x, 0.1, 20), "threshold", "jumps"),
        (lambda x: F.softplus(x, threshold=1), "softplus", "jumps"),
        (lambda x: F.celu(x, -1), "celu", "exponentially"),
        (lambda x: F.layer_norm(x, [4], eps=0), "layer_norm", "eps"),
        (lambda x: F.batch_norm(x, None, None, training=True), "batch_norm", "batch's statistics"),
        (lambda x: F.dropout(x, 0.5), "dropout", "random"),
        (lambda x: x + torch.randn(4), "randn", "random"),
        (lambda x: x / 0, "div", "not finite"),
        (lambda x: x * x.sum().item(), "", "not a real tensor"),
    ],
)
def test_what_has_no_bound_is_a_blocker(function, operator, reason):
    upper, blockers = proven(nn.Sequential(nn.Tanh(), Function(function)), torch.randn(SHAPE))
    assert upper == math.inf
    assert blockers[0].module == "1"
    assert operator in blockers[0].operator and reason in blockers[0].reason


def test_a_maximum_and_minimum_of_different_values_are_not_one_sort():
    def function(x):
        a, b = x.chunk(2, 1)
        return torch.cat([torch.maximum(a + 9, b), torch.minimum(a - 9, b)], 1)

    x = torch.randn(SHAPE)
    assert jacobian_norm(Function(function), x) <= proven(Function(function), x)[0]
