"""scikit-learn estimators on polycore's kernels."""

from polycore.extras import requires

with requires("sklearn"):
    from polycore.adapters.sklearn.features import PolynomialFeatures
    from polycore.adapters.sklearn.regressor import CoefficientWarning, PolynomialRegressor

__all__ = ["CoefficientWarning", "PolynomialFeatures", "PolynomialRegressor"]
