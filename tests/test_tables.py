"""Tables as users bring them: every library and dtype, times, sparse input, and refusals."""

import datetime
import decimal
import io
import pickle
import tracemalloc
import warnings
from fractions import Fraction

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import polycore
from polycore.adapters import dask as on_dask
from polycore.adapters.sklearn import PolynomialFeatures, PolynomialRegressor
from tests.strategies import sample

LIBRARIES = {
    "arrow": lambda table: table,
    "batch": lambda table: table.combine_chunks().to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": pa.Table.to_pandas,
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
}
each_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
NOON = datetime.datetime(1970, 1, 11, 12)
COLUMNS = [
    (pa.array([3, None], pa.int8()), 3),
    (pa.array([2**63, None], pa.uint64()), 2.0**63),
    (pa.array([True, None]), 1),
    (pa.array([decimal.Decimal("1.1"), None]), 1.1),
    (pa.array([1.5, None]).dictionary_encode(), 1.5),
    (pa.array([None, None]), nan),
    (pa.array([NOON.date(), None], pa.date32()), 10),
    *((pa.array([NOON, None], pa.timestamp(unit)), 10.5) for unit in ("s", "ms", "us", "ns")),
    (pa.array([NOON, None], pa.timestamp("us", "Asia/Tokyo")), 10.5),  # Arrow stores UTC
    *(
        (pa.array([datetime.timedelta(hours=-6), None], pa.duration(unit)), -0.25)
        for unit in ("s", "ns")
    ),
]


def values_of(X):
    return PolynomialFeatures(1, include_bias=False).fit_transform(X)


def lazy(frame):
    return dd.from_pandas(frame, npartitions=3, sort=False)


@each_library
def test_every_type_of_column(convert):
    for column, expected in COLUMNS:
        alone, beside = pa.table({"a": column}), pa.table({"a": column, "b": [0.5, 2]})
        assert_array_equal(values_of(convert(alone)), [[expected], [nan]], str(column.type))
        assert_array_equal(values_of(convert(beside)), [[expected, 0.5], [nan, 2]])
        assert_array_equal(polycore.expand(convert(beside), 1), [[expected, 0.5], [nan, 2]])
        assert_array_equal(values_of(convert(beside.slice(0, 1))), [[expected, 0.5]])


def test_dask_reads_the_same_columns():
    table = pa.table({f"c{at}": column for at, (column, _) in enumerate(COLUMNS)})
    frame = LIBRARIES["pandas-arrow"](table)
    terms = on_dask.expand(lazy(frame), polycore.Basis(len(COLUMNS), 1)).compute()
    assert_array_equal(terms, values_of(table))
    days = da.from_array(np.array([["1970-01-03"], ["1970-01-05"]], "M8[ns]"), chunks=1)
    assert on_dask.standardizer(days, polycore.Basis(1, 1)).means == 3


@each_library
@pytest.mark.parametrize("n", [2, 40])
def test_the_result_type_is_numpys(convert, n):
    for types, expected in [("ff", "f"), ("fb", "f"), ("f?", "f"), ("fi", "d"), ("bh", "d")]:
        table = pa.table({f"c{at}": np.full(n, 1.5).astype(kind) for at, kind in enumerate(types)})
        assert values_of(convert(table)).dtype == expected, types


@given(st.integers(-(2**33), 2**33), st.integers(0, 999_999))
def test_a_time_is_the_same_days_in_any_unit(seconds, microseconds):
    ticks = seconds * 10**6 + microseconds
    span = datetime.timedelta(microseconds=ticks)
    date = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC) + span
    west = datetime.timezone(datetime.timedelta(hours=-5))
    stored = [
        *(np.array([[ticks]], f"{kind}8[us]").astype(f"{kind}8[{unit}]") for kind in "mM"
          for unit in ("us", "ns")),
        *([[cell]] for cell in (span, date.astimezone(west))),
        *([[cell]] for cell in (pd.Timestamp(date), pd.Timedelta(span))),
    ]  # fmt: skip
    (days,) = {values_of(X).item() for X in stored}
    assert days == pytest.approx(float(Fraction(ticks, 86_400 * 10**6)), rel=3e-16, abs=0)


