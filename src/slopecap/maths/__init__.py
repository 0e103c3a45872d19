"""Formulas on arrays, written once for every framework."""
