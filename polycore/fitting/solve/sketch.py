"""A few rows that stand in for the whole design when its rank is decided.

The sketch adds each row, with a random sign, to a few of its own rows. That keeps the norm of every
combination of terms to within a small factor, even of one that a single row holds. It is the sparse
sign embedding of Martinsson and Tropp, "Randomized numerical linear algebra" (2020).
"""

import operator
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from polycore.fitting import passes
from polycore.fitting.passes import Pass, Rows, Runner, quantile_of_sizes
from polycore.fitting.solve import rounding
from polycore.fitting.solve.frame import Frame

_COPIES_OF_A_ROW = 4  # with fewer, two rare rows could land on each other and count as one
_NOISE_ROWS = 16  # enough to estimate a norm to within a factor of two
_ORDINARY = 4  # spreads from the center, within which nearly all normal data lie


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right, by the BLAS that SciPy's QR uses.

    NumPy has its own, whose threads spin after each call. Taking turns is ten times slower.
    """
    if not (left.size and right.size):
        return np.zeros((len(left), right.shape[1]))
    return blas.dgemm(1.0, left, right)


def height(n_terms: int) -> int:
    """The rows of a sketch. Twice the terms keep its distortion of norms near a factor of six."""
    return max(2 * n_terms + 64, 256)


class Scales(NamedTuple):
    """Where each input's values lie, by medians of the distinct values, which ignore outliers."""

    center: np.ndarray
    spread: np.ndarray  # about the median distance from the center
    unit: np.ndarray  # the median distance from the value nearest 0
    errors: np.ndarray  # see `rounding.errors`

    def distances(self, x: np.ndarray) -> np.ndarray:
        """For each row: how many times farther out it lies than an ordinary row, and at least 1."""
        # NumPy reduces fastest across columns that are contiguous.
        return (abs(np.subtract(x, self.center, order="F")) / (_ORDINARY * self.spread)).max(
            axis=1, initial=1
        )

    def perturbed(self, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The rows as another rounding might have left them."""
        own, inherited = self.errors
        most = rounding.LARGEST_ERROR * self.spread
        sizes = np.minimum(own * abs(x) + inherited * self.spread, most)
        return x + sizes * random.uniform(-2, 2, x.shape)


def scales_of(sample: np.ndarray, frame: Frame) -> Scales:
    """From distinct rows. An input that the frame cannot shift keeps its center at 0."""
    x, columns = np.sort(sample, axis=0), np.arange(sample.shape[1])
    is_new = np.diff(x, axis=0, prepend=-np.inf) != 0
    # Zeros that missed, such as cos(pi / 2), are no measure of a spread. Beside a large value,
    # which may be a fill value, small ones are real.
    width = x[-1] - x[0]
    least = rounding.DOUBLE_ERROR[1] * np.where(width < 1e3, width, 0)

    def distance(origin: np.ndarray, share: float) -> np.ndarray:
        offsets = abs(x - origin)
        found = quantile_of_sizes(np.where(is_new & (offsets > least), offsets, 0), share)
        return np.where(found < np.inf, found, np.maximum(abs(origin), 1))

    places = is_new.cumsum(axis=0)
    median = x[(2 * places >= places[-1]).argmax(axis=0), columns]
    nearest = x[abs(x).argmin(axis=0), columns] * frame.can_shift
    unit = distance(nearest, 0.499)
    # Values that span decades crowd at their low end, and keep their digits only about that end.
    center = np.where(distance(nearest, 0.25) < unit / 10, nearest, median * frame.can_shift)
    spread = np.ldexp(1.0, np.frexp(distance(center, 0.499))[1])  # a power of two rounds nothing
    return Scales(center, spread, unit, rounding.errors(sample))


class Sketch(NamedTuple):
    """How to sketch a frame's terms. Weights and targets have no say in a rank, so it has neither.

    An outlier would hide the other rows in its high powers. So each row is divided by its distance
    to the power of the degree, or by `least_divisor` if that is more.
    """

    frame: Frame
    scales: Scales
    least_divisor: float

    def noise(self, sample: np.ndarray) -> np.ndarray:
        """(`_NOISE_ROWS`, P): a sketch of what the inputs' rounding does to these rows' terms."""
        random = np.random.default_rng(0)
        changes = self.frame.terms(self.scales.perturbed(sample, random))
        changes -= self.frame.terms(sample)
        return product(_signs(random, _NOISE_ROWS, self._factors(sample)), changes)

    def of_rows(self, x: np.ndarray) -> np.ndarray:
        """Rows that are few enough to be their own sketch."""
        return self.frame.terms(x) * self._factors(x)[:, None]

    def of_all_rows(self, run: Runner) -> np.ndarray:
        count = height(len(self.frame.free))
        tile_rows = max(4 * passes.rows_in_tile(self.frame.basis.n_terms), count)
        return run(Pass("sketch", partial(self._measure, count), np.add, tile_rows, operator.iadd))

    def _measure(self, count: int, rows: Rows) -> np.ndarray:
        # Tiles need different random numbers, and have no position to take them from.
        random = np.random.default_rng(zlib.crc32(rows.x.tobytes()))
        n, band = len(rows.x), count // _COPIES_OF_A_ROW
        places = random.integers(band, size=(n, _COPIES_OF_A_ROW))
        places += band * np.arange(_COPIES_OF_A_ROW)
        starts = np.arange(0, places.size + 1, _COPIES_OF_A_ROW)
        with np.errstate(all="ignore"):  # an overflow shows in the sketch
            signs = _signs(random, _COPIES_OF_A_ROW, self._factors(rows.x)).T
            embedding = sparse.csc_array((signs.ravel(), places.ravel(), starts), (count, n))
            return embedding @ self.frame.terms(rows.x)

    def _factors(self, x: np.ndarray) -> np.ndarray:
        if self.least_divisor == np.inf:
            return np.ones(len(x))
        sizes = self.scales.distances(x) ** self.frame.basis.options.highest
        return self.least_divisor / np.maximum(sizes, self.least_divisor)


def _signs(random: np.random.Generator, count: int, factors: np.ndarray) -> np.ndarray:
    """(count, n): random signs, scaled so that each column's norm is its factor."""
    signs = 2 * random.integers(2, size=(count, len(factors)), dtype=np.int8) - 1
    return signs * (factors / np.sqrt(count))
