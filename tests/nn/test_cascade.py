import math

import pytest
import torch
from oracles import article_cascade, dense_norm
from torch.testing import assert_close

import slopecap as sc


@pytest.mark.parametrize(("features", "scores"), [(16, 1), (16, 8), (4, 9), (1024, 8)])
def test_equals_the_articles_loop(features, scores):
    head, v = sc.CascadeHead(features, scores), torch.randn(5, features, requires_grad=True)
    assert head.weight.shape == (scores, features)
    results = [head(v), article_cascade(v, head.weight)]
    assert_close(*results, atol=1e-5, rtol=1e-5)
    slopes = [torch.autograd.grad(r.sin().sum(), (v, head.weight)) for r in results]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


def test_conditional_forms():
    head, v, labels = sc.CascadeHead(12, 4, classes=3), torch.randn(5, 12), torch.arange(5) % 3
    assert_close(head(v, labels), article_cascade(v, head.weight + head.class_weight[labels]))
    assert head(v).shape == (5, 3, 4)
    assert_close(head(v)[range(5), labels], head(v, labels))
    with pytest.raises(sc.SlopecapError, match="classes"):
        sc.CascadeHead(12, 4)(v, labels)


@pytest.mark.parametrize("classes", [None, 3])
def test_constrain_normalises_each_direction(classes):
    head, v = sc.CascadeHead(10, 6, classes), torch.randn(4, 10)
    labels = torch.tensor([0, 1, 2, 1]) if classes else None
    for weight in head.parameters():
        weight.data *= 7
    directions = head.weight + (head.class_weight[labels] if classes else 0)
    expected = 2 * article_cascade(v, torch.nn.functional.normalize(directions, dim=-1))
    sc.constrain(head, 2.0)
    assert_close(head(v, labels), expected)
    assert_close(sc.bake(head)(v, labels), expected)
    weights = list(head.parameters())
    assert_close(*(torch.autograd.grad(r.sum(), weights) for r in (head(v, labels), expected)))
    if not classes:
        assert dense_norm(head, (10,)) <= 2 + 1e-5


def test_zero_directions_and_low_precision():
    head, v = sc.CascadeHead(8, 3), torch.randn(2, 8)
    with torch.autocast("cpu"):
        assert_close(head(v.bfloat16()).float(), head(v), atol=0.05, rtol=0)
    head.weight.data[1] = 0
    head(v).sum().backward()
    assert_close(head(v)[:, [0, 2]], article_cascade(v, head.weight[[0, 2]]))
    assert head.weight.grad.isfinite().all()


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("kind", "critic", "generator"),
    [
        ("hinge", lambda r, f: max(0, 1 - r) + max(0, 1 + f), lambda r, f: -f),
        ("logistic", lambda r, f: softplus(-r) + softplus(f), lambda r, f: softplus(-f)),
        ("wasserstein", lambda r, f: f - r, lambda r, f: -f),
        ("relativistic", lambda r, f: softplus(f - r), lambda r, f: softplus(r - f)),
    ],
)
@pytest.mark.parametrize("weights", [None, [3, 1, 0]])
def test_losses(kind, critic, generator, weights):
    real, fake = 2 * torch.randn(2, 4, 3)
    shares = [w / sum(weights) for w in weights] if weights else [1 / 3] * 3

    def expected(term):
        cells = [(i, j) for i in range(4) for j in range(3)]
        return sum(shares[j] * term(float(real[i, j]), float(fake[i, j])) for i, j in cells) / 4

    assert sc.critic_loss(real, fake, kind, weights) == pytest.approx(expected(critic), abs=1e-5)
    assert sc.generator_loss(fake, real, kind, weights) == pytest.approx(
        expected(generator), abs=1e-5
    )


def test_loss_mistakes():
    scores = torch.zeros(4, 2)
    with pytest.raises(sc.SlopecapError, match="Choose from"):
        sc.critic_loss(scores, scores, "hinges")
    with pytest.raises(sc.SlopecapError, match="real_scores"):
        sc.generator_loss(scores, kind="relativistic")
    with pytest.raises(sc.SlopecapError, match="2 scores"):
        sc.generator_loss(scores, weights=[1, 2, 3])
