import math

import pytest
import torch
from slopes import Function, linear, with_statistics
from torch import nn

import slopecap as sc
from slopecap.bounds.propagate import Proof
from slopecap.nn.measuring import certify


def distances_to_the_boundary(layer, x):
    weight, scores = layer.weight.detach().double(), layer.double()(x.double()).detach()
    top, predicted = scores.max(1, keepdim=True)
    return ((top - scores) / (weight[predicted] - weight).norm(dim=2)).nan_to_num(math.inf).amin(1)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.LogSoftmax(1)])
def test_a_linear_classifier_gets_its_exact_distances(ending):
    layer, x = nn.Linear(6, 5), torch.randn(40, 6)
    layer.weight.data += 10 * torch.randn(6)  # shared by all classes, so it moves no margin
    radii = sc.certify(nn.Sequential(layer, ending), x)
    exact = distances_to_the_boundary(layer, x)
    assert radii.shape == (40,) and radii.dtype == torch.float32
    assert (radii <= exact).all() and (radii >= exact * (1 - 1e-5)).all()


def test_a_convolutional_head_gets_each_pair_its_own_bound():
    head, x = nn.Conv2d(4, 3, 1), torch.randn(9, 4, 3, 3)
    radii = sc.certify(nn.Sequential(head, nn.AdaptiveAvgPool2d(1), nn.Flatten()), x)
    dense = linear(head.weight.detach().flatten(1), bias=True)
    dense.bias = head.bias
    exact = 3 * distances_to_the_boundary(dense, x.mean((2, 3)))
    torch.testing.assert_close(radii, exact.float())


def test_a_model_that_takes_one_input_at_a_time():
    layer, x = nn.Linear(4, 3), torch.randn(5, 4)
    single = Function(lambda x, layer: layer(x.view(4)), layer)
    torch.testing.assert_close(sc.certify(single, x), sc.certify(layer, x))


def test_the_nearest_class_need_not_be_the_runner_up():
    layer = linear([[0.0, 0], [0.1, 0], [0, 50]], bias=True)
    layer.bias.data = torch.tensor([0.0, -1, -5])
    assert sc.certify(layer, torch.zeros(1, 2)).item() == pytest.approx(0.1)


def test_one_score_is_classified_by_its_sign_and_a_tie_has_no_radius():
    x = torch.tensor([[3.0, 4], [-3, -4], [0, 0]])
    assert sc.certify(linear([[3.0, 4]]), x).tolist() == pytest.approx([5, 5, 0])
    assert sc.certify(linear([[1.0, 2], [1, 2]]), x).tolist() == [0, 0, 0]
    assert sc.certify(linear([[3.0, 4]]), x[:0]).shape == (0,)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3, bias=False)],
        lambda: [nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Conv2d(3, 3, 1, bias=False), nn.Flatten()],
        lambda: [nn.Flatten(), nn.Linear(4, 3), with_statistics(nn.BatchNorm1d(3)), nn.Softmax(1)],
    ],
)
def test_an_attack_fails_within_the_radius_but_not_far_outside_it(layers):
    model, x = nn.Sequential(*layers()), 2 * torch.randn(200, 1, 2, 2)
    radii = sc.certify(model, x).view(-1, 1, 1, 1)
    predicted = model.eval()(x).argmax(1, keepdim=True)

    def flipped(radii):
        shift, count = torch.zeros_like(x, requires_grad=True), 0
        for _ in range(30):
            scores = model(x + shift)
            count += int((scores.argmax(1, keepdim=True) != predicted).sum())
            margins = scores.gather(1, predicted)[:, 0] - scores.scatter(1, predicted, -9).amax(1)
            (gradient,) = torch.autograd.grad(margins.sum(), shift)
            step = shift - radii * nn.functional.normalize(gradient, dim=(1, 2, 3))
            shift.data = radii * nn.functional.normalize(step, dim=(1, 2, 3))
        return count

    assert flipped(radii * 0.999) == 0 < flipped(radii * 4)


def test_one_proof_serves_every_batch(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(50, 4)
    whole, proofs = sc.certify(model, x), []
    monkeypatch.setattr(certify, "_ELEMENTS_AT_ONCE", 28)
    monkeypatch.setattr("slopecap.bounds.radii.Proof", lambda *a: proofs.append(a) or Proof(*a))
    torch.testing.assert_close(sc.certify(model, x), whole)
    assert len(proofs) == 1 and model.training


def test_without_a_bound_nothing_is_certified():
    model = nn.Sequential(nn.Linear(3, 3), Function(torch.exp))
    with pytest.warns(UserWarning, match=r"Blocked by 1 \(exp\)"):
        assert sc.certify(model, torch.randn(2, 3)).tolist() == [0, 0]


def test_other_than_classifiers_are_refused():
    with pytest.raises(sc.SlopecapError, match="one row of class scores"):
        sc.certify(nn.Conv1d(2, 2, 1), torch.randn(3, 2, 5))
    with pytest.raises(sc.SlopecapError, match="one float input"):
        sc.certify(nn.Bilinear(2, 2, 3), (torch.randn(3, 2), torch.randn(3, 2)))


def test_a_hundred_thousand_classes():
    layer, x = nn.Linear(6, 100_000).double(), torch.randn(3, 6, dtype=torch.float64)
    top, best = layer(x).max(1, keepdim=True)
    ratios = (top - layer(x)) / (layer.weight[best] - layer.weight).norm(dim=2)
    exact, radii = ratios.nan_to_num(math.inf).amin(1), sc.certify(layer, x)
    assert (radii <= exact).all() and (radii >= exact * (1 - 1e-5)).all()
