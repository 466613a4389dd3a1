"""Choosing a degree: by its leave-one-out error, and by how it behaves just outside the sample.

Leaving a row out rarely tests an extrapolation, so a high degree can win by a hair and then explode
at the first new row past the ends. Each degree's score therefore adds the largest variance of its
predictions on the rows stretched about their median, as if a few of the rows lay there.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits, passes
from polycore.fitting.model.fitted import Model
from polycore.fitting.passes import Rows, Runner, Summary
from polycore.fitting.solve import leave_one_out, solver
from polycore.fitting.solve.leave_one_out import NestedFits
from polycore.terms.options import MAX_DEGREE

# The mildest pair that stopped the explosions on half of the benchmarks' real tables.
_STRETCH, _STRETCHED_ROWS = 1.5, 3
_PROBES = 2048  # distinct rows that are stretched
_TIE = 1e-9  # scores are no more accurate than this
# In terms: a fit that is cheap enough to serve every degree below it; one that is tried after a
# single degree that did not help, as the even ones of an odd function do not; and one that is tried
# on fewer rows, if terms are dependent.
_NESTED_TERMS, _PATIENT_TERMS, _WIDE_TERMS = 70, 1000, 2500
_MOST_LOST_ROWS = 0.25  # the share that may have a leverage of 1, for a score to mean anything
# Work is rows times terms squared. Any fit costs as much as the first figure, and one within the
# second is tried though no degree has helped of late. Refits get the third in all, about a second.
_LEAST_WORK, _CHEAP_WORK, _REFIT_WORK = 3e7, 2e8, 3e9


class Choice(NamedTuple):
    model: Model
    degree: int
    errors: np.ndarray  # weighted mean squares over rows and targets, for degrees 1, 2, ...


class _Trial(NamedTuple):
    """One degree's figures. Sums are weighted, with targets and weights over their units."""

    score: float
    rounding: float  # what rounding the targets can add to the score
    rank: int
    residual_squares: float
    known_squares: float  # of the misses of the rows that are not lost
    lost: Rows  # those whose leverage is 1, so that only a refit gives their miss
    weight: float  # of all rows
    weight_unit: float


def choose(terms_of: Callable[[int], Basis], max_degree: int, run: Runner) -> Choice:
    """`terms_of(degree)` gives plain powers, among which are those of each lower degree."""
    search = _Search(terms_of, min(max_degree, MAX_DEGREE), run)
    with np.errstate(all="ignore"):
        search.start()
        # A degree that is out of reach ends the search, which has an answer without it.
        with suppress(limits.OutOfReach, MemoryError):
            while search.is_worth_going_on() and search.go_on():
                pass
        return Choice(solver.trimmed(search.best_model()), search.best, search.errors())


