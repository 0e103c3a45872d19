"""The cap itself, against dense SVDs."""

import copy
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracles import dense_norm, matrix_norm, unlimited_norm, weight_in_use
from torch import nn
from torch.optim.swa_utils import AveragedModel

import slopecap as sc
from slopecap.data import SAMPLE
from slopecap.nn import tracker

ROUNDING = 1 + 1e-5


@st.composite
def convolutions(draw, modes=("zeros", "reflect", "replicate", "circular")):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    taps, stride = per_axis(1, (7, 4, 3)[axes - 1]), per_axis(1, 3)
    dilation, padding = per_axis(1, 3 if axes < 3 else 2), per_axis(0, 3 if axes < 3 else 1)
    channels = [groups * draw(st.integers(1, 3 if axes < 3 else 2)) for _ in range(2)]
    torch.manual_seed(draw(st.integers(0, 1000)))
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if draw(st.booleans()):
        extra = tuple(draw(st.integers(0, s - 1)) for s in stride)
        layer = getattr(nn, f"ConvTranspose{axes}d")(
            *channels, taps, output_padding=extra, **options
        )
    else:
        mode = draw(st.sampled_from(modes))
        layer = getattr(nn, f"Conv{axes}d")(*channels, taps, padding_mode=mode, **options)
    if draw(st.booleans()):  # kernels of one sign gain most from repeated pixels
        layer.weight.data.abs_()
    return layer.double(), (channels[0], *per_axis(1, (24, 9, 5)[axes - 1]))


def accepts(layer, shape):
    try:
        return layer(torch.zeros(1, *shape, dtype=torch.float64)).numel() > 0
    except RuntimeError:
        return False


@settings(max_examples=250)
@given(convolutions(), st.sampled_from([0.5, 1.0, 3.0]))
def test_no_geometry_exceeds_its_cap(case, cap):
    layer, shape = case
    assume(accepts(layer, shape))
    sc.constrain(layer, cap).eval()
    assert dense_norm(layer, shape) <= cap * (1 + 1e-12)
    x = torch.randn(2, *shape, dtype=torch.float64)
    torch.testing.assert_close(sc.bake(layer)(x), layer(x))


@settings(max_examples=30)
@given(convolutions(modes=("zeros",)))
def test_zero_padded_layers_reach_their_cap_on_large_inputs(case):
    layer, shape = case
    assume(len(shape) < 4)
    baked = sc.bake(sc.constrain(layer)).float()
    baked.bias = None
    x = torch.randn(1, shape[0], *{2: (900,), 3: (100, 100)}[len(shape)])
    for _ in range(60):
        x = (x / x.norm()).requires_grad_()
        gain = baked(x).norm()
        (x,) = torch.autograd.grad(gain, x)
    assert 0.98 <= gain <= ROUNDING


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 2), (3, 1), (3, 2), (5, 1)])
def test_repeated_pixels_at_every_small_length(mode, taps, stride):
    for padding in (1, 2, *(["same"] if stride == 1 else [])):
        layer = nn.Conv1d(1, 1, taps, stride, padding, padding_mode=mode).double()
        nn.init.ones_(sc.constrain(layer).eval().weight)
        lengths = [n for n in (*range(1, 10), 47) if accepts(layer, (1, n))]
        assert max(dense_norm(layer, (1, n)) for n in lengths) <= 1 + 1e-12


def test_all_ones_kernel():
    layer = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.ones_(layer.weight)
    true, kernel = sc.constrain(copy.deepcopy(layer)), sc.constrain(layer, conv="kernel")
    assert dense_norm(true.eval(), (1, 8, 8)) == pytest.approx(8.2909 / 9, rel=3e-3)
    assert dense_norm(kernel.eval(), (1, 8, 8)) == pytest.approx(8.2909 / 3, rel=1e-4)


@pytest.mark.parametrize("value", [1e-3, 1.0, 1e3])
def test_a_constant_kernel_trains(value):
    layer = sc.constrain(nn.Conv2d(3, 4, 3, padding=1))
    nn.init.constant_(layer.weight, value)
    layer(torch.randn(2, 3, 6, 6)).sum().backward()
    assert layer.weight.grad.isfinite().all()
    assert 0.8 < dense_norm(layer, (3, 8, 8)) <= 1.05


def test_wide_convolution_is_within_two_percent():
    layer = sc.constrain(nn.Conv2d(170, 170, 3))
    assert 0.98 <= unlimited_norm(sc.bake(layer).weight, points=10) <= 1


@pytest.mark.parametrize(
    "weight",
    [[[1.0, -1], [-1, 1]], [[0.0, 1], [0, 0]], [[1e-12, 0], [0, 3e-12]], [[1e12, 2], [3, 4]]],
)
@pytest.mark.parametrize("training", [True, False])
def test_awkward_matrices(weight, training):
    layer = sc.constrain(nn.Linear(2, 2)).train(training)
    layer.weight.data = torch.tensor(weight)
    assert matrix_norm(weight_in_use(layer)) == pytest.approx(1, abs=1e-4)


def small_net():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Flatten(), nn.Linear(144, 200))


def norms(model):
    return [unlimited_norm(weight_in_use(model[0])), matrix_norm(weight_in_use(model[2]))]


def fused_step(model):
    model(torch.randn(3, 2, 6, 6)).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.3, fused=True).step()


def write_one_element(model):
    for layer in (model[0], model[2]):
        layer.weight.data.view(-1)[5] += 9


