"""The kernel watches its inputs, so that only a suspect result is searched for overflow."""

import numpy as np
import pytest
from scipy import sparse

from polycore import overflow
from polycore.adapters.sklearn import PolynomialFeatures


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("n", [1, 70, 100_001])
def test_a_large_input_is_found_in_any_row_and_used_column(n, order):
    features = PolynomialFeatures(terms=[(0, 0), (1, 1), (3, 3), (5, 5), (6, 6)], order=order)
    features.fit(x := np.ones((n, 7), np.float32))
    for row, column, value in [(0, 0, 2e19), (n // 2, 3, -2e19), (n - 1, 6, 2e19)]:
        x[row, column] = value
        with pytest.warns(RuntimeWarning, match=f"column {column} has .* in row {row} "):
            features.transform(x)
        x[row, column] = 1


@pytest.mark.parametrize("n", [1, 70])
def test_harmless_input_costs_no_search(n, monkeypatch):
    """Neither a gap nor an unused column counts, nor the zeros that pad a tile."""
    monkeypatch.setattr(overflow, "_check_dense", lambda *_: pytest.fail("it searched"))
    x = np.tile(np.float32([1e6, 1e30, np.nan]), (n, 1))
    features = PolynomialFeatures(terms=[(0,) * 8, (2,)], domain=(1e6 - 1, 1e6 + 1))
    np.testing.assert_array_equal(features.fit_transform(x), [[1, 0, np.nan]] * n)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_the_warning_names_the_callers_line(container):
    x = container(np.float32([[1e20]]))
    with pytest.warns(RuntimeWarning, match="overflow") as caught:
        PolynomialFeatures(2).fit(x).transform(x)
    assert [each.filename for each in caught] == [__file__]
