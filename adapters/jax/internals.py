"""Every experimental or undocumented name of JAX's that this adapter uses.

Each is read directly, so one that goes away raises an error.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.experimental import jet
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla


def on_host(
    fill: Callable[..., None], result: jax.ShapeDtypeStruct, *arrays: jax.Array
) -> jax.Array:
    """Has the program call `fill(out, *arrays)` with NumPy views of XLA's own buffers."""
    return buffer_callback(lambda _, *buffers: fill(*map(np.asarray, buffers)), result)(*arrays)


def may_call_python(context: mlir.LoweringRuleContext) -> bool:
    """An export may not, and a program that XLA partitions would repeat the call on each device."""
    if context.module_context.lowering_parameters.for_export:
        return False
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # within shard_map
        return axes.manual_axes == frozenset(axes.mesh.axis_names)
    return axes.num_devices == 1


def keeps_constants() -> bool:
    """Whether values that are read now may stay in a trace that JAX caches."""
    # Under `ensure_compile_time_eval`, a new array is concrete although a trace is running.
    return jax.config.eager_constant_folding or isinstance(jax.lax.full((), 0), jax.core.Tracer)


def compile_when_eager(primitive: Primitive) -> None:
    primitive.def_impl(partial(xla.apply_primitive, primitive))


def support_jet(primitive: Primitive, plain: Callable[..., jax.Array]) -> None:
    """Has `jet` expand the primitive as it does the same computation in plain operations."""

    def rule(arrays: list[jax.Array], series: list[list[jax.Array]], **static: object) -> object:
        return jet.jet(partial(plain, **static), arrays, series, factorial_scaled=False)

    jet.jet_rules[primitive] = rule
