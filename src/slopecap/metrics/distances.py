"""Distances between two sets of feature vectors, each (count, size)."""

import numpy as np
from torch import Tensor

from slopecap.errors import SlopecapError

Features = Tensor | np.ndarray


def frechet_distance(features_a: Features, features_b: Features) -> float:
    """|mean_a - mean_b|^2 + trace(A + B - 2 (A B)^1/2), for the covariances A and B.

    With A = F^T F and B = G^T G, the last trace is the sum of the singular values of F G^T.
    That needs no matrix square root, and stays real when there are fewer vectors than features.
    """
    a, b = checked_pair(features_a, features_b, least=2)
    (mean_a, f), (mean_b, g) = _gaussian(a), _gaussian(b)
    cross = f @ g.T if len(f) <= len(g) else g @ f.T
    overlap = _roots(np.linalg.eigvalsh(cross @ cross.T)).sum()
    spread = np.vdot(f, f) + np.vdot(g, g) - 2 * overlap
    return max(float(np.square(mean_a - mean_b).sum() + spread), 0.0)


def checked_pair(a: Features, b: Features, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Both sets as arrays, with at least `least` finite vectors each."""
    first, second = _array(a), _array(b)
    if first.ndim != 2 or second.ndim != 2 or not first.shape[1] == second.shape[1] > 0:
        raise SlopecapError(
            f"Features must be (count, size) with one size, not {first.shape} and {second.shape}."
        )
    if min(len(first), len(second)) < least:
        raise SlopecapError(
            f"Each set needs at least {least} vectors; these have {len(first)} and {len(second)}."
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
