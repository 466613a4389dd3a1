"""Turning a basis and its statistics into operands, and refusing those that x cannot be used with.

The values of traced state are known only when the program runs. If they are unusable, the
deviations become NaN, so the result is NaN on every device, and a CPU raises an error as well.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from polycore.adapters.jax import internals
from polycore.adapters.jax.basis_arrays import BasisArrays, has_float64
from polycore.adapters.jax.packing import State
from polycore.arrays.checks import check_shape
from polycore.arrays.dtypes import HALVES
from polycore.basis import Basis
from polycore.standardizer import Standardizer, basis_of
from polycore.statistics.precision import MOST_LOSS, domain_exceeds_float32, exceeds_float32
from polycore.terms.domains import check_resolved, is_unresolved
from polycore.terms.pieces import in_pieces

_ENABLE_X64 = 'Call jax.config.update("jax_enable_x64", True), or center and scale x first'
_FAR_DOMAIN = f"float32 cannot tell x's values apart in a domain so far from 0. {_ENABLE_X64}"


class Accepted(NamedTuple):
    basis: Basis
    state: State
    refusal: str = ""  # what NaN in the deviations would mean


def accept_basis(
    basis: Basis | Standardizer | BasisArrays,
    statistics: Sequence[ArrayLike] | None,
    given: np.dtype,
    operand: np.dtype,
) -> Accepted:
    """The operands for an x that is `given` in one type and expanded in another."""
    if statistics is not None and isinstance(basis, Standardizer | BasisArrays):
        kind = type(basis).__name__
        raise ValueError(f"a {kind} has statistics of its own; pass its `basis` with others")
    if isinstance(basis, BasisArrays):
        if _is_traced(jax.tree.leaves(basis)):
            return _accept_traced_arrays(basis, given)
        statistics, basis = (basis.means, basis.stds), basis.basis
    elif isinstance(basis, Standardizer):
        if internals.keeps_constants():
            # JAX has no way to drop only the traces that hold the statistics.
            basis.after_next_update(jax.clear_caches)
        statistics = basis.statistics and basis.statistics[:2]
    basis = basis_of(basis)
    domain = _accept_domain(basis, given, has_float64())
    if statistics is None:
        return Accepted(basis, State(domain))
    if len(statistics) != 2:
        raise ValueError(f"statistics has {len(statistics)} entries, expected (means, stds)")
    for name, each in zip(("means", "stds"), statistics, strict=True):
        check_shape(name, np.shape(each), (basis.n_terms,))
    if _is_traced(statistics):
        means, stds = (jax.lax.stop_gradient(jnp.asarray(each, float)) for each in statistics)
        return guarded(basis, State(domain, means, stds), {})
    return Accepted(basis, State(domain, *_accept_statistics(statistics, operand)))


def _is_traced(arrays: Sequence[ArrayLike]) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in arrays)


@lru_cache(maxsize=64)
def _accept_domain(basis: Basis, given: np.dtype, is_x64: bool) -> np.ndarray | None:
    if basis.intervals is None:
        return None
    ends = basis.intervals.ends
    check_resolved(given.name, ends, basis.plan.inputs)
    if is_x64:
        return in_pieces(ends)
    # Even float32 x is refused, because `jit` and `jnp.asarray` narrow float64 without a word.
    if domain_exceeds_float32(basis.plan, MOST_LOSS, ends):
        raise ValueError(_FAR_DOMAIN)
    return in_pieces(ends).astype(np.float32)


def _accept_statistics(statistics: Sequence[ArrayLike], operand: np.dtype) -> list[np.ndarray]:
    """The means and deviations, in the float type that the call is to compute in."""
    means, stds = (np.array(each, np.float64) for each in statistics)

    def refuse(is_bad: np.ndarray, reason: str) -> None:
        for at in np.flatnonzero(is_bad)[:1]:
            raise ValueError(
                f"term {at} has mean {means[at]:g} and deviation {stds[at]:g}, {reason}"
            )

    # XLA takes subnormal numbers for 0.
    is_valid = np.isfinite(means) & np.isfinite(stds) & (stds >= np.finfo(np.float64).tiny)
    refuse(~is_valid, "expected finite values, and a deviation above 2.2e-308")
    if not has_float64():
        is_lost = exceeds_float32(means, stds, MOST_LOSS)
        refuse(is_lost, f"which float32 cannot standardize by. {_ENABLE_X64}")
    elif operand == np.float64 or exceeds_float32(means, stds).any():
        return [means, stds]
    return [means.astype(np.float32), stds.astype(np.float32)]


def _accept_traced_arrays(arrays: BasisArrays, given: np.dtype) -> Accepted:
    basis, is_foreign, domain, statistics = arrays.in_trace()
    low, high = domain[0][:, basis.plan.inputs.astype(np.int32)]
    faults = {f"the BasisArrays were saved with other terms than {basis}": is_foreign}
    if given.name in HALVES:
        fault = f"x has dtype {given.name}, which cannot tell apart the values in the domain"
        faults[fault] = is_unresolved(given.name, low, high)
    if not has_float64():
        faults[_FAR_DOMAIN] = abs(low + high) > (high - low) * 2**MOST_LOSS
    return guarded(basis, State(domain, *statistics.sum(0)), faults)


def guarded(basis: Basis, state: State, faults: dict[str, jax.Array]) -> Accepted:
    """Marks traced state as unusable if any of the faults holds, or if float32 cannot serve it."""
    if not has_float64():
        fault = f"float32 cannot standardize by these statistics. {_ENABLE_X64}"
        faults = faults | {fault: exceeds_float32(state.means, state.stds, MOST_LOSS)}
    if faults:
        is_unusable = reduce(or_, map(jnp.any, faults.values()))
        state = state._replace(stds=jnp.where(is_unusable, jnp.nan, state.stds))
    return Accepted(basis, state, "; or ".join(faults))
