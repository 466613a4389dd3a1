"""`expand` and `evaluate`: checking their arguments, and choosing their float types."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from polycore.adapters.jax import lowering
from polycore.adapters.jax.basis_arrays import BasisArrays, has_float64
from polycore.adapters.jax.packing import JaxJob, State
from polycore.adapters.jax.primitive import bind
from polycore.adapters.jax.state import Accepted, accept_basis, guarded
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import not_real, operand_dtype
from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.polynomial import Polynomial
from polycore.standardizer import Standardizer


def expand(
    x: ArrayLike,
    basis: Basis | Standardizer | BasisArrays,
    *,
    statistics: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
    lowered: bool = False,
) -> jax.Array:
    """The terms of x, under any transformation: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype.
        basis: the terms; or a `Standardizer` or `BasisArrays`, for its standardized terms.
        statistics: `(means, stds)`, two (P,) arrays to standardize a `Basis` by. They may be
            traced, and are not differentiated.
        dtype: the result's type for integer and boolean input; JAX's default float type if None.
        lowered: use only JAX's own operations. That is chosen for you for small work, at export
            and on other devices than the CPU.

    >>> expand([2.0, 3.0], polycore.Basis(2, 2)).tolist()
    [2.0, 3.0, 4.0, 6.0, 9.0]
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}, expected a float type")
    points = _accept("x", x)
    result = _float_type(dtype if dtype is not None and _holds_integers(x) else points.dtype)
    operand = _operand_type(points, result)
    accepted = accept_basis(basis, statistics, points.dtype, operand)
    return _cast(_apply(accepted, points, None, operand, lowered), result)


def evaluate(
    x: ArrayLike,
    basis: Basis | Standardizer | BasisArrays | Polynomial,
    coef: ArrayLike | None = None,
    *,
    statistics: Sequence[ArrayLike] | None = None,
    lowered: bool = False,
) -> jax.Array:
    """`expand(x, basis) @ coef`: coef (P,) -> (...), and (P, k) -> (..., k).

    It is differentiable in x and in `coef`, and its kernels never hold the terms. The result has
    the wider of the two float types. The other arguments are those of `expand`.

    A `polycore.Polynomial` stands for both the basis and `coef`, and adds its intercept. Without
    x64, one that float32 cannot evaluate to its own precision is refused.

    >>> evaluate([[2.0, 3.0]], polycore.Basis(2, 2), [1, 0, 0, 0, 2]).tolist()
    [20.0]
    """
    if isinstance(basis, Polynomial):
        if coef is not None or statistics is not None:
            raise TypeError("a Polynomial has its own coef and statistics, so give neither")
        p = basis if has_float64() else _in_float32(basis, id(basis))
        return evaluate(x, p.basis, p.coef, lowered=lowered) + p.intercept
    if coef is None:
        raise TypeError("coef is missing; only a Polynomial has its own")
    x, coef = _accept("x", x), _accept("coef", coef)
    result = _float_type(jnp.result_type(x, coef))
    operand = _operand_type(x, result, is_weighted=True)
    accepted = accept_basis(basis, statistics, x.dtype, operand)
    n_terms = accepted.basis.n_terms
    if coef.ndim not in (1, 2) or coef.shape[0] != n_terms:
        raise ValueError(f"coef has shape {coef.shape}, expected ({n_terms},) or ({n_terms}, k)")
    weights = _cast(coef[None] if coef.ndim == 1 else coef.T, operand)
    out = _cast(_apply(accepted, x, weights, operand, lowered), result)
    return out[..., 0] if coef.ndim == 1 else out


@lru_cache(maxsize=16)
def _in_float32(p: Polynomial, identity: int) -> Polynomial:
    """Checking the rounding is slow. Equal polynomials may differ in the ranges that it uses."""
    return p.astype(np.float32)


def expand_by_weights(
    x: jax.Array,
    basis: Basis,
    domain: jax.Array,
    statistics: Sequence[jax.Array],
    dtype: str,
    lowered: bool,
) -> jax.Array:
    """The terms as `dtype`, for a Keras layer, which holds the domain in pieces and checks it."""
    x, result = _accept("x", x), _float_type(dtype)
    # `stateless_call` takes weights that the layer has not seen.
    accepted = guarded(basis, State(*map(jax.lax.stop_gradient, (domain, *statistics))), {})
    return _cast(_apply(accepted, x, None, _operand_type(x, result), lowered), result)


def _has_arrays(given: ArrayLike) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))


def _accept(name: str, given: ArrayLike) -> jax.Array | np.ndarray:
    """JAX would wrap a host array's long integers, so those become floats first."""
    if not _has_arrays(given):
        return floats(name, given)
    array = given if isinstance(given, jax.Array) else jnp.asarray(given)
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise not_real(name, array.dtype)
    return array


def _holds_integers(given: ArrayLike) -> bool:
    dtype = jnp.asarray(given).dtype if _has_arrays(given) else np.asarray(given).dtype
    return dtype.kind in "biu"


def _operand_type(x: jax.Array, result: np.dtype, is_weighted: bool = False) -> np.dtype:
    return _float_type(operand_dtype("x", x.dtype.name, result.name, is_weighted))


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
    accepted: Accepted, x: jax.Array, weights: jax.Array | None, operand: np.dtype, lowered: bool
) -> jax.Array:
    basis, state, refusal = accepted
    check_points(x.shape, basis.n_features)
    call = Call(Operand.COTANGENT, _cast(x, operand), weights)
    is_traced = isinstance(state.domain, jax.core.Tracer)
    job, arrays = JaxJob(basis.plan, x.shape[:-1], refusal, is_traced).pack(call, state)
    # With explicit axes, shardings are part of every type, and only JAX's operations carry them.
    if lowered or any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays):
        return lowering.plain(*arrays, job=job)
    arrays[1:] = [array.reshape((1,) * len(job.leading) + array.shape) for array in arrays[1:]]
    return bind(job, *job.unpack(_varying_alike(arrays)))
