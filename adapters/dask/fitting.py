"""Fitting a regressor: each of its passes is one computation over the blocks of rows."""

import numbers
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from polycore.adapters.dask import alignment
from polycore.adapters.dask.graphs import Lazy, reduce_blocks
from polycore.adapters.sklearn import inputs, training
from polycore.adapters.sklearn.fitted import FittedPolynomial
from polycore.arrays import resolution, tables
from polycore.arrays.checksum import checksum
from polycore.arrays.refusals import BadType, Origin
from polycore.arrays.resolution import Spans
from polycore.fitting.passes import Pass

Regressor = TypeVar("Regressor", bound=FittedPolynomial)


def fit(
    regressor: Regressor,
    X: Lazy | ArrayLike,
    y: Lazy | ArrayLike,
    sample_weight: Lazy | ArrayLike | None = None,
) -> Regressor:
    """Fits any of polycore's regressors to X, (n, d), and y, (n,) or (n, k), and returns it.

    The data are read three times or more, so persist them if they are costly to make. Rows pair by
    position, and inputs whose orders may differ are refused.

    >>> import dask.array
    >>> from polycore.adapters.sklearn import PolynomialRegressor
    >>> X = dask.array.arange(100.0, chunks=30)[:, None]
    >>> fit(PolynomialRegressor(2), X, X[:, 0] ** 2 + 1).equation()
    'y = 1 + x0^2'
    """
    if not isinstance(regressor, FittedPolynomial):
        raise TypeError(
            f"regressor is a {type(regressor).__name__}, expected one of polycore's regressors, "
            "such as PolynomialRegressor"
        )
    given, common_weight = {"X": X, "y": y}, None
    if isinstance(sample_weight, numbers.Real):
        common_weight = sample_weight
    elif sample_weight is not None:
        given["sample_weight"] = sample_weight
    if not any(isinstance(value, Lazy) for value in given.values()):
        return regressor.fit(X, y, sample_weight)
    with inputs.unchanged_on_failure(regressor):
        runner = _Runner(regressor, alignment.align(given), common_weight)
        inputs.record_names(regressor, alignment.sample_of(X) if isinstance(X, Lazy) else X)
        return regressor.fit_passes(runner, len(alignment.shape_of(y)) == 1)


class _Outcome(NamedTuple):
    """What a pass found in some blocks. Only the first pass fills in the kinds and the spans."""

    state: Any
    checksum: int
    kinds: dict[int, str]  # of every column of X
    spans: tuple[Spans, Spans]


class _Runner:
    """Runs passes, and checks that they all see the same rows."""

    def __init__(
        self, regressor: FittedPolynomial, data: alignment.Aligned, common_weight: object
    ) -> None:
        self._regressor, self._data, self._common_weight = regressor, data, common_weight
        self._checksum: int | None = None

    def __call__(self, step: Pass) -> Any:
        is_first = self._checksum is None
        measure = partial(_measure, step, is_first, self._common_weight)
        graph, blocks = self._data
        outcome = reduce_blocks(step.name, graph, measure, partial(_merge, step), blocks)
        if is_first:
            self._checksum = outcome.checksum
            for spans in outcome.spans:
                resolution.check(spans)
            inputs.record_kinds(self._regressor, outcome.kinds)
        if outcome.checksum != self._checksum:
            raise ValueError(alignment.CHANGED)
        return outcome.state


def _measure(
    step: Pass, is_first: bool, weight: object, first_row: int, X: object, y: object, *w: object
) -> _Outcome:
    x = inputs.read_matrix(Origin("X", X, first_row))
    data = training.read(x, y, w[0] if w else weight)
    state, total = data.run(step), sum(checksum(*rows) for rows in data.blocks())
    if not is_first:
        return _Outcome(state, total, {}, ({}, {}))
    kinds = dict.fromkeys(range(x.values.shape[1]), tables.NUMBER) | x.kinds
    return _Outcome(state, total, kinds, data.spans())


def _merge(step: Pass, outcomes: list[_Outcome]) -> _Outcome:
    states, checksums, kinds, spans = zip(*outcomes, strict=True)
    for other in kinds[1:]:
        for column in (column for column in other if other[column] != kinds[0][column]):
            raise BadType(
                f"X's column {column} holds a {kinds[0][column]} in some rows and a "
                f"{other[column]} in others. Give the column one type"
            )
    x_spans, y_spans = (reduce(resolution.merge, each) for each in zip(*spans, strict=True))
    return _Outcome(step.merge_all(states), sum(checksums), kinds[0], (x_spans, y_spans))
