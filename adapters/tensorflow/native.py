"""The core's lowered form in TensorFlow's own operations."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from polycore import lowered
from polycore.adapters.tensorflow import internals
from polycore.adapters.tensorflow.layout import Layout
from polycore.derivatives import Operand


class _Primitives(lowered.Primitives):
    axis = -1  # along which the inputs and the terms lie

    def arranged(self, values: tf.Tensor) -> tf.Tensor:
        """A matrix or a vector as the other methods take it; or a matrix back as it was."""
        return values

    def constant(self, table: np.ndarray) -> tf.Tensor:
        return self.arranged(tf.constant(table))

    def take(self, values: tf.Tensor, index: np.ndarray) -> tf.Tensor:
        return tf.gather(values, index.astype(np.int32), axis=self.axis)

    def concatenate(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(list(parts), self.axis)

    def ones_like(self, values: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(tf.stop_gradient(values))

    def with_ones(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        margins = [[0, 0], [0, 0]]
        margins[self.axis][0] = 1
        return tf.pad(self.concatenate(parts), margins, constant_values=1)

    def alias(self, values: tf.Tensor) -> tf.Tensor:
        # Nested forward accumulators get later products wrong after one of a tensor with itself.
        return tf.identity(values)

    def divisor(self, stds: tf.Tensor) -> tf.Tensor:
        return tf.maximum(stds, np.finfo(self.dtype).tiny)

    def add_runs(self, values: tf.Tensor, width: int) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(values, [-1, width, values.shape[1] // width]), -1)


class _Transposed(_Primitives):
    """For matrices with a row of x in each column: TensorFlow gathers whole rows far faster."""

    axis = 0

    def arranged(self, values: tf.Tensor) -> tf.Tensor:
        return tf.transpose(values) if values.shape.rank == 2 else values[:, None]

    def columns(self, values: tf.Tensor, start: int, stop: int) -> tf.Tensor:
        return values[start:stop]

    def add_at(self, values: tf.Tensor, index: np.ndarray, width: int) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, index.astype(np.int32), width)


def compute(
    layout: Layout,
    inputs: Sequence[tf.Tensor],
    arithmetic: tf.DType,
    dtype: tf.DType,
    is_brief: bool = False,
) -> tf.Tensor:
    """The call's result, worked out in `arithmetic` and rounded once to `dtype`."""
    plan, is_compiled = layout.plan, internals.is_compiling()
    # Transposing costs more than brief work, and XLA gathers columns well.
    kind = _Primitives if is_brief or is_compiled else _Transposed
    primitives = kind(arithmetic.name, inputs[0].shape[0], is_compiled, is_brief)
    call, vectors = layout.unpack([primitives.arranged(tf.cast(t, arithmetic)) for t in inputs])
    statistics = (vectors[0], vectors[1]) if vectors else None
    # XLA's own gradient holds every level, which in float64 costs more than a few gathers.
    is_shallow = is_compiled and arithmetic == tf.float64 and plan.options.most_inputs <= 3
    if call.by != Operand.X or tf.executing_eagerly():
        result = lowered.compute(primitives, plan, call, statistics)
    elif (is_brief or is_shallow) and lowered.can_gather_gradient(plan):
        result = lowered.gather_gradient(primitives, plan, call, statistics)
    else:
        terms = lowered.expand(primitives, plan, call.x, statistics, call.directions)
        [result] = tf.gradients(terms, call.x, call.cotangent, unconnected_gradients="zero")
    return tf.cast(primitives.arranged(tf.convert_to_tensor(result)), dtype)
