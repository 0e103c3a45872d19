"""Distances between two sets of feature vectors, each (count, size)."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from slopecap.errors import SlopecapError

Features = Tensor | np.ndarray

_PAIRS_AT_ONCE = 2**23


def frechet_distance(features_a: Features, features_b: Features) -> float:
    """|mean_a - mean_b|^2 + trace(A + B - 2 (A B)^1/2), for the covariances A and B.

    With A = F^T F and B = G^T G, the last trace is the sum of the singular values of F G^T.
    That needs no matrix square root, and stays real when there are fewer vectors than features.
    """
    a, b = _checked(features_a, features_b)
    (mean_a, f), (mean_b, g) = _gaussian(a), _gaussian(b)
    cross = f @ g.T if len(f) <= len(g) else g @ f.T
    overlap = _roots(np.linalg.eigvalsh(cross @ cross.T)).sum()
    spread = np.vdot(f, f) + np.vdot(g, g) - 2 * overlap
    return max(float(np.square(mean_a - mean_b).sum() + spread), 0.0)


def kernel_distance(features_a: Features, features_b: Features) -> float:
    """KID: the unbiased squared mean discrepancy under the kernel (<x, y> / size + 1)^3.

    It takes every pair rather than random subsets. Sets that are alike can score below zero.
    """
    a, b = (x.astype(np.float64) for x in _checked(features_a, features_b))

    def kernel_sum(products: np.ndarray) -> float:
        base = products / a.shape[1] + 1
        return float(np.vdot(base * base, base))

    def total(x: np.ndarray, y: np.ndarray) -> float:
        return sum(kernel_sum(block @ y.T) for block in _blocks(x, len(y)))

    def within(x: np.ndarray) -> float:
        return (total(x, x) - kernel_sum(_squared_lengths(x))) / (len(x) * (len(x) - 1))

    return within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b))


def precision_and_recall(
    samples: Features, real: Features, neighbours: int = 3
) -> tuple[float, float]:
    """The share of samples that lie on the real set's manifold, and the reverse.

    A manifold is a ball around each vector, out to its third neighbour in its own set
    (Kynkaanniemi and others, 2019), or to its farthest if there are fewer.
    """
    if neighbours < 1:
        raise SlopecapError(f"neighbours must be at least 1, not {neighbours}.")
    a, b = (x.astype(np.float64) for x in _checked(samples, real))
    return _share_inside(a, b, neighbours), _share_inside(b, a, neighbours)


def squared_distances(a: np.ndarray, b: np.ndarray) -> Iterator[np.ndarray]:
    """The (len(a), len(b)) table, a few rows at a time."""
    lengths = _squared_lengths(b)
    for block in _blocks(a, len(b)):
        table = (-2 * block) @ b.T
        table += lengths
        table += _squared_lengths(block)[:, None]
        yield table.clip(min=0, out=table)


def _share_inside(points: np.ndarray, centres: np.ndarray, neighbours: int) -> float:
    rank = min(neighbours, len(centres) - 1)  # rank 0 is the centre itself
    own = squared_distances(centres, centres)
    radii = np.concatenate([np.partition(rows, rank)[:, rank].copy() for rows in own])
    radii += 1e-12 * _squared_lengths(centres)  # so that a repeat is inside a ball of radius 0
    inside = [(rows <= radii).any(1) for rows in squared_distances(points, centres)]
    return float(np.concatenate(inside).mean())


def _blocks(rows: np.ndarray, columns: int) -> Iterator[np.ndarray]:
    step = max(1, _PAIRS_AT_ONCE // columns)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _checked(a: Features, b: Features) -> tuple[np.ndarray, np.ndarray]:
    first, second = _array(a), _array(b)
    if first.ndim != 2 or second.ndim != 2 or not first.shape[1] == second.shape[1] > 0:
        raise SlopecapError(
            f"Features must be (count, size) with one size, not {first.shape} and {second.shape}."
        )
    if min(len(first), len(second)) < 2:
        raise SlopecapError(
            f"Each set needs at least 2 vectors; these have {len(first)} and {len(second)}."
        )
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise SlopecapError("The features hold NaN or infinity. Check the extractor's output.")
    return first, second


def _array(features: Features) -> np.ndarray:
    if not isinstance(features, Tensor):
        return np.asarray(features)
    features = features.detach().cpu()
    return (features.float() if features.element_size() < 4 else features).numpy()


def _gaussian(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and an F with few rows whose F^T F is the covariance, in float64."""
    count, size = features.shape
    mean = features.mean(0, dtype=np.float64)
    centred = features - mean
    if count <= size:
        return mean, centred / np.sqrt(count - 1)
    covariance = centred.T @ centred / (count - 1)
    try:
        return mean, np.linalg.cholesky(covariance).T
    except np.linalg.LinAlgError:  # singular: a constant feature, or repeated images
        values, vectors = np.linalg.eigh(covariance)
        return mean, (vectors * _roots(values)).T


def _roots(eigenvalues: np.ndarray) -> np.ndarray:
    return np.sqrt(eigenvalues.clip(min=0))
