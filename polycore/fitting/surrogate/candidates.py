"""Where the search for a surrogate starts, and how far it may look."""

from math import comb
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.surrogate.factors import terms_of
from polycore.fitting.surrogate.pool import Pool
from polycore.fitting.surrogate.scan import Scan

_MOST_LISTED = 3000  # up to this size, holding a basis whole is as fast as growing into it
_MOST_GIVEN = 10**5  # every round of the search reads all that are held
_MOST_STARTERS = 500  # the search starts from the largest complete polynomial of up to this size
# A scan's highest degree and its multiplications: it looks harder if the user gave a degree.
_OWN_SCAN, _ASKED_SCAN = (4, 3e8), (6, 1e10)


class Candidates(NamedTuple):
    first: Pool
    is_complete: bool  # `first` holds them all, so nothing grows
    scan: Scan | None


def candidates_within(
    bounds: Basis, is_asked_for: bool, top_exponents: np.ndarray, n_rows: int
) -> Candidates:
    """The terms of `bounds` whose exponents stay within `top_exponents`, (d,)."""
    options, d = bounds.options, bounds.n_features
    pool = Pool(options, top_exponents)
    # The search grows upward from low terms, so it cannot find its way in a basis with gaps.
    has_gaps = options.degree is None or options.degree[0] > 1
    if has_gaps and bounds.n_terms > _MOST_GIVEN:
        raise ValueError(
            f"terms, or a lowest degree, may give at most {_MOST_GIVEN:,} candidates, got "
            f"{bounds.n_terms:,}. Give only the highest degree, and the search lists none."
        )
    if has_gaps or (is_asked_for and bounds.n_terms <= _MOST_LISTED):
        pool.add(terms_of(bounds))
        return Candidates(pool, True, None)
    degree = max((p for p in range(1, 7) if comb(d + p, p) <= _MOST_STARTERS), default=1)
    pool.add(terms_of(Basis(d, degree)))
    pool.add(terms_of(Basis(d, 4, max_interaction=1)))
    highest, budget = _ASKED_SCAN if is_asked_for else _OWN_SCAN
    scan = Scan(d, n_rows, min(options.highest, highest), budget)
    is_useful = scan.degree > degree and options.most_inputs > 1
    return Candidates(pool, False, scan if is_useful else None)
