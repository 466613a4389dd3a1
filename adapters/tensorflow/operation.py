"""One differentiable operation for the terms and all their derivatives.

Its value comes from a kernel or from the lowered form. Each of its derivatives, forward or reverse,
is the same operation on another call.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial

import tensorflow as tf

from polycore.adapters.tensorflow import callback, internals, native
from polycore.adapters.tensorflow.layout import Layout
from polycore.derivatives import Call
from polycore.kernels.interface import MOST_DIRECTIONS
from polycore.statistics.precision import exceeds_float32
from polycore.terms.plan import Plan

# Work is counted in the values that the lowered form would gather and multiply. In a graph, a call
# into Python costs as much as the first; beyond the second, XLA's slices beat its gathers.
SMALLEST_KERNEL_JOB, SMALLEST_SLICED_JOB = 2**15, 2**17
_gradient_numbers = itertools.count()


def apply(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    if tf.executing_eagerly():
        value = _eager_value
    else:
        # A gradient may be built in another graph than its tensors; `identity` brings them in.
        value, inputs = _graph_value, [tf.identity(each) for each in inputs]
    return internals.as_one_operation(
        partial(value, layout, inputs),
        inputs[: len(inputs) - 2 * layout.has_statistics],
        partial(_backward, layout, inputs),
        partial(_forward, layout, inputs),
    )


def _positions(call: Call) -> list[int]:
    return [position for position, operand in enumerate(call.operands) if operand is not None]


def _as_matrix(given: object, x: tf.Tensor, width: int) -> tf.Tensor:
    """TensorFlow hands on tangents and cotangents unchecked, and maybe as `IndexedSlices`."""
    matrix, shape = tf.convert_to_tensor(given), (x.shape[0], width)
    if matrix.dtype != x.dtype or not matrix.shape.is_compatible_with(shape):
        raise ValueError(
            f"a gradient or tangent is {matrix.dtype.name} with shape {matrix.shape}, "
            f"expected {x.dtype.name} with shape {shape}"
        )
    is_known = matrix.shape.rank == 2 and matrix.shape[1] is not None
    return matrix if is_known else tf.ensure_shape(matrix, shape)


def _backward(layout: Layout, inputs: Sequence[tf.Tensor], upstream: object) -> list[tf.Tensor]:
    call, statistics = layout.unpack(inputs)
    upstream = _as_matrix(upstream, call.x, layout.width)
    calls = [call.pulled_back(position, upstream) for position in _positions(call)]
    return [apply(*layout.pack(each, statistics)) for each in calls]


def _forward(layout: Layout, inputs: Sequence[tf.Tensor], *tangents: object) -> list[tf.Tensor]:
    call, statistics = layout.unpack(inputs)
    calls = [
        call.pushed_forward(position, _as_matrix(tangent, call.x, operand.shape[1]))
        for position, operand, tangent in zip(_positions(call), inputs, tangents, strict=False)
    ]
    first, *others = [apply(*layout.pack(each, statistics)) for each in calls]
    return [sum(others, first)]


def _suits_kernels(layout: Layout, inputs: Sequence[tf.Tensor]) -> bool:
    return not layout.is_forced and len(layout.unpack(inputs)[0].directions) <= MOST_DIRECTIONS


def _lower(
    layout: Layout, inputs: Sequence[tf.Tensor], is_narrow: bool = False, is_brief: bool = False
) -> tf.Tensor:
    """Statistics get float64, which serves them all. To look at them would be to wait for a GPU."""
    dtype = inputs[0].dtype
    is_wide = dtype == tf.float64 or (layout.has_statistics and not is_narrow)
    return native.compute(layout, inputs, tf.float64 if is_wide else tf.float32, dtype, is_brief)


def _eager_value(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    is_on_host = not internals.has_accelerator() or "CPU" in inputs[0].device
    if is_on_host and _suits_kernels(layout, inputs):
        return callback.run_eagerly(layout, inputs)
    return _lower(layout, inputs)


def _graph_value(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Tapes never see this. The gradient here is for `tf.gradients`, and for a finished graph."""

    @tf.custom_gradient
    def operation(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list[tf.Tensor | None]]]:
        result = _choose(layout, inputs)
        result.set_shape([inputs[0].shape[0], layout.width])
        return result, lambda upstream: _gradients(layout, inputs, upstream)

    # A saved gradient cannot have a custom gradient of its own.
    return _lower(layout, inputs) if internals.is_exporting() else operation(*inputs)


def _gradients(
    layout: Layout, inputs: Sequence[tf.Tensor], upstream: object
) -> list[tf.Tensor | None]:
    return [*_backward(layout, inputs, upstream), *[None] * (2 * layout.has_statistics)]


def _is_below(work: int, plan: Plan, x: tf.Tensor) -> bool | tf.Tensor:
    """Whether x makes less work: a tensor, unless that is known while tracing."""
    most_rows = work // max(plan.n_terms * (plan.options.most_inputs + 1), 1)
    if x.shape[0] is not None:
        return x.shape[0] < most_rows
    return most_rows > 1 and tf.size(x, tf.int64) < most_rows * plan.n_features


def _choose(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """A graph that chooses its way from the sizes and the statistics that it is given."""
    x, lower = inputs[0], partial(_lower, layout, inputs)
    brief = partial(lower, is_brief=True)
    if internals.is_compiling():
        is_brief = _is_below(SMALLEST_SLICED_JOB, layout.plan, x)
        # XLA knows the size, and drops the other side. It could not differentiate a branch.
        is_known = isinstance(is_brief, bool)
        return lower(is_brief=is_brief) if is_known else tf.where(is_brief, brief(), lower())
    if layout.is_forced and layout.has_statistics and x.dtype != tf.float64:
        # Converting to TFLite freezes the statistics, and drops the branch that they do not take.
        return tf.cond(tf.reduce_any(exceeds_float32(*inputs[-2:])), lower, partial(lower, True))
    if internals.has_accelerator() or not _suits_kernels(layout, inputs):
        return lower()
    kernel = partial(callback.add_node, layout, inputs, _gradient_name(layout))
    is_brief = _is_below(SMALLEST_KERNEL_JOB, layout.plan, x)
    if is_brief is False:  # still in a branch: a tape ignores the gradient of a node that is copied
        return tf.cond(tf.size(x) < 0, kernel, kernel)

    def brief_branch() -> tf.Tensor:
        # Where a branch adds its own input to itself, Grappler puts the 2 in the other branch, and
        # the result is an empty tensor. An operation that it keeps must come between.
        return _lower(layout, [tf.ensure_shape(t, t.shape) for t in inputs], is_brief=True)

    return brief() if is_brief is True else tf.cond(is_brief, brief_branch, kernel)


@cache
def _gradient_name(layout: Layout) -> str:
    """Vectorizing a graph drops its custom gradients, so a kernel's node has one of its own."""
    name = f"Polycore{next(_gradient_numbers)}"
    tf.RegisterGradient(name)(
        lambda node, upstream: _gradients(layout, list(node.inputs), upstream)
    )
    return name
