"""The numbers that a program reads, as one vector. One build thus serves every fit.

First come those that all outputs share:

- if the inputs are mapped, their centers, their residues and their gains, as in `Plan.mapping`;
- if the terms are centered, each one's mean, and then a gain for the results.

Each output follows with its coefficients and then its constant.

Standardization usually costs nothing: the deviations go into the coefficients, and the means into
the constant. Where that would lose more bits than `statistics.precision` allows, the arithmetic is
float64; and where the result needs those digits too, the terms are centered one by one.
"""

import numpy as np

from polycore.kernels.cpu.horner.scheme import Layout
from polycore.kernels.cpu.scaling import mapping_of, scaling_of
from polycore.kernels.interface import Statistics, Terms
from polycore.statistics.precision import exceeds_float32
from polycore.terms.plan import Plan

_SPARE_BITS = 53 - 24  # which float64 arithmetic may lose on the way to a float32 result
# A coefficient outside this range is too near the ends of float32's to be multiplied safely.
_SMALLEST, _LARGEST = 1e-32, 1e32


def make_table(
    terms: Terms, weights: np.ndarray, intercept: np.ndarray | float = 0.0
) -> tuple[Layout, np.ndarray]:
    """Returns the layout and the table for `terms @ weights.T + intercept`.

    The table has the dtype of `weights`, or float64 if the statistics need that.
    """
    plan, _, statistics, _, domain = terms
    own, centering = np.empty((len(weights), plan.n_terms + 1), weights.dtype), None
    own[:, :-1], own[:, -1] = weights, intercept
    if statistics is not None and scaling_of(plan, statistics, False) is not None:
        own, centering = _standardized(plan, statistics, own)
    for column in plan.derived(_constant_columns) if centering is None else ():
        own[:, -1] += own[:, column]
    dtype, parts = own.dtype, [own.ravel()] if centering is None else [centering, own.ravel()]
    mapping = (
        plan.derived(Plan.mapping, dtype) if domain is None else mapping_of(plan, domain, dtype)
    )
    # A layer with no domain holds the one from -1 to 1.
    if is_mapped := mapping.size > 0 and mapping.tobytes() != plan.derived(_no_mapping, dtype):
        parts.insert(0, mapping.ravel())
    return Layout(dtype, is_mapped, centering is not None), np.concatenate(parts)


@np.errstate(all="ignore")  # as quiet about overflow as the kernels are
def _standardized(
    plan: Plan, statistics: Statistics, own: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the outputs' numbers for the raw terms, and the means and gain if they are needed."""
    (means, stds, _), is_single = statistics, own.dtype == np.float32
    narrow, wide = (scaling_of(plan, statistics, is_double) for is_double in (False, True))
    assert narrow is not None
    assert wide is not None
    own, needs_double = own.astype(np.float64), narrow.dtype == np.float64
    own[:, :-1] *= wide[1, :-1]
    if needs_double and (not is_single or exceeds_float32(means, stds, _SPARE_BITS).any()):
        return own, wide[0]
    own[:, -1] -= (own[:, :-1] * means).sum(axis=1)
    stays_single = is_single and not needs_double and suits_float32(own[:, :-1])
    return own.astype(np.float32) if stays_single else own, None


def suits_float32(coef: np.ndarray) -> bool:
    """Whether every coefficient is zero or well within float32's range."""
    sizes = abs(coef)
    return not (((sizes < _SMALLEST) & (sizes > 0)) | (sizes > _LARGEST)).any()


def _constant_columns(plan: Plan) -> list[int]:
    return plan.constant_columns.tolist()


def _no_mapping(plan: Plan, dtype: np.dtype) -> bytes:
    return np.repeat(np.array([0, 0, 1], dtype), len(plan.inputs)).tobytes()
