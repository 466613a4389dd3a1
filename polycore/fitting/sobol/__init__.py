"""Sobol's indices of a fitted polynomial, from its coefficients."""
