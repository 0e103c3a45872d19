import pytest
import torch
from oracles import matrix_norm, unlimited_norm
from torch import nn
from torch.testing import assert_close

import slopecap as sc


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (9, 4), (300, 200)])
def test_spectral_norm_and_its_gradient(shape):
    matrix = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    values = sc.spectral_norm(matrix), torch.linalg.svdvals(matrix)[0]
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, matrix) for value in values), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("matrix", "norm"),
    [([[0, 1], [0, 0]], 1), ([[1, -1], [-1, 1]], 2), ([[0, 0], [0, 0]], 0), ([[1, 0], [0, 1]], 1)],
)
def test_spectral_norm_where_the_articles_recipe_fails(matrix, norm):
    matrix = torch.tensor(matrix, dtype=torch.float32, requires_grad=True)
    value = sc.spectral_norm(matrix)
    value.backward()
    assert value.item() == pytest.approx(norm) and matrix.grad.isfinite().all()


def net():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 5))
    model[0].weight.data *= 4
    return model


MEASURES = {
    ("spectral", "true"): lambda m: [unlimited_norm(m[0].weight), matrix_norm(m[2].weight)],
    ("spectral", "kernel"): lambda m: [matrix_norm(m[i].weight) for i in (0, 2)],
    ("frobenius", "true"): lambda m: [m[i].weight.norm().item() for i in (0, 2)],
}


@pytest.mark.parametrize(("norm", "conv"), MEASURES)
@pytest.mark.parametrize("above", [0, 2])
def test_penalty_value(norm, conv, above):
    model = net()
    expected = sum(max(value - above, 0) ** 2 for value in MEASURES[norm, conv](model))
    assert sc.WeightPenalty(model, norm, above, conv=conv)().item() == pytest.approx(
        expected, rel=0.02
    )


def test_frobenius_penalty_is_l2_even_at_zero():
    model = net()
    nn.init.zeros_(model[2].weight)
    sc.WeightPenalty(model, "frobenius")().backward()
    assert_close([model[i].weight.grad for i in (0, 2)], [2 * model[i].weight for i in (0, 2)])


def test_penalty_trains_the_true_norm_down_to_its_threshold():
    model = net()
    penalty, sgd = sc.WeightPenalty(model, above=0.5), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(300):
        sgd.zero_grad()
        penalty().backward()
        sgd.step()
    assert MEASURES["spectral", "true"](model) == pytest.approx([0.5, 0.5], rel=0.05)


@pytest.mark.parametrize(("norm", "conv"), MEASURES)
def test_projection_shrinks_only_what_is_over(norm, conv):
    model = net()
    dense, bias = model[2].weight.clone(), model[0].bias.clone()
    for _ in range(5):
        sc.project(model, norm, 2.0, conv=conv)
        assert MEASURES[norm, conv](model)[0] == pytest.approx(2, rel=0.01)
        model[0].weight.data += 0.1 * torch.randn(3, 2, 3, 3) + 0.2 * model[0].weight.data
    assert torch.equal(model[2].weight, dense) and torch.equal(model[0].bias, bias)
    sc.project(model, norm, 2.0, conv=conv, shrink_only=False)
    assert MEASURES[norm, conv](model) == pytest.approx([2, 2], rel=0.01)


def test_clipping_covers_biases():
    model = net()
    expected = [p.clamp(-0.01, 0.01) for p in model[0].parameters()] + [*model[2].parameters()]
    expected = [p.clone() for p in expected]
    sc.project(model, exclude="2")
    assert_close([p.data for p in model.parameters()], expected)


def test_mistakes():
    with pytest.raises(sc.SlopecapError, match="flatten"):
        sc.spectral_norm(torch.ones(2, 2, 3))
    with pytest.raises(sc.SlopecapError, match="Choose from"):
        sc.WeightPenalty(net(), "max")
    with pytest.raises(sc.SlopecapError, match="positive"):
        sc.project(net(), "spectral", -1)
