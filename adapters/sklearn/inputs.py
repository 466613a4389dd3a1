"""What the estimators accept: scikit-learn's conventions, with the core's reading of tables."""

import re
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from polycore.arrays import refusals, tables
from polycore.arrays.refusals import BadType, Origin
from polycore.arrays.tables import Table
from polycore.basis import Basis
from polycore.terms.options import degree_unless_terms, is_sequence, whole_number

_VALUES_IN_BLOCK = 2**20
_ROWS_ON_TRIAL = 4096  # of a frame whose columns were numbers in `fit`


@contextmanager
def both_error_types() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise BadType(str(error)) from error


@contextmanager
def unchanged_on_failure(estimator: BaseEstimator) -> Iterator[None]:
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


def read_matrix(origin: Origin, keeps_sparse_frames: bool = True, least_rows: int = 0) -> Table:
    """X as (n, d). The table's values are a SciPy matrix if X is sparse."""
    source: Any = origin.source
    if keeps_sparse_frames and _is_sparse_frame(source):
        source = source.sparse.to_coo().tocsr()
    if least_rows and _is_frame(source) and not len(source):
        table = Table(np.empty(source.shape), {}, origin)  # whose types are only guesses
    elif not issparse(source):
        table = tables.read(origin)
    elif source.dtype.kind == "c":
        raise BadType("Complex data not supported: sparse X must hold real numbers")
    else:
        table = Table(source, {}, origin)
    shape = table.values.shape
    if len(shape) != 2 or shape[0] < least_rows or not shape[1]:  # in scikit-learn's words
        checks = {"ensure_all_finite": False, "ensure_min_samples": least_rows}
        check_array(table.values, accept_sparse=True, dtype=None, input_name="X", **checks)
    return table


def _is_frame(source: object) -> bool:
    # For an array, narwhals tries every library and plugin, which shows in a small fit.
    return type(source) is not np.ndarray and nw.dependencies.is_into_dataframe(source)


def _is_sparse_frame(frame: Any) -> bool:
    """Whether every column stores its non-zeros alone."""
    if not nw.dependencies.is_pandas_dataframe(frame) or not frame.shape[1]:
        return False
    sparse = nw.dependencies.get_pandas().SparseDtype
    return all(
        isinstance(dtype, sparse) and dtype.kind in "fiub" and dtype.fill_value in (0,)
        for dtype in frame.dtypes
    )


def record_columns(estimator: BaseEstimator, x: Table) -> None:
    """Sets `n_features_in_`, `feature_names_in_` if there are names, and how to read new rows."""
    record_names(estimator, _with_names(x))
    record_kinds(estimator, x.kinds)
    estimator._was_sparse = issparse(x.values)


def record_names(estimator: BaseEstimator, X: object) -> None:
    with both_error_types():
        validate_data(estimator, tables.as_eager("X", X), skip_check_array=True)


def record_kinds(estimator: BaseEstimator, kinds: dict[int, str]) -> None:
    """Which columns hold dates or durations."""
    estimator._column_kinds = {at: kind for at, kind in kinds.items() if kind != tables.NUMBER}


def _with_names(x: Table) -> object:
    return x.origin.source if _is_frame(x.origin.source) else x.values


def new_rows(estimator: BaseEstimator, X: Any) -> Any:
    """The values of rows with the columns seen in `fit`: an array, or a SciPy matrix.

    scikit-learn's checks take many times longer than expanding a row, so input that plainly
    passes them goes round.
    """
    state = vars(estimator)  # one that was stored in format 1 has no kinds
    kinds, names, values = state.get("_column_kinds"), state.get("feature_names_in_"), None
    if type(X) is np.ndarray:
        values = X if names is None else None
    elif not (kinds or state.get("_was_sparse") or names is None):
        if (values := tables.plain_values(X, _ROWS_ON_TRIAL)) is not None:
            columns = X.columns
            if (columns if type(columns) is list else columns.tolist()) != names.tolist():
                values = None
    elif names is None and issparse(X):
        values = X
    is_matrix = values is not None and values.ndim == 2 and values.dtype.kind in "fiub"
    if is_matrix and not kinds and values.shape[1] == state.get("n_features_in_"):  # type: ignore[union-attr]
        return values
    check_is_fitted(estimator)
    x = read_matrix(Origin("X", X), state.get("_was_sparse", False))
    with both_error_types():
        validate_data(estimator, _with_names(x), reset=False, skip_check_array=True)
    _check_kinds(x, kinds or {})
    return x.values


