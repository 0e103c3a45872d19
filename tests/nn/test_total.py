import copy
import pickle

import pytest
import torch
from slopes import Function, linear, proven, residual, with_statistics
from torch import nn
from torch.nn import functional

import slopecap as sc


def residual_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"),
        with_statistics(nn.BatchNorm2d(4)),
        residual(nn.GELU(), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)),
        nn.MaxPool2d(3, 2),
        nn.Flatten(),
        nn.LayerNorm(16),
        sc.CascadeHead(16, 2, classes=3),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"shrink_only": True}, {"cap": {"2": 0.2, "*": 1}}])
def test_the_total_holds_before_and_after_training(options):
    x = 0.05 * torch.randn(8, 2, 6, 6)
    model = sc.constrain(residual_cnn(), total=3.0, example=x, **options)
    assert 0 < sc.measure(model, x, effort=0).upper <= 3
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(30):  # the running variances fall, which raises a plain BatchNorm's gain
        optimiser.zero_grad()
        (model(x) - model(2 * x)).square().sum().neg().backward()
        optimiser.step()
    assert 0 < proven(model, x)[0] <= 3


@pytest.mark.parametrize("total", [0.01, 1.0, 500.0])
def test_the_total_is_reached_where_the_weights_line_up(total):
    blocks = [residual(linear(torch.eye(3))) for _ in range(3)]
    model = nn.Sequential(linear(5 * torch.eye(3)), *blocks, nn.BatchNorm1d(3))
    report = sc.measure(
        sc.constrain(model, total=total, example=torch.randn(2, 3)), torch.ones(1, 3)
    )
    assert total * 0.9999 <= report.lower <= report.upper <= total


def test_copies_keep_the_total_and_status_shows_the_real_gain():
    x = torch.randn(2, 2, 6, 6)
    model = sc.constrain(residual_cnn().bfloat16(), total=1.0, example=x).eval()
    norm = pickle.loads(pickle.dumps(model[1]))
    norm.running_var /= 100
    (row,) = sc.status(norm)
    assert proven(norm, torch.randn(1, 4, 2, 2))[0] == pytest.approx(row.cap, rel=0.01)
    assert sc.bake(model)(x.bfloat16()).equal(model(x.bfloat16()))
    assert proven(copy.deepcopy(model), x)[0] <= 1


def test_a_weight_that_is_used_outside_its_layer():
    def tied(x, layer):
        return functional.linear(layer(x).relu(), 10 * layer.weight.T)

    model, x = Function(tied, nn.Linear(4, 3)), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="present values.*parts.0.weight"):
        sc.constrain(model, total=2.0, example=x)
    assert 1.9 < proven(model, x)[0] <= 2


def test_excluded_layers_count_at_their_present_gain():
    model, x = nn.Sequential(linear([[10.0]]), nn.ReLU(), linear([[1.0]])), torch.randn(2, 1)
    with pytest.warns(UserWarning, match="present values.*0.weight"):
        sc.constrain(model, total=1.0, example=x, exclude=iter(["0"]))
    assert sc.status(model)[0].cap == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (Function(torch.exp), {}, r"Blocked by 1 \(exp\)"),
        (nn.BatchNorm1d(4, track_running_stats=False), {}, ""),
        (nn.Identity(), {"total": 0.5}, "skip every constrained layer give 1 "),
        (nn.Identity(), {"total": 0.0}, "positive"),
        (nn.Identity(), {"total": None}, "Give both"),
        (nn.Identity(), {"example": None}, "Give both"),
        (nn.Identity(), {"learn_scale": True}, "cannot hold"),
        (nn.Identity(), {"prove": False}, "cannot hold"),
        (nn.Identity(), {"conv": "kernel"}, "cannot hold"),
    ],
)
def test_a_refusal_changes_nothing(last, options, message):
    model = nn.Sequential(residual(nn.Linear(4, 4)), last)
    with pytest.raises(sc.SlopecapError, match=message or "batch's statistics"):
        sc.constrain(model, **{"total": 2.0, "example": torch.randn(2, 4, 4)} | options)
    assert not sc.status(model)
