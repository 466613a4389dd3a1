"""PolynomialFeatures as a drop-in, on frames, and on sparse input."""

import math
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse, special
from sklearn import preprocessing
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from polycore import Jacobi, Laguerre
from polycore.adapters.sklearn import PolynomialFeatures
from tests import oracle
from tests.processes import run_python
from tests.strategies import bases, sample


def test_check_estimator():
    run_python(
        """
        from sklearn.utils.estimator_checks import check_estimator
        from polycore.adapters.sklearn import (
            PolynomialFeatures, PolynomialRegressor, PolynomialRegressorCV
        )
        for estimator in (
            PolynomialFeatures(), PolynomialFeatures(family="hermite"),
            PolynomialRegressor(), PolynomialRegressor(alpha=1.0), PolynomialRegressorCV(3),
        ):
            for result in check_estimator(estimator, on_fail=None):
                assert result["status"] == "passed", result
        """,
        SCIPY_ARRAY_API="1",
    )


# Of the tests that ship inside scikit-learn, those that cannot apply, and why.
DIFFERENT = {
    "test_num_combinations": "calls a private method",
    "test_polynomial_features_behaviour_on_zero_degree": "matches a message word for word",
    "test_csr_polynomial_expansion_too_large_to_index": "matches a message word for word",
    "array_api": "array API dispatch is not offered",
}


def test_scikit_learns_own_polynomial_tests(tmp_path):
    selection = "polynomial_feature or polynomial_expansion"
    selection = f"({selection})" + "".join(f" and not {name}" for name in DIFFERENT)
    printed = run_python(
        f"""
        import sys, pytest, sklearn.preprocessing
        from polycore.adapters.sklearn import PolynomialFeatures
        # The index-overflow tests count their expected columns with this private method.
        theirs = sklearn.preprocessing.PolynomialFeatures
        PolynomialFeatures._num_combinations = staticmethod(theirs._num_combinations)
        sklearn.preprocessing.PolynomialFeatures = PolynomialFeatures
        module = "sklearn.preprocessing.tests.test_polynomial"
        options = ["-q", "--tb=line", "-p", "no:cacheprovider", "-k", {selection!r}]
        sys.exit(pytest.main([*options, "--pyargs", module]))
        """,
        cwd=tmp_path,
    )
    assert int(re.search(r"(\d+) passed", printed)[1]) > 200


@pytest.mark.parametrize("order", "CF")
def test_same_defaults_and_attributes(order):
    x, theirs = sample((70, 3)), preprocessing.PolynomialFeatures(3, order=order)
    ours = PolynomialFeatures(3, order=order).fit(x)
    assert PolynomialFeatures().get_params().items() >= type(theirs)().get_params().items()
    oracle.assert_close(ours.transform(x), theirs.fit_transform(x))
    assert ours.transform(x).flags[order]
    assert_array_equal(ours.powers_, theirs.powers_)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


def test_frames():
    frame = pd.DataFrame({"a": [2, 1], "b": [3.0, None], "c": [True, False]}, index=["p", "q"])
    features = PolynomialFeatures(terms=[("a",), ("b", "a"), (2, "a")], include_bias=False)
    for given_frame in (frame, frame.convert_dtypes()):
        out = features.set_output(transform="pandas").fit_transform(given_frame)
        expected = pd.DataFrame({"a": [2.0, 1], "a b": [6, None], "a c": [2.0, 0]}, frame.index)
        pd.testing.assert_frame_equal(out, expected)
    out = features.set_output(transform="polars").fit_transform(
        pl.DataFrame({"a": [2], "b": [3.5], "c": [1]})
    )
    assert out.rows(named=True) == [{"a": 2, "a b": 7, "a c": 2}]
    with pytest.raises(ValueError, match="same order"):
        features.transform(frame[["b", "a", "c"]])
    with pytest.raises(ValueError, match="unknown column 'a'"):
        features.fit(frame.rename(columns={"a": "z"}))
    with pytest.raises(TypeError, match="real numbers"):
        features.transform(frame.assign(a=["1", "2"]))
    with pytest.raises(ValueError, match="either degree or terms"):
        features.set_params(degree=3).fit(frame)


@pytest.mark.parametrize("family", ["legendre", "chebyshev", "hermite"])
def test_families_learn_their_domain(family):
    x = np.column_stack([[10, 20, np.nan, 60], [0.1] * 4, [0] * 4])
    spread = np.std([10, 20, 60])
    domain = (30 - spread, 30 + spread) if family == "hermite" else (10, 60)
    terms = [(0,), (0, 0), (1,), (2,)]
    out = PolynomialFeatures(terms=terms, family=family, include_bias=False).fit_transform(x)
    oracle.assert_close(out[:, :2], oracle.expand(x[:, :1], degree=2, family=family, domain=domain))
    assert not out[:, 2:].any()


