"""What the two estimators accept: scikit-learn's conventions, with the core's rules on top."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.terms.options import degree_unless_terms, is_sequence


class InvalidType(TypeError, ValueError):
    """A `TypeError` by polycore's rules, where scikit-learn's users catch `ValueError`."""


@contextmanager
def both_error_types() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise InvalidType(str(error)) from error


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


def numbers(name: str, value: Any, **checks: Any) -> Any:
    """An array of real numbers. It keeps a numeric dtype, so that a memory map is not copied."""
    with both_error_types():
        if isinstance(value, np.ma.MaskedArray | list | tuple) and not np.iscomplexobj(value):
            value = floats(name, value)
        dtypes = (
            list(value.dtypes) if hasattr(value, "columns") else [getattr(value, "dtype", None)]
        )
        if any(getattr(dtype, "kind", None) == "c" for dtype in dtypes):
            raise TypeError(f"Complex data not supported: {name} must hold real numbers")
        is_pandas = hasattr(value, "isna") and not hasattr(value, "sparse")
        if is_pandas and not all(
            isinstance(each, np.dtype) and each.kind in "fiub" for each in dtypes
        ):
            value = floats(name, value)
        array = check_array(value, dtype=None, ensure_all_finite=False, input_name=name, **checks)
        return array if array.dtype.kind in "fiub" or issparse(array) else floats(name, array)


def training_rows(estimator: Any, X: Any, **checks: Any) -> Any:
    array = numbers("X", X, **checks)
    record_columns(estimator, X if hasattr(X, "columns") else array)
    return array


def record_columns(estimator: Any, X: Any) -> None:
    """Sets `n_features_in_`, and `feature_names_in_` if there are names."""
    validate_data(estimator, X, skip_check_array=True)


def rows(estimator: Any, X: Any, accept_sparse: tuple[str, ...] = ()) -> Any:
    """Rows with the columns seen in `fit`.

    scikit-learn's checks take many times longer than expanding a row, so input that plainly
    passes them goes round.
    """
    names = vars(estimator).get("feature_names_in_")
    array: Any = None
    is_plain = type(X) is np.ndarray or (issparse(X) and X.format in accept_sparse)
    if is_plain and names is None:
        array = X
    elif names is not None and hasattr(X, "to_numpy") and _column_names(X) == names.tolist():
        array = X.to_numpy()
    is_table = array is not None and array.ndim == 2 and array.dtype.kind in "fiub"
    if is_table and array.shape[1] == vars(estimator).get("n_features_in_"):
        return array
    check_is_fitted(estimator)
    checks = {"accept_sparse": accept_sparse or False, "ensure_min_samples": 0}
    if hasattr(X, "columns"):  # a wrong name says more than a wrong count
        validate_data(estimator, X, reset=False, skip_check_array=True)
        return numbers("X", X, **checks)
    array = numbers("X", X, **checks)
    return validate_data(estimator, array, reset=False, skip_check_array=True)


def _column_names(frame: Any) -> Any:
    columns = getattr(frame, "columns", None)
    return columns.tolist() if hasattr(columns, "tolist") else columns  # type: ignore[union-attr]


def basis_of(estimator: Any, **options: Any) -> Basis:
    """From the parameters that both estimators have. `terms` stands in for the default degree."""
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


def _by_position(estimator: Any, terms: Iterable[Any]) -> list[Any]:
    default = (f"x{column}" for column in range(estimator.n_features_in_))
    places = {name: at for at, name in enumerate(getattr(estimator, "feature_names_in_", default))}

    def position(column: Any) -> Any:
        if isinstance(column, str) and column not in places:
            known = ", ".join(map(repr, list(places)[:10])) + ", ..." * (len(places) > 10)
            raise ValueError(f"terms has the unknown column {column!r}; expected one of {known}")
        return places[column] if isinstance(column, str) else column

    return [tuple(map(position, term)) if is_sequence(term) else term for term in terms]
