"""How far each input may be from its true value, and what that hides.

A total of proportions is constant, and one temperature in two units is one input, though their
floats say otherwise. Fitting the difference would fit noise.
"""

from typing import NamedTuple

import numpy as np

from polycore.fitting.passes import quantile_of_sizes

_DOUBLE, _SINGLE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
# A value's radius is these shares of its own size and of its column's, whose rounding it may have
# inherited by a subtraction.
_DOUBLE_RADIUS, _SINGLE_RADIUS = (8 * _DOUBLE, 256 * _DOUBLE), (2 * _SINGLE, 2 * _SINGLE)
_WIDEST_RADIUS = 1e-3  # of the range: coarser values, such as rounded times, are taken as they are
_EXACT_STEP = 1 / 16  # steps this large are taken for exact, as among whole numbers
_FAR = 1e6  # typical distances
_MOST_REWEIGHTINGS = 4


def _fits_single(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return x.astype(np.float32) == x


def is_constant(x_range: np.ndarray) -> np.ndarray:
    """By input: whether it is constant up to its rounding."""
    half, size = x_range[1] / 2 - x_range[0] / 2, abs(x_range).max(axis=0)
    if (half > 2 * _SINGLE * size).all():
        return half == 0
    is_blurred = half <= 32 * _DOUBLE * size
    if len(lost := np.flatnonzero(is_blurred & (half > 0) & (size >= 2**53) & (size <= 2**64))):
        low, high = x_range[:, lost[0]]
        raise ValueError(
            f"column {lost[0]} of X runs from {low:.0f} to {high:.0f}, which float64 can barely "
            "tell apart. Subtract an offset before converting it to floats, or drop it if it is "
            "meant to be constant."
        )
    is_blurred |= _fits_single(x_range).all(axis=0) & (half <= 2 * _SINGLE * size)
    return is_blurred & ((2 * half < _EXACT_STEP) | (size > 2**64)) | (half == 0)


def exceeds_radii(share: float, x_range: np.ndarray, varies: np.ndarray) -> bool:
    """Whether this share of half its range exceeds any radius, for each input that varies."""
    if share > 2 * _WIDEST_RADIUS:
        return True
    x_range = x_range[:, varies]
    half, size = x_range[1] / 2 - x_range[0] / 2, abs(x_range).max(axis=0)
    is_single = np.logical_or(*_fits_single(x_range))
    own, inherited = np.where(is_single[:, None], _SINGLE_RADIUS, _DOUBLE_RADIUS).T
    return share > (own * (size / half) + 2 * inherited).max(initial=0)


class Link(NamedTuple):
    """A mapped input that equals `offset + t[inputs] @ slopes` up to rounding."""

    column: int
    inputs: np.ndarray
    slopes: np.ndarray
    offset: float


class Columns:
    """The inputs as a sample of distinct rows shows them, mapped to t = (x - origin) / scale.

    The origin is the value nearest 0 and the scale a median, so outliers squash nothing.
    """

    def __init__(self, sample: np.ndarray, varies: np.ndarray, can_shift: np.ndarray) -> None:
        self._varies, self._constants = varies, sample[0]
        self._dust = _dust_level(sample)
        x = np.sort(self.cleaned(sample), axis=0)
        is_new = np.concatenate([np.ones_like(varies)[None], x[1:] != x[:-1]])
        values = np.where(is_new, x, 0)
        is_single = _is_single(values)
        whole_below = np.where(is_single, 2.0**24, 2.0**53)
        is_whole = ((x == np.floor(x)) & (abs(x) < whole_below)).all(axis=0)
        self.is_binary = is_new.sum(axis=0) <= 2
        self.is_exact = is_whole | self.is_binary
        own, inherited = np.where(is_single[:, None], _SINGLE_RADIUS, _DOUBLE_RADIUS).T
        nearest = x[abs(x).argmin(axis=0), np.arange(len(varies))]
        offsets = np.where(is_new, x - nearest, 0)
        offsets[abs(offsets) <= 4 * own * abs(nearest)] = 0
        half = x[-1] / 2 - x[0] / 2
        self.floor = 2 * np.minimum(5 * quantile_of_sizes(offsets, 0.1), half)
        self._own, self._least = own * ~self.is_exact, inherited * self.floor * ~self.is_exact
        self._most = 2 * _WIDEST_RADIUS * half
        self.origin = nearest * can_shift
        scale = quantile_of_sizes(np.where(can_shift, offsets, values), 0.499)
        self.scale = np.where(scale < np.inf, scale, np.where(half > 0, half, 1))
        ends = x[[0, -1]]
        is_fill = ~is_new[[min(1, len(x) - 1), -1]] & (abs(ends - self.origin) > _FAR * self.scale)
        self._fills = np.where(is_fill, ends, np.nan)
        self.links = _find_links(*self.mapped(sample), self.is_exact)

    def is_fill(self, x: np.ndarray) -> np.ndarray:
        """By value: whether it is a far extreme that repeats, and so stands for no measurement."""
        return (x == self._fills[0]) | (x == self._fills[1])

    def cleaned(self, x: np.ndarray) -> np.ndarray:
        """The rows with exact constants and exact zeros, where those are so up to rounding."""
        return np.where(self._varies, np.where(abs(x) < self._dust, 0, x), self._constants)

    def mapped(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """t, and the radius of each value in the same units."""
        x = self.cleaned(x)
        radii = np.minimum(self._own * abs(x) + self._least, self._most)
        return (x - self.origin) / self.scale, radii / self.scale

    def linked(self, t: np.ndarray) -> np.ndarray:
        """t, with each linked input put exactly on its line."""
        t = t.copy()
        for column, inputs, slopes, offset in self.links:
            t[:, column] = offset + t[:, inputs] @ slopes
        return t

    def linked_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """For a linked input, the sum of the sizes of its parts."""
        sizes = sizes.copy()
        for column, inputs, slopes, _ in self.links:
            sizes[:, column] += sizes[:, inputs] @ abs(slopes)
        return sizes

    def rounded_copies(self, x: np.ndarray) -> list[int]:
        """The linked inputs, less those that simply repeat another in these rows."""
        return [
            column
            for column, inputs, _, _ in self.links
            if len(inputs) != 1 or (x[:, column] != x[:, inputs[0]]).any()
        ]

    def breaks_a_link(self, x: np.ndarray) -> np.ndarray:
        """By row."""
        t, radii = self.mapped(x)
        return (abs(self.linked(t) - t) > 4 * self.linked_sizes(radii)).any(axis=1)


def _dust_level(sample: np.ndarray) -> np.ndarray:
    """By input: below what size its values are zeros that missed, such as cos(pi / 2)."""
    sizes, largest = abs(sample), abs(sample).max(axis=0)
    level = np.minimum(_DOUBLE_RADIUS[1] * largest, 1e-12)
    is_dust = sizes < level
    if not (is_dust & (sizes > 0)).any():
        return 0 * level
    # Tiny values beside a lone outlier are the real ones.
    others = np.where(is_dust, np.nan, sample)
    has_several = np.fmin.reduce(others) < np.fmax.reduce(others)
    return level * (has_several & (np.fmin.reduce(abs(others)) > 1e7 * level))


def _is_single(values: np.ndarray) -> np.ndarray:
    """By input: whether its distinct values, with zeros between them, came through float32."""
    fits = _fits_single(values) & (values != 0)
    is_rounded = (values != np.floor(values)) | (abs(values) >= 2**24)
    is_long = np.frexp(values)[0] * 2**20 % 1 != 0
    is_most = 2 * fits.sum(axis=0) > (values != 0).sum(axis=0)
    return is_most & (fits & is_rounded & is_long).any(axis=0)


def _find_links(t: np.ndarray, radii: np.ndarray, is_exact: np.ndarray) -> list[Link]:
    """The inputs that are linear in more finely rounded ones, in every row up to its own radii."""
    if is_exact.all() or not np.isfinite(t).all():
        return []
    rows = np.maximum(abs(t).max(axis=1, keepdims=True), 1)
    coarseness = np.where(is_exact, 0, (radii / (abs(t) + 1)).mean(axis=0))
    order = np.argsort(coarseness, kind="stable")[: len(t) - 1]
    root = np.asarray(np.linalg.qr(np.hstack([rows**0, t[:, order]]) / rows, mode="r"))
    pivots = abs(root.diagonal()[1:])
    is_suspect = pivots <= 64 * np.linalg.norm(radii / rows)
    links: list[Link] = []
    is_free = np.ones(len(order), bool)
    for at in np.flatnonzero(is_suspect & ~is_exact[order]):
        if link := _fit_link(t, radii, order[at], order[:at][is_free[:at]]):
            # Later links may take an input of earlier ones, so they are applied first.
            links.insert(0, _for_its_coarsest(link, radii))
            is_free[order == links[0].column] = False
    return links


def _for_its_coarsest(link: Link, radii: np.ndarray) -> Link:
    """The same line, solved for the input whose rounding it shows most."""
    column, inputs, slopes, offset = link
    shares = radii[:, inputs] * abs(slopes)
    shares = (shares / (shares.sum(axis=1) + radii[:, column])[:, None]).mean(axis=0)
    if not len(inputs) or shares.max() < 4 * (1 - shares.sum()):
        return link
    at = shares.argmax()
    is_swapped = inputs == inputs[at]
    others = np.where(is_swapped, 1, -slopes) / slopes[at]
    return Link(inputs[at], np.where(is_swapped, column, inputs), others, -offset / slopes[at])


def _fit_link(t: np.ndarray, radii: np.ndarray, column: int, inputs: np.ndarray) -> Link | None:
    """Least squares in units of each row's rounding, which itself depends on the slopes."""
    slopes, offset, noise = np.zeros(len(inputs)), 0.0, radii[:, column]
    for _ in range(_MOST_REWEIGHTINGS):
        design = np.column_stack([np.ones(len(t)), t[:, inputs]]) / noise[:, None]
        sizes = abs(design).max(axis=0, initial=np.finfo(np.float64).tiny)
        misses = (t[:, column] - offset - t[:, inputs] @ slopes) / noise
        if not (np.isfinite(design).all() and np.isfinite(misses).all()):
            return None
        step = np.linalg.lstsq(design / sizes, misses)[0] / sizes
        offset, slopes = offset + step[0], slopes + step[1:]
        matters = abs(slopes) * sizes[1:] > 0.5
        inputs, slopes = inputs[matters], slopes[matters]
        noise = radii[:, column] + radii[:, inputs] @ abs(slopes)
        if (abs(t[:, column] - offset - t[:, inputs] @ slopes) <= noise).all():
            return Link(column, inputs, slopes, offset)
    return None
