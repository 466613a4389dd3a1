"""Running the CPU's kernels on XLA's own buffers."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from polycore import derivatives, operations
from polycore.adapters.jax.packing import Job, Shape, broadcast, sum_to
from polycore.arrays.memory import prefer_huge_pages
from polycore.arrays.spaces import HOST
from polycore.derivatives import Operand
from polycore.kernels.interface import MOST_DIRECTIONS, Statistics, Terms

# Within a program, a call into Python costs as much as this many terms of the lowered form.
SMALLEST_KERNEL_JOB = 2**15
# XLA fuses a bare recurrence well, and loses only on outputs large enough for huge pages.
_RECURRENCE_DISCOUNT = 2**5


def _row_shape(job: Job, arrays: Sequence[jax.Array]) -> Shape:
    """The leading axes, with 1 for those along which the weights or the statistics differ."""
    (_, _, weights, _, _), statistics = job.unpack(arrays)
    shapes = [each.shape for each in (weights, *statistics) if each is not None]
    shapes += [job.leading] if job.by == Operand.WEIGHTS else []
    sizes = enumerate(job.broadcast_shape(arrays))
    return tuple(size if all(shape[axis] == 1 for shape in shapes) else 1 for axis, size in sizes)


def suits_kernels(job: Job, arrays: Sequence[jax.Array]) -> bool:
    call, _ = job.unpack(arrays)
    work = math.prod(_row_shape(job, arrays)) * job.plan.n_terms
    if job.plan.options.most_inputs == 1 and call.weights is None and job.by != Operand.WEIGHTS:
        work = math.ceil(work / _RECURRENCE_DISCOUNT)
    return work >= SMALLEST_KERNEL_JOB and len(call.directions) <= MOST_DIRECTIONS


def _on_buffers(job: Job, _: ExecutionContext, out: Buffer, *buffers: Buffer) -> None:
    call, means_and_stds = job.unpack([np.asarray(buffer) for buffer in buffers])
    vectors = [np.asarray(each, np.float64) for each in means_and_stds]
    statistics = Statistics(vectors[0], vectors[1]) if vectors else None
    prefer_huge_pages(target := np.asarray(out))
    if call.by == Operand.COTANGENT and call.weights is None:
        operations.expand(HOST, Terms(job.plan, call.x, statistics, call.directions), target)
    else:
        target[...] = derivatives.run(HOST, job.plan, statistics, call)


def run_kernels(job: Job, *arrays: jax.Array) -> jax.Array:
    """The job's result, from one call of a kernel for each set of weights and statistics."""
    leading, rows = job.broadcast_shape(arrays), _row_shape(job, arrays)
    if rows != leading:
        axis = next(axis for axis, size in enumerate(leading) if size != rows[axis])
        return sum_to(_one_by_one(job, arrays, axis, leading[axis]), job.leading)
    call, statistics = job.unpack(arrays)

    def matrix(position: int, array: jax.Array) -> jax.Array:
        if position == Operand.WEIGHTS:
            return array.reshape(array.shape[-2:])
        return operations.rows(broadcast(array, leading))

    matrices = [matrix(at, each) for at, each in enumerate(call.operands) if each is not None]
    flat = job.unpack(matrices)[0]
    result = jax.ShapeDtypeStruct(flat.result_shape(job.plan.n_terms), call.x.dtype)
    vectors = [each.reshape(-1) for each in statistics]
    out = buffer_callback(partial(_on_buffers, job), result)(*matrices, *vectors)
    if job.by == Operand.WEIGHTS:
        return out.reshape(job.result_shape(arrays))
    return sum_to(out.reshape(*leading, out.shape[-1]), job.leading)


def _one_by_one(job: Job, arrays: Sequence[jax.Array], axis: int, size: int) -> jax.Array:
    member = job._replace(leading=job.leading[:axis] + job.leading[axis + 1 :])

    def run_member(at: jax.Array) -> jax.Array:
        # An index past an axis of 1 is clamped, which broadcasts it.
        own = [jax.lax.dynamic_index_in_dim(array, at, axis, keepdims=False) for array in arrays]
        return run_kernels(member, *own)

    return jnp.moveaxis(jax.lax.map(run_member, jnp.arange(size)), 0, axis)
