"""Reporting terms that overflow, as NumPy would. The result is read only if the input is huge."""

import math
import warnings

import numpy as np

from polycore.arrays.refusals import Origin
from polycore.basis import Basis
from polycore.terms.options import Options
from polycore.terms.plan import Plan


def is_possible(plan: Plan, x: np.ndarray) -> bool:
    """False if x is surely too small to overflow."""
    return not _is_within(x, plan.derived(_safe_size_of_plan, x.dtype))


def check_dense(basis: Basis, x: np.ndarray, terms: np.ndarray, origin: Origin) -> None:
    """`terms`, (n, P), is the expansion of x, (n, d)."""
    # NaN and infinity that came with x are no overflow, so a harmless value takes their place.
    domain = basis.options.domain
    harmless = np.array(domain[0] if domain else 0, x.dtype)
    step = max(2**20 // max(basis.n_terms, 1), 1)
    for start in range(0, len(x), step):
        block, result = x[start : start + step], terms[start : start + step]
        if not (is_finite := np.isfinite(block)).all():
            block = np.where(is_finite, block, harmless)
            result = basis.expand(block)
        for row in np.flatnonzero(~np.isfinite(result).all(axis=1))[:1].tolist():
            inputs = basis.plan.inputs
            column = int(inputs[abs(block[row, inputs]).argmax()])
            return _report(origin.cell(start + row, column, block[row, column]), x.dtype)


def check_sparse(
    options: Options, x: tuple[np.ndarray, ...], terms: tuple[np.ndarray, ...], origin: Origin
) -> None:
    """Both are CSR's (values, columns, starts), and x is finite."""
    values, columns, starts = x
    if _is_within(values, _safe_size(options, values.dtype)):
        return
    for at in np.flatnonzero(~np.isfinite(terms[0]))[:1]:
        row = int(np.searchsorted(terms[2], at, "right")) - 1
        entry = starts[row] + abs(values[starts[row] : starts[row + 1]]).argmax()
        _report(origin.cell(row, int(columns[entry]), values[entry]), values.dtype)


def _is_within(values: np.ndarray, size: float) -> bool:
    """By the quickest of three ways for so many values. NaN is not within."""
    count = values.size
    if count <= 16:
        return math.hypot(*values.ravel().tolist()) < size
    if count <= 4096 and values.itemsize > 2:
        return math.sqrt(np.vdot(values, values)) < size
    return float(values.max()) < size and float(values.min()) > -size


def _safe_size_of_plan(plan: Plan, dtype: np.dtype) -> float:
    return _safe_size(plan.options, dtype)


def _safe_size(options: Options, dtype: np.dtype) -> float:
    """Inputs smaller than this give finite terms."""
    largest = float(np.finfo(dtype if dtype.kind == "f" else np.float32).max)
    size = (largest / 2) ** (1 / max(options.highest, 1))
    if options.family != "power":  # each step of a recurrence multiplies by under 2 |t| + degree
        size = (size - options.highest) / 2
    if options.domain is None:
        return size
    low, high = np.array(options.domain) / 2
    with np.errstate(over="ignore"):
        return float((size * (high - low) - abs(low + high)).min())


def _report(cell: str, dtype: np.dtype) -> None:
    remedy = "Scale it" if dtype == np.float64 else "Pass float64, scale it"
    message = (
        f"overflow encountered in the terms: {cell}, whose row exceeds {dtype}. "
        f"{remedy}, or lower the degree"
    )
    if (action := np.geterr()["over"]) == "raise":
        raise FloatingPointError(message)
    if action != "ignore":
        warnings.warn(message, RuntimeWarning, stacklevel=5)
