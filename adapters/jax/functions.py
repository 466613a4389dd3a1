"""`expand` and `evaluate`: checking their arguments, and choosing their float types."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from polycore.adapters.jax import lowering
from polycore.adapters.jax.packing import Job
from polycore.adapters.jax.primitive import bind
from polycore.adapters.jax.statistics import (
    ENABLE_X64,
    accept_statistics,
    has_float64,
    statistics_of,
)
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import not_real, operand_dtype
from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.standardizer import Standardizer
from polycore.statistics.precision import MOST_LOSS, domain_exceeds_float32
from polycore.terms.plan import Plan


def expand(
    x: ArrayLike,
    basis: Basis | Standardizer,
    *,
    statistics: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
    lowered: bool = False,
) -> jax.Array:
    """The terms of x, under any transformation: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype; integers and booleans give JAX's default float type.
        basis: the terms, or a `Standardizer` for its standardized terms.
        statistics: `(means, stds)`, two (P,) arrays to standardize a `Basis` by. They may be
            traced, and are not differentiated.
        dtype: another float type for the result, which is rounded to it once.
        lowered: use only JAX's own operations. That is chosen for you for small work, at export
            and on other devices than the CPU.

    >>> expand([2.0, 3.0], polycore.Basis(2, 2)).tolist()
    [2.0, 3.0, 4.0, 6.0, 9.0]
    """
    plan, statistics = _accept_basis(basis, statistics)
    x = _accept_points(x, plan)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}, expected a float type")
    result = _float_type(x.dtype if dtype is None else dtype)
    return _apply(plan, x, None, statistics, result, lowered)


def evaluate(
    x: ArrayLike,
    basis: Basis | Standardizer,
    coef: ArrayLike,
    *,
    statistics: Sequence[ArrayLike] | None = None,
    lowered: bool = False,
) -> jax.Array:
    """`expand(x, basis) @ coef`: coef (P,) -> (...), and (P, k) -> (..., k).

    It is differentiable in x and in `coef`, and its kernels never hold the terms. The result has
    the wider of the two float types. The other arguments are those of `expand`.

    >>> evaluate([[2.0, 3.0]], polycore.Basis(2, 2), [1, 0, 0, 0, 2]).tolist()
    [20.0]
    """
    plan, statistics = _accept_basis(basis, statistics)
    x, coef = _accept_points(x, plan), _accept("coef", coef)
    if coef.ndim not in (1, 2) or coef.shape[0] != plan.n_terms:
        raise ValueError(
            f"coef has shape {coef.shape}, expected ({plan.n_terms},) or ({plan.n_terms}, k)"
        )
    weights, result = coef[None] if coef.ndim == 1 else coef.T, jnp.result_type(x, coef)
    out = _apply(plan, x, weights, statistics, _float_type(result), lowered)
    return out[..., 0] if coef.ndim == 1 else out


def _accept_basis(
    basis: object, statistics: Sequence[ArrayLike] | None
) -> tuple[Plan, Sequence[ArrayLike] | None]:
    if isinstance(basis, Basis):
        return basis.plan, statistics
    if not isinstance(basis, Standardizer):
        raise TypeError(
            f"basis is a {type(basis).__name__}, expected a polycore.Basis or Standardizer"
        )
    if statistics is not None:
        raise ValueError("a Standardizer has statistics of its own; pass its `basis` with others")
    return basis.plan, statistics_of(basis)


def _accept(name: str, given: ArrayLike) -> jax.Array | np.ndarray:
    """JAX would wrap a host array's long integers, so those become floats first."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)):
        return floats(name, given)
    array = given if isinstance(given, jax.Array) else jnp.asarray(given)
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise not_real(name, array.dtype)
    return array


def _accept_points(given: ArrayLike, plan: Plan) -> jax.Array | np.ndarray:
    x = _accept("x", given)
    check_points(x.shape, plan.n_features)
    if (
        not has_float64()
        and plan.derived(domain_exceeds_float32, MOST_LOSS)
        and operand_dtype("x", x.dtype.name, "float32") == "float64"
    ):
        raise ValueError(
            f"x has dtype {x.dtype}, and float32 would lose its place in a domain so far from 0. "
            + ENABLE_X64
        )
    return x


def _float_type(dtype: DTypeLike) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype if jnp.issubdtype(dtype, jnp.floating) else float)


def _cast(array: ArrayLike, dtype: np.dtype) -> jax.Array:
    is_done = isinstance(array, jax.Array) and array.dtype == dtype
    return array if is_done else jnp.asarray(array, dtype)


def _varying_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Within `shard_map`, a primitive's operands must all vary over the same mesh axes."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*axes)
    return [
        array if own == every else jax.lax.pcast(array, tuple(every - own), to="varying")
        for array, own in zip(arrays, axes, strict=True)
    ]


def _apply(
    plan: Plan,
    x: ArrayLike,
    weights: ArrayLike | None,
    given_statistics: Sequence[ArrayLike] | None,
    result: np.dtype,
    is_forced: bool,
) -> jax.Array:
    statistics, arithmetic = accept_statistics(given_statistics, plan.n_terms)
    dtype = _float_type(operand_dtype("x", x.dtype.name, result.name, weights is not None))
    call = Call(
        Operand.COTANGENT, _cast(x, dtype), None if weights is None else _cast(weights, dtype)
    )
    job, arrays = Job(plan, x.shape[:-1], arithmetic, is_forced).pack(call, statistics)
    if any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays):
        # Shardings are then part of every type, and JAX's own operations know how to carry them.
        compute = partial(lowering.along_directions, plan)
        return _cast(lowering.with_arithmetic(compute, job, arrays), result)
    arrays[1:] = [array.reshape((1,) * len(job.leading) + array.shape) for array in arrays[1:]]
    return _cast(bind(job, *job.unpack(_varying_alike(arrays))), result)
