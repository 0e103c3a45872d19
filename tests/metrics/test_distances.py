import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist
from torch import nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from slopecap import SlopecapError
from slopecap.metrics import distances, frechet_distance, kernel_distance, precision_and_recall


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(distances, "_PAIRS_AT_ONCE", 1000)


def pair(first, second, size):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(size, size))
    return random.normal(size=(first, size)) @ mixing, random.normal(0.2, 2, (second, size))


def with_sqrtm(a, b):
    first, second = np.cov(a, rowvar=False, ddof=1), np.cov(b, rowvar=False, ddof=1)
    root = scipy.linalg.sqrtm(first @ second).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root)


def with_torchmetrics(metric, a, b, **options):
    features = nn.Identity()
    features.num_features = a.shape[1]
    metric = metric(features, **options)
    metric.update(torch.from_numpy(a), real=True)
    metric.update(torch.from_numpy(b), real=False)
    result = metric.compute()
    return float(result[0] if isinstance(result, tuple) else result)


@pytest.mark.parametrize("counts", [(200, 150), (10, 200), (200, 16), (17, 17), (5, 9)])
def test_frechet_matches_scipy_and_torchmetrics(counts):
    a, b = pair(*counts, 16)
    found = frechet_distance(a, b)
    assert found == pytest.approx(with_sqrtm(a, b), rel=1e-6)
    assert found == pytest.approx(with_torchmetrics(FrechetInceptionDistance, a, b), rel=1e-6)


@pytest.mark.filterwarnings("ignore:Matrix is")
def test_frechet_with_a_constant_feature_and_with_one_repeated_sample():
    a, b = pair(100, 100, 8)
    a[:, 3] = 5
    assert frechet_distance(a, b) == pytest.approx(with_sqrtm(a, b), rel=1e-6)
    collapsed = np.square(1 - b.mean(0)).sum() + b.var(0, ddof=1).sum()
    assert frechet_distance(np.ones((100, 8)), b) == pytest.approx(collapsed)


def test_frechet_of_far_fewer_vectors_than_features():
    a = torch.rand(50, 2048)
    assert 0 <= frechet_distance(a, a) < 1e-8
    assert frechet_distance(a, a + 0.5) == pytest.approx(2048 * 0.25)


def test_features_of_any_type_give_one_answer():
    a, b = torch.randint(100, (2, 30, 4))
    for distance in (frechet_distance, kernel_distance, precision_and_recall):
        assert distance(a.bfloat16().requires_grad_(), b.numpy()) == distance(a.double(), b.float())


@pytest.mark.filterwarnings("ignore:Metric")
def test_kid_matches_torchmetrics():
    a, b = pair(120, 120, 16)
    expected = with_torchmetrics(KernelInceptionDistance, a, b, subsets=1, subset_size=120)
    assert kernel_distance(a, b) == pytest.approx(expected)


def test_kid_of_unequal_sets_is_a_mean_over_distinct_pairs():
    a, b = pair(40, 70, 5)
    aa, bb, ab = ((x @ y.T / 5 + 1) ** 3 for x, y in ((a, a), (b, b), (a, b)))
    within = aa[np.triu_indices(40, 1)].mean() + bb[np.triu_indices(70, 1)].mean()
    assert kernel_distance(a, b) == pytest.approx(within - 2 * ab.mean())


def test_precision_and_recall_match_their_definition():
    def inside(points, centres):
        radii = np.sort(cdist(centres, centres))[:, 3]
        return (cdist(points, centres) <= radii).any(1).mean()

    a, b = pair(90, 130, 6)
    assert precision_and_recall(a, b) == (inside(a, b), inside(b, a))
    assert 0 < inside(a, b) != inside(b, a) < 1


def test_a_collapsed_generator_is_precise_but_recalls_one_image():
    real = pair(50, 2, 64)[0]
    assert precision_and_recall(real[:1].repeat(20, 0), real) == (1, 1 / 50)
    assert precision_and_recall(real[:2], real[:2]) == (1, 1)


@pytest.mark.parametrize("distance", [frechet_distance, kernel_distance, precision_and_recall])
@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ones((1, 3)), "at least 2"),
        (np.ones((4, 2)), "one size"),
        (np.full((4, 3), np.nan), "NaN"),
    ],
)
def test_bad_features_are_named(distance, features, message):
    with pytest.raises(SlopecapError, match=message):
        distance(features, np.ones((4, 3)))
