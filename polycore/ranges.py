"""`domain_of`: the interval that each input covers in a sample."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polycore.arrays import resolution, tables
from polycore.arrays.numpy_input import floats, is_on_gpu
from polycore.arrays.refusals import Origin
from polycore.terms.domains import Domain, widened
from polycore.terms.families import Family, Laguerre, check_family


def domain_of(x: ArrayLike, family: Family = "legendre") -> Domain:
    """The `domain=` that suits the rows x, (..., d): float64 arrays `(low, high)`, each (d,).

    It is each input's range. For Hermite it is the mean ± deviation, and for Laguerre it maps the
    least value to 0 and the mean to alpha + 1, as their weights have it. NaN and infinity are left
    out, and a constant input gets an interval around its value. x may be an array, a frame or a
    tensor.

    >>> polycore.domain_of([[2000, 5], [2025, 3], [2010, 9]])
    (array([2000.,    3.]), array([2025.,    9.]))
    >>> polycore.domain_of([[10], [30]], family="hermite")
    (array([10.]), array([30.]))
    """
    family = check_family(family)
    rows = floats("x", source := _on_host(x))
    if not rows.ndim or not rows.size:
        raise ValueError(f"x has shape {rows.shape}, expected (..., d) with at least one value")
    if rows.dtype == np.float64:  # which huge integers and times have become
        table = source if rows.ndim == 2 else np.reshape(source, (-1, rows.shape[-1]))
        resolution.check(resolution.spans_of(tables.read(Origin("x", table))))
    ends = [_interval(values, family) for values in np.moveaxis(rows, -1, 0)]
    return widened(*np.transpose(ends))


def _on_host(x: Any) -> ArrayLike:
    if hasattr(x, "detach"):  # NumPy refuses a torch tensor that has a gradient or is bfloat16
        x = x.detach().cpu()
        return (x.float() if x.element_size() < 4 else x).numpy(force=True)
    if is_on_gpu(x):
        raise ValueError("x is on a GPU, expected an array on the CPU; copy it there first")
    return x


def _interval(values: np.ndarray, family: Family) -> tuple[float, float]:
    values = values.astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 0.0
    low, high = values.min(), values.max()
    if isinstance(family, Laguerre):
        scale = (values - low).mean() / (family.alpha + 1)
        return low - scale, low + scale
    if family != "hermite" or low == high:
        return low, high
    unit = (values - low) / (high - low)  # whose squares cannot overflow
    mean, deviation = unit.mean(), unit.std()
    return low + (high - low) * (mean - deviation), low + (high - low) * (mean + deviation)
