"""Real tables and derived columns, against LAPACK's QR of the scaled design."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from benchmarks import real_tables
from polycore.adapters.sklearn import PolynomialRegressor, PolynomialRegressorCV
from tests import oracle
from tests.strategies import sample

pytestmark = pytest.mark.filterwarnings("error")


def qr_residual(x, y, degree, tolerance):
    design = oracle.expand((x - x.mean(axis=0)) / x.std(axis=0), degree=degree, include_bias=True)
    design /= np.linalg.norm(design, axis=0)
    coef = linalg.lstsq(design, y, tolerance, lapack_driver="gelsy")[0]
    return np.linalg.norm(design @ coef - y)


def residual(model, x, y):
    return np.linalg.norm(model.predict(x) - y)


def test_a_column_that_is_nearly_the_ratio_of_two_others():
    table = real_tables.table("COUNT/fishing")
    x = table[["site", "density", "sweptarea", "totabund", "year"]].to_numpy()
    y = table.meandepth.to_numpy()
    model = PolynomialRegressor(3).fit(x, y)
    assert model.rank_ == 55
    assert_allclose(residual(model, x, y), qr_residual(x, y, 3, 1e-15), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "degree"),
    [
        ("carData/Florida", 3),  # skewed counts, and fewer rows than terms
        ("DAAG/spam7", 10),  # mostly zeros, with outliers
        ("Ecdat/USincarcerations", 8),  # rounded rates that lie near one curve
        ("Ecdat/Somerville", 6),  # a few levels in each input
        ("gt/metro", 10),  # it needs the last resort
    ],
)
def test_no_residual_is_larger_than_a_scaled_qr_s(name, degree):
    *_, x, y, _, _ = real_tables.problem(name)
    model = PolynomialRegressor(degree).fit(x, y)
    most = qr_residual(x, y, degree, 1e-13) * (1 + 1e-6) + 1e-9 * np.linalg.norm(y)
    assert residual(model, x, y) <= most


T, KELVINS = 1.5 + 1.5 * sample(3000), 280 + 30 * sample((3000, 2), seed=1)
DERIVED = {
    "a logarithm and a reciprocal": [*KELVINS.T, np.log(KELVINS[:, 0]), 1 / KELVINS[:, 0]],
    "functions of one input": [T, np.sin(T), np.exp(-T), np.sqrt(1 + T)],
    "a rounded copy": [*KELVINS.T, (1.8 * KELVINS[:, 0] - 459.67).round(6)],
}


@pytest.mark.parametrize("name", DERIVED)
def test_derived_columns_are_fitted_and_predict_new_rows(name):
    x = np.column_stack(DERIVED[name])
    truth = np.sin((x[:, 0] - x[:, 0].mean()) / np.ptp(x[:, 0]))
    y = truth + sample(3000, seed=2) / 100
    model = PolynomialRegressor(4).fit(x[:2500], y[:2500])
    assert residual(model, x[:2500], y[:2500]) <= qr_residual(x[:2500], y[:2500], 4, 1e-10) * 1.002
    mean, stderr = model.predict(x[2500:], return_std=True)
    assert np.quantile(abs(mean - truth[2500:]) / stderr, 0.95) < 3
    leverages = (model.predict(x[:2500], return_std=True)[1] / model.residual_std_) ** 2
    assert_allclose(leverages.sum(), model.rank_ + 1, rtol=1e-6)


def test_a_salary_just_outside_the_sample_is_not_absurd():
    table = real_tables.table("ISLR/Hitters")
    x, y = table[["CHits"]].to_numpy(), table.Salary.to_numpy()
    for seed in range(30):
        own, held = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) * 3 // 4])
        ours, line = (
            residual(model.fit(x[own], y[own]), x[held], y[held])
            for model in (PolynomialRegressorCV(), PolynomialRegressor(1))
        )
        assert ours < 2 * line
