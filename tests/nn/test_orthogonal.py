import pytest
import torch
from torch import nn

import slopecap as sc
from slopecap.nn.weights import effective_weight


def jacobian(model, shape):
    x = torch.randn(1, *shape, dtype=next(model.parameters()).dtype)
    return torch.autograd.functional.jacobian(model, x).reshape(-1, x.numel()).double()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(12, 5), (12,)),
        (lambda: nn.Linear(5, 12), (5,)),
        (lambda: nn.Conv2d(2, 4, 2, stride=2), (2, 4, 4)),
        (lambda: nn.Conv1d(8, 4, 1, groups=2), (8, 3)),
        (lambda: nn.ConvTranspose1d(3, 4, 2, stride=2), (3, 4)),
    ],
)
def test_every_singular_value_is_the_cap(layer, shape, training):
    model = sc.constrain(layer(), 2.0, method="orthogonal").train(training)
    values = torch.linalg.svdvals(jacobian(model, shape))
    assert values.min() > 1.99 and values.max() <= 2 * (1 + 1e-4 * training)


@pytest.mark.parametrize("fill", [None, 0.0, 1.0])
def test_the_cap_is_proven_for_overlapping_and_degenerate_kernels(fill):
    model = nn.Conv2d(3, 4, 3, padding=1)
    if fill is not None:
        nn.init.constant_(model.weight, fill)
    sc.constrain(model, method="orthogonal")
    model(torch.randn(2, 3, 6, 6)).sum().backward()
    assert model.weight.grad.isfinite().all()
    assert torch.linalg.matrix_norm(jacobian(sc.bake(model), (3, 6, 6)), 2) <= 1
    assert sc.status(model.eval())[0].basis == "proven"


@pytest.mark.parametrize("bf16", [False, True])
def test_gradients_are_those_of_gram_schmidt(bf16):
    layer, x = sc.constrain(nn.Linear(16, 6, bias=False), method="orthogonal"), torch.randn(9, 16)
    with torch.autocast("cpu", enabled=bf16):
        y = layer(x)
    y.float().sin().sum().backward()
    raw, rows = layer.weight.detach().double().requires_grad_(), []
    for row in raw:
        row = row - sum((row @ earlier) * earlier for earlier in rows)
        rows.append(row / row.norm())
    (x.double() @ torch.stack(rows).T).sin().sum().backward()
    assert (layer.weight.grad - raw.grad).norm() < (0.03 if bf16 else 1e-3) * raw.grad.norm()


def test_second_derivatives_and_transforms():
    layer = sc.constrain(nn.Linear(6, 3).double(), method="orthogonal")
    (plain,) = torch.autograd.grad(effective_weight(layer, "weight").sin().sum(), layer.weight)
    x = torch.eye(6, dtype=torch.float64)

    def loss(weight):
        return torch.func.functional_call(layer, {"weight": weight, "bias": None}, x).sin().sum()

    torch.testing.assert_close(torch.func.grad(loss)(layer.weight), plain, atol=1e-3, rtol=0)
    assert torch.autograd.gradgradcheck(loss, layer.weight.detach().requires_grad_(), atol=1e-3)


def test_refusals():
    with pytest.raises(sc.SlopecapError, match="shrink_only"):
        sc.constrain(nn.Linear(2, 2), method="orthogonal", shrink_only=True)
    with pytest.raises(sc.SlopecapError, match="orthogonal"):
        sc.constrain(nn.Linear(2, 2), method="bjorck")


@pytest.mark.parametrize("dim", [1, -1])
def test_maxmin_is_a_sort_of_pairs(dim):
    x = torch.randn(3, 4, 6, dtype=torch.float64, requires_grad=True)
    pairs = torch.stack(x.chunk(2, dim)).sort(0, descending=True).values
    torch.testing.assert_close(sc.MaxMin(dim)(x), torch.cat([*pairs], dim))
    assert torch.autograd.gradcheck(sc.MaxMin(dim), x)
    assert torch.autograd.gradgradcheck(sc.MaxMin(dim), x)
    with pytest.raises(sc.SlopecapError, match="even"):
        sc.MaxMin(dim)(x[:, :3, :5])


def test_maxmin_keeps_a_gradients_length_at_a_tie():
    x, incoming = torch.zeros(1, 4, requires_grad=True), torch.tensor([[1.0, 2, -1, 0]])
    sc.MaxMin()(x).backward(incoming)
    assert x.grad.norm() == incoming.norm()


def test_measure_proves_one_for_orthogonal_layers_with_maxmin():
    layers = nn.Linear(8, 8), sc.MaxMin(), nn.Linear(8, 8), sc.MaxMin(), nn.Linear(8, 3)
    report = sc.measure(
        sc.constrain(nn.Sequential(*layers), method="orthogonal"), torch.randn(2, 8)
    )
    assert 0.99 < report.lower <= report.upper <= 1


def test_margin_loss():
    logits, labels = torch.tensor([[0.9, 0.1, -0.3], [0.0, 0.05, 0.0]]), torch.tensor([0, 1])
    # At a low temperature it is the hinge on the lead over the nearest other class.
    hinge = sc.margin_loss(logits, labels, 0.2, 1e-4, reduction="none")
    torch.testing.assert_close(hinge, torch.tensor([0.0, 0.15]), atol=1e-3, rtol=0)
    expected = nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(sc.margin_loss(logits, labels, 0, 1), expected)
    with pytest.raises(sc.SlopecapError, match="class index"):
        sc.margin_loss(logits, logits)


def test_a_single_probability_is_certified_at_one_half():
    model, x = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), torch.randn(50, 3)
    distances = model[0](x).abs()[:, 0] / model[0].weight.norm()
    radii = sc.certify(model, x)
    assert (radii <= distances).all() and (radii > 0.5 * distances).any()
