"""Sobol's indices of a fitted polynomial, exactly from its coefficients.

In the orthonormal polynomials of each input's distribution, a term's squared coefficient is its
part of the variance (Sudret, 2008). The change of basis is done in decimals, since the terms may
cancel.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.fitted import Model
from polycore.fitting.model.rewriting import Rule, Sum, Term
from polycore.fitting.sobol import coverage, distributions

_ROUNDING = 2**52  # a deviation this many times smaller than the values is only their rounding
_FEW_TERMS = 64  # so few are always cheap to expand


class SobolIndices(NamedTuple):
    """How a model's variance divides among its d inputs. Several targets add a first axis.

    Attributes:
        mean: of the model's value.
        variance: of the model's value.
        first_order: (d,), the share of the variance that each input explains alone.
        total_order: (d,), the share in which each input takes any part.
        second_order: (d, d), the share of each pair beyond its two first-order shares. It is
            symmetric, with 0 on the diagonal.
    """

    mean: np.ndarray | float
    variance: np.ndarray | float
    first_order: np.ndarray
    total_order: np.ndarray
    second_order: np.ndarray


class _Parts:
    """Sums of variance, each for all k targets."""

    def __init__(self, zeros: np.ndarray) -> None:
        self.mean = self.variance = zeros
        self.alone: dict[tuple[int, int], np.ndarray] = defaultdict(zeros.copy)  # (j, j) is j's
        self.total: dict[int, np.ndarray] = defaultdict(zeros.copy)


def indices(
    model: Model,
    dists: Mapping[int, object],
    names: np.ndarray | None,
    errors: np.ndarray | None = None,
    is_surrogate: bool = False,
) -> SobolIndices:
    """The indices, with an axis for the targets.

    Args:
        model: the fit.
        dists: the user's distributions, by input. Others are uniform over their training ranges.
        names: of the inputs, if they have any.
        errors: (k,), the fit's root mean square errors, if it is not by least squares.
        is_surrogate: the user chose the model's family and domain, so those give the defaults.
    """
    d, options = model.basis.n_features, model.basis.options
    labels = [f"x{column}" if names is None else repr(names[column]) for column in range(d)]
    # Inputs that share one object also share its quadrature.
    first_with = {id(dists[column]): column for column in sorted(dists, reverse=True)}
    given = {
        key: distributions.read(dists[column], labels[column])
        for key, column in first_with.items()
        if dists[column] is not None
    }
    polynomial = {term: coef for term, coef in model.polynomials.as_sum.items() if any(coef)}
    inputs = {}
    # Only the terms that the model really has ask for moments.
    for column, degree in dict(sorted({factor for term in polynomial for factor in term})).items():
        if dists.get(column) is not None:
            each = given[id(dists[column])]
        elif is_surrogate:
            each = distributions.assumed_by(options.family, *np.array(options.domain)[:, column])
        else:
            each = distributions.uniform(*model.x_range[:, column])
        inputs[column] = each, distributions.integrate(each, degree, labels[column])
    # Products of coefficients may cancel twice as far as the coefficients do.
    with decimals.precision(2 * model.polynomials.decimal_coef.digits):
        recurrences = {column: each.recurrence(of_z) for column, (each, of_z) in inputs.items()}
        rules = rewriting.change_of_basis(model.basis, partial(_times_x, recurrences))
        rules = {column: rules[column] for column in inputs}
        parts = _Parts(np.full(len(model.coef) // 2, Decimal(0)))
        # A term of m inputs becomes at least 2**m. Past a point, pairing it with the rest is less.
        most = max(len(polynomial), _FEW_TERMS)
        long = [term for term in polynomial if math.prod([e + 1 for _, e in term]) > 4 * most]
        for term in long:
            _add_pairs(parts, term, polynomial, rules)
            del polynomial[term]
        if len(parts.mean) == 1:  # bare decimals multiply far faster than arrays of one
            polynomial = {term: coef[0] for term, coef in polynomial.items()}
        _add_squares(parts, rewriting.substitute(polynomial, rules))
        found = _shares(parts, model)
    means = np.where(np.isnan(found.total_order[:, 0]), np.nan, found.mean)
    errors = _residual_deviations(model) if errors is None else errors
    coverage.check(model, inputs, means, errors, labels)
    return found


def _residual_deviations(model: Model) -> np.ndarray:
    """(k,), with infinity if the fit passes through every row, or was stored without them."""
    rms, statistics = model.residual_rms, model.statistics
    if statistics is None:
        return np.full(model.y_range.shape[1], np.inf) if rms is None else rms
    if not statistics.freedom:
        return np.full(model.y_range.shape[1], np.inf)
    norm = statistics.residual_norm if rms is None else rms * np.sqrt(statistics.n_rows)
    return norm / np.sqrt(statistics.freedom)


def _times_x(recurrences: dict[int, np.ndarray], column: int, coef: np.ndarray) -> np.ndarray:
    """A sum of an input's orthonormal polynomials, multiplied by that input."""
    product = coef * 0
    if column in recurrences:
        a, b = recurrences[column]
        product[: len(a)] = a * coef[: len(a)]
        product[1 : len(a)] += b[1:] * coef[: len(a) - 1]
        product[: len(a) - 1] += b[1:] * coef[1 : len(a)]
    return product


