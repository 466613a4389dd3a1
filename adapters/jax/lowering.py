"""The core's lowered form, in JAX's operations and with JAX's own derivatives of it."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from polycore import lowered
from polycore.adapters.jax.packing import Arithmetic, Job, Statistics, broadcast, sum_to
from polycore.derivatives import Call, Operand
from polycore.statistics.precision import exceeds_float32
from polycore.terms.plan import Plan


class _Primitives(lowered.Primitives):
    def constant(self, table: np.ndarray) -> jax.Array:
        return jnp.asarray(table)

    def take(self, values: jax.Array, index: np.ndarray) -> jax.Array:
        columns = values.at[..., index.astype(np.int32)]
        return columns.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def concatenate(self, parts: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.concatenate(parts, parts[0].ndim - 1)

    def ones_like(self, values: jax.Array) -> jax.Array:
        return jnp.ones_like(values)

    def divisor(self, stds: jax.Array) -> jax.Array:
        return jnp.maximum(stds, jnp.finfo(self.dtype).tiny)

    def linear(self, values: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.einsum("...p,kp->...k", values, weights, precision="highest")


def with_arithmetic(
    compute: Callable[[Call, Statistics], jax.Array], job: Job, arrays: Sequence[jax.Array]
) -> jax.Array:
    """`compute` in the float type that the statistics need, rounded once to that of x."""
    dtype = arrays[0].dtype

    def compute_in(arithmetic: str) -> jax.Array:
        return compute(*job.unpack([each.astype(arithmetic) for each in arrays])).astype(dtype)

    if dtype == jnp.float64 or job.arithmetic == Arithmetic.FLOAT64:
        return compute_in("float64")
    if job.arithmetic == Arithmetic.EITHER:
        wide, narrow = partial(compute_in, "float64"), partial(compute_in, "float32")
        return jax.lax.cond(exceeds_float32(*arrays[-2:]).any(), wide, narrow)
    return compute_in("float32")


def along_directions(plan: Plan, call: Call, statistics: Statistics) -> jax.Array:
    """The terms or their weighted sums, where only x and the vectors have leading axes."""
    if not call.directions:
        primitives = _Primitives(call.x.dtype.name, is_compiled=True)
        return lowered.compute(primitives, plan, call, statistics or None)
    *others, last = call.directions

    def along_others(x: jax.Array) -> jax.Array:
        return along_directions(plan, call._replace(x=x, directions=tuple(others)), statistics)

    return jax.jvp(along_others, (call.x,), (last.vectors,))[1]


def _forward(job: Job, call: Call, statistics: Statistics) -> jax.Array:
    """`along_directions` of arrays that broadcast, each used at its own size."""
    job, arrays = job.pack(call._replace(by=Operand.COTANGENT, cotangent=None), statistics)

    def over_axes(rank: int, *arrays: jax.Array) -> jax.Array:
        if not rank:
            return along_directions(job.plan, *job.unpack(arrays))
        [size] = jnp.broadcast_shapes(*(array.shape[:1] for array in arrays))
        axes = tuple(0 if array.shape[0] == size else None for array in arrays)
        own = [
            array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(partial(over_axes, rank - 1), axes)(*own)

    return over_axes(len(job.leading), *arrays)


def lower(job: Job, *arrays: jax.Array) -> jax.Array:
    """The job's result. XLA merges what the jobs of one computation repeat."""
    leading, shape = job.broadcast_shape(arrays), job.result_shape(arrays)

    def compute(call: Call, statistics: Statistics) -> jax.Array:
        if call.by == Operand.COTANGENT:
            return sum_to(broadcast(_forward(job, call, statistics), leading), job.leading)

        def linear_map(tangent: jax.Array) -> jax.Array:
            pushed = call.pushed_forward(call.by, tangent)
            return broadcast(_forward(job, pushed, statistics), leading)

        pull_back = jax.vjp(linear_map, jnp.zeros_like(call.x, shape=shape))[1]
        return pull_back(broadcast(call.cotangent, leading))[0]

    return with_arithmetic(compute, job, arrays)
