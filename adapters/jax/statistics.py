"""Accepting statistics, and deciding which arithmetic they need."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback
from jax.typing import ArrayLike

from polycore.adapters.jax.packing import Arithmetic, Statistics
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
) -> tuple[Statistics, Arithmetic]:
    """The arrays, and the arithmetic that they need."""
    if given is None:
        return (), Arithmetic.FLOAT32
    if len(given) != 2:
        raise ValueError(f"statistics has {len(given)} entries, expected (means, stds)")
    for name, each in zip(("means", "stds"), given, strict=True):
        check_shape(name, np.shape(each), (n_terms,))
    if any(isinstance(each, jax.core.Tracer) for each in given):
        arrays = tuple(jax.lax.stop_gradient(jnp.asarray(each, float)) for each in given)
        return arrays, Arithmetic.EITHER if has_float64() else Arithmetic.CHECKED_FLOAT32
    means, stds = (np.array(each, np.float64) for each in given)
    # XLA takes subnormal numbers for 0.
    is_valid = np.isfinite(means) & np.isfinite(stds) & (stds >= np.finfo(np.float64).tiny)
    _refuse(~is_valid, means, stds, "expected finite values, and a deviation above 2.2e-308")
    if has_float64():
        is_wide = exceeds_float32(means, stds).any()
        return (means, stds), Arithmetic.FLOAT64 if is_wide else Arithmetic.FLOAT32
    _check_float32_serves(means, stds)
    return (means.astype(np.float32), stds.astype(np.float32)), Arithmetic.FLOAT32


def checked_stds(means: jax.Array, stds: jax.Array) -> jax.Array:
    """`stds`, unless float32 cannot serve: only then is Python called, to raise the error."""

    def refuse(_: ExecutionContext, out: Buffer, *buffers: Buffer) -> None:
        np.asarray(out)[...] = np.asarray(buffers[1])
        _check_float32_serves(*np.broadcast_arrays(*map(np.asarray, buffers)))

    on_host = buffer_callback(refuse, jax.ShapeDtypeStruct(stds.shape, stds.dtype))
    is_lost = exceeds_float32(means, stds, MOST_LOSS).any()
    return jax.lax.cond(is_lost, on_host, lambda _, stds: stds, means, stds)


def _check_float32_serves(means: np.ndarray, stds: np.ndarray) -> None:
    is_lost = exceeds_float32(means, stds, MOST_LOSS)
    _refuse(is_lost, means, stds, f"which float32 cannot standardize. {ENABLE_X64}")


def _refuse(is_bad: np.ndarray, means: np.ndarray, stds: np.ndarray, reason: str) -> None:
    if is_bad.any():
        at = tuple(np.argwhere(is_bad)[0])
        raise ValueError(
            f"term {at[-1]} has mean {means[at]:g} and deviation {stds[at]:g}, {reason}"
        )
