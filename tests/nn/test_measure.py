import copy
import math
import random

import numpy as np
import pytest
import torch
from slopes import Function, jacobian_norm, linear, proven, residual, slope_of, with_statistics
from torch import nn

import slopecap as sc
from slopecap.nn.measuring import custom


def quick(model, example, **options):
    return sc.measure(model, example, effort=0.1, **options)


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        with_statistics(nn.BatchNorm2d(6)),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Conv2d(6, 4, 3, 2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def test_three_identity_blocks():
    model = nn.Sequential(*(residual(linear(torch.eye(4))) for _ in range(3)))
    report = quick(model, torch.randn(2, 4))
    assert 8 - 1e-6 <= report.lower <= 8 <= report.upper <= 8 + 1e-6


def test_batch_norm_in_eval_mode():
    norm = nn.BatchNorm1d(2)
    norm.weight.data, norm.running_var = torch.tensor([2.0, -3]), torch.tensor([1, 0.25])
    report = quick(norm, torch.randn(5, 2))
    found = report.lower, report.upper, report.layers[""].lower, report.layers[""].upper
    assert found == pytest.approx([3 / math.sqrt(0.25 + 1e-5)] * 4)


@pytest.mark.parametrize("options", [{"groups": 4}, {"stride": 2, "dilation": 2}])
@pytest.mark.parametrize("side", [6, 17])
def test_depthwise_and_dilated_convolutions(options, side):
    layer, x = nn.Conv2d(4, 4, 3, padding=1, **options), torch.randn(1, 4, side, side)
    report, truth = quick(nn.Sequential(layer), x), jacobian_norm(layer, x)
    for found in (report, report.layers["0"]):
        assert 0.97 * truth <= found.lower <= truth <= found.upper <= 1.05 * truth
    weight = layer.weight.detach().flatten(1)
    assert report.layers["0"].flattened == pytest.approx(float(torch.linalg.matrix_norm(weight, 2)))
    assert report.layers["0"].frobenius == pytest.approx(float(weight.norm()))


def test_an_orthogonal_layer_far_from_the_origin():
    layer = nn.Linear(32, 32)
    nn.init.orthogonal_(layer.weight)
    report = sc.measure(layer, 1000 + torch.randn(4, 32))
    assert report.lower == pytest.approx(1, abs=1e-4)
    assert slope_of(layer, report.witness) <= report.upper and not report.blockers


def test_a_linear_model_with_one_direction_just_above_the_rest():
    gains = torch.linspace(0, 0.96, 20_000)
    gains[777] = 1
    assert quick(Function(lambda x: x * gains), torch.randn(1, 20_000)).lower > 0.97


@pytest.mark.parametrize("example", [torch.zeros, torch.randn])
def test_the_witness_has_the_reported_slope_and_beats_the_example(example):
    model, x = small_cnn(), example(3, 2, 6, 6)
    report = sc.measure(model, x, effort=0.25)
    assert [w.shape for w in report.witness] == [(1, 2, 6, 6)] * 2
    assert slope_of(model, report.witness) == pytest.approx(report.lower, rel=1e-8)
    assert max(jacobian_norm(model, row[None]) for row in x) * 0.9999 < report.lower < report.upper


@pytest.mark.parametrize("back", [torch.Tensor.type_as, lambda y, x: y @ torch.eye(8)])
def test_rounding_inside_the_model_does_not_pass_for_slope(back):
    report = quick(Function(lambda x: back(x.float(), x)), 100 + torch.randn(1, 8))
    assert not report.blockers and 0.99 < report.lower < 1 - 1e-7


def test_a_plain_recurrent_network_is_unrolled():
    model = Function(lambda x, rnn: rnn(x)[0], nn.RNN(3, 4, batch_first=True))
    x = torch.randn(1, 5, 3)
    assert jacobian_norm(model, x) <= proven(model, x)[0] < math.inf


def test_blame_goes_to_what_is_left_after_merging():
    norm = nn.BatchNorm1d(2)
    norm.running_var = torch.tensor([0.0, 1])  # of a dead channel
    model = nn.Sequential(linear([[0.0, 0], [0, 2]]), norm, nn.ReLU(), linear([[0.0, 5]]))
    report = quick(model, torch.randn(1, 2))
    assert report.layers["1"].upper > 300
    assert (report.gains["1"], report.gains["3"]) == pytest.approx((2, 5), rel=1e-4)


def test_the_search_climbs_to_a_steep_region():
    model = Function(lambda x: torch.tanh(x - 3))
    assert sc.measure(model, torch.randn(1, 4)).lower > 0.98


def test_the_model_and_the_random_state_are_left_alone():
    model, x = sc.constrain(small_cnn()), torch.randn(3, 2, 6, 6)
    model[3].eval()
    model(x)
    twin, given = copy.deepcopy(model), x.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.inference_mode(), torch.autocast("cpu"):
        first = quick(model, x)
    second = quick(model, x)
    assert (first.lower, first.upper) == (second.lower, second.upper)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all() and x.equal(given)
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(sc.power_state(model), sc.power_state(twin), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
@pytest.mark.parametrize("side", [5, 24, 300])
def test_a_constrained_layer_is_within_its_cap(mode, side):
    model = sc.constrain(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode)), 0.5)
    assert 0.15 < proven(model, torch.zeros(1, 2, side, side))[0] <= 0.5


