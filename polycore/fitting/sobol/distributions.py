"""The distribution of an input, read from SciPy's objects."""

import math
import numbers
import warnings
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from polycore.arrays import tables, times
from polycore.arrays.refusals import BadType, Origin
from polycore.fitting.model import decimals
from polycore.fitting.sobol import quadrature
from polycore.fitting.sobol.quadrature import Function, Quadrature
from polycore.terms.families import Family, Jacobi, Laguerre

_NEWER_METHODS = ("icdf", "iccdf", "logpdf", "support")  # of `stats.Normal` and its kind
_WIDEST_COUNTED = 300  # between the quartiles: a wider discrete distribution is nearly continuous


class Distribution(NamedTuple):
    """That of `loc + scale * (center + z)`. Kept apart, they lose no digit to a large offset."""

    quadrature: Callable[[int], Quadrature]  # of z, for polynomials up to a degree
    center: float = 0.0
    loc: float = 0.0
    scale: float = 1.0

    def values(self, z: np.ndarray) -> np.ndarray:
        return self.loc + self.scale * (self.center + z)

    def recurrence(self, of_z: Quadrature) -> np.ndarray:
        """That of the input's own orthonormal polynomials, in decimals."""
        a, b = decimals.from_floats(of_z.recurrence)
        scale = Decimal(self.scale)
        return np.array([(a + Decimal(self.center)) * scale + Decimal(self.loc), b * scale])


def uniform(low: float, high: float) -> Distribution:
    return Distribution(_gauss_legendre, 1, low, high / 2 - low / 2)


@cache
def _gauss_legendre(degree: int) -> Quadrature:
    # Any count above the degree is exact. The spare points show where the variance lies.
    nodes, weights = special.roots_legendre(degree + 100)
    return quadrature.lanczos(nodes, weights, degree)


def assumed_by(family: Family, low: float, high: float) -> Distribution:
    """The distribution that a family stands for on a domain, which it maps to [-1, 1]."""
    if isinstance(family, Jacobi):
        standard = stats.beta(family.beta + 1, family.alpha + 1, -1, 2)
    elif isinstance(family, Laguerre):
        standard = stats.gamma(family.alpha + 1)
    elif family == "hermite":
        standard = stats.norm()
    else:
        return uniform(low, high)
    t, radius = read(standard, "the family"), high / 2 - low / 2
    return t._replace(loc=low / 2 + high / 2 + radius * t.loc, scale=radius * t.scale)


def read(given: Any, name: str) -> Distribution:
    """From one of SciPy's distributions, a number or a time. `name` is the input's, for errors."""
    if isinstance(given, times.TIME_TYPES):
        given = tables.read(Origin(f"dists for {name}", [given])).values[0]
    if isinstance(given, numbers.Real):
        if not math.isfinite(given):
            raise ValueError(f"dists fixes {name} at {given}; expected a finite number")
        return uniform(float(given), float(given))
    if isinstance(given, stats.rv_continuous | stats.rv_discrete):
        if given.numargs:
            raise BadType(
                f"the distribution of {name} lacks its parameters; write "
                f"{given.name}({given.shapes})"
            )
        given = given()
    is_frozen = isinstance(getattr(given, "dist", None), stats.rv_continuous | stats.rv_discrete)
    if not (is_frozen or _is_newer(given)):
        raise BadType(
            f"dists has {given!r} for {name}; expected a frozen scipy.stats distribution of one "
            "variable, such as norm(0, 1), or a number, or None"
        )
    with np.errstate(all="ignore"):
        low, high = given.support()
    if np.ndim(low):
        raise ValueError(
            f"the distribution of {name} has arrays for parameters; give a list of distributions, "
            "one for each input"
        )
    if not low <= high:
        raise ValueError(f"the distribution of {name} has invalid parameters")
    if not is_frozen:
        # These have `pmf` even if continuous, but only a discrete one has an infinite density.
        is_discrete = hasattr(given, "pmf") and given.logpdf(given.icdf(0.5)) == np.inf
        return _of(given.icdf, given.iccdf, given.pmf if is_discrete else None, (low, high))
    family = given.dist
    keys = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    shapes = dict(zip(keys, given.args, strict=False)) | given.kwds
    loc, scale = float(shapes.pop("loc", 0)), float(shapes.pop("scale", 1))
    if not math.isfinite(loc) or not math.isfinite(scale):
        raise ValueError(f"the distribution of {name} has invalid parameters")
    if hasattr(family, "xk"):  # from `rv_discrete(values=...)`
        center = float(family.xk[family.pk.argmax()])
        standard = Distribution(partial(quadrature.lanczos, family.xk - center, family.pk), center)
    else:
        lower, upper = partial(family.ppf, **shapes), partial(family.isf, **shapes)
        pmf = partial(family.pmf, **shapes) if isinstance(family, stats.rv_discrete) else None
        standard = _of(lower, upper, pmf, family.support(**shapes))
    return standard._replace(loc=loc, scale=scale)


def _is_newer(given: object) -> bool:
    return not isinstance(given, type) and all(hasattr(given, each) for each in _NEWER_METHODS)


def _of(
    lower: Function, upper: Function, pmf: Function | None, support: tuple[float, float]
) -> Distribution:
    """From its quantiles at each end, and its probabilities if it is discrete."""
    first, median, third = lower(np.array([0.25, 0.5, 0.75])).tolist()
    if pmf is not None and third - first <= _WIDEST_COUNTED:
        return Distribution(cache(partial(quadrature.of_integers, pmf, support, median)), median)
    if support[1] == np.inf:
        upper = partial(_until_stuck, upper)
    grain = 0 if pmf is None else 0.1 / (third - first)
    rule = partial(quadrature.of_quantiles, lower, upper, median, grain)
    return Distribution(cache(rule), median)


def _until_stuck(upper: Function, tails: np.ndarray) -> np.ndarray:
    """Where SciPy computes `ppf(1 - q)`, it gives one wrong value for every q below 1e-16."""
    quantiles = upper(tails)
    return np.where(quantiles == quantiles[-1], np.nan, quantiles)


def integrate(distribution: Distribution, degree: int, name: str) -> Quadrature:
    """Its quadrature for a model of this degree in the input `name`."""
    try:
        # SciPy warns of the far quantiles that it cannot give, which the rule leaves out.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return distribution.quadrature(degree)
    except quadrature.HeavyTail:
        raise ValueError(
            f"the distribution of {name} has too heavy a tail: the model has degree {degree} in "
            f"{name}, so its variance needs the moment of order {2 * degree}, which is infinite or "
            "too far out to compute. Fit on the input's quantiles, dist.cdf(x), truncate the "
            "distribution, or lower the degree."
        ) from None
    except quadrature.RoughQuantiles:
        raise ValueError(
            f"the distribution of {name} cannot be integrated to 3 digits, because its quantiles "
            "are noisy or jump too far. Use a simpler one, or list its values with "
            "scipy.stats.rv_discrete(values=...)."
        ) from None
