"""One JAX primitive for every order of derivative.

Its size and its device are known only once all transformations are done, so the choice between the
kernels and the lowered form waits until XLA's program is written.
"""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from polycore.adapters.jax import buffers, lowering
from polycore.adapters.jax.packing import Arithmetic, Job, Statistics
from polycore.adapters.jax.statistics import checked_stds
from polycore.derivatives import Call

_primitive = Primitive("polycore")
_primitive.def_impl(partial(xla.apply_primitive, _primitive))


def bind(job: Job, call: Call, statistics: Statistics) -> jax.Array:
    job, arrays = job.pack(call, statistics)
    return _primitive.bind(*arrays, job=job)


@_primitive.def_abstract_eval
def _result_type(*types: jax.core.ShapedArray, job: Job) -> jax.core.ShapedArray:
    sharding = types[0].sharding.update(spec=jax.P())
    return types[0].update(job.result_shape(types), weak_type=False, sharding=sharding)


def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any], job: Job) -> tuple[jax.Array, Any]:
    call, statistics = job.unpack(arrays)
    out = bind(job, call, statistics)
    shares = [
        bind(job, call.pushed_forward(position, tangent), statistics)
        for position, tangent in enumerate(job.unpack(tangents)[0].operands)
        if tangent is not None and not isinstance(tangent, ad.Zero)
    ]
    return out, reduce(add, shares) if shares else ad.Zero(jax.typeof(out).to_tangent_aval())


def _transpose(upstream: Any, *arrays: Any, job: Job) -> list[jax.Array | None]:
    call, statistics = job.unpack(arrays)
    if ad.is_undefined_primal(call.x):
        raise TypeError("polynomial terms are not linear in x; use jax.vjp, not a transposition")

    def gradient(position: int, operand: Any) -> jax.Array | None:
        if not ad.is_undefined_primal(operand) or isinstance(upstream, ad.Zero):
            return None
        own = job._replace(leading=operand.aval.shape[: len(job.leading)])
        return bind(own, call.pulled_back(position, upstream), statistics)

    found = [gradient(at, each) for at, each in enumerate(call.operands) if each is not None]
    return found + [None] * len(statistics)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], job: Job
) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    return _primitive.bind(*moved, job=job._replace(leading=(size, *job.leading))), 0


def _lower(context: mlir.LoweringRuleContext, *values: Any, job: Job) -> Any:
    return mlir.lower_fun(partial(lowering.lower, job), multiple_results=False)(context, *values)


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will divide the work among devices. It would repeat a kernel on each."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # within shard_map
        return axes.manual_axes != frozenset(axes.mesh.axis_names)
    return axes.num_devices > 1


def _with_callbacks(job: Job, *arrays: jax.Array) -> jax.Array:
    if job.arithmetic == Arithmetic.CHECKED_FLOAT32:
        arrays = *arrays[:-1], checked_stds(*arrays[-2:])
    compute = buffers.run_kernels if buffers.suits_kernels(job, arrays) else lowering.lower
    return compute(job, *arrays)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *values: Any, job: Job) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    if job.is_forced or is_exported or _is_partitioned(context):
        return _lower(context, *values, job=job)
    return mlir.lower_fun(partial(_with_callbacks, job), multiple_results=False)(context, *values)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