def _add_squares(parts: _Parts, orthonormal: Sum) -> None:
    """Adds the mean and the variance of a sum of orthonormal terms."""
    parts.mean = parts.mean + orthonormal.pop((), 0)
    if not orthonormal:
        return
    squares = np.array(list(orthonormal.values()), object) ** 2
    alone, total = defaultdict(list), defaultdict(list)
    for row, term in enumerate(orthonormal):
        for column, _ in term:
            total[column].append(row)
        if len(term) <= 2:
            alone[term[0][0], term[-1][0]].append(row)
    parts.variance = parts.variance + squares.sum(axis=0)
    for pair, rows in alone.items():
        parts.alone[pair] += squares[rows].sum(axis=0)
    for column, rows in total.items():
        parts.total[column] += squares[rows].sum(axis=0)


def _add_pairs(parts: _Parts, term: Term, polynomial: Sum, rules: dict[int, Rule]) -> None:
    """One term's mean, its variance, and twice its covariance with each of the others."""
    own = {column: rules[column][e] for column, e in term}
    parts.mean = parts.mean + polynomial[term] * math.prod(factor[0] for factor in own.values())
    for other, coef in polynomial.items():
        theirs = {column: rules[column][e] for column, e in other}
        if not (shared := [column for column in theirs if column in own]):
            continue
        apart = [factor[0] for j, factor in (own | theirs).items() if j not in shared]
        weight = polynomial[term] * coef * (math.prod(apart) * (1 if other == term else 2))
        means = [own[j][0] * theirs[j][0] for j in shared]
        covariances = [own[j][1:] @ theirs[j][1:] for j in shared]
        moments = [mean + covariance for mean, covariance in zip(means, covariances, strict=True)]
        parts.variance = parts.variance + weight * (math.prod(moments) - math.prod(means))
        for at, column in enumerate(shared):
            parts.total[column] += weight * _product(moments, covariances, {at})
        for first, second in combinations_with_replacement(range(len(shared)), 2):
            pair = shared[first], shared[second]
            parts.alone[pair] += weight * _product(means, covariances, {first, second})


def _product(factors: list[Decimal], replacements: list[Decimal], places: set[int]) -> Decimal:
    chosen = ((replacements if at in places else factors)[at] for at in range(len(factors)))
    return math.prod(chosen, start=Decimal(1))


def _shares(parts: _Parts, model: Model) -> SobolIndices:
    k, d = len(parts.mean), model.basis.n_features
    variance, size = np.maximum(parts.variance, 0), abs(parts.mean)
    if model.row_sizes is not None:
        size = np.maximum(size, decimals.from_floats(model.row_sizes.floor))
    is_constant = variance <= (size / _ROUNDING) ** 2
    whole = np.where(is_constant, 1, variance)
    first, total, second = np.zeros((k, d)), np.zeros((k, d)), np.zeros((k, d, d))
    for column, part in parts.total.items():
        total[:, column] = np.maximum(part / whole, 0)
    for (i, j), part in parts.alone.items():
        if i == j:
            first[:, i] = np.maximum(part / whole, 0)
        else:
            second[:, i, j] = second[:, j, i] = np.maximum(part / whole, 0)
    if is_constant.any():
        first[is_constant] = total[is_constant] = second[is_constant] = np.nan
        which = f" in targets {np.flatnonzero(is_constant).tolist()}" * (k > 1)
        warnings.warn(
            f"the model is constant{which} under these distributions, up to rounding. It has no "
            "variance to divide, so its Sobol indices are undefined, and given as NaN.",
            RuntimeWarning,
            stacklevel=4,
        )
    return SobolIndices(parts.mean.astype(float), variance.astype(float), first, total, second)
