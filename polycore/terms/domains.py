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