def average_state(model):
    other = sc.constrain(small_net())
    other(torch.randn(1, 2, 6, 6))
    for mine, theirs in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        mine.lerp_(theirs, 0.5)


CHANGES = {
    "fused optimiser": fused_step,
    ".data": write_one_element,
    "averaging": average_state,
    "loading": lambda model: model.load_state_dict(small_net().state_dict()),
    "assigning": lambda model: model.load_state_dict(small_net().state_dict(), assign=True),
    "init": lambda model: [nn.init.normal_(model[i].weight) for i in (0, 2)],
    "reset": lambda model: [model[i].reset_parameters() for i in (0, 2)],
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_cap_holds_however_the_weights_changed(change, training):
    model, x = sc.constrain(small_net()).train(training), torch.randn(1, 2, 6, 6)
    with torch.no_grad():
        before = model(x)
    CHANGES[change](model)
    with torch.no_grad():
        assert not torch.allclose(model(x), before)
    assert all(0.98 <= norm <= (1.05 if training else 1) for norm in norms(model))


def test_averaged_model():
    model = sc.constrain(small_net())
    average = AveragedModel(model, use_buffers=True)
    for _ in range(3):
        fused_step(model)
        average.update_parameters(model)
    assert all(0.98 <= norm <= 1 for norm in norms(average.module.eval()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_capped_after_rounding(dtype):
    for seed in range(5):
        torch.manual_seed(seed)
        model = sc.constrain(small_net()).to(dtype)
        model(torch.randn(2, 2, 6, 6, dtype=dtype)).sum().backward()
        assert all(p.grad.dtype == dtype and p.grad.isfinite().all() for p in model.parameters())
        assert all(0.98 <= norm <= 1 for norm in norms(model.eval()))


@pytest.mark.parametrize("readable", [("cpu",), ()], ids=["cpu", "accelerator path"])
def test_training_stays_within_five_percent(readable, monkeypatch):
    monkeypatch.setattr(tracker, "READABLE_DEVICES", readable)
    data = sc.load_images(SAMPLE, size=12)
    images = data.images / 127.5 - 1
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    adam = torch.optim.Adam(sc.constrain(model).parameters(), 1e-3)
    worst = 0
    for step in range(200):
        chosen = torch.randint(len(images), (32,))
        nn.functional.cross_entropy(4 * model(images[chosen]), data.labels[chosen]).backward()
        if step % 10 == 0:
            convs = [
                unlimited_norm(weight_in_use(model[i]), model[i].stride[0], 24) for i in (0, 2, 4)
            ]
            worst = max(worst, *convs, *(matrix_norm(weight_in_use(model[i])) for i in (7, 9)))
        adam.step()
        adam.zero_grad()
    assert 1 <= worst < 1.05
    assert (model(images).argmax(1) == data.labels).float().mean() > 0.5


@pytest.mark.parametrize("training", [True, False])
def test_gradient_flows_through_sigma(training):
    layer = sc.constrain(nn.Linear(2, 2, bias=False)).train(training)
    layer.weight.data = torch.tensor([[2.0, 0], [0, 1]])
    layer(torch.eye(2)).sum().backward()
    expected = torch.tensor([[-0.25, 0.5], [0.5, 0.5]])
    torch.testing.assert_close(layer.weight.grad, expected, atol=1e-3, rtol=0)
    assert layer.weight.tolist() == [[2, 0], [0, 1]]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(3, 4), (3,)),
        (lambda: nn.Conv1d(2, 6, 3), (2, 5)),
        (lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"), (4, 4, 4)),
        (lambda: nn.ConvTranspose1d(3, 2, 4, 2), (3, 4)),
    ],
)
@pytest.mark.parametrize("conv", ["true", "kernel"])
def test_eval_gradient_matches_finite_differences(build, shape, conv):
    layer = sc.constrain(build().double(), 2.0, conv=conv).eval()
    x, direction = torch.randn(2, *shape).double(), torch.randn_like(layer.weight)
    layer(x).sin().sum().backward()
    ends = []
    for move in (1e-6, -2e-6):
        layer.weight.data += move * direction
        ends.append(layer(x).sin().sum().item())
    slope = (layer.weight.grad * direction).sum().item()
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4)


@pytest.mark.parametrize("shrink_only", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_zero_weights_can_train_away(training, shrink_only):
    model = sc.constrain(small_net(), shrink_only=shrink_only).train(training)
    for layer in (model[0], model[2]):
        nn.init.zeros_(layer.weight)
    x, adam = torch.randn(4, 2, 6, 6), torch.optim.Adam(model.parameters(), 1e-2)
    assert torch.equal(model(x), model[2].bias.expand(4, -1))
    for _ in range(3):
        (model(x) - x.flatten(1)[:, :1]).square().mean().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())
        adam.step()
    assert all(0 < norm < 1.05 for norm in norms(model))


@pytest.mark.parametrize("training", [True, False])
def test_recovers_from_nan_weights(training):
    model, x = sc.constrain(small_net()).train(training), torch.randn(1, 2, 6, 6)
    good = copy.deepcopy(model.state_dict())
    model(x)
    model[0].weight.data[0] = model[2].weight.data[0] = math.nan
    assert model(x).isnan().all()
    model.load_state_dict(good)
    assert norms(model) == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize("shape", [(1100, 1200), (1300, 513)])
def test_a_dense_layer_of_several_blocks_of_rows(shape):
    weight = sc.bake(sc.constrain(nn.Linear(*shape))).weight
    assert 0.9999 <= torch.linalg.matrix_norm(weight.double(), 2) <= 1
