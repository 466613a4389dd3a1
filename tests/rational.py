"""Least squares in exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np


def design(x, terms):
    rows = [[Fraction(value) for value in row] for row in np.asarray(x, float).tolist()]
    return np.array(
        [[math.prod((row[j] for j in term), start=Fraction(1)) for term in terms] for row in rows]
    )


def least_squares(x, y, terms, weights=None):
    """The exact coefficients, with 0 for each term that depends on earlier ones; and the rank."""
    a = design(x, terms)
    y, w = (
        np.array([Fraction(v) for v in np.asarray(each, float)])
        for each in (y, np.ones(len(y)) if weights is None else weights)
    )
    system = np.column_stack([(a.T * w) @ a, (a.T * w) @ y])
    pivots = []
    for i in range(len(terms)):
        if system[i, i] != 0:
            pivots.append(i)
            system[i] /= system[i, i]
            for other in range(len(terms)):
                if other != i:
                    system[other] -= system[other, i] * system[i]
    return np.array(
        [system[i, -1] if i in pivots else Fraction(0) for i in range(len(terms))]
    ), len(pivots)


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
