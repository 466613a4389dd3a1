"""A refit for functions with many small terms, which least squares can only keep or leave.

The chosen terms show how fast coefficients fall with each input's exponent. That gives every
likely candidate a prior variance, and the refit is the posterior mean: a ridge with one penalty
for each term.
"""

from typing import NamedTuple

import numpy as np

from polycore.fitting.surrogate.factors import Factors
from polycore.fitting.surrogate.path import Path

_MOST_TERMS = 1500  # their normal equations are solved in about a tenth of a second
_UNCHOSEN_WEIGHT = 0.05  # all that is known of such a term is that it did not stand out
_MOST_LEVERAGE = 3  # of such a term at a far probe, beside the model's: more would rule its tails
_OWN_SHARE = 0.01  # of a chosen term's square joins its prior variance, so a strong one stays


class Shrunk(NamedTuple):
    terms: np.ndarray
    coef: np.ndarray
    held_out: np.ndarray  # the residuals there


def refit(factors: Factors, y: np.ndarray, path: Path, size: int) -> Shrunk:
    """Widens the path's model of this size, whose terms stay first. y is weighted."""
    n, chosen, variance = factors.n_training, path.chosen[:size], path.variance(size)
    significances = path.coefficients(size) ** 2 * (n / variance)
    penalties = path.pool.penalties(chosen, significances)
    penalties[chosen] = np.inf
    # The candidates to add are the likeliest few for each chosen term, and at most two for a row.
    count = min(4 * size + 50, 2 * n, _MOST_TERMS, len(penalties))
    others = np.argsort(penalties, kind="stable")[: count - size]
    leverages = (factors.probed(path.pool.terms[others])[1] ** 2).max(axis=1) / n
    others = others[leverages < _MOST_LEVERAGE * (1 + path.leverages[1, size - 1])]
    terms = path.pool.terms[np.concatenate([chosen, others])]
    deviations = np.sqrt(_prior_variances(terms, factors.n_features, significances) / n)
    columns = factors.columns(terms)
    columns *= deviations[:, None]
    # The added terms explain part of what the residual variance holds; the rest is noise.
    scaled = _ridge(columns[:, :n], y[:n], penalty=0.5)
    return Shrunk(terms, scaled * deviations, y[n:] - scaled @ columns[:, n:])


def _prior_variances(terms: np.ndarray, d: int, significances: np.ndarray) -> np.ndarray:
    """A log-linear fit to the squared t statistics of the first terms, in the same units."""
    traits, size = _traits(terms, d), len(significances)
    logs, weights = np.zeros(len(terms)), np.full(len(terms), _UNCHOSEN_WEIGHT)
    logs[:size], weights[:size], weights[0] = np.log1p(significances), 1, 0
    normal = (traits.T * weights) @ traits
    # Inputs are held to a common trend, unless the data say otherwise.
    # So the five common traits get a slight ridge, and those of each input a stronger one.
    normal += np.diag(np.where(np.arange(len(normal)) < 5, 0.01, 0.3))
    fitted = traits @ np.linalg.solve(normal, (weights * logs) @ traits)
    variances = np.exp(np.minimum(fitted, logs.max()))
    variances[:size] += _OWN_SHARE * significances
    variances[0] = variances.max() + significances[0]
    return variances


def _traits(terms: np.ndarray, d: int) -> np.ndarray:
    """What a coefficient's size depends on: five traits of the whole term, and three by input."""
    used, (rows, places) = np.unique(terms % d), np.nonzero(terms)
    exponent, column = np.divmod(terms[rows, places], d)
    exponents = np.zeros((len(terms), len(used)), np.int64)
    exponents[rows, np.searchsorted(used, column)] = exponent
    is_held, degrees = exponents > 0, exponents.sum(axis=1)
    whole = is_held.sum(axis=1), degrees, np.log1p(degrees), np.log1p(exponents).sum(axis=1)
    is_even = is_held & (exponents & 1 == 0)
    return np.column_stack([np.ones(len(terms)), *whole, is_held, exponents, is_even])


def _ridge(columns: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """The c that minimizes `|y - c @ columns|² + penalty |c|²`, by the smaller normal equations."""
    is_wide = len(columns) > len(y)
    gram = columns.T @ columns if is_wide else columns @ columns.T
    diagonal = gram.reshape(-1)[:: len(gram) + 1]
    diagonal += penalty + 1e-14 * diagonal
    return columns @ np.linalg.solve(gram, y) if is_wide else np.linalg.solve(gram, columns @ y)