class _Search:
    def __init__(self, terms_of: Callable[[int], Basis], max_degree: int, run: Runner) -> None:
        self._terms_of, self._max_degree, self._run = terms_of, max_degree, run
        self._summary = summary = solver.survey(terms_of(1).n_features, run)
        # Midway between small and large targets, so that the squares of both are in range.
        largest = abs(summary.y_range).max()
        self._unit = float(np.sqrt(largest) * np.sqrt(min(summary.y_typical.min(), largest))) or 1.0
        self._probes = _stretched_rows(summary, run)
        self._trials: list[_Trial] = []
        self._models: dict[int, Model] = {}

    @property
    def best(self) -> int:
        """The lowest degree with the best score, of those that fit the rows as well as a line."""
        if not self._trials:
            return 1
        line, scores = self._trials[0], np.array([trial.score for trial in self._trials])
        most = line.residual_squares * (1 + _TIE) + line.rounding * line.weight
        scores[[not trial.residual_squares <= most for trial in self._trials]] = np.inf
        return 1 + int(np.argmax(scores <= np.fmin.reduce(scores) * (1 + _TIE) + line.rounding))

    def start(self) -> None:
        """Scores the low degrees from one fit if its terms are independent, or else degree 1."""
        top, room = 1, min(_NESTED_TERMS + 1, self._summary.n_rows)
        while top < self._max_degree and self._count(top) < self._count(top + 1) < room:
            top += 1
        # With a q-norm, a higher degree also adds products of low degree.
        if top > 1 and self._terms_of(top).options.q_norm is None:
            with suppress(limits.OutOfReach):
                model = self._fit(top)
                if model.rank == self._count(top) and model.wide is None:
                    self._trials, self._models = self._trials_of(model), {top: model}
        if not self._trials:
            self.go_on()

    def is_worth_going_on(self) -> bool:
        degree = len(self._trials)
        if not (0 < degree < self._max_degree and self._count(degree + 1) > self._count(degree)):
            return False
        first, last, count = self._trials[0], self._trials[-1], self._count(degree + 1)
        is_dependent = last.rank < self._count(degree)
        if count >= max(self._summary.n_rows, is_dependent * _WIDE_TERMS):
            return False
        is_cheap = self._work(degree + 1) <= _CHEAP_WORK and len(last.lost.x) <= len(first.lost.x)
        return is_cheap or degree <= self.best + (count <= _PATIENT_TERMS)

    def go_on(self) -> bool:
        """Fits and scores the next degree. False if it adds nothing, or cannot be scored."""
        degree = len(self._trials) + 1
        self._models[degree] = model = self._fit(degree)
        trials = self._trials_of(model)
        if not trials or trials[-1].rank < model.rank:
            return False
        if self._trials and model.rank <= self._trials[-1].rank:
            return False
        self._trials.append(trials[-1])
        self._models = {self.best: self._models[self.best]} if self.best in self._models else {}
        return True

    def best_model(self) -> Model:
        return self._models.get(self.best) or self._fit(self.best)

    def errors(self) -> np.ndarray:
        """The exact errors. One that would take too many refits is NaN, or ends the list."""
        errors, budget, best = [], _REFIT_WORK, self.best
        for degree, trial in enumerate(self._trials, 1):
            work = len(trial.lost.x) * self._work(degree)
            has_more_lost = len(trial.lost.x) > len(self._trials[best - 1].lost.x)
            if degree > best and (has_more_lost or work > budget):
                break
            squares = np.nan
            if work <= budget:
                budget -= work
                with suppress(limits.OutOfReach):
                    squares = trial.known_squares + self._refitted_squares(degree, trial)
            errors.append(squares / trial.weight)
        return np.array(errors) / self._summary.y_range.shape[1] * self._unit * self._unit

    def _count(self, degree: int) -> int:
        return self._terms_of(degree).n_terms

    def _work(self, degree: int) -> float:
        return _LEAST_WORK + self._summary.n_rows * self._count(degree) ** 2

    def _fit(self, degree: int) -> Model:
        return solver.solve(self._terms_of(degree), 0, self._run, self._summary)

    def _trials_of(self, model: Model) -> list[_Trial]:
        """For the model's degree and those below, as far as few enough rows are lost."""
        if (fits := NestedFits.of(model, self._unit)) is None:
            return []
        weight, squares, rounding, rows, listed = leave_one_out.misses(
            fits, self._summary, self._run
        )
        is_lost, weights = np.isnan(listed), fits.roots(rows) ** 2
        # In the score, a lost row keeps its miss from the degree below. One that even degree 1
        # passes through, such as the only row of its level, says nothing about the degree.
        is_scored = ~is_lost[0]
        last_known = (~is_lost[:, is_scored]).cumsum(axis=0) - 1
        carried = np.take_along_axis(listed[:, is_scored], last_known, axis=0).sum(axis=1)
        scored_weight = weight + weights[is_scored].sum()
        variances = np.maximum(fits.residual_squares - rounding, 0)
        variances /= self._summary.n_rows - fits.ends
        risks = _STRETCHED_ROWS * variances * _largest_leverages(fits, self._probes)
        usable = (is_lost[:, is_scored].sum(axis=1) <= _MOST_LOST_ROWS * self._summary.n_rows).sum()
        return [
            _Trial(
                (squares[at] + carried[at] + risks[at]) / scored_weight,
                rounding / scored_weight,
                int(fits.ends[at]),
                fits.residual_squares[at],
                squares[at] + np.nansum(listed[at]),
                Rows(*(part[is_lost[at]] for part in (rows.x, rows.y, rows.weights[:, None]))),
                weight + weights.sum(),
                fits.statistics.weight_unit,
            )
            for at in range(usable)
        ]

    def _refitted_squares(self, degree: int, trial: _Trial) -> float:
        total, terms = 0.0, self._terms_of(degree)
        for x, y, w in zip(trial.lost.x, trial.lost.y, trial.lost.weights, strict=True):
            run = passes.through(partial(_without, x, w), self._run)
            model = solver.solve(terms, 0, run, solver.survey(len(x), run))
            total += (
                w / trial.weight_unit * (((y - model.predict(x[None])) / self._unit) ** 2).sum()
            )
        return total


def _without(x: np.ndarray, w: float, rows: Rows) -> Rows:
    """A row of leverage 1 is the only one with its inputs and its weight."""
    others = (rows.x != x).any(axis=1) | (rows.weights != w)
    return Rows(rows.x[others], rows.y[others], None if rows.w is None else rows.w[others])


def _stretched_rows(summary: Summary, run: Runner) -> Rows:
    """A sample of the rows with their weights, and one at each end of each input; all stretched."""
    d = summary.x_range.shape[1]
    sample = passes.through(_with_weights, run)(passes.sample(_PROBES, d + 1))
    median = np.median(sample, axis=0)
    if len(sample) == _PROBES:  # so it may have missed the extremes
        ends = np.tile(median, (2, d, 1))
        ends[:, np.arange(d), np.arange(d)] = summary.x_range
        sample = np.concatenate([sample, *ends])
    x = median[:d] + _STRETCH * (sample[:, :d] - median[:d])
    return Rows(x, x[:, :0], sample[:, d:])


def _with_weights(rows: Rows) -> Rows:
    return rows._replace(x=np.column_stack([rows.x, rows.weights]))


def _largest_leverages(fits: NestedFits, probes: Rows) -> np.ndarray:
    """(D,). A probe counts only as far as a line bears it, or a pinned row would rule them all."""
    leverages = fits.leverages(fits.q(probes))
    return (leverages / np.maximum(leverages[0], 1)).max(axis=1)
