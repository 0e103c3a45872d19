"""Proofs. Everything here that is called a bound is one, with rounding allowed for."""
