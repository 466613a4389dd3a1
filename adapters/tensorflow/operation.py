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

# In a graph, a call into Python costs as much as this many terms of the lowered form.
SMALLEST_KERNEL_JOB = 2**13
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


def _lower(layout: Layout, inputs: Sequence[tf.Tensor], is_wide: bool) -> tf.Tensor:
    dtype = inputs[0].dtype
    return native.compute(
        layout, inputs, tf.float64 if is_wide or dtype.size == 8 else tf.float32, dtype
    )


def _eager_value(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    is_on_host = not internals.has_accelerator() or "CPU" in inputs[0].device
    if is_on_host and _suits_kernels(layout, inputs):
        return callback.run_eagerly(layout, inputs)
    return _lower(layout, inputs, layout.has_statistics)  # to choose would be to wait for the GPU


def _graph_value(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Tapes never see this. The gradient here is for `tf.gradients`, and for a finished graph."""

    @tf.custom_gradient
    def operation(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list[tf.Tensor | None]]]:
        result = _choose(layout, inputs)
        result.set_shape([inputs[0].shape[0], layout.width])
        return result, lambda upstream: _gradients(layout, inputs, upstream)

    # A saved gradient cannot have a custom gradient of its own.
    return (
        _lower(layout, inputs, layout.has_statistics)
        if internals.is_exporting()
        else operation(*inputs)
    )


def _gradients(
    layout: Layout, inputs: Sequence[tf.Tensor], upstream: object
) -> list[tf.Tensor | None]:
    return [*_backward(layout, inputs, upstream), *[None] * (2 * layout.has_statistics)]


def _choose(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """A graph that chooses its way from the sizes and the statistics that it is given."""
    x, lower = inputs[0], partial(_lower, layout, inputs)
    if (
        internals.is_compiling()
        or internals.has_accelerator()
        or not _suits_kernels(layout, inputs)
    ):
        if not layout.has_statistics or x.dtype == tf.float64:
            return lower(False)
        is_wide = tf.reduce_any(exceeds_float32(*inputs[-2:]))
        return tf.cond(is_wide, partial(lower, True), partial(lower, False))
    # For so little work, float64 costs less than finding out whether it is needed.
    small = partial(lower, layout.has_statistics)
    fewest = SMALLEST_KERNEL_JOB * layout.plan.n_features // max(layout.plan.n_terms, 1)
    if x.shape.is_fully_defined() and x.shape.num_elements() < fewest:
        return small()
    kernel = partial(callback.add_node, layout, inputs, _gradient_name(layout))
    if x.shape.is_fully_defined():
        small = kernel  # still in a branch: a tape ignores the gradient of a node that is copied
    return tf.cond(tf.size(x, tf.int64) < fewest, small, kernel)


@cache
def _gradient_name(layout: Layout) -> str:
    """Vectorizing a graph drops its custom gradients, so a kernel's node has one of its own."""
    name = f"Polycore{next(_gradient_numbers)}"
    tf.RegisterGradient(name)(
        lambda node, upstream: _gradients(layout, list(node.inputs), upstream)
    )
    return name
