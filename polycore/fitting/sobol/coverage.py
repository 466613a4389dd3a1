"""Whether a model's variance comes from places that its sample covers.

A polynomial of degree p that errs by e over an interval may err by e T_p(t) at t half-widths from
its middle, where T_p is Chebyshev's polynomial. So a fit is trusted as far as that stays below the
target's own deviation: a noisy fit barely beyond its sample, and an exact one almost everywhere.
Its values are held to the target's range in the same way, which also catches the empty corners
between correlated inputs.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from polycore.fitting.model.fitted import Model
from polycore.fitting.sobol.distributions import Distribution
from polycore.fitting.sobol.quadrature import Quadrature

_DRAWS = 2**13  # they measure a share of 5% to within about a fifth of it
_MOST_UNCOVERED = 0.05  # a share of the variance, and so the most by which it can move an index
_LEAST_REACH = 1.5  # in half-widths: even a noisy fit must allow for the tails of its own inputs
# A target with a long tail rightly leaves its range, so its reach is at least that of a cubic.
_CUBIC = 3
_DEVIATIONS = 3  # in half of a typical target's range

Inputs = Mapping[int, tuple[Distribution, Quadrature]]


def check(
    model: Model, inputs: Inputs, means: np.ndarray, errors: np.ndarray, names: Sequence[str]
) -> None:
    """Refuses distributions under which too much of a target's variance is extrapolation.

    Args:
        model: the fit.
        inputs: the distribution of each input that its terms hold.
        means: (k,), its means under those, or NaN for a target that has no variance.
        errors: (k,), its root mean square errors, or infinity where they are not known.
        names: of all the inputs, for the message.
    """
    x, weights = _draw(model, inputs)
    degrees = np.zeros(len(names))
    degrees[list(inputs)] = [len(quadrature.masses) - 1 for _, quadrature in inputs.values()]
    with np.errstate(all="ignore"):
        values = model.predict(x)
        distances = _distances(x, model.x_range)
        for target in np.flatnonzero(np.isfinite(means) & (errors > 0)).tolist():
            y, y_range = values[:, target], model.y_range[:, target]
            precision = np.ptp(y_range / 2) / (_DEVIATIONS * errors[target])
            is_outside = distances > _reach(precision, degrees)
            is_wild = ~(_distances(y, y_range) <= _reach(precision, degrees.max().clip(1, _CUBIC)))
            parts = (y - means[target]) * np.sqrt(weights)
            parts = (parts / abs(parts).max()) ** 2
            share = parts @ (is_wild | is_outside.any(axis=1)) / parts.sum()
            if share > _MOST_UNCOVERED or not np.isfinite(y).all():
                blame = parts @ is_outside
                cause = names[blame.argmax()] if blame.max() > share * parts.sum() / 2 else None
                raise ValueError(_message(share, cause, target if len(means) > 1 else None))


def _draw(model: Model, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their weights, by importance sampling.

    A polynomial's variance may lie in tails that plain sampling never visits. So about two inputs
    in each row are drawn in proportion to the squares of their orthonormal polynomials.
    """
    random, tilt = np.random.default_rng(0), 2 / max(len(inputs), 4)
    x, weights = np.tile(model.x_range[0], (_DRAWS, 1)), np.ones(_DRAWS)
    for column, (distribution, (nodes, masses, _)) in inputs.items():
        chances = (1 - tilt) * masses[0] + tilt * masses.sum(axis=0) / masses.sum()
        # Evenly spaced draws in a random order make a Latin hypercube.
        drawn = np.searchsorted(chances.cumsum(), (np.arange(_DRAWS) + 0.5) / _DRAWS)
        drawn = random.permutation(drawn)
        x[:, column] = distribution.values(nodes)[drawn]
        weights *= masses[0, drawn] / chances[drawn]
    return x, weights


def _distances(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """From the middle of each range, in half-widths."""
    low, high = ends / 2
    return abs(values - (low + high)) / (high - low)


def _reach(precision: float, degrees: np.ndarray) -> np.ndarray:
    """The t at which T_p(t) equals the precision, for each degree p."""
    return np.fmax(np.cosh(np.arccosh(np.fmax(precision, 1)) / degrees), _LEAST_REACH)


def _message(share: float, cause: str | None, target: int | None) -> str:
    whose = "the model's variance" if target is None else f"the variance of target {target}"
    amount = f"{share:.0%}" if np.isfinite(share) else "most"
    place = (
        f"values of {cause} far beyond its training range"
        if cause
        else "places where it predicts far beyond the training targets"
    )
    return (
        f"under these distributions, {amount} of {whose} comes from {place}, so its indices would "
        "not be those of your function. For independent inputs, fit on their quantiles, "
        "dist.cdf(x), with SparsePolynomialRegressor(domain=(0, 1)), and call sobol_indices() on "
        "that. Otherwise give distributions that stay where the data are, or lower the degree."
    )
