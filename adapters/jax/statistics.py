"""Accepting statistics, and deciding which arithmetic they need."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from polycore.adapters.jax.jobs import Statistics
from polycore.arrays.checks import check_shape
from polycore.standardizer import Standardizer
from polycore.statistics.precision import MOST_LOSS, exceeds_float32

ENABLE_X64 = 'Call jax.config.update("jax_enable_x64", True), or center and scale x first.'


def has_float64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def statistics_of(standardizer: Standardizer) -> tuple[np.ndarray, np.ndarray] | None:
    """Its present statistics."""
    # A trace keeps them as constants, and JAX has no way to drop only the traces that do.
    if isinstance(jax.lax.full((), 0), jax.core.Tracer):
        standardizer.after_next_update(jax.clear_caches)
    statistics = standardizer.statistics
    return None if statistics is None else (statistics.means, statistics.stds)


def accept_statistics(
    given: Sequence[ArrayLike] | None, n_terms: int
) -> tuple[Statistics, bool | None]:
    """The arrays, and whether they need float64: None if their values are not known yet."""
    if given is None:
        return (), False
    if len(given) != 2:
        raise ValueError(f"statistics has {len(given)} entries, expected (means, stds)")
    for name, each in zip(("means", "stds"), given, strict=True):
        check_shape(name, np.shape(each), (n_terms,))
    if any(isinstance(each, jax.core.Tracer) for each in given):
        arrays = tuple(jax.lax.stop_gradient(jnp.asarray(each, float)) for each in given)
        return arrays, None if has_float64() else False
    means, stds = (np.array(each, np.float64) for each in given)
    # XLA takes subnormal numbers for 0.
    is_valid = np.isfinite(means) & np.isfinite(stds) & (stds >= np.finfo(np.float64).tiny)
    _refuse(~is_valid, means, stds, "expected finite values, and a deviation above 2.2e-308")
    if has_float64():
        return (means, stds), bool(exceeds_float32(means, stds).any())
    is_lost = exceeds_float32(means, stds, MOST_LOSS)
    _refuse(is_lost, means, stds, f"which float32 cannot standardize. {ENABLE_X64}")
    return (means.astype(np.float32), stds.astype(np.float32)), False


def _refuse(is_bad: np.ndarray, means: np.ndarray, stds: np.ndarray, reason: str) -> None:
    if is_bad.any():
        at = is_bad.argmax()
        raise ValueError(f"term {at} has mean {means[at]:g} and deviation {stds[at]:g}, {reason}")
