"""How far rounding may have moved each input.

A total of proportions is constant, and one temperature in two units is one input, though their
floats say otherwise. Fitting the difference would fit noise.
"""

import numpy as np

_DOUBLE, _SINGLE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
# A value's error, as shares of its own size and of its column's spread. The first allows for text
# with 15 digits, and the second for a subtraction, such as that from kelvins to degrees Celsius.
DOUBLE_ERROR, _SINGLE_ERROR = (32 * _DOUBLE, 256 * _DOUBLE), (2 * _SINGLE, 2 * _SINGLE)
# No error counts as more than this share of the spread, so that coarse times are still fitted.
LARGEST_ERROR = 1e-3
_EXACT_STEP = 1 / 16  # a range this wide is real, however large the values


def _fits_single(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return x.astype(np.float32) == x


def is_constant(x_range: np.ndarray) -> np.ndarray:
    """By input: whether it is constant up to its rounding."""
    half, size = x_range[1] / 2 - x_range[0] / 2, abs(x_range).max(axis=0)
    if (half > _SINGLE_ERROR[0] * size).all():
        return half == 0
    is_rounding = half <= DOUBLE_ERROR[0] * size
    # These were probably 64-bit integers, such as nanoseconds, whose steps were real.
    if len(lost := np.flatnonzero(is_rounding & (half > 0) & (size >= 2**53) & (size <= 2**64))):
        low, high = x_range[:, lost[0]]
        raise ValueError(
            f"column {lost[0]} of X runs from {low:.0f} to {high:.0f}, which float64 can barely "
            "tell apart. Subtract an offset before converting it to floats, or drop it if it is "
            "meant to be constant."
        )
    is_rounding |= _fits_single(x_range).all(axis=0) & (half <= _SINGLE_ERROR[0] * size)
    return is_rounding & ((2 * half < _EXACT_STEP) | (size > 2**64)) | (half == 0)


def worst_error(x_range: np.ndarray) -> float:
    """A bound on any input's error over half its range, for inputs that vary."""
    half, size = x_range[1] / 2 - x_range[0] / 2, abs(x_range).max(axis=0)
    own, inherited = _shares(np.logical_or(*_fits_single(x_range)))
    return min((own * (size / half) + inherited).max(initial=0), LARGEST_ERROR)


def errors(sample: np.ndarray) -> np.ndarray:
    """(2, d): each input's two shares, judged by some rows. Whole numbers are exact."""
    fits, is_whole = _fits_single(sample), sample == np.floor(sample)
    # Short numbers such as 0.25 fit float32 without having been rounded to it.
    is_long = (np.frexp(sample)[0] * 2**20 % 1 != 0) & (~is_whole | (abs(sample) >= 2**24))
    is_single = 2 * (fits & is_long).sum(axis=0) > is_long.sum(axis=0)
    is_exact = (is_whole & (abs(sample) < 2.0**53)).all(axis=0) & ~is_single
    # Beside float64 columns, a lone float32 one is what they were computed from, if anything.
    is_single &= is_single.sum() > 1 or (is_single | is_exact).all()
    return _shares(is_single) * ~is_exact


def _shares(is_single: np.ndarray) -> np.ndarray:
    return np.where(is_single[:, None], _SINGLE_ERROR, DOUBLE_ERROR).T
