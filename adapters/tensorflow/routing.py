"""Choosing between the kernels and the lowered form, and the float type to compute in."""

from collections.abc import Sequence
from functools import cache, partial

import tensorflow as tf

from polycore.adapters.tensorflow import internals, lowering, operation
from polycore.adapters.tensorflow.layout import Layout
from polycore.arrays.dtypes import operand_dtype
from polycore.statistics.precision import EXPORTED_LOSS, USUAL_LOSS, exceeds_float32


def compute(
    layout: Layout, x: tf.Tensor, state: Sequence[tf.Tensor], dtype: tf.DType, lowered: bool
) -> tf.Tensor:
    """The terms of the matrix x, as `dtype`."""
    operand = tf.as_dtype(operand_dtype("x", x.dtype.name, dtype.name))
    is_eager, is_compiled, rows = tf.executing_eagerly(), internals.is_compiling(), x.shape[0]
    if not (is_eager or is_compiled) and (lowered or internals.is_exporting()):
        return _portable(layout, x, state, dtype)
    inputs = [_cast(x, operand), *state]
    is_small = not is_eager and rows is not None and not operation.pays(layout, rows)
    # A graph's tensors are placed only when it runs, so any of them may end up on an accelerator.
    is_on_host = not _has_accelerator() or (is_eager and "CPU" in x.device)
    if lowered or is_compiled or is_small or not is_on_host:
        return lowering.compute(layout, inputs, dtype, is_brief=is_small)
    return _cast(operation.apply(layout, inputs), dtype)


@cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _portable(
    layout: Layout, x: tf.Tensor, state: Sequence[tf.Tensor], dtype: tf.DType
) -> tf.Tensor:
    """A graph for runtimes that may lack float64, which it uses only if its state needs that.

    Converting to TFLite freezes the state, and drops the branch that is not taken.
    """
    lower = partial(lowering.compute, layout, [x, *state], dtype)
    if tf.float64 in (x.dtype, dtype):
        return lower(tf.float64)
    lost_bits, needs = EXPORTED_LOSS if internals.is_exporting() else USUAL_LOSS, []
    if layout.has_statistics:
        needs.append(exceeds_float32(state[-2], state[-1], lost_bits))
    if x.dtype.is_integer and (layout.has_domain or layout.basis.domain):
        # Rounding integers to float32 loses digits that a domain far from 0 needs.
        ends = state[0][0] if layout.has_domain else tf.constant(layout.basis.domain, tf.float64)
        low, high = ends[0] / 2, ends[1] / 2
        needs.append(exceeds_float32(low + high, high - low, EXPORTED_LOSS))
    if not needs:
        return lower(tf.float32)
    if internals.is_recording() and not internals.is_exporting():
        return lower(tf.float64)  # XLA could not compile the gradient of a branch later
    is_wide = tf.reduce_any(tf.concat(needs, 0))
    return tf.cond(is_wide, partial(lower, tf.float64), partial(lower, tf.float32))
