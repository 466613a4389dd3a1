"""Reporting terms that overflow, as NumPy would. The result is read only if the input is huge."""

import warnings

import numpy as np

from polycore.arrays import memory
from polycore.arrays.checks import check_points
from polycore.arrays.numpy_input import floats
from polycore.arrays.refusals import Origin
from polycore.arrays.spaces import CPU_KERNELS
from polycore.basis import Basis
from polycore.terms.domains import check_resolved
from polycore.terms.families import recurrence_table
from polycore.terms.options import Options


def expand(basis: Basis, values: np.ndarray, order: str, source: object) -> np.ndarray:
    """The terms of the (n, d) values of the user's `source`, in memory order "C" or "F"."""
    plan, x = basis.plan, floats("X", values)  # which the CPU kernels can read
    n_rows, n_features = x.shape
    if n_features != plan.n_features:
        check_points(x.shape, plan.n_features, "X")
    if x.itemsize == 2 and basis.intervals is not None:
        check_resolved(x.dtype.name, basis.intervals.ends, plan.inputs)
    terms = memory.empty((n_rows, plan.n_terms), dtype := x.dtype, "F" if order == "F" else "C")
    if terms.size:
        if (blank := plan.memo.get(key := (__name__, dtype))) is None:
            blank = plan.memo[key] = np.array([_safe_size(plan.options, dtype), 0])
        CPU_KERNELS.expand(basis.terms_at(x), terms, watch := blank.copy())
        if watch.item(1):
            _check_dense(basis, x, terms, Origin("X", source))
    return terms


def _check_dense(basis: Basis, x: np.ndarray, terms: np.ndarray, origin: Origin) -> None:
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
    if abs(values).max(initial=0) <= _safe_size(options, values.dtype):
        return
    for at in np.flatnonzero(~np.isfinite(terms[0]))[:1]:
        row = int(np.searchsorted(terms[2], at, "right")) - 1
        entry = starts[row] + abs(values[starts[row] : starts[row + 1]]).argmax()
        _report(origin.cell(row, int(columns[entry]), values[entry]), values.dtype)


def _safe_size(options: Options, dtype: np.dtype) -> float:
    """Inputs up to this size, once mapped from their domain, give finite terms."""
    largest = float(np.finfo(dtype if dtype.kind == "f" else np.float32).max)
    size = (largest / 2) ** (1 / max(options.highest, 1))
    if options.family == "power":
        return size
    # Each step of the recurrence multiplies by at most growth |f[1]| + decay + shift.
    growth, decay, shift = abs(recurrence_table(options.family, options.highest, float)).max(axis=0)
    return (size - decay - shift) / max(growth, 1)


def _report(cell: str, dtype: np.dtype) -> None:
    remedy = "Scale it" if dtype == np.float64 else "Pass float64, scale it"
    message = (
        f"overflow encountered in the terms: {cell}, whose row exceeds {dtype}. "
        f"{remedy}, or lower the degree"
    )
    if (action := np.geterr()["over"]) == "raise":
        raise FloatingPointError(message)
    if action != "ignore":
        warnings.warn(message, RuntimeWarning, stacklevel=6)