def test_times_beside_numbers_in_lists_and_object_arrays():
    row = [np.timedelta64(36, "h"), 2, np.datetime64("1970-01-04", "ns"), pd.NaT, None]
    for X in ([row], np.array([row], object)):
        assert_array_equal(values_of(X), [[1.5, 2, 3, nan, nan]])
    assert_array_equal(polycore.expand(row[:2], 1), [1.5, 2])
    assert_array_equal(polycore.domain_of(np.array([[1], [3]], "M8[W]")), [[7], [21]])
    with pytest.raises(TypeError, match="unit of fixed length"):
        values_of(np.array([[1]], "m8[M]"))
    with pytest.raises(TypeError, match=r"row 1 .* expected a date"):
        values_of([[NOON], [3]])


def test_a_model_of_dates_predicts_alike_from_any_storage():
    days = pl.datetime_range(NOON.date(), datetime.date(1970, 1, 20), "1d", eager=True)
    X = pl.DataFrame({"day": days, "x": sample(10)})
    y = 2 * np.arange(10.0, 20) + X["x"].to_numpy()
    fitted = (
        PolynomialRegressor(1).fit(X, y),
        on_dask.fit(PolynomialRegressor(1), lazy(X.to_pandas()), pd.Series(y)),
    )
    for model in map(pickle.loads, map(pickle.dumps, fitted)):
        assert model.equation() == "y = 2 day + x"
        for dtype in (pl.Date, pl.Datetime("ns"), pl.Datetime("ms", "UTC")):
            for convert in LIBRARIES.values():
                assert_allclose(model.predict(convert(X.cast({"day": dtype}).to_arrow())), y)
        for dtype in (pl.Int64, pl.Duration):
            with pytest.raises(TypeError, match=r"column 'day' has .* row 0 .* expected a date"):
                model.predict(X.cast({"day": pl.Int64}).cast({"day": dtype}))
    ticks = X.cast({"day": pl.Int64})
    for use in (
        PolynomialRegressor(1).fit(ticks, y).predict,
        PolynomialFeatures().fit(ticks).transform,
    ):
        with pytest.raises(ValueError, match=r"'day' .* a date; expected a number"):
            use(X)


def test_times_as_targets_and_weights():
    x, y = np.arange(5.0)[:, None], pd.Series(pd.to_timedelta(np.arange(5) * 12, "h"))
    model = PolynomialRegressor(1).fit(x, y, y)
    assert (model.equation(), model.score(x, y, y)) == ("y = 0.5 x0", pytest.approx(1))


def test_values_that_float64_cannot_tell_apart_are_refused():
    steps = np.arange(100)
    huge = 17 * 10**17 + steps
    frame = pd.DataFrame({"t": huge, "x": 0.5})
    for X in (
        huge[:, None],
        np.append(huge[1:], 0).astype(np.uint64)[:, None],
        [[int(each), 0.5] for each in huge],
        huge.view("M8[ns]")[:, None],
        frame,
        pl.from_pandas(frame),
        pa.table(frame),
        sparse.coo_array(huge[:, None]),
        lazy(frame),
        da.from_array(huge[:, None], chunks=1)[::20].repeat(20, axis=0),
    ):
        with pytest.raises(ValueError, match=r"X's column .* in row 0 .* Subtract"):
            on_dask.fit(PolynomialRegressor(1), X, pd.Series(steps))
    with pytest.raises(ValueError, match="y has 1700000000000000000 in row 0"):
        PolynomialRegressor(1).fit(steps[:, None], huge)
    with pytest.raises(ValueError, match=r"column 't' .* Subtract"):
        PolynomialFeatures(family="legendre").fit(frame)
    for X in (
        huge[:, None] + 10**9 * steps[:, None],
        np.column_stack([steps, huge[0] + 0 * steps]),
    ):
        assert_allclose(PolynomialRegressor(1).fit(X, steps).predict(X), steps, atol=1e-6)