@pytest.mark.parametrize("options", [{"prove": False}, {"learn_scale": True}, {"conv": "kernel"}])
def test_it_measures_the_weights_that_eval_mode_uses(options):
    model, x = sc.constrain(nn.Sequential(nn.Conv2d(2, 2, 3)), **options), torch.randn(1, 2, 6, 6)
    for parameter in model.parameters():
        parameter.data *= 3
    report = quick(model, x)
    matrix = torch.autograd.functional.jacobian(model.eval(), x).view(-1, x.numel())
    assert report.upper == pytest.approx(float(torch.linalg.matrix_norm(matrix, 2)), rel=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.DataParallel,
        lambda layer: layer.bfloat16(),
        lambda layer: layer.double(),
    ],
)
def test_wrapped_and_converted_layers(wrap):
    model = wrap(nn.Linear(5, 4, bias=False))
    eye = torch.eye(5, dtype=next(model.parameters()).dtype)
    model(eye)
    report = quick(model, torch.randn(2, 5).numpy())
    truth = float(torch.linalg.matrix_norm(model.eval()(eye).detach().double(), 2))
    assert [report.lower, report.upper, report.layers[""].upper] == pytest.approx([truth] * 3, 1e-5)


def test_layers_of_every_kind_are_bracketed():
    parts = [
        with_statistics(nn.LayerNorm(6, eps=0.1)),
        with_statistics(nn.GroupNorm(1, 2, eps=0.1)),
        with_statistics(nn.RMSNorm(6, eps=0.1)),
        nn.BatchNorm1d(2, affine=False),
        nn.ConvTranspose1d(2, 2, 3, padding=1),
        sc.CascadeHead(6, 4),
    ]
    recurrent = Function(lambda x, gru, unused: gru(x)[0], nn.GRU(4, 3), nn.Conv1d(1, 1, 3))
    report = quick(nn.Sequential(*parts, recurrent), torch.randn(2, 2, 6))
    for name, part in enumerate(parts):
        layer, truth = report.layers[str(name)], jacobian_norm(part, torch.zeros(1, 2, 6))
        assert 0.85 * truth <= layer.lower <= truth <= layer.upper <= 1.15 * truth
    truth = float(torch.linalg.matrix_norm(recurrent.parts[0].weight_hh_l0.detach(), 2))
    assert report.layers["6.parts.0.weight_hh_l0"].upper == pytest.approx(truth)
    assert report.layers["6.parts.1"].upper > report.layers["6.parts.1"].flattened
    assert [blocker[:2] for blocker in report.blockers] == [("6.parts.0", "gru")]


def sneaky_write(x):
    x = x.clone()
    x.data.mul_(50)
    return x


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x * 3, 2),
        (lambda x: torch.from_numpy(x.detach().numpy() * 5), 5),
        (lambda x: x if torch.compiler.is_compiling() else 7 * x, 7),
        (lambda x: x - 3 * x.mean(0), 2),
    ],
)
def test_what_capture_cannot_follow_still_gets_a_table_and_a_witness(function, least):
    report = quick(nn.Sequential(linear(torch.eye(3)), Function(function)), torch.randn(4, 3))
    assert report.upper == math.inf and report.blockers[0].operator == "torch.export"
    assert report.lower >= least * 0.999
    assert report.layers["0"].upper == pytest.approx(1)


def test_a_write_that_capture_may_miss_is_not_lost():
    assert proven(Function(sneaky_write), torch.randn(1, 3))[0] >= 50


def test_state_that_changes_in_eval_mode_is_a_blocker():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(1))

        def forward(self, x):
            return x * self.gain.mul_(1 + 1e-6)

    upper, (blocker, *_) = proven(Growing(), torch.randn(1, 3))
    assert upper == math.inf and "changes with every call" in blocker.reason


def test_hooks_are_part_of_the_model_and_unused_results_are_not():
    layer = linear(torch.eye(3))
    layer.register_forward_hook(lambda layer, args, y: (y.exp(), 4 * y)[1])
    assert proven(layer, torch.randn(1, 3)) == (pytest.approx(4), [])


def test_a_weight_that_is_not_finite_is_a_blocker():
    report = quick(nn.Sequential(linear([[1, math.nan]])), torch.randn(1, 2))
    assert (report.lower, report.upper, report.blockers[0].module) == (0, math.inf, "0")


