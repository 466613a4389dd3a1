"""Domains: the interval of each input that is mapped to [-1, 1]."""

import numpy as np
from numpy.typing import DTypeLike

Domain = tuple[np.ndarray, np.ndarray]


def mapping(low: np.ndarray, high: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The rows center, residue and gain, with t = (x - center - residue) * gain.

    The residue is what rounding the center to `dtype` lost.
    """
    low, high = low / 2, high / 2
    center = (low + high).astype(dtype)
    half = center.astype(np.float64) / 2
    return np.array([center, (low - half) + (high - half), 1 / (high - low)], dtype)


def widened(low: np.ndarray, high: np.ndarray) -> Domain:
    """The same intervals, except that a single point gets one with itself exactly in the middle."""
    margin = np.where(low < high, 0, np.where(low == 0, 1, abs(low)))
    return low - margin, high + margin


def learn(x: np.ndarray, family: str) -> Domain:
    """For the finite values in each column: mean ± deviation for Hermite, else the range."""
    ends = np.zeros((2, x.shape[1]))
    for column, values in enumerate(x.T):
        values = values[np.isfinite(values)].astype(np.float64, copy=False)
        if values.size:
            ends[:, column] = low, high = values.min(), values.max()
            if family == "hermite" and low < high:
                unit = (values - low) / (high - low)  # whose squares cannot overflow
                ends[:, column] = low + (high - low) * (
                    unit.mean() + unit.std() * np.array([-1, 1])
                )
    return widened(*ends)