def _check_kinds(table: Table, expected: dict[int, str]) -> None:
    """Days cannot stand in for numbers, nor dates for durations."""
    for column in sorted(table.kinds | expected):
        kind, wanted = (kinds.get(column, tables.NUMBER) for kinds in (table.kinds, expected))
        if kind == wanted or tables.UNKNOWN in (kind, wanted):
            continue
        if issparse(table.values):
            cells = values = table.values.tocsr()[:, [column]].toarray()[:, 0]
        else:
            (cells,), values = tables.raw_columns(table.origin, [column]), table.values[:, column]
        for row in np.flatnonzero(~np.isnan(values))[:1].tolist():
            cell = table.origin.cell(row, column, cells[row])
            message = f"{cell}, a {kind}; expected a {wanted}, as in fit. Convert the column"
            raise BadType(message)


def dense_blocks(x: Any, most_rows: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """The first row and the values of each block of an array or a CSR matrix: at least one."""
    step = max(_VALUES_IN_BLOCK // x.shape[1], 1)
    step = min(step, most_rows or step)
    for start in range(0, max(x.shape[0], 1), step):
        block = x[start : start + step]
        yield start, block.toarray() if issparse(block) else block


def check_finite(table: Table) -> None:
    """Names the first NaN or infinity of (n, d) values."""
    if not issparse(table.values):
        for start, block in dense_blocks(table.values):
            tables.check_finite(block, table.origin, start)
        return
    entries = table.values.tocsr().tocoo()
    for at in np.flatnonzero(~np.isfinite(entries.data))[:1]:
        row, column = int(entries.row[at]), int(entries.col[at])
        raise refusals.not_finite(table.origin, row, column, entries.data[at]) from None


def has_intercept(estimator: BaseEstimator) -> bool:
    if not isinstance(estimator.fit_intercept, bool | np.bool_):
        raise ValueError(f"fit_intercept must be True or False, got {estimator.fit_intercept!r}")
    return bool(estimator.fit_intercept)


def basis_of(estimator: BaseEstimator, **options: Any) -> Basis:
    """From the parameters that all estimators have. `terms` stands in for the default degree."""
    terms = estimator.terms
    with both_error_types():
        return Basis(
            estimator.n_features_in_,
            degree_unless_terms(estimator.degree, terms),
            interaction_only=estimator.interaction_only,
            max_interaction=estimator.max_interaction,
            q_norm=estimator.q_norm,
            terms=_by_position(estimator, terms) if is_sequence(terms) else terms,
            **options,
        )


def _by_position(estimator: BaseEstimator, terms: Iterable[Any]) -> list[Any]:
    position = _positions(estimator, "terms")
    return [tuple(map(position, term)) if is_sequence(term) else term for term in terms]


def _positions(estimator: BaseEstimator, argument: str) -> Callable[[object], object]:
    """A function that turns a column's name into its number, and leaves all else alone."""
    names, width = getattr(estimator, "feature_names_in_", None), estimator.n_features_in_
    places = {} if names is None else {name: at for at, name in enumerate(names)}

    def position(column: object) -> object:
        if not isinstance(column, str):
            return column
        if column in places:
            return places[column]
        # Sparse input may have millions of columns, so their default names are never listed.
        if names is None and re.fullmatch("x(0|[1-9][0-9]*)", column) and int(column[1:]) < width:
            return int(column[1:])
        first = list(places)[:10] or [f"x{at}" for at in range(min(width, 10))]
        known = ", ".join(map(repr, first)) + ", ..." * (width > 10)
        raise ValueError(f"{argument} has the unknown column {column!r}; expected one of {known}")

    return position


def by_column(estimator: BaseEstimator, argument: str, given: Any) -> dict[int, Any]:
    """From one value for all columns, a list of one for each, or a mapping by name or number."""
    width = estimator.n_features_in_
    if hasattr(given, "items"):  # a pandas Series too
        position, found = _positions(estimator, argument), {}
        for key, value in given.items():
            with both_error_types():
                column = whole_number(f"a column of {argument}", position(key), 0)
            if column >= width:
                raise ValueError(f"{argument} has column {column}, but X had {width} columns")
            if column in found:
                raise ValueError(f"{argument} has column {key!r} twice, by name and by number")
            found[column] = value
        return found
    if isinstance(given, Set):
        raise BadType(f"{argument} is a set, which has no order; expected a list or a dict")
    values = list(given) if is_sequence(given) else [given] * width
    if len(values) != width:
        raise ValueError(f"{argument} has {len(values)} entries, but X had {width} columns")
    return dict(enumerate(values))
