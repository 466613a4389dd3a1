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
from jax.interpreters import ad, batching, mlir

from polycore.adapters.jax import internals, kernels, lowering
from polycore.adapters.jax.packing import JaxJob, State
from polycore.derivatives import Call

_primitive = Primitive("polycore")


def bind(job: JaxJob, call: Call, state: State) -> jax.Array:
    job, arrays = job.pack(call, state)
    return _primitive.bind(*arrays, job=job)


@_primitive.def_abstract_eval
def _result_type(*types: jax.core.ShapedArray, job: JaxJob) -> jax.core.ShapedArray:
    sharding = types[0].sharding.update(spec=jax.P())
    return types[0].update(job.result_shape(types), weak_type=False, sharding=sharding)


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[Any], job: JaxJob
) -> tuple[jax.Array, Any]:
    call, state = job.unpack(arrays)
    out = bind(job, call, state)
    shares = [
        bind(job, call.pushed_forward(position, tangent), state)
        for position, tangent in enumerate(job.unpack(tangents)[0].operands)
        if tangent is not None and not isinstance(tangent, ad.Zero)
    ]
    return out, reduce(add, shares) if shares else ad.Zero(jax.typeof(out).to_tangent_aval())


def _transpose(upstream: Any, *arrays: Any, job: JaxJob) -> list[jax.Array | None]:
    call, state = job.unpack(arrays)
    if ad.is_undefined_primal(call.x):
        raise TypeError("polynomial terms are not linear in x; use jax.vjp, not a transposition")

    def gradient(position: int, operand: Any) -> jax.Array | None:
        if not ad.is_undefined_primal(operand) or isinstance(upstream, ad.Zero):
            return None
        own = job._replace(leading=operand.aval.shape[: len(job.leading)])
        return bind(own, call.pulled_back(position, upstream), state)

    found = [gradient(at, each) for at, each in enumerate(call.operands) if each is not None]
    return found + [None] * len(state.arrays)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], job: JaxJob
) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    return _primitive.bind(*moved, job=job._replace(leading=(size, *job.leading))), 0


def _lower(context: mlir.LoweringRuleContext, *values: Any, job: JaxJob) -> Any:
    lower = partial(lowering.lower, job=job)
    return mlir.lower_fun(lower, multiple_results=False)(context, *values)


def _unless_refused(stds: jax.Array, refusal: str) -> jax.Array:
    """Returns `stds`. Only if they hold NaN does the program call Python, which raises."""

    def refuse(*_: object) -> None:
        raise ValueError(refusal)

    raising = partial(internals.on_host, refuse, jax.ShapeDtypeStruct(stds.shape, stds.dtype))
    return jax.lax.cond(jnp.isnan(stds).any(), raising, lambda stds: stds, stds)


def _with_callbacks(job: JaxJob, *arrays: jax.Array) -> jax.Array:
    if job.refusal:
        arrays = *arrays[:-1], _unless_refused(arrays[-1], job.refusal)
    if kernels.suits_kernels(job, arrays):
        return kernels.run_kernels(job, *arrays)
    return lowering.lower(*arrays, job=job)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *values: Any, job: JaxJob) -> Any:
    if not internals.may_call_python(context):
        return _lower(context, *values, job=job)
    return mlir.lower_fun(partial(_with_callbacks, job), multiple_results=False)(context, *values)


internals.compile_when_eager(_primitive)
internals.support_jet(_primitive, lowering.lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
