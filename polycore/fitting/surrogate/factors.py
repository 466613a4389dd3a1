"""The factors that a surrogate's candidates are products of, and terms written in them.

Factor `e * d + j` is the family's orthonormal polynomial of degree e in input j, so the first d are
1. A term is a row of factors of distinct inputs, in any order, padded at the end with zeros.
"""

from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.surrogate import loops
from polycore.terms.domains import Domain
from polycore.terms.families import Family, recurrence_table
from polycore.terms.options import Term
from polycore.terms.plan import starts

_LARGEST = 1e12  # of a factor: the square of a product of twelve then stays within float64


class Factors(NamedTuple):
    """A sample as the search sees it. Its first `n_training` rows may be fitted."""

    n_features: int
    values: np.ndarray  # (factors, n)
    at_probes: np.ndarray  # (factors, probes)
    scales: np.ndarray  # (n,): the roots of the weights
    n_training: int

    def holding_out(self, start: int, stop: int) -> "Factors":
        """The sample rolled so that these rows come last, and are kept from the fit."""
        values, scales = (np.roll(part, -stop, axis=-1) for part in (self.values, self.scales))
        return self._replace(values=values, scales=scales, n_training=len(scales) - (stop - start))

    def top_exponents(self, x: np.ndarray) -> np.ndarray:
        """By input of the sample x: the highest exponent that is of any use, (d,).

        On m distinct values, degrees from m on repeat lower ones. Far outside the domain, high
        degrees would overflow.
        """
        n_steps = np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), axis=0)
        sizes = np.maximum(self.values.max(axis=1), -self.values.min(axis=1))
        is_tame = np.logical_and.accumulate(sizes.reshape(-1, self.n_features) < _LARGEST)
        return np.minimum(n_steps, is_tame.sum(axis=0) - 1)

    def columns(self, terms: np.ndarray) -> np.ndarray:
        """The weighted values of the terms on every row: (len(terms), n)."""
        out = np.empty((len(terms), len(self.scales)))
        loops.run(loops.multiply, self.values, terms, self.scales, out)
        return out

    def probed(self, terms: np.ndarray) -> np.ndarray:
        """The values of the terms at the near and at the far probes: (2, len(terms), probes)."""
        ones = np.ones(self.at_probes.shape[1])
        values = self._replace(values=self.at_probes, scales=ones).columns(terms)
        return values.reshape(len(terms), 2, len(ones) // 2).swapaxes(0, 1)


def tabulate(x: np.ndarray, family: Family, domain: Domain, highest: int) -> np.ndarray:
    """The factors up to a degree at the rows of x, (n, d): (factors, n)."""
    n, d = x.shape
    values = np.empty(((highest + 1) * d, n))
    values[:d] = 1
    Basis(d, highest, max_interaction=1, family=family, domain=domain).expand(x, out=values[d:].T)
    with np.errstate(over="ignore"):
        values /= np.repeat(norms(family, highest), d)[:, None]
    return np.fmax(np.fmin(values, _LARGEST, out=values), -_LARGEST, out=values)


def norms(family: Family, highest: int) -> np.ndarray:
    """The root mean squares of a family's degrees 0 to `highest`, under its own distribution."""
    growth, decay, _ = recurrence_table(family, highest + 1, np.float64).T
    growth[1] = 1
    return np.cumprod(np.sqrt(np.concatenate([[1], decay[2:] * growth[1:-1] / growth[2:]])))


def terms_of(basis: Basis) -> np.ndarray:
    """The terms of a basis, as rows of factors."""
    plan = basis.plan
    columns, rows = plan.term_factors()
    order = np.argsort(columns, kind="stable")
    counts = np.bincount(columns, minlength=plan.n_terms)
    places = np.arange(len(order)) - np.repeat(starts(counts), counts)
    terms = np.zeros((plan.n_terms, max(basis.options.most_inputs, 1)), np.int32)
    terms[columns[order], places] = plan.factors[rows[order]] @ [1, plan.n_features]
    return terms


def as_tuples(terms: np.ndarray, d: int) -> list[Term]:
    """Rows of factors as `Basis` takes terms."""
    return [
        tuple(sorted(factor % d for factor in row for _ in range(factor // d)))
        for row in terms.tolist()
    ]
