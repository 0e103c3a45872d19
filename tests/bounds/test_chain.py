import itertools
import math
from decimal import Decimal

import pytest
import torch

from slopecap.bounds import chain, magnitude
from slopecap.bounds.graph import Activation, Chain, Dense, Input, Step
from slopecap.bounds.merge import merged
from slopecap.bounds.propagate import Proof


def network(weights, slopes):
    step = Step(Input(), (), (1, weights[0].shape[1]))
    for depth, weight in enumerate(weights):
        step = Step(Activation(*slopes), (step,), step.shape) if depth else step
        step = Step(Dense(weight), (step,), (1, len(weight)))
    return merged(step)


def random_weights(*widths):
    return [torch.randn(b, a).double() for a, b in itertools.pairwise(widths)]


def every_jacobian(weights, slopes):
    """A norm is convex in each slope, so the extremes lie among these."""
    products = weights[0][None]
    for weight in weights[1:]:
        corners = torch.tensor(list(itertools.product(slopes, repeat=weight.shape[1]))).double()
        products = ((weight * corners[:, None])[:, None] @ products).flatten(0, 1)
    return products


@pytest.mark.parametrize(
    "slopes", [(0, 1), (0.2, 1), (-1, 1), (-0.129, 1.129), (0, 0.25), (-3, -2)]
)
@pytest.mark.parametrize("widths", [(3, 5, 2), (2, 4, 1, 3, 2), (4, 3, 4, 3, 3)])
def test_no_pattern_of_slopes_beats_the_bound(slopes, widths):
    weights = random_weights(*widths)
    output = network(weights, slopes)
    assert isinstance(output.op, Chain)
    proof, jacobians = Proof(output, effort=0.3), every_jacobian(weights, slopes)
    upper = magnitude.as_float(proof.upper)
    steepest = max(map(abs, slopes)) ** (len(weights) - 1)
    product = steepest * math.prod(float(torch.linalg.matrix_norm(w, 2)) for w in weights)
    assert torch.linalg.matrix_norm(jacobians, 2).max() <= upper <= product * (1 + 1e-8)
    between = (jacobians[:, :, None] - jacobians[:, None]).norm(dim=-1).amax(0)
    assert (between <= proof.between_outputs(torch.arange(len(between))) * upper).all()


def eclipse_fast(weights):
    metric = torch.eye(weights[0].shape[1]).double()
    for weight in weights:
        gram = weight @ torch.linalg.inv(metric) @ weight.T
        top = torch.linalg.eigvalsh(gram)[-1]
        metric = 2 / top * torch.eye(len(gram)) - gram / top**2
    return float(top.sqrt())


def test_descent_starts_at_eclipse_fast_and_improves_on_it():
    weights = random_weights(*[24] * 9, 4)
    output, peer = network(weights, (0, 1)), eclipse_fast(weights)
    assert float(Proof(output, effort=0).upper) == pytest.approx(peer, rel=5e-3)
    assert float(Proof(output).upper) < peer / 1.2


def test_a_diagonal_that_is_too_low_is_not_accepted(monkeypatch):
    weights = random_weights(4, 4, 4)
    monkeypatch.setattr(chain, "_diagonal", lambda matrix, choice: matrix.diagonal() / 2)
    product = math.prod(float(torch.linalg.matrix_norm(w, 2)) for w in weights)
    assert float(Proof(network(weights, (0, 1)), effort=0).upper) == pytest.approx(product)


def test_magnitudes_round_upwards():
    huge = magnitude.times(magnitude.times(Decimal(1), 1e300), 1e300)
    assert magnitude.as_float(huge) == math.inf
    assert magnitude.log10(huge) == pytest.approx(600)
    assert magnitude.as_float(magnitude.times(huge, 1e-300)) == pytest.approx(1e300)
    assert magnitude.as_float(Decimal("1e-900")) > 0
    assert magnitude.root_of_sum([Decimal(2)]) ** 2 > 2
