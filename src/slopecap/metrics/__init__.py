"""Distances between image sets."""
