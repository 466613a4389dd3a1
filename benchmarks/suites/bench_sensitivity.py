"""Sobol indices of surrogates, on UQTestFuns's smooth functions with unbounded inputs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import uqtestfuns
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.tables import Figures
from polycore.adapters.sklearn import SparsePolynomialRegressor

threadpool_limits(1)

TUNED_ON = ["Borehole", "CantileverBeam2D", "Sulfur", "RSSpeedReducerShaft"]
OTHERS = ["UndampedOscillator", "DampedOscillator", "Portfolio3D", "RSCircularBar", "Webster2D"]
RUNS, SEEDS = 500, range(5)


def _distribution(marginal):
    """SciPy's twin of one of UQTestFuns's distributions, without its cut at 1e-16."""
    a, b = marginal.parameters
    if marginal.distribution == "lognormal":
        return stats.lognorm(b, scale=np.exp(a))
    if marginal.distribution == "uniform":
        return stats.uniform(a, b - a)
    return {"normal": stats.norm, "gumbel": stats.gumbel_r}[marginal.distribution](a, b)


def _error(found, truth) -> float:
    return abs(
        np.r_[found.first_order - truth.first_order, found.total_order - truth.total_order]
    ).max()


def _rows(names: Iterable[str], seeds: range = SEEDS) -> Iterator[tuple[float | str, ...]]:
    for name in names:
        function = getattr(uqtestfuns, name)()
        dists = [_distribution(marginal) for marginal in function.prob_input.marginals]
        truth = stats.sobol_indices(func=lambda x, f=function: f(x.T), n=2**16, dists=dists, rng=0)
        direct, on_quantiles = [], []
        for seed in seeds:
            u = np.random.default_rng(seed).random((RUNS, len(dists)))
            x = np.column_stack([dist.ppf(each) for dist, each in zip(dists, u.T, strict=True)])
            for errors, model, given in [
                (direct, SparsePolynomialRegressor().fit(x, function(x)), dists),
                (on_quantiles, SparsePolynomialRegressor(domain=(0, 1)).fit(u, function(x)), None),
            ]:
                with suppress(ValueError):
                    errors.append(_error(model.sobol_indices(given), truth))
        refused = [len(seeds) - len(errors) for errors in (direct, on_quantiles)]
        worst = [max(errors, default=0) for errors in (direct, on_quantiles)]
        is_met = worst[0] <= 0.05 and worst[1] <= 0.02 and not refused[1]
        yield name, refused[0], worst[0], refused[1], worst[1], is_met


_COLUMNS = {
    "Function": "",
    "Refused": "",
    "Worst error of the rest": "{:.3f}",
    "On quantiles: refused": "",
    "On quantiles: worst error": "{:.3f}",
    "Within 0.05 and 0.02": "",
}
TITLE = "Sobol indices"
TABLES = [
    Figures(
        "On the functions that tuned the refusal",
        _COLUMNS,
        partial(_rows, TUNED_ON),
        "Default surrogates of 500 random runs, for 5 seeds, with each function's own lognormal, "
        "Gumbel or normal inputs. An error is the largest among the first-order and total indices, "
        "against SciPy's estimate from the function itself.",
    ),
    Figures("On other functions", _COLUMNS, partial(_rows, OTHERS)),
]
