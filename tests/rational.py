"""Least squares in exact rational arithmetic."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np


def design(x, terms):
    rows = [[Fraction(value) for value in row] for row in np.asarray(x, float).tolist()]
    return np.array(
        [[math.prod((row[j] for j in term), start=Fraction(1)) for term in terms] for row in rows]
    )


def _fractions(values):
    return np.array([Fraction(value) for value in np.asarray(values, float)])


def _solve(matrix, right):
    """With 0 for each unknown that depends on earlier ones; and the rank."""
    system, is_pivot = np.column_stack([matrix, right]), np.zeros(len(matrix), bool)
    for i in range(len(matrix)):
        if system[i, i] != 0:
            is_pivot[i] = True
            system[i] /= system[i, i]
            for other in range(len(matrix)):
                if other != i:
                    system[other] -= system[other, i] * system[i]
    return np.where(is_pivot[:, None], system[:, len(matrix) :], Fraction(0)), is_pivot.sum()


def least_squares(x, y, terms, weights=None):
    """The exact coefficients, with 0 for each term that depends on earlier ones; and the rank."""
    a, w = design(x, terms), _fractions(np.ones(len(y)) if weights is None else weights)
    coef, rank = _solve((a.T * w) @ a, (a.T * w) @ _fractions(y))
    return coef[:, 0], rank


def inference(x, y, terms, weights=None):
    """The coefficients' covariance, the residual variance, and each row's residual and leverage."""
    a, w = design(x, terms), _fractions(np.ones(len(y)) if weights is None else weights)
    inverse, rank = _solve((a.T * w) @ a, np.eye(len(terms), dtype=int) * Fraction(1))
    residuals = _fractions(y) - a @ (inverse @ ((a.T * w) @ _fractions(y)))
    variance = w @ residuals**2 / int(len(y) - rank)
    return variance * inverse, variance, residuals, (a @ inverse * a).sum(axis=1) * w


def roots(values):
    """Of fractions that may be beyond float64."""
    return np.array([float((Decimal(v.numerator) / v.denominator).sqrt()) for v in values])


def predict(x, terms, coef):
    return (design(x, terms) @ coef).astype(float)


def derivative(terms, coef, by):
    """The terms and coefficients of the derivative by these columns."""
    terms = [list(term) for term in terms]
    for column in by:
        coef = coef * np.array([term.count(column) for term in terms], object)
        for term in terms:
            if column in term:
                term.remove(column)
    return terms, coef
