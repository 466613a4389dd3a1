"""Dask, on its threaded scheduler and on a real cluster on loopback."""

import io
import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.diagnostics import ProgressBar
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from polycore import Basis, Jacobi, Laguerre, Standardizer
from polycore.adapters import dask as adapter
from polycore.adapters.sklearn import PolynomialRegressor, PolynomialRegressorCV
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample

X, Y = sample((60, 3)), sample(60, seed=1)
BASIS = Basis(3, 3)
CUTS = st.lists(st.integers(0, 60), max_size=9).map(
    lambda cuts: tuple(np.diff([0, *sorted(cuts), 60]).tolist())
)


def never_computed(block):
    raise AssertionError("expand must be lazy")


def test_expand_is_lazy_and_sizes_chunks_by_the_expanded_width():
    x = da.zeros((10**6, 12), chunks=(10**6, 5)).map_blocks(never_computed, meta=np.empty((0, 0)))
    for given_x in (x, x.reshape(100, 10**4, 12)):
        terms = adapter.expand(given_x, Basis(12, 4))
        assert 2**25 < np.prod(terms.chunksize) * 8 <= 2**27
    assert adapter.expand(x[x[:, 0] > 0], Basis(12, 4)).numblocks == (152, 1)


def test_unknown_lengths_keep_the_order_of_rows():
    x = da.from_array(X, chunks=(17, 2))
    terms = adapter.expand(x[x[:, 0] > 0], BASIS)
    assert_close(terms.compute(), oracle.expand(X[X[:, 0] > 0], degree=3))
    assert_close(terms.sum(axis=0).compute(), terms.compute().sum(axis=0))


@pytest.mark.parametrize("dtypes", [{}, {"b": "Int64"}, {"c": bool}])
def test_dataframes(dtypes):
    frame = pd.DataFrame(
        {"a": X[:, 0], "b": np.arange(60) % 7, "c": np.arange(60) % 2, "y": Y}
    ).astype(dtypes)
    lazy = dd.from_pandas(frame, npartitions=4)
    lazy, frame = lazy[lazy.a > -1], frame[frame.a > -1]
    columns = ["a", "b", "c"]
    assert_close(
        adapter.expand(lazy[columns], BASIS).compute(), oracle.expand(frame[columns], degree=3)
    )
    assert adapter.standardizer(lazy[columns], BASIS).count == len(frame)
    model = adapter.fit(PolynomialRegressor(), lazy[columns], lazy.y.repartition(npartitions=3))
    assert model.equation() == PolynomialRegressor().fit(frame[columns], frame.y).equation()
    assert model.feature_names_in_.tolist() == columns


@settings(max_examples=15)
@given(
    CUTS,
    CUTS,
    st.sampled_from([(X, 2, 0), (X, 4, 0.5), (np.sort(np.exp(4 * X[:, :1]), axis=0), 14, 0)]),
)
def test_any_chunking_equals_one_process(x_cuts, y_cuts, case):
    x, degree, alpha = case
    basis, w, y = Basis(x.shape[1], degree), np.arange(60) % 3, np.column_stack([Y, Y**2])
    lazy = da.from_array(x, chunks=(x_cuts, 2))
    merged, whole = adapter.standardizer(lazy, basis), Standardizer(basis).update(x)
    assert_allclose([merged.means, merged.stds], [whole.means, whole.stds], rtol=1e-12)
    model = adapter.fit(
        PolynomialRegressor(degree, alpha=alpha), lazy, da.from_array(y, (y_cuts, 1)), w
    )
    alone = PolynomialRegressor(degree, alpha=alpha).fit(x, y, w)
    assert model.rank_ == alone.rank_
    assert_allclose(model.predict(x[w > 0]), alone.predict(x[w > 0]), atol=1e-10)


@settings(max_examples=6)
@given(CUTS, st.sampled_from([X, np.sort(np.exp(3 * X[:, :1]), axis=0)]))
def test_the_chosen_degree_and_its_uncertainty_equal_one_process(cuts, x):
    y, w = np.column_stack([x[:, 0] ** 2 + Y, Y]), np.arange(60) % 7
    model = adapter.fit(PolynomialRegressorCV(6), da.from_array(x, chunks=(cuts, 2)), y, w)
    alone = PolynomialRegressorCV(6).fit(x, y, w)
    assert model.degree_ == alone.degree_ > 1
    for name in ("loo_errors_", "coef_stderr_", "residual_std_"):
        assert_allclose(getattr(model, name), getattr(alone, name), rtol=1e-6)
    assert_allclose(model.predict_interval(x), alone.predict_interval(x), rtol=1e-8)


@pytest.mark.parametrize("family", [Jacobi(0.5, 2), Laguerre(1)])
def test_families_with_parameters(family):
    options = {"degree": 3, "family": family, "domain": (-3, 4)}
    basis, x = Basis(3, **options), da.from_array(X, chunks=25)
    expected = oracle.expand(X, **options)
    assert_close(adapter.expand(x, basis).compute(), expected)
    standardized = adapter.expand(x, adapter.standardizer(x, Standardizer(basis)))
    assert_close(standardized.compute(), (expected - expected.mean(0)) / expected.std(0))


def test_dtype_is_that_of_the_terms_of_integers():
    whole = np.arange(12).reshape(4, 3)
    for x, expected in ((whole, "f4"), (whole / 2, "f8")):
        terms = adapter.expand(da.from_array(x, 2), BASIS, dtype="f4")
        assert terms.dtype == terms.compute().dtype == expected
        assert_close(terms.compute(), oracle.expand(x, degree=3))


def test_bad_input():
    x, model = da.from_array(X, chunks=20), PolynomialRegressor()
    with pytest.raises(ValueError, match="NaN"):
        adapter.fit(model, da.where(x > 1, np.nan, x), Y)
    with pytest.raises(ValueError, match="y has shape"):
        adapter.fit(model, x, Y[1:])
    assert not hasattr(model, "n_features_in_")
    with pytest.raises(ValueError, match="2 features"):
        adapter.expand(x, Basis(2, 2))
    with pytest.raises(TypeError, match="real numbers"):
        adapter.expand(dd.from_dict({"a": ["1"]}, npartitions=1), Basis(1, 2))


def test_progress_bar():
    with ProgressBar(out=(out := io.StringIO())):
        adapter.fit(PolynomialRegressor(), da.from_array(X, chunks=20), Y)
    assert "100% Completed" in out.getvalue()


def test_a_worker_killed_in_mid_fit_changes_nothing(tmp_path):
    marker, x, y = tmp_path / "reads", sample((4000, 3)), sample(4000, seed=1)

    def read(block, block_id=None):
        if block_id == (5, 0):
            with marker.open("a") as reads:
                reads.write(".")
            if marker.read_text() == "..":  # during the second pass
                os._exit(1)
        return block

    lazy = da.from_array(x, chunks=(500, 3)).map_blocks(read, meta=x[:0])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        model = adapter.fit(PolynomialRegressor(3), lazy, y)
        assert len(marker.read_text()) >= 4
        errors = adapter.fit(PolynomialRegressorCV(3), lazy, y).loo_errors_
        assert_close(errors, PolynomialRegressorCV(3).fit(x, y).loo_errors_)
        assert_close(adapter.standardizer(lazy, BASIS).stds, oracle.statistics(x, degree=3)[1])
        assert_close(dask.compute(adapter.expand(lazy, BASIS))[0], oracle.expand(x, degree=3))
    assert_allclose(model.coef_, PolynomialRegressor(3).fit(x, y).coef_, rtol=1e-13)
