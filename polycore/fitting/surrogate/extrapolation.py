"""What high degrees risk where the sample has no rows, which cross-validation rarely sees.

About one new row in n falls beyond each end of an input, and as many into each gap. There a
polynomial that suits every known row can be wrong by any amount.
"""

import numpy as np

from polycore.terms.domains import Domain

_TAIL_ROWS = 5  # they show how slowly a tail falls
_END_GAPS = 8  # at each end; gaps further in are narrow beside a polynomial's wiggles
# Points in an exponential tail, in units of its mean, and the share of it that each stands for.
_TAIL_STEPS, _TAIL_SHARES = np.array([1, 3, 6]), -np.diff(np.exp([0, -2, -4.5, -np.inf]))
# Leverage tells how noise grows. Residuals are also the degrees left out, which grow more.
_MISFIT = 10
_MOST = 1e100


def hazards(x: np.ndarray, highest: int, limits: Domain | None) -> np.ndarray:
    """What a factor adds to the error on such rows, in residual variances: (highest + 1, d).

    It is the leverage that its degree adds there, in a fit to that input of x, (n, d), alone.
    No new row is expected beyond `limits`.
    """
    n, units = len(x), np.maximum(abs(x).max(axis=0), 1e-300)[:, None]
    ordered = np.sort(x.T / units, axis=1)
    (below, low_shares), (above, high_shares) = _probes(-ordered[:, ::-1]), _probes(ordered)
    probes = np.hstack([-below, above])
    if limits is not None:
        low, high = (np.reshape(ends, (-1, 1)) / units for ends in limits)
        probes = probes.clip(np.minimum(low, ordered[:, :1]), np.maximum(high, ordered[:, -1:]))
    points = np.hstack([ordered, probes]) - ordered[:, n // 2, None]
    leverages = _leverages(points, np.hstack([low_shares, high_shares]), highest)
    return leverages * leverages.clip(1, _MISFIT) / n


def _probes(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points around the top of each sorted input, (d, n), and the new rows in n near each."""
    n = ordered.shape[1]
    few = min(_TAIL_ROWS, n - 1)
    excess = ordered[:, -few:].mean(axis=1) - ordered[:, -few - 1]
    # The excess is an exponential tail's mean. Up to 1.5 times that of an even spread, it
    # shows only an end, which lies about one gap further.
    even = (ordered[:, -1] - ordered[:, 0]) / n * (few + 1) / 2
    tail = excess * np.interp(excess / np.maximum(even, 1e-300), [1.5, 3], [0.12, 1])
    ends = ordered[:, -min(_END_GAPS, n // 2) - 1 :]
    gaps = np.diff(ends)
    # Where values repeat, new rows repeat them too.
    is_open = np.logical_and.accumulate(gaps[:, ::-1] > 0, axis=1)[:, ::-1]
    points = np.hstack([ends[:, :-1] + gaps / 2, ordered[:, -1:] + np.outer(tail, _TAIL_STEPS)])
    return points, np.hstack([is_open, np.outer(is_open[:, -1], _TAIL_SHARES)])


def _leverages(points: np.ndarray, shares: np.ndarray, highest: int) -> np.ndarray:
    """By degree and input: the sum of squares at the probes, which end each row of `points`.

    Stieltjes's recurrence gives the polynomials that are orthonormal on the points before them.
    """
    n = points.shape[1] - shares.shape[1]
    before, last = np.zeros_like(points), np.full_like(points, n**-0.5)
    norm, squares = np.zeros((len(points), 1)), np.zeros((highest + 1, len(points)))
    with np.errstate(all="ignore"):  # from the number of distinct values on, there are none
        for row in squares[1:]:
            following = points * last - norm * before
            following -= np.vecdot(following[:, :n], last[:, :n])[:, None] * last
            norm = np.sqrt(np.vecdot(following[:, :n], following[:, :n]))[:, None]
            before, last = last, following / norm
            row[:] = np.vecdot(last[:, n:] ** 2, shares)
    return np.maximum.accumulate(np.fmin(squares, _MOST))