def test_products_neither_overflow_nor_vanish():
    def scaled(*gains):
        parts = [(linear(torch.eye(2).double() * gain), nn.Hardtanh()) for gain in gains]
        return quick(nn.Sequential(*(part for both in parts for part in both)), torch.ones(1, 2))

    assert scaled(1e200, 1e200, 1e-300).upper == pytest.approx(1e100)
    assert scaled(1e-200, 1e-200).upper > 0
    beyond = scaled(*[1e50] * 8)
    assert beyond.upper == math.inf and beyond.blockers[0].operator == "overflow"
    assert beyond.log10_upper == pytest.approx(400)


def test_the_running_bound_ends_at_the_upper_bound():
    model = nn.Sequential(linear([[2.0]]), nn.ReLU(), linear([[3.0]]), nn.ReLU(), linear([[0.5]]))
    running = [10**layer.log10_running for layer in quick(model, torch.ones(1, 1)).layers.values()]
    assert running == pytest.approx([2, 6, 3])


def test_a_layer_that_is_partly_merged_away_has_no_running_bound():
    norm = nn.LayerNorm(2, eps=1)
    nn.init.constant_(norm.weight, 10)
    layers = quick(nn.Sequential(norm, linear([[1.0, 0]])), torch.randn(1, 2)).layers
    assert [layer.log10_running for layer in layers.values()] == [None, pytest.approx(1)]


class TwoInputs(nn.Module):
    def forward(self, x, y, gain=1.0):
        return {"sum": gain * x + 3 * y, "both": (x, None)}


def test_keyword_and_positional_inputs_and_chosen_outputs():
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    report = quick(TwoInputs(), {"x": x, "y": y, "gain": 2.0})
    assert (report.lower, report.upper) == pytest.approx([5**0.5] * 2)
    assert "y" in report.notes[0]
    assert quick(TwoInputs(), (x, y), wrt=1, output=lambda out: out["sum"]).upper == pytest.approx(
        3
    )


def test_tokens_are_measured_from_their_embeddings():
    def forward(ids, positions, words, head):
        return head(positions(torch.arange(5)) + words(ids)).mean(1)

    model = Function(forward, nn.Embedding(5, 4), nn.Embedding(9, 4), linear(2 * torch.eye(4)))
    report = quick(model, torch.randint(9, (3, 5)))
    assert (report.lower, report.upper) == pytest.approx([2 / 5**0.5] * 2, rel=1e-5)
    assert report.witness[0].shape == (1, 5, 4) and "parts.1" in report.notes[0]


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (torch.randn(4), {}, "first axis is the batch"),
        (torch.randn(0, 4), {}, "one or more"),
        (torch.full((1, 4), math.nan), {}, "finite"),
        (torch.ones(1, 4, dtype=torch.uint8), {}, "Pass floats"),
        ("text", {}, "has to be a tensor"),
        (torch.randn(1, 4), {"wrt": "x"}, "not among"),
        (torch.randn(1, 4), {"output": torch.argmax}, "no float tensor"),
        (torch.randn(1, 4), {"effort": -1}, "effort"),
    ],
)
def test_mistakes_are_explained(example, options, message):
    with pytest.raises(sc.SlopecapError, match=message):
        sc.measure(nn.Linear(4, 2), example, **options)


@pytest.fixture
def own_rules():
    yield
    custom.RULES.clear()


class Bump(nn.Module):
    height = 3.0

    def forward(self, x):
        return self.height / (1 + x * x)


class Taller(Bump):
    def forward(self, x):
        return 9 * super().forward(x)


@torch.library.custom_op("slopecap_test::blend", mutates_args=())
def blend(a: torch.Tensor, b: torch.Tensor, gain: float) -> torch.Tensor:
    return gain * (a + b)


blend.register_fake(lambda a, b, gain: torch.empty_like(a))


def test_a_rule_for_a_module(own_rules):
    x = torch.randn(2, 3)
    assert proven(Bump(), x)[0] == math.inf
    sc.register_bound(Bump)(lambda module, x: 0.65 * module.height)
    report = quick(nn.Sequential(linear(2 * torch.eye(3)), Bump()), x)
    assert 3.7 < report.lower < report.upper == pytest.approx(3.9)
    assert proven(Taller(), x)[0] == math.inf


def test_rules_for_operators(own_rules):
    model, x = Function(lambda x: blend(x, x, 3.0).sinc()), torch.randn(1, 3)
    assert [b.operator for b in proven(model, x)[1]] == ["slopecap_test::blend", "sinc"]
    sc.register_bound(blend)(lambda a, b, gain: gain * math.sqrt(2))
    sc.register_bound(torch.sinc)(lambda x: 1.5)
    assert proven(model, x)[0] == pytest.approx(9)
    with pytest.raises(sc.SlopecapError, match="Wrap it"):
        sc.register_bound(lambda x: x)


def test_a_rule_that_the_witness_contradicts_is_not_believed(own_rules):
    sc.register_bound(Bump)(lambda module, x: 0.1)
    report = quick(Bump(), torch.randn(2, 3))
    assert report.upper == math.inf and report.blockers[0].operator == "witness"
