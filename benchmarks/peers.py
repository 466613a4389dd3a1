"""Sparse surrogates by OpenTURNS and by scikit-learn's lasso, on one thread.

`python -m benchmarks.peers borehole 200` searches for the peer and candidates that suit a function.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import openturns as ot
from openturns.experimental import SparseExpansion
from sklearn.linear_model import LassoLarsCV
from threadpoolctl import threadpool_limits

from benchmarks.functions import FUNCTIONS, Function
from polycore import Basis

SEEDS = range(100, 105)

Predict = Callable[[np.ndarray], np.ndarray]
Fitter = Callable[[Function, np.ndarray, np.ndarray, int, float], Predict]

threadpool_limits(1)
ot.TBB.Disable()
ot.Log.Show(ot.Log.NONE)
ot.ResourceMap.SetAsString("LeastSquaresMetaModelSelection-DecompositionMethod", "Cholesky")
warnings.filterwarnings("ignore", module="sklearn")


def lasso(function: Function, x: np.ndarray, y: np.ndarray, degree: int, q: float) -> Predict:
    basis = Basis(
        x.shape[1], degree, q_norm=q, family="legendre", domain=np.transpose(function.ranges)
    )
    scales = np.sqrt(2 * basis.powers + 1).prod(axis=1)
    model = LassoLarsCV().fit(basis.expand(x) * scales, y)
    return lambda points: model.predict(basis.expand(points) * scales)


def openturns(
    method: str, function: Function, x: np.ndarray, y: np.ndarray, degree: int, q: float
) -> Predict:
    d, score = x.shape[1], ot.CorrectedLeaveOneOut()
    size = Basis(d, degree, q_norm=q, include_bias=True).n_terms
    data = x, y[:, None], ot.JointDistribution([ot.Uniform(*ends) for ends in function.ranges])
    order = ot.HyperbolicAnisotropicEnumerateFunction(d, q)
    basis = ot.OrthogonalProductPolynomialFactory([ot.LegendreFactory()] * d, order)
    if method == "OMP":
        algorithm = SparseExpansion(*data, basis, size, "Cholesky", score)
    else:
        lars = ot.LeastSquaresStrategy(ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), score))
        algorithm = ot.FunctionalChaosAlgorithm(*data, ot.FixedStrategy(basis, size), lars)
    algorithm.run()
    return lambda points: np.ravel(algorithm.getResult().getMetaModel()(points))


PEERS: dict[str, Fitter] = {
    "OpenTURNS OMP": partial(openturns, "OMP"),
    "OpenTURNS LARS": partial(openturns, "LARS"),
    "LassoLarsCV": lasso,
}


def test_error(function: Function, predict: Predict) -> float:
    """The root mean square on new points, over the function's deviation."""
    x, y = function.sample(5000, seed=99)
    return np.sqrt(np.mean((predict(x) - y) ** 2)) / y.std()


def median_error(name: str, n: int, peer: str, degree: int, q: float, n_seeds: int = 5) -> float:
    return np.median([_error(name, n, peer, degree, q, seed) for seed in SEEDS[:n_seeds]])


@cache
def _error(name: str, n: int, peer: str, degree: int, q: float, seed: int) -> float:
    function = FUNCTIONS[name]
    return test_error(function, PEERS[peer](function, *function.sample(n, seed), degree, q))


def search(name: str, n: int) -> tuple[str, int, float]:
    """The peer, degree and q with the lowest test error. Each round gives the best more seeds."""
    d = len(FUNCTIONS[name].ranges)
    grid = {
        (max(p for p in range(1, 31) if Basis(d, p, q_norm=q).n_terms <= size * n), q)
        for q in (0.55, 0.75, 1)
        for size in (0.5, 1.5, 3, 6)
    }
    suited = sorted(grid, key=lambda each: median_error(name, n, "OpenTURNS OMP", *each, 1))[:3]
    field = [(peer, *each) for each in suited for peer in PEERS]
    finalists = sorted(field, key=lambda each: median_error(name, n, *each, 2))[:3]
    return min(finalists, key=lambda each: median_error(name, n, *each))


if __name__ == "__main__":
    print(search(sys.argv[1], int(sys.argv[2])))
