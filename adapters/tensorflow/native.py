"""The core's lowered form in TensorFlow's own operations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from polycore import lowered
from polycore.adapters.tensorflow import internals
from polycore.adapters.tensorflow.layout import Layout
from polycore.derivatives import Operand


@dataclass
class _Primitives(lowered.Primitives):
    """For matrices with a row of x in each column: TensorFlow gathers whole rows far faster."""

    def constant(self, table: np.ndarray) -> tf.Tensor:
        return tf.constant(table[:, None])

    def take(self, values: tf.Tensor, index: np.ndarray) -> tf.Tensor:
        return tf.gather(values, index.astype(np.int32))

    def concatenate(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(list(parts), 0)

    def ones_like(self, values: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(tf.stop_gradient(values))

    def columns(self, values: tf.Tensor, start: int, stop: int) -> tf.Tensor:
        return values[start:stop]

    def with_ones(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.pad(self.concatenate(parts), [[1, 0], [0, 0]], constant_values=1)

    def alias(self, values: tf.Tensor) -> tf.Tensor:
        # Nested forward accumulators get later products wrong after one of a tensor with itself.
        return tf.identity(values)

    def divisor(self, stds: tf.Tensor) -> tf.Tensor:
        return tf.maximum(stds, np.finfo(self.dtype).tiny)

    def add_at(self, values: tf.Tensor, index: np.ndarray, width: int) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, index.astype(np.int32), width)


def compute(
    layout: Layout, inputs: Sequence[tf.Tensor], arithmetic: tf.DType, dtype: tf.DType
) -> tf.Tensor:
    """The call's result, worked out in `arithmetic` and rounded once to `dtype`."""
    casts = [tf.cast(each, arithmetic) for each in inputs]
    call, statistics = layout.unpack(
        [tf.transpose(each) if each.shape.rank == 2 else each[:, None] for each in casts]
    )
    primitives = _Primitives(arithmetic.name, inputs[0].shape[0], internals.is_compiling())
    means_and_stds = (statistics[0], statistics[1]) if statistics else None
    if call.by == Operand.X and not tf.executing_eagerly():
        terms = lowered.expand(primitives, layout.plan, call.x, means_and_stds, call.directions)
        [result] = tf.gradients(terms, call.x, call.cotangent, unconnected_gradients="zero")
    else:
        result = lowered.compute(primitives, layout.plan, call, means_and_stds)
    return tf.cast(tf.transpose(tf.convert_to_tensor(result)), dtype)
