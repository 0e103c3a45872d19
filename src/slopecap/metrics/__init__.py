"""Distances between image sets."""

from slopecap.metrics.distances import frechet_distance, kernel_distance, precision_and_recall
from slopecap.metrics.evaluator import Evaluator, Scores

__all__ = ["Evaluator", "Scores", "frechet_distance", "kernel_distance", "precision_and_recall"]
