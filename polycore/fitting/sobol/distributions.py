"""The distribution of an input, as the recurrence of its orthonormal polynomials."""

import math
import numbers
from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from polycore.arrays import tables, times
from polycore.arrays.refusals import BadType, Origin
from polycore.fitting.model import decimals
from polycore.fitting.sobol import quadrature
from polycore.fitting.sobol.quadrature import Density

_BULK = np.array([0.01, 0.5, 0.99])
_NEWER_METHODS = ("icdf", "logpdf", "cdf", "support")  # of `stats.Normal` and its kind


class Distribution(NamedTuple):
    """That of `loc + scale * z`. Keeping those apart keeps every digit at a large offset."""

    # z's recurrence up to a degree: as from `quadrature.lanczos`, but in decimals.
    standard: Callable[[int], np.ndarray]
    shape: Hashable  # equal only for the same z, so that inputs can share the work
    loc: float = 0.0
    scale: float | Decimal = 1.0

    def placed(self, standard: np.ndarray) -> np.ndarray:
        """The input's own recurrence, from z's."""
        a, b = standard * Decimal(self.scale)
        return np.array([a + Decimal(self.loc), b])


def uniform(low: float, high: float) -> Distribution:
    with decimals.precision(decimals.PAIR_DIGITS):
        return Distribution(_legendre, "uniform", low, Decimal(high) - Decimal(low))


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
        return Distribution(partial(_integrated, given, "icdf", {}, name), id(given))
    family = given.dist
    keys = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    shapes = dict(zip(keys, given.args, strict=False)) | given.kwds
    loc, scale = float(shapes.pop("loc", 0)), float(shapes.pop("scale", 1))
    if not math.isfinite(loc) or not math.isfinite(scale):
        raise ValueError(f"the distribution of {name} has invalid parameters")
    if type(family) in _CLASSICAL:
        standard = partial(_CLASSICAL[type(family)], **shapes)
    elif hasattr(family, "xk"):  # from `rv_discrete(values=...)`
        standard = partial(_listed, family.xk.astype(float), family.pk)
    elif type(family) is stats.rv_histogram and hasattr(family, "_hbins"):
        # The edges are private. Without them it is integrated, which refuses very many bins.
        standard = partial(_binned, family._hbins.astype(float), family.pdf)
    else:
        standard = partial(_integrated, family, "ppf", shapes, name)
    return Distribution(standard, given, loc, scale)


def _is_newer(given: object) -> bool:
    return not isinstance(given, type) and all(hasattr(given, each) for each in _NEWER_METHODS)


def _is_discrete(family: Any, median: float) -> bool:
    if isinstance(family, stats.rv_continuous | stats.rv_discrete):
        return isinstance(family, stats.rv_discrete)
    # Newer ones have both methods, but SciPy 1.17's `pmf` of a truncated one raises.
    return bool(family.logpdf(median) == np.inf and hasattr(family, "pmf") and family.pmf(median))


def _legendre(degree: int) -> np.ndarray:
    """On [0, 1]."""
    b = [e / Decimal(abs(16 * e * e - 4)).sqrt() for e in range(degree + 1)]
    return np.array([[Decimal("0.5")] * len(b), b])


def _hermite(degree: int) -> np.ndarray:
    return np.array([(Decimal(0), Decimal(e).sqrt()) for e in range(degree + 1)]).T


def _stieltjes_wigert(degree: int, s: float) -> np.ndarray:
    """Those of a lognormal, whose high moments come from beyond the range of float64."""
    q = (Decimal(float(s)) ** 2).exp()
    a = [q**e * ((q + 1) * q**e - 1) / q.sqrt() for e in range(degree + 1)]
    return np.array([a, [(q ** (3 * e - 2) * (q**e - 1)).sqrt() for e in range(degree + 1)]])


_CLASSICAL: dict[type, Callable[..., np.ndarray]] = {
    type(stats.uniform): _legendre,
    type(stats.norm): _hermite,
    type(stats.lognorm): _stieltjes_wigert,
}


def _listed(values: np.ndarray, probabilities: np.ndarray, degree: int) -> np.ndarray:
    center = values[probabilities.argmax()]
    return _about(center, quadrature.lanczos(values - center, np.sqrt(probabilities), degree)[0])


def _binned(edges: np.ndarray, pdf: Callable[[np.ndarray], np.ndarray], degree: int) -> np.ndarray:
    """Gauss's rule is exact in each bin."""
    places, weights = special.roots_sh_legendre(degree + 1)
    widths = np.diff(edges)
    masses = pdf(edges[:-1] + widths / 2) * widths
    center = edges[masses.argmax()]
    nodes = (edges[:-1, None] - center + np.outer(widths, places)).ravel()
    roots = np.sqrt(np.outer(masses, weights)).ravel()
    return _about(center, quadrature.lanczos(nodes, roots, degree)[0])


def _integrated(
    family: Any, quantile: str, shapes: dict[str, object], name: str, degree: int
) -> np.ndarray:
    def method(called: str) -> Callable[..., Any]:
        return partial(getattr(family, called), **shapes)

    try:
        with np.errstate(all="ignore"):
            low, center, high = method(quantile)(_BULK).tolist()
            if not math.isfinite(center):
                raise quadrature.RoughDensity
            is_discrete = _is_discrete(family, center)
            log = method("logpmf" if is_discrete else "logpdf")
            first, last = map(float, method("support")())
            spread = high - low if 0 < high - low < math.inf else 1.0
            density = Density(log, method("cdf"), (first, last), center, spread, is_discrete)
            return _about(center, quadrature.recurrence_of(density, degree))
    except quadrature.HeavyTail:
        raise ValueError(
            f"the distribution of {name} has too heavy a tail: the model has degree {degree} in "
            f"{name}, so its variance needs the moment of order {2 * degree}, which is infinite or "
            "too nearly so to compute. Truncate the distribution, or lower the degree."
        ) from None
    except quadrature.RoughDensity:
        raise ValueError(
            f"the density of {name}'s distribution cannot be integrated to 8 digits: it is noisy, "
            "has too many jumps, or does not add up to 1. Use a simpler one, or list its values "
            "with scipy.stats.rv_discrete(values=...)."
        ) from None


def _about(center: float, recurrence: np.ndarray) -> np.ndarray:
    a, b = decimals.from_floats(recurrence)
    return np.array([a + Decimal(center), b])