def test_families_with_parameters_learn_theirs():
    x = np.array([[10.0], [20], [60]])
    jacobi, laguerre = (
        PolynomialFeatures(3, family=family).fit(x) for family in (Jacobi(2, 0.5), Laguerre(1))
    )
    oracle.assert_close(jacobi.transform(x), special.eval_jacobi(range(4), 2, 0.5, (x - 35) / 25))
    oracle.assert_close(laguerre.transform(x), special.eval_genlaguerre(range(4), 1, (x - 10) / 10))
    assert laguerre.get_feature_names_out()[-1] == "L3(x0)"
    with pytest.raises(ValueError, match="maps zeros to non-zeros"):
        jacobi.transform(sparse.csr_array(x))


def test_halves_that_cannot_resolve_the_domain_are_refused():
    years = np.arange(2000.0, 2026)[:, None]
    with pytest.raises(ValueError, match="cannot tell apart"):
        PolynomialFeatures(family="legendre").fit(years).transform(years.astype(np.float16))


def test_grid_search_in_processes():
    x = sample((60, 2))
    grid = {"polynomialfeatures__degree": [1, 2]}
    search = GridSearchCV(make_pipeline(PolynomialFeatures(), Ridge(1e-6)), grid, n_jobs=2, cv=2)
    assert search.fit(x, x[:, 0] * x[:, 1]).best_score_ > 0.999


@settings(max_examples=200)
@given(
    bases(most_inputs=7, highest=6), st.sampled_from(["csr", "csc", "coo"]), st.sampled_from("fd")
)
def test_sparse_equals_dense(case, layout, dtype):
    d, options = case
    options = options | {"family": "power", "domain": None}
    x = sample((12, d), dtype) * (
        np.random.default_rng(d).random((12, d)) < np.linspace(0, 1, 12)[:, None]
    )
    out = PolynomialFeatures(**options).fit_transform(sparse.coo_array(x).asformat(layout))
    expected = oracle.expand(x, **options)
    out.check_format()
    assert (out.format, out.dtype, out.nnz) == (
        layout.replace("coo", "csr"),
        dtype,
        np.count_nonzero(expected),
    )
    assert out.has_canonical_format
    oracle.assert_close(out.toarray(), expected, dtype)


@pytest.mark.parametrize("options", [{"degree": 3}, {"terms": [(0, 5), (3,), (9, 9)]}])
def test_sparse_in_parallel(options):
    x = sparse.random_array((150_000, 10), density=0.4, format="csr", rng=0)
    features = PolynomialFeatures(**options).fit(x)
    out, weights = features.transform(x), sample(features.n_output_features_)
    oracle.assert_close(out @ weights, features.basis_.evaluate(x.toarray(), weights))


def test_unsorted_and_duplicate_entries_leave_the_input_alone():
    x = sparse.csr_array((np.int16([100, 200, 100]), [1, 0, 1], [0, 3]), (1, 3))
    out = PolynomialFeatures((2, 2), include_bias=False).fit_transform(x)
    assert out.toarray().tolist() == [[40000, 40000, 0, 40000, 0, 0]]
    assert (x.indices.tolist(), x.data.tolist()) == ([1, 0, 1], [100, 200, 100])


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_columns_widen_to_int64(layout):
    d = 100_000
    x = sparse.coo_array(([2.0, 3.0], ([0, 0], [0, d - 1])), (1, d)).asformat(layout)
    out = PolynomialFeatures((4, 4), include_bias=False).fit_transform(x)
    assert out.shape[1] == math.comb(d + 3, 4)
    assert out.indices.tolist() == [math.comb(d + k - 1, k) - 1 for k in range(5)]
    assert out.data.tolist() == [16, 24, 36, 54, 81]


def test_what_would_be_dense_or_wrong_is_refused():
    x = sparse.csr_array(np.eye(3))
    for options in ({"family": "legendre"}, {"domain": (0, 1)}):
        with pytest.raises(ValueError, match="dense result"):
            PolynomialFeatures(**options).fit(x)
        with pytest.raises(ValueError, match="dense result"):
            PolynomialFeatures(**options).fit(x.toarray()).transform(x)
    with pytest.raises(ValueError, match="column 0 has nan in row 0"):
        PolynomialFeatures().fit_transform(x * np.nan)
    with pytest.raises(ValueError, match="int64"):
        PolynomialFeatures(5).fit(sparse.csr_array((1, 10**6)))
    with pytest.raises(ValueError, match="no terms"):
        PolynomialFeatures(0, include_bias=False).fit(x)
    with pytest.raises(MemoryError):
        PolynomialFeatures(5).fit_transform(sparse.csr_array(np.ones((1, 3000))))
