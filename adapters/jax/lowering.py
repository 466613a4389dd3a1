"""The core's lowered form, in JAX's operations and with JAX's own derivatives of it."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from polycore import lowered
from polycore.adapters.jax.packing import JaxJob, State, broadcast, sum_to
from polycore.derivatives import Call, Operand, pays_for_kernels
from polycore.kernels.interface import Intervals
from polycore.terms.plan import Plan


class _JaxPrimitives(lowered.Primitives):
    def constant(self, table: np.ndarray) -> jax.Array:
        return jnp.asarray(table)

    def take(self, values: jax.Array, index: np.ndarray) -> jax.Array:
        columns = values.at[..., index.astype(np.int32)]
        return columns.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def concatenate(self, parts: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.concatenate(parts, parts[0].ndim - 1)

    def ones_like(self, values: jax.Array) -> jax.Array:
        return jnp.ones_like(values)

    def split(self, pieces: jax.Array) -> tuple[jax.Array, jax.Array]:
        pieces = pieces.astype(self.dtype)
        if self.dtype == "float64":
            return pieces.sum(0), jnp.zeros_like(pieces[0])
        return pieces[0], pieces[1:].sum(0)

    def divisor(self, stds: jax.Array) -> jax.Array:
        return jnp.maximum(stds, jnp.finfo(self.dtype).tiny)

    def linear(self, values: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.einsum("...p,kp->...k", values, weights, precision="highest")


def _widened(job: JaxJob, arrays: Sequence[jax.Array]) -> tuple[Call, State]:
    """The arrays in float32, or in float64 if x or the statistics are."""
    call, state = job.unpack(arrays)
    is_wide = any(each is not None and each.dtype == jnp.float64 for each in (call.x, state.means))
    return job.unpack([each.astype("float64" if is_wide else "float32") for each in arrays])


def _along_directions(plan: Plan, is_brief: bool, call: Call, state: State) -> jax.Array:
    """The terms or their weighted sums, where only x and the vectors have leading axes."""
    if not call.directions:
        primitives = _JaxPrimitives(call.x.dtype.name, is_compiled=True, is_brief=is_brief)
        statistics = None if state.means is None else (state.means, state.stds)
        domain = None if state.domain is None else Intervals(state.domain)
        return lowered.compute(primitives, plan, call, statistics, domain)
    *others, last = call.directions

    def along_others(x: jax.Array) -> jax.Array:
        return _along_directions(
            plan, is_brief, call._replace(x=x, directions=tuple(others)), state
        )

    return jax.jvp(along_others, (call.x,), (last.vectors,))[1]


@partial(jax.jit, static_argnames="job", inline=True)
def plain(*arrays: jax.Array, job: JaxJob) -> jax.Array:
    """The result of a user's own call, in which only x has leading axes."""
    return _along_directions(job.plan, False, *_widened(job, arrays)).astype(arrays[0].dtype)


def _forward(job: JaxJob, call: Call, state: State) -> jax.Array:
    """`_along_directions` of arrays that broadcast, each used at its own size."""
    job, arrays = job.pack(call._replace(by=Operand.COTANGENT, cotangent=None), state)
    # XLA maps a traced domain again for every slice, so on little work gathers take half the time.
    rows = math.prod(job.broadcast_shape(arrays))  # an export may leave it open
    is_small = isinstance(rows, int) and not pays_for_kernels(rows, job.plan.n_terms)
    is_brief = is_small and job.is_domain_traced

    def over_axes(rank: int, *arrays: jax.Array) -> jax.Array:
        if not rank:
            return _along_directions(job.plan, is_brief, *job.unpack(arrays))
        [size] = jnp.broadcast_shapes(*(array.shape[:1] for array in arrays))
        axes = tuple(0 if array.shape[0] == size else None for array in arrays)
        own = [
            array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(partial(over_axes, rank - 1), axes)(*own)

    return over_axes(len(job.leading), *arrays)


def lower(*arrays: jax.Array, job: JaxJob) -> jax.Array:
    """The result of any job. XLA merges what the jobs of one computation repeat."""
    leading, (call, state) = job.broadcast_shape(arrays), _widened(job, arrays)
    if call.by == Operand.COTANGENT:
        result = sum_to(broadcast(_forward(job, call, state), leading), job.leading)
        return result.astype(arrays[0].dtype)

    def linear_map(tangent: jax.Array) -> jax.Array:
        return broadcast(_forward(job, call.pushed_forward(call.by, tangent), state), leading)

    pull_back = jax.vjp(linear_map, jnp.zeros_like(call.x, shape=job.result_shape(arrays)))[1]
    return pull_back(broadcast(call.cotangent, leading))[0].astype(arrays[0].dtype)
