"""The numbers that a program reads, as one vector. One build thus serves every fit.

First come those that all outputs share:

- if the inputs are mapped, each one's center, then their offsets, then their gains, with
  `f[1] = (x - center) * gain + offset`;
- if the terms are centered, each one's mean, and then a gain for the results.

Each output follows with its coefficients and then its constant.

Standardization usually costs nothing: the deviations go into the coefficients, and the means into
the constant. Where that would lose more than the bits that `statistics.precision` allows, the terms
are centered one by one, in float64.
"""

import numpy as np

from polycore.kernels.cpu.horner.scheme import Layout
from polycore.kernels.interface import Statistics, Terms
from polycore.statistics.precision import GAIN, exceeds_float32, forbids_gain, needs_gain
from polycore.terms.plan import Plan

_FLOAT64 = np.dtype(np.float64)
# A coefficient outside this range is too near the ends of float32's to be multiplied safely.
_SMALLEST, _LARGEST = 1e-32, 1e32


def make_table(
    terms: Terms, weights: np.ndarray, intercept: np.ndarray | float = 0.0
) -> tuple[Layout, np.ndarray]:
    """The table for `terms @ weights.T + intercept`. Its dtype is that of `weights`, or wider."""
    plan, statistics, dtype = terms.plan, terms.statistics, weights.dtype
    own = np.empty((len(weights), plan.n_terms + 1))
    coef, constant = own[:, :-1], own[:, -1]
    coef[...], constant[...] = weights, intercept
    centering = np.empty(0)
    with np.errstate(all="ignore"):  # as quiet about overflow as the kernels are
        if statistics is not None and _needs_centering(statistics):
            means, stds, _ = statistics
            gain = GAIN if needs_gain(stds.min()) and not forbids_gain(stds.max()) else 1.0
            coef /= stds * gain
            centering, dtype = np.append(means, gain), _FLOAT64
        else:
            if statistics is not None:
                coef /= statistics.stds
                constant -= (coef * statistics.means).sum(axis=1)
                if dtype != _FLOAT64 and not suits_float32(coef):
                    dtype = _FLOAT64
            for column in plan.derived(_constant_columns):
                constant += coef[:, column]
        mapping = _mapping(terms, dtype)
        table = np.concatenate([mapping, centering, own.ravel()], dtype=dtype)
    return Layout(dtype, bool(mapping.size), bool(centering.size)), table


def suits_float32(coef: np.ndarray) -> bool:
    """Whether every coefficient is zero or well within float32's range."""
    sizes = abs(coef)
    return not (((sizes < _SMALLEST) & (sizes > 0)) | (sizes > _LARGEST)).any()


def _constant_columns(plan: Plan) -> list[int]:
    return plan.constant_columns.tolist()


def _needs_centering(statistics: Statistics) -> bool:
    means, stds, memo = statistics
    memo = {} if memo is None else memo
    if "needs centering" not in memo:
        memo["needs centering"] = bool(exceeds_float32(means, stds).any())
    return memo["needs centering"]


def _mapping(terms: Terms, dtype: np.dtype) -> np.ndarray:
    ends, memo = terms.domain or (None, None)
    memo = {} if memo is None else memo
    if (key := (__name__, terms.plan, dtype)) not in memo:
        center, residue, gain = terms.plan.mapping(dtype, ends)
        memo[key] = np.concatenate([center, -residue * gain, gain])
    return memo[key]
