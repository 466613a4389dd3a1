"""Running the CPU's kernels on XLA's own buffers."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from polycore import derivatives, operations
from polycore.adapters.jax import internals
from polycore.adapters.jax.packing import JaxJob, Shape, broadcast, sum_to
from polycore.arrays.memory import prefer_huge_pages
from polycore.arrays.spaces import HOST
from polycore.derivatives import Operand, pays_for_kernels
from polycore.kernels.interface import MOST_DIRECTIONS, Intervals, Statistics, Terms
from polycore.terms.pieces import joined

# XLA fuses a recurrence with no products of inputs so well that the kernels win only on this many
# times more terms, where the output is large enough for huge pages.
_RECURRENCE_DISCOUNT = 2**5


def _row_shape(job: JaxJob, arrays: Sequence[jax.Array]) -> Shape:
    """The leading axes, with 1 for those along which the weights or the state differ."""
    call, state = job.unpack(arrays)
    shapes = [each.shape for each in (call.weights, *state) if each is not None]
    shapes += [job.leading] if job.by == Operand.WEIGHTS else []
    sizes = enumerate(job.broadcast_shape(arrays))
    return tuple(size if all(shape[axis] == 1 for shape in shapes) else 1 for axis, size in sizes)


def suits_kernels(job: JaxJob, arrays: Sequence[jax.Array]) -> bool:
    call, _ = job.unpack(arrays)
    rows = math.prod(_row_shape(job, arrays))
    if job.plan.options.most_inputs == 1 and call.weights is None and job.by != Operand.WEIGHTS:
        rows = math.ceil(rows / _RECURRENCE_DISCOUNT)
    return pays_for_kernels(rows, job.plan.n_terms) and len(call.directions) <= MOST_DIRECTIONS


def _fill(job: JaxJob, out: np.ndarray, *arrays: np.ndarray) -> None:
    call, (pieces, means, stds) = job.unpack(arrays)
    domain = None if pieces is None else Intervals(joined(pieces))
    statistics = None
    if means is not None:
        statistics = Statistics(np.asarray(means, np.float64), np.asarray(stds, np.float64))
    prefer_huge_pages(out)
    if call.by == Operand.COTANGENT and call.weights is None:
        operations.expand(HOST, Terms(job.plan, call.x, statistics, call.directions, domain), out)
    else:
        out[...] = derivatives.run(HOST, job.plan, statistics, call, domain)


def run_kernels(job: JaxJob, *arrays: jax.Array) -> jax.Array:
    """The job's result, from one call of a kernel for each set of weights and state."""
    leading, rows = job.broadcast_shape(arrays), _row_shape(job, arrays)
    if rows != leading:
        axis = next(axis for axis, size in enumerate(leading) if size != rows[axis])
        return sum_to(_one_by_one(job, arrays, axis, leading[axis]), job.leading)
    call, state = job.unpack(arrays)

    def shared(array: jax.Array) -> jax.Array:
        return array.reshape(array.shape[len(leading) :])

    flat = [
        shared(each) if position == Operand.WEIGHTS else operations.rows(broadcast(each, leading))
        for position, each in enumerate(call.operands)
        if each is not None
    ]
    flat += map(shared, state.arrays)
    result = jax.ShapeDtypeStruct(job.unpack(flat)[0].result_shape(job.plan.n_terms), call.x.dtype)
    out = internals.on_host(partial(_fill, job), result, *flat)
    if job.by == Operand.WEIGHTS:
        return out.reshape(job.result_shape(arrays))
    return sum_to(out.reshape(*leading, out.shape[-1]), job.leading)


def _one_by_one(job: JaxJob, arrays: Sequence[jax.Array], axis: int, size: int) -> jax.Array:
    member = job._replace(leading=job.leading[:axis] + job.leading[axis + 1 :])

    def run_member(at: jax.Array) -> jax.Array:
        # An index past an axis of 1 is clamped, which broadcasts it.
        own = [jax.lax.dynamic_index_in_dim(array, at, axis, keepdims=False) for array in arrays]
        return run_kernels(member, *own)

    return jnp.moveaxis(jax.lax.map(run_member, jnp.arange(size)), 0, axis)