@each_library
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", None, "12,5", "x"], r"'b' has '12,5' in row 3 .*decimal=','"),
        (["1", "2", "3", "4", "5"], r"'b' has '1' in row 0 .*convert the column"),
        (["1", "-", "3", "4", "5"], r"'b' has '-' in row 1 .*na_values"),
        (["red"] * 5, r"'b' has 'red' in row 0 .*OneHotEncoder"),
        (["2024-01-31"] * 5, r"'b' has '2024-01-31' in row 0 .*parse_dates"),
        ([datetime.time(3)] * 5, r"'b' has datetime.time\(3, 0\) in row 0 .*drop it"),
        ([[1]] * 5, r"'b' has .*\[1\].* in row 0 "),
        ([1, 2, 3, None, None], r"'b' has nan in row 3 .*SimpleImputer"),
        ([NOON, NOON, None, NOON, NOON], r"'b' has nan in row 2 "),
        ([1, 2, 3, 4, -np.inf], r"'b' has -inf in row 4 "),
    ],
)
def test_refusals_name_the_cell(convert, cells, message):
    X, y = convert(pa.table({"a": np.arange(5.0), "b": cells})), np.arange(5.0)
    with pytest.raises(ValueError, match=message):
        PolynomialRegressor(1).fit(X, y)
    good = [NOON] * 5 if cells[0] is NOON else y**2
    model = PolynomialRegressor(1).fit(pd.DataFrame({"a": y, "b": good}), y)
    with pytest.raises(ValueError, match=message):
        model.gradient(X)


def test_dask_names_the_first_bad_row_of_all_blocks():
    frame = pd.DataFrame({"a": np.arange(9.0), "y": 1.0, "w": 1.0}, index=list("abcdefghi"))
    for column, cells, message in [
        ("a", [*"1234567", "12,5", "x"], "X's column 'a' has '12,5' in row 7 .*index is 'h'"),
        ("a", [0] * 4 + [nan] * 5, "X's column 'a' has nan in row 4 "),
        ("y", [0] * 5 + [np.inf] * 4, "y's column 'y' has inf in row 5 "),
        ("w", [1] * 8 + [-2], "sample_weight's column 'w' has -2 in row 8 "),
    ]:
        bad = frame.assign(**{column: cells})
        for data in (bad, lazy(bad)):
            with pytest.raises(ValueError, match=message):
                on_dask.fit(PolynomialRegressor(), data[["a"]], data.y, data.w)
    gaps = frame.assign(y=[0] * 4 + [nan] * 5)
    with pytest.raises(ValueError, match=r"'y' has nan in row 1 of block 1 .*index is 'e'"):
        on_dask.standardizer(lazy(gaps), polycore.Basis(3, 1))
    with pytest.raises(ValueError, match="'y' has nan in row 4 "):
        polycore.Standardizer(polycore.Basis(3, 1)).update(gaps)
    with pytest.raises(ValueError, match="column 1 has nan in row 4 "):
        on_dask.standardizer(da.from_array(gaps.to_numpy(), chunks=2), polycore.Basis(3, 1))
    with pytest.raises(TypeError, match="column 'w' holds text"):
        on_dask.expand(lazy(frame.assign(w="x")), polycore.Basis(3, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1;2\n", r"'a;b' has '1;2' in row 0 .*sep="),
        ('a,b\n1,2\n2,"1,234.5"\n', r"'b' has '1,234.5' in row 1 .*thousands="),
        ("a,b\n1,2\n2,5 kg\n", r"'b' has '5 kg' in row 1 .*no unit"),
        ("a,b\n1,2\nTotal,2\n", r"'a' has 'Total' in row 1 .*skip its row"),
        ("a,b\n2024-01-31,2\nTotal,2\n", r"'a' has 'Total' in row 1 "),
        ("a\tb\n1,5\t2\n", r"sep="),
        ("a,b\n", r"0 sample"),
        ("a,b,\n1,2,\n", r"'Unnamed: 2' has nan in row 0 .*the column if it is empty"),
    ],
)
def test_messy_csv_files(text, message):
    frame = pd.read_csv(io.StringIO(text))
    with pytest.raises(ValueError, match=message):
        PolynomialRegressor().fit(frame, np.zeros(len(frame)))


def test_refusals_in_arrays_and_lists():
    for X, message in [
        ([[1, 2], [3, "x"]], "column 1 has 'x' in row 1"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), "column 0 has 'masked' in row 1"),
        (sparse.csc_array([[0, 1], [0, nan]]), "column 1 has nan in row 1"),
        (pl.LazyFrame({"a": [1, 2]}), "collect"),
    ]:
        with pytest.raises(ValueError, match=message):
            PolynomialRegressor().fit(X, [1, 2])


