"""Each row of X keeps its own y and weight on Dask, or the fit is refused."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.dask_expr._shuffle import DiskShuffle
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from polycore import Basis
from polycore.adapters import dask as adapter
from polycore.adapters.sklearn import PolynomialRegressor
from polycore.arrays.checksum import checksum

COLUMNS, N = ["x0", "x1"], 1200
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.random((N, 2)), columns=COLUMNS).assign(
    key=RANDOM.integers(0, 40, N),
    w=RANDOM.integers(0, 2, N),
    note="unused",
    y=lambda t: 1 + t.x0 * t.x1 + 100 * (t.w == 0),  # right only under its own weights
)
OTHER = pd.DataFrame({"key": range(40), "extra": 1.0})


def other():
    return dd.from_pandas(OTHER, npartitions=3)


def scrambled(part):
    return part.sample(frac=1).reset_index(drop=True)


def filtered_apart(df):
    merged = df.merge(other(), on="key")
    keep = merged.x0 > 0.2
    return merged[keep][COLUMNS], merged.y[keep], merged[["w", "extra"]][keep].w


SHUFFLES = {
    "merge": lambda df: df.merge(other(), on="key"),
    "broadcast": lambda df: df.merge(other(), on="key", broadcast=True),
    "shuffle": lambda df: df.shuffle("key"),
    "tasks": lambda df: df.shuffle("key", shuffle_method="tasks"),
    "set_index": lambda df: df.set_index("key"),
    "sort_values": lambda df: df.sort_values("key"),
    "groupby": lambda df: df.drop(columns="note").groupby("x0").max(split_out=3).reset_index(),
}
STEPS = SHUFFLES | {"random order": lambda df: df.map_partitions(scrambled)}


def lazy():
    return dd.from_pandas(TABLE, npartitions=4)


def assert_fits(*data):
    model = adapter.fit(PolynomialRegressor(2), *data)
    assert_allclose([model.intercept_, *model.coef_], [1, 0, 0, 0, 1, 0], atol=1e-9)


def assert_refused(*data, match="cannot be lined up"):
    with pytest.raises(ValueError, match=match):
        adapter.fit(model := PolynomialRegressor(2), *data)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("step", STEPS)
def test_columns_of_one_frame(step):
    df = STEPS[step](lazy())
    assert_fits(df[COLUMNS], df.y, df.w)


def test_columns_that_were_worked_on_apart():
    df = lazy().shuffle("key")
    assert_fits(df[COLUMNS] * 1, (df.y + 0).repartition(npartitions=3), df.w.astype("Int8"))
    assert_fits(*filtered_apart(lazy()))


@pytest.mark.parametrize("step", ["merge", "random order"])
def test_columns_of_one_array(step):
    array = STEPS[step](lazy())[[*COLUMNS, "y", "w"]].to_dask_array()
    assert_fits(array[:, :2], array[:, 2], array[:, 3])


def test_an_array_whose_blocks_come_in_a_new_order_each_time():
    array = da.from_array(TABLE[[*COLUMNS, "y", "w"]].to_numpy(), chunks=(300, 4))
    array = array.map_blocks(lambda block: np.random.default_rng().permutation(block))
    assert_fits(array[:, :2], array[:, 2].rechunk(500), array[:, 3])
    terms = adapter.expand(array[array[:, 0] > 0], Basis(4, 2)).compute()
    assert_allclose(np.sort(terms[:, 0]), np.sort(TABLE.x0))


@pytest.mark.parametrize("step", SHUFFLES)
def test_inputs_with_shuffles_of_their_own_are_refused(step):
    df = SHUFFLES[step](lazy())
    assert_refused(df[COLUMNS].to_dask_array(), df.y.to_dask_array())
    assert_refused(df[COLUMNS], lazy().y)
    for convert in (lambda array: array, lambda array: array.astype("f4").rechunk(500)):
        arrays = (each.to_dask_array(lengths=True) for each in (df[COLUMNS], df.y))
        assert_refused(*(convert(array).persist() for array in arrays))
    assert_refused(df[COLUMNS], df.y, TABLE.w.to_numpy(), match="X and sample_weight")


def test_an_index_in_another_order_is_refused():
    by_x0 = lazy().map_partitions(lambda part: part.sort_values("x0"))
    assert_refused(by_x0[COLUMNS], lazy().y.repartition(npartitions=3), match="different orders")


def test_data_that_change_between_passes_are_refused():
    df = STEPS["random order"](lazy())
    assert_refused(df[COLUMNS].to_dask_array(), df.y.to_dask_array())
    x = da.from_array(TABLE[COLUMNS].to_numpy(), 300)
    assert_refused(
        x.map_blocks(lambda b: np.random.default_rng().permutation(b)), TABLE.y, match="changed"
    )
    df = lazy().map_partitions(lambda part: part.sample(frac=0.5))
    assert_refused(df[COLUMNS], df.y, match="changed")
    df = lazy().map_partitions(lambda part: part[np.random.default_rng().random(len(part)) < 0.5])
    assert_refused(df[COLUMNS], df.y, match="changed")


def test_the_checksum_ignores_order_and_rounding_but_not_pairing():
    x, y = 1.7e9 + 8 * np.arange(1000.0)[:, None], RANDOM.integers(0, 2, (1000, 1))
    assert checksum(x, y) == checksum(x[:0:-1], y[:0:-1]) + checksum(x[:1], y[:1] * (1 - 2e-16))
    assert checksum(x, y) != checksum(x, y[::-1])


def test_persisted_frames():
    merged = SHUFFLES["merge"](lazy())
    assert_fits(*(each.persist() for each in (lazy()[COLUMNS], lazy().y, lazy().w)))
    assert_fits(*dask.persist(merged[COLUMNS], merged.y, merged.w))
    whole = merged.persist()
    assert_fits(whole[COLUMNS], whole.y, whole.w)
    for step in ("merge", "shuffle", "set_index", "random order"):
        df = STEPS[step](lazy()).map_partitions(lambda part: part.sample(frac=1))
        assert_refused(df[COLUMNS].persist(), df.y.persist())
    assert_refused(merged[COLUMNS].persist(), merged.y.persist(), match="persisted apart")


def test_plain_arrays_pair_by_position():
    x, y = da.from_array(TABLE[COLUMNS].to_numpy(), 500), da.from_array(TABLE.y.to_numpy(), 77)
    assert_fits(x, y, TABLE.w.tolist())
    assert_fits(TABLE[COLUMNS].set_axis(range(N, 0, -1)), y, TABLE.w)
    assert_fits((x * 1).persist(), (y + 0).persist(), TABLE.w)
    loaded = da.from_delayed(dask.delayed(TABLE.w.to_numpy)(), (N,), int)
    assert_fits(x, y + 0 * da.arange(N) * da.ones(N) * da.random.default_rng().random(N), loaded)


@pytest.mark.parametrize("labels", [range(N), [f"row {at}" for at in range(N)], TABLE.key])
def test_pandas_inputs_pair_by_their_labels(labels):
    """`from_pandas` sorts by the index, which a split into training and test rows has shuffled."""
    table = TABLE.set_axis(list(labels)).sample(frac=1, random_state=0)
    X, y, w = table[COLUMNS], table.y, table.w
    assert_refused(dd.from_pandas(X, 4), y)
    assert_refused(X, dd.from_pandas(y, 4))
    assert_refused(dd.from_pandas(X, 4), y.to_numpy(), match="only one has an index")
    assert_refused(dd.from_pandas(X, 4), da.from_array(y.to_numpy()))
    assert_refused(dd.from_pandas(X, 4).to_dask_array(lengths=True), y, match="lost its index")
    assert_refused(dd.from_map(X.take, [range(N)]).values, y, match="lost its index")
    assert_fits(dd.from_pandas(X, 4, sort=False), y, w)
    assert_fits(*(dd.from_pandas(each, 2 + at) for at, each in enumerate([X, y, w])))


def test_other_labels_are_refused():
    assert_refused(lazy()[COLUMNS], dd.from_pandas(TABLE.y.set_axis(range(N, 2 * N)), 7))


def test_steps_that_keep_the_order_need_no_labels():
    df = SHUFFLES["merge"](lazy())
    y = df.y + 0 * (df.y.mean() + df.y.cumsum() + df.y.shift().fillna(0))
    assert_fits(df[COLUMNS], y, df.w)


def test_a_shuffle_under_another_name_is_refused_too(monkeypatch):
    monkeypatch.setattr(DiskShuffle, "_funcname", "rearrange", raising=False)
    X, y = (dd.from_pandas(TABLE[["key", *names]], 5) for names in (COLUMNS, ["y"]))
    assert_refused(X.merge(other(), on="key")[COLUMNS], y.merge(other(), on="key").y)


def test_only_the_columns_in_use_are_read():
    asked = []

    def load(start, columns=None):
        asked.append(columns)
        return TABLE.iloc[start : start + 600][columns or TABLE.columns]

    df = dd.from_map(load, [0, 600], meta=TABLE.iloc[:0]).shuffle("key")
    assert_fits(df[COLUMNS], df.y, df.w)
    assert all(columns and "note" not in columns for columns in asked)


def test_other_schedulers(tmp_path):
    df = SHUFFLES["merge"](lazy())
    with dask.config.set(scheduler="synchronous"):
        assert_fits(df[COLUMNS], df.y, df.w)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        for step in ("merge", "set_index"):
            df = STEPS[step](lazy())
            assert_fits(df[COLUMNS], df.y, df.w)
            assert_refused(df[COLUMNS].values, df.y.values)
        whole = df.persist()
        assert_fits(whole[COLUMNS], whole.y, whole.w)
        assert_fits(*dask.persist(lazy()[COLUMNS], lazy().y, lazy().w))
        array = whole[[*COLUMNS, "y", "w"]].to_dask_array().persist()
        assert_fits(array[:, :2], array[:, 2], array[:, 3])


def test_a_regressors_own_methods_pair_no_dask_collections():
    merged, model = lazy().merge(other(), on="key"), PolynomialRegressor(2)
    X = TABLE[COLUMNS]
    for data in [(merged[COLUMNS], merged.y), (X, merged.y.values), (X, TABLE.y, merged.w)]:
        for method in (model.fit, model.fit(X, TABLE.y).score):
            with pytest.raises(ValueError, match="is a Dask collection"):
                method(*data)
    assert_allclose(model.predict(lazy()[COLUMNS]), model.predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy()[COLUMNS[::-1]])
    with pytest.raises(ValueError, match=r"y has shape \(\)"):
        adapter.fit(model, merged[COLUMNS], "y")
