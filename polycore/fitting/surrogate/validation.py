"""Cross-validation of a surrogate's whole search, which each fold repeats without its rows.

An error that is estimated after the search, on the rows that chose the terms, can be many times
too small.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from polycore.fitting.surrogate import shrinkage
from polycore.fitting.surrogate.factors import Factors
from polycore.fitting.surrogate.path import Path

_FOLDS = 5  # each repeats the search, so more would cost time in proportion
_ENOUGH_HELD_OUT = 800  # rows: they measure a mean square to 5%, so further folds are not run
# A strictness is the squared t statistic that a term must reach. The last leaves only the constant.
_STRICTNESS = np.append(np.geomspace(1, 40, 24), 1e6)
_TIE = 1.01  # errors this close differ by luck, so the middle choice among them wins
_WORTH_SHRINKING = 0.9  # it keeps far more terms, so it must cut the error to this share
_LEAST_SHARE = 0.25  # below it, the shrunk fit is far worse, and helps only by luck
_HOPELESS = 9  # times the plain error: the shrunk fit is then not tried on further folds

Fold = tuple[int, int]  # the start and stop of its held-out rows
Track = Callable[[Sequence[Fold]], Iterable[Fold]]


class Tuning(NamedTuple):
    """How to fit all the rows, and the mean squared error to expect."""

    strictness: float
    most_terms: int  # worth searching for
    shrunk_share: float  # of the shrunk fit, in its blend with least squares
    error: float


def cross_validate(
    factors: Factors, y: np.ndarray, search: Callable[..., Path], may_shrink: bool, track: Track
) -> Tuning:
    """The rows are in a random order, y is weighted, and `search(factors, y)` finds a path."""
    edges = np.linspace(0, len(y), min(_FOLDS, len(y)) + 1).astype(int).tolist()
    folds = list(pairwise(edges))[: max(-(-_ENOUGH_HELD_OUT // edges[1]), 2)]

    def without(fold: Fold) -> tuple[Factors, np.ndarray]:
        return factors.holding_out(*fold), np.roll(y, -fold[1])

    paths = [search(*without(fold)) for fold in track(folds)]
    totals = np.array([(p.held_out[p.sizes(_STRICTNESS) - 1] ** 2).sum(axis=1) for p in paths])
    level = _best_level(totals)
    sizes = [path.size_at(_STRICTNESS[level]) for path in paths]
    plain = [path.held_out[size - 1] for path, size in zip(paths, sizes, strict=True)]
    shrunk = (
        shrinkage.refit(*without(fold), path, size).held_out
        for fold, path, size in zip(folds, paths, sizes, strict=True)
    )
    residuals = np.concatenate(plain)
    share, error = _best_blend(residuals, shrunk if may_shrink and min(sizes) > 1 else ())
    most_terms = max(sizes) * 4 // 3 + 32  # all the rows support more terms than a fold's
    return Tuning(_STRICTNESS[level], most_terms, share, error)


def _best_level(totals: np.ndarray) -> int:
    """The best place in `_STRICTNESS`, from held-out sums of squares shaped (fold, strictness)."""
    # By logarithms, so that one fold with a row in a far corner does not decide alone.
    logs = np.log(np.maximum(totals, 1e-300)).mean(axis=0)
    # Few rows make a ragged curve, whose very lowest point is mostly luck.
    logs[:-1] = np.convolve([logs[0], *logs[:-1], logs[-2]], [0.25, 0.5, 0.25], "valid")
    ties = np.flatnonzero(logs <= logs.min() + np.log(_TIE))
    return int(ties[len(ties) // 2])


def _best_blend(plain: np.ndarray, shrunk_folds: Iterable[np.ndarray]) -> tuple[float, float]:
    """The share of the shrunk fit that the held-out residuals favour, and their mean square."""
    before, shrunk = np.mean(plain**2), np.empty(0)
    for residuals in shrunk_folds:
        shrunk = np.concatenate([shrunk, residuals])
        if shrunk @ shrunk > _HOPELESS * np.sum(plain[: len(shrunk)] ** 2):
            break
    if len(shrunk) < len(plain):
        return 0.0, before
    change = plain - shrunk
    share = np.clip(plain @ change / (change @ change or 1), 0, 1)
    after = np.mean((plain - share * change) ** 2)
    helps = share >= _LEAST_SHARE and after < _WORTH_SHRINKING * before
    return (share, after) if helps else (0.0, before)