def test_a_default_one_hot_pipeline():
    frame = pd.DataFrame({"level": np.arange(240) % 12, "x": sample(240)}).astype({"level": str})
    y = frame.level.astype(int) * frame.x + frame.x**2
    encoder = make_column_transformer((OneHotEncoder(), ["level"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, PolynomialRegressor()).fit(frame, y)
    assert sparse.issparse(encoder.transform(frame))
    assert_allclose(pipeline.predict(frame), y, atol=1e-10)


def test_the_regressor_makes_sparse_rows_dense_a_block_at_a_time():
    X = sparse.random_array((60_000, 200), density=0.01, format="coo", rng=0)
    y, w = X @ np.arange(200.0), 1 + np.arange(60_000) % 3
    PolynomialRegressor(1).fit(X.tocsr()[:2000], y[:2000]).predict(X.tocsr()[:9])  # compiles
    tracemalloc.start()
    model = PolynomialRegressor(1).fit(X, y, w)
    predicted, peak = model.predict(X), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 200 * 8 / 3
    assert_allclose(predicted, y, atol=1e-9)
    assert model.predict(X.tocsr()[:0]).shape == (0,)


def test_a_sparse_frame_stays_sparse():
    dense = pd.DataFrame({"a": [0, 2.0, 0], "b": [1, 3, 0]})
    frame = dense.astype({"a": pd.SparseDtype(float, 0), "b": pd.SparseDtype(int, 0)})
    terms = PolynomialFeatures().fit_transform(frame)
    assert_array_equal(terms.toarray(), PolynomialFeatures().fit_transform(dense))
    legendre = PolynomialFeatures(family="legendre")
    assert_array_equal(legendre.fit_transform(frame), legendre.fit_transform(dense))
    assert_array_equal(values_of(dense.astype(pd.SparseDtype(float, 2))), dense)
    assert_allclose(PolynomialRegressor(1).fit(frame, dense.a).predict(frame), dense.a, atol=1e-12)


def test_chosen_terms_cost_nothing_for_each_sparse_column():
    X = sparse.csr_array(([3.0], [5], [0, 1]), (1, 10**7))
    PolynomialFeatures(terms=[(5, 6)]).fit_transform(X)  # compiles
    tracemalloc.start()
    features = PolynomialFeatures(terms=[(5, 5), ("x9999999", 5)]).fit(X)
    terms, names = features.transform(X), features.get_feature_names_out()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (terms.toarray().tolist(), names.tolist()) == ([[1, 9, 0]], ["1", "x5^2", "x5 x9999999"])
    assert peak < 10**6


@pytest.mark.parametrize("n", [2, 50, 5000])
def test_overflow_warns_as_in_numpy(n):
    x = np.ones((n, 2), np.float32)
    x[-1] = nan, -1e5
    for X, options in [
        (x, {"degree": 8}),
        (sparse.csr_array(np.nan_to_num(x)), {"degree": 8}),
        (x.astype(np.float64) ** 8, {"degree": 8}),
        (x, {"degree": 4, "family": "chebyshev", "domain": (0, 1e-5)}),
    ]:
        with pytest.warns(RuntimeWarning, match=f"overflow .* column 1 has .* in row {n - 1} "):
            PolynomialFeatures(**options).fit_transform(X)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        PolynomialFeatures(8).fit_transform(x)
    with warnings.catch_warnings(action="error"):
        PolynomialFeatures(7).fit_transform(x)
        PolynomialFeatures(8).fit_transform(np.where(x < 0, np.inf, x))
        with np.errstate(over="ignore"):
            PolynomialFeatures(8).fit_transform(x)


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_a_missing_category_beside_integers(dtype):
    whole = pd.DataFrame({"c": [30, 10, 20], "u": [1, 2, 4]}, dtype=dtype)
    frame = whole.assign(c=pd.Categorical([30, None, 20], np.array([20, 30], dtype)))
    for expanded in (
        polycore.expand(frame, 1),
        PolynomialFeatures(1, include_bias=False).fit(whole).transform(frame),
    ):
        assert_array_equal(expanded, [[30, 1], [nan, 2], [20, 4]])


@pytest.mark.parametrize("beside", [{}, {"u": np.int8([5, 6])}, {"u": [5.0, 6.0]}])
@pytest.mark.parametrize("two", [datetime.datetime(1970, 1, 3), 2, 2.0])
def test_an_arrow_dictionary_with_a_gap_in_pandas(two, beside):
    table = pa.table({"c": pa.array([two, None]).dictionary_encode()})
    frame = table.to_pandas(types_mapper=pd.ArrowDtype).assign(**beside)
    assert_array_equal(polycore.expand(frame, 1), np.transpose([[2, nan], *beside.values()]))
