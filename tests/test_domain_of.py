"""`domain_of` reads the same domain from whatever holds the rows."""

import statistics

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from polycore import Basis, domain_of
from polycore.adapters.sklearn import PolynomialFeatures
from polycore.adapters.torch import PolynomialExpansion

ROWS = np.random.default_rng(0).integers(-100, 100, (24, 3))  # exact in every float type

HOLDERS = {
    "list": np.ndarray.tolist,
    "leading axes": lambda x: x.reshape(2, 3, 4, 3),
    "order F": lambda x: np.asfortranarray(x, np.float32),
    "pandas": lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "float32"}),
    "polars": pl.DataFrame,
    "integer tensor": torch.tensor,
    "tensor with a gradient": lambda x: torch.tensor(x * 1.0, requires_grad=True),
    "bfloat16 tensor": lambda x: torch.tensor(x, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_range_or_mean_and_deviation(hold):
    columns = ROWS.T.tolist()
    low, high = domain_of(hold(ROWS))
    assert (low.tolist(), high.tolist()) == (list(map(min, columns)), list(map(max, columns)))
    mean, std = (np.array(list(map(f, columns))) for f in (statistics.mean, statistics.pstdev))
    np.testing.assert_allclose(domain_of(hold(ROWS), "hermite"), [mean - std, mean + std], 1e-13)


@pytest.mark.parametrize("family", ["legendre", "hermite"])
def test_gaps_and_constants_still_give_a_domain(family):
    x = [[1e200, 7, 0, np.nan], [np.inf, 7, 0, np.nan], [3e200, np.nan, 0, np.nan]]
    basis = Basis(4, 1, family=family, domain=domain_of(x, family))
    np.testing.assert_allclose(basis.expand([3e200, 7, 0, 0]), [1, 0, 0, 0], 1e-14)


@pytest.mark.parametrize("family", ["legendre", "chebyshev", "hermite"])
def test_it_is_what_the_transformer_learns(family):
    basis = Basis(3, 2, include_bias=True, family=family, domain=domain_of(ROWS, family))
    assert PolynomialFeatures(2, family=family).fit(ROWS).basis_ == basis


def test_a_layer_learns_a_parabola_in_years():
    torch.manual_seed(0)
    years = torch.arange(2000.0, 2026.0)[:, None]
    y = (years - 2010) ** 2 / 100
    model = torch.nn.Sequential(
        PolynomialExpansion(1, 2, domain=domain_of(years)), torch.nn.Linear(2, 1)
    )
    for _ in range(200):
        model.zero_grad()
        (loss := (model(years) - y).square().mean()).backward()
        for weight in model.parameters():
            weight.data -= 0.5 * weight.grad
    assert loss < 1e-9


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.empty((0, 2)),), ValueError, r"shape \(0, 2\)"),
        ((3.0,), ValueError, r"shape \(\)"),
        (([["a"]],), TypeError, "real numbers"),
        ((torch.ones(2, 2, dtype=torch.complex64),), TypeError, "real numbers"),
        ((ROWS, "laguerre"), ValueError, "family must be one of"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        domain_of(*arguments)


@pytest.mark.parametrize("hold", [np.array, pd.DataFrame, torch.tensor, lambda x: [x, x]])
def test_integers_that_float64_cannot_tell_apart_are_refused(hold):
    with pytest.raises(ValueError, match="varies too little"):
        domain_of(hold([[1_700_000_000 * 10**9 + step] for step in range(100)]))
