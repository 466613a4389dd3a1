"""Probes: rows just beyond the sample, where about one new row in n falls.

A polynomial that suits every known row can be wrong there by any amount, and cross-validation
rarely sees it. So the search also weighs a model's leverage at the probes.
"""

import numpy as np

from polycore.terms.domains import Domain

_TAIL_ROWS = 8  # fewer make the tail's estimate erratic, and more reach into the bulk
# Far probes stand for the records of many more rows. Doubling a distance is enough to expose a high
# degree, and going further would also condemn a quadratic.
_FAR, _FURTHEST = 3, 2.0


def beyond(x: np.ndarray, x_range: np.ndarray, limits: Domain | None) -> np.ndarray:
    """The most extreme rows of the sample x, (n, d), moved away from the median.

    The near probes come first, and then as many far ones. Whole rows move, so that correlated
    inputs stay so. `x_range` is that of all the data, which may reach further than the sample. No
    probe goes past `limits`, unless the data do.
    """
    rows, ends = x.copy(), np.array([x.argmin(axis=0), x.argmax(axis=0)])
    rows[ends, np.arange(x.shape[1])] = x_range
    median = np.median(x, axis=0)
    offsets, ordered = rows[np.unique(ends)] - median, np.sort(x - median, axis=0)
    near = np.where(offsets > 0, _stretch(ordered), _stretch(-ordered[::-1]))
    probes = median + np.vstack([offsets * near, offsets * np.minimum(near**_FAR, _FURTHEST)])
    if limits is None:
        return probes
    return probes.clip(np.minimum(limits[0], x_range[0]), np.maximum(limits[1], x_range[1]))


def _stretch(ordered: np.ndarray) -> np.ndarray:
    """For each sorted column: by what factor a new record typically exceeds the last one.

    Its logarithm is Hill's (1975) estimate of the tail index, less the bias that an even spread
    of so few rows gives it. That is capped at 1, where a tail no longer has a mean.
    """
    n = len(ordered)
    count = min(_TAIL_ROWS, max(n // 4, 1))
    with np.errstate(all="ignore"):  # a tail that lies at the median gives NaN
        index = np.log(ordered[-count:] / ordered[-count - 1]).mean(axis=0)
    index = np.nan_to_num(index)
    # Even a sharp end lies about one gap further, and the index spans several gaps.
    return np.exp(np.maximum(index - count / n, index / count).clip(0, 1))
