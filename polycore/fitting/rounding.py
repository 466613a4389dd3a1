"""Telling a dependence among terms from a real direction that is merely very small.

Inputs that depend on each other up to their own rounding, such as one temperature in two units,
leave singular values at the size of that rounding, below a clear gap. Fitting those would fit
noise. Skewed data also give tiny values, but ones that fall off steadily, and are real.
"""

from typing import NamedTuple

import numpy as np

from polycore.fitting.frame import Frame
from polycore.fitting.passes import Pass, Rows, Runner

LARGEST_NOISE = 1e-5
_TILE_VALUES = 2**17


class _Sizes(NamedTuple):
    """Sums over rows, by input; the logarithms have one more entry, for the weights."""

    logarithms: np.ndarray  # of the values that are not zero
    counts: np.ndarray  # of those values
    doubles: np.ndarray  # values that float32 cannot hold
    singles: np.ndarray  # fractions that need all of float32's bits
    heaviest: float  # the largest weight


def _measure(rows: Rows) -> _Sizes:
    w = np.ones((len(rows.x), 1)) if rows.w is None else rows.w
    sizes = np.asfortranarray(abs(np.hstack([rows.x, w])))
    x = sizes[:, :-1]
    with np.errstate(over="ignore"):
        narrow = x.astype(np.float32)
    return _Sizes(
        np.log(np.where(sizes > 0, sizes, 1)).sum(axis=0),
        (sizes > 0).sum(axis=0),
        (narrow != x).sum(axis=0),
        ((narrow.view(np.uint32) & 1 > 0) & (x != np.floor(x))).sum(axis=0),
        w.max(),
    )


def _merge(a: _Sizes, b: _Sizes) -> _Sizes:
    return _Sizes._make([*map(np.add, a[:-1], b[:-1]), max(a.heaviest, b.heaviest)])


def noise_levels(frame: Frame, run: Runner) -> list[float]:
    """The relative singular values below which rounding may be all there is, highest first."""
    sizes = run(Pass("sizes", _measure, _merge, max(_TILE_VALUES // frame.basis.n_features, 64)))
    typical = np.exp(sizes.logarithms / np.maximum(sizes.counts, 1))
    plan = frame.basis.plan
    used = plan.inputs[sizes.counts[plan.inputs] > 0]
    # In units of half the range: large for an offset, tiny where an outlier sets the range.
    relative = (typical[:-1] * frame.mapping[2])[used]
    is_single = ((sizes.doubles == 0) & (sizes.singles > 0))[used]
    levels = [min(64 * np.finfo(np.float64).eps * (1 + relative.max(initial=0)), 1e-9)]
    if is_single.any():
        levels.insert(
            0,
            min(
                4 * float(np.finfo(np.float32).eps) * (1 + relative[is_single].max()), LARGEST_NOISE
            ),
        )
    # What a typical row adds to the smallest term. Below that, a gap proves nothing.
    bulk = relative.min(initial=1) ** plan.options.highest * np.sqrt(typical[-1] / sizes.heaviest)
    return [level for level in levels if level < bulk / 10]


def above_a_clear_gap(values: np.ndarray, levels: list[float]) -> np.ndarray | None:
    """Which of these relative singular values are real, if a gap says so."""
    for level in levels:
        kept = values > level
        if not kept.all() and values[kept].min(initial=1) > 3 * np.sqrt(level):
            return kept
    return None
