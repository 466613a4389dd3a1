"""scikit-learn estimators on polycore's kernels."""

from polycore.extras import requires

with requires("sklearn"):
    from polycore.adapters.sklearn.features import PolynomialFeatures
    from polycore.adapters.sklearn.fitted import CoefficientWarning
    from polycore.adapters.sklearn.regressor import PolynomialRegressor
    from polycore.adapters.sklearn.regressor_cv import PolynomialRegressorCV
    from polycore.adapters.sklearn.selector import SparsePolynomialRegressor
    from polycore.fitting.sobol.indices import SobolIndices

__all__ = [
    "CoefficientWarning",
    "PolynomialFeatures",
    "PolynomialRegressor",
    "PolynomialRegressorCV",
    "SobolIndices",
    "SparsePolynomialRegressor",
]
