"""Refusals for data whose equation lies below float64's rounding, where the search cannot see."""

from math import prod

import numpy as np

from polycore.basis import Basis
from polycore.fitting.limits import OutOfReach
from polycore.fitting.passes import Summary
from polycore.fitting.selection.sample import Sample
from polycore.fitting.solve import rounding
from polycore.terms import domains
from polycore.terms.options import Term

_FAINT = 1e-11  # of a term's size: what it adds to the lower ones is then lost in rounding
_SURE = 100  # a squared t statistic that noise never reaches
_WRONG = 1e-3  # of a row's size: no fit that is called exact may be so far off


def check_offsets(
    terms: list[Term], residuals: np.ndarray, sample: Sample, summary: Summary
) -> None:
    """Refuses residuals, (n, k), that follow a term which the inputs' offsets have hidden."""
    low, high = summary.x_range
    spreads = (high / 4 - low / 4) / np.maximum(abs(summary.x_range).max(axis=0), 1e-300)
    spreads = np.where(rounding.is_constant(summary.x_range), np.nan, spreads).tolist()
    shares = np.array([prod(spreads[column] for column in term) for term in terms])
    if not (hidden := [terms[place] for place in np.flatnonzero(shares < _FAINT)]):
        return
    basis = Basis(len(low), terms=hidden, family="legendre", domain=domains.widened(low, high))
    scales, spread = np.sqrt(sample.w)[:, None], np.ptp(summary.y_range / 2, axis=0)
    errors = residuals / np.where(spread > 0, spread, np.inf)
    columns, errors = (_unit(part * scales) for part in (basis.expand(sample.x), errors))
    explained = ((errors.T @ columns) ** 2).max(axis=0)
    if explained.max() * (len(scales) + _SURE) > _SURE:
        column = min(hidden[explained.argmax()], key=spreads.__getitem__)
        raise OutOfReach(
            f"column {column} of X runs from {low[column]:.12g} to {high[column]:.12g}, too far "
            "from zero for float64 to tell apart the powers that y needs. Subtract an offset from "
            "it, or use family='legendre'."
        )


def _unit(columns: np.ndarray) -> np.ndarray:
    """Each with a norm of 1, unless it is only rounding beside values of 1."""
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-6 * np.sqrt(len(columns)))


def check_exact(residuals: np.ndarray, y: np.ndarray, typical: float) -> None:
    """Refuses a target's fit that seems exact, though most of its rows are wrong."""
    if np.mean(abs(residuals) > _WRONG * np.maximum(abs(y), typical)) > 0.5:
        raise OutOfReach(
            "most rows are lost in the rounding of a few, so float64 cannot find their equation. "
            "The usual causes are a fill value or an outlier, weights or targets that span dozens "
            "of decades, and inputs far from zero. Remove those rows, weight each by 1 / y**2, or "
            "subtract an offset."
        )
