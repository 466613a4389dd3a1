"""The kernels as one differentiable operation.

Each of its derivatives, forward or reverse, is the same operation on another call.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial

import tensorflow as tf

from polycore.adapters.tensorflow import internals, kernels, lowering
from polycore.adapters.tensorflow.layout import Layout
from polycore.derivatives import Call, pays_for_kernels
from polycore.kernels.interface import MOST_DIRECTIONS

_gradient_numbers = itertools.count()


def pays(layout: Layout, rows: int | tf.Tensor) -> bool | tf.Tensor:
    """Whether the kernels save more on so many rows than a graph's call into Python costs."""
    # TensorFlow fuses nothing, so the lowered form makes a pass for each factor of a term.
    passes = layout.basis.options.most_inputs + 1
    return pays_for_kernels(rows, layout.basis.n_terms * passes)


def apply(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """The result of a call whose operands have one dtype."""
    # A vectorized kernel would become a loop, whose Jacobian TensorFlow cannot take.
    if _exceeds_kernels(layout, inputs) or internals.is_vectorizing():
        return lowering.compute(layout, inputs, inputs[0].dtype)
    if tf.executing_eagerly():
        compute = kernels.run_eagerly
    else:
        # A gradient may be built in another graph than its tensors; `identity` brings them in.
        compute, inputs = _add_to_graph, [tf.identity(each) for each in inputs]
    count = len(inputs) - len(layout.unpack(inputs)[1])
    return internals.as_one_operation(
        partial(compute, layout, inputs),
        inputs[:count],
        lambda upstream: _backward(apply, layout, inputs, upstream)[:count],
        partial(_forward, layout, inputs),
    )


def _exceeds_kernels(layout: Layout, inputs: Sequence[tf.Tensor]) -> bool:
    return len(layout.unpack(inputs)[0].directions) > MOST_DIRECTIONS


def _add_to_graph(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Tapes in this graph never see the gradient here. It is for those outside a `tf.function`."""

    @tf.custom_gradient
    def operation(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list[tf.Tensor]]]:
        return _add_conditional(layout, inputs), partial(_backward, apply, layout, inputs)

    return operation(*inputs)


def _add_conditional(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Adds one conditional, which takes the lowered form if an open batch turns out to be small.

    It is a conditional even where the size is known. `vectorized_map` copies nodes, and a tape
    ignores the registered gradient of a copied node unless that lies inside a function.
    """
    x, kernel = inputs[0], partial(_add_kernel, layout, inputs)

    def lower() -> tf.Tensor:
        # Where a branch adds its own input to itself, Grappler puts the 2 in the other branch, and
        # the result is an empty tensor. An operation that it keeps must come between.
        kept = [tf.ensure_shape(each, each.shape) for each in inputs]
        return lowering.compute(layout, kept, x.dtype, is_brief=True)

    may_be_small = x.shape[0] is None and not pays(layout, 1)
    is_large = pays(layout, tf.shape(x, tf.int64)[0])
    result = tf.cond(is_large, kernel, lower if may_be_small else kernel)
    result.set_shape([x.shape[0], layout.width])
    return result


def _add_kernel(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Adds the call to the kernels' branch of a conditional, or to that branch's gradient."""
    if _exceeds_kernels(layout, inputs):
        return lowering.compute(layout, inputs, inputs[0].dtype)
    return kernels.add_node(layout, inputs, _gradient_name(layout))


@cache
def _gradient_name(layout: Layout) -> str:
    """Vectorizing a function drops its custom gradients, so a kernel's node has one of its own."""
    name = f"Polycore{next(_gradient_numbers)}"
    tf.RegisterGradient(name)(
        lambda node, upstream: _backward(_add_kernel, layout, list(node.inputs), upstream)
    )
    return name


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


def _backward(
    compute: Callable[..., tf.Tensor], layout: Layout, inputs: Sequence[tf.Tensor], upstream: object
) -> list[tf.Tensor | None]:
    call, state = layout.unpack(inputs)
    upstream = _as_matrix(upstream, call.x, layout.width)
    calls = [call.pulled_back(position, upstream) for position in _positions(call)]
    return [compute(*layout.pack(each, state)) for each in calls] + [None] * len(state)


def _forward(layout: Layout, inputs: Sequence[tf.Tensor], *tangents: object) -> list[tf.Tensor]:
    call, state = layout.unpack(inputs)
    calls = [
        call.pushed_forward(position, _as_matrix(tangent, call.x, operand.shape[1]))
        for position, operand, tangent in zip(_positions(call), inputs, tangents, strict=False)
    ]
    first, *others = [apply(*layout.pack(each, state)) for each in calls]
    return [sum(others, first)]
