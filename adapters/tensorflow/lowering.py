"""The core's lowered form in TensorFlow's own operations, which TensorFlow differentiates."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from polycore import lowered
from polycore.adapters.tensorflow import internals
from polycore.adapters.tensorflow.layout import Layout
from polycore.derivatives import Operand
from polycore.kernels.interface import Direction, Intervals


class _TensorPrimitives(lowered.Primitives):
    axis = -1  # along which the inputs and the terms lie

    def matrix(self, values: tf.Tensor) -> tf.Tensor:
        """Arranges rows of x as the other methods take them, or a result back as rows."""
        return values

    def vectors(self, values: tf.Tensor) -> tf.Tensor:
        """Arranges vectors so that they broadcast over the rows of x."""
        return values

    def constant(self, table: np.ndarray) -> tf.Tensor:
        return self.vectors(tf.constant(table))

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

    def split(self, pieces: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pieces = self.vectors(tf.cast(pieces, self.dtype))
        if self.dtype == "float64":
            return tf.reduce_sum(pieces, 0), tf.zeros(pieces.shape[1:], self.dtype)
        return pieces[0], tf.reduce_sum(pieces[1:], 0)

    def alias(self, values: tf.Tensor) -> tf.Tensor:
        # Nested forward accumulators get later products wrong after one of a tensor with itself.
        return tf.identity(values)

    def divisor(self, stds: tf.Tensor) -> tf.Tensor:
        return tf.maximum(stds, np.finfo(self.dtype).tiny)


class _TransposedPrimitives(_TensorPrimitives):
    """These keep each row of x in a column, because TensorFlow gathers whole rows far faster."""

    axis = -2

    def matrix(self, values: tf.Tensor) -> tf.Tensor:
        return tf.transpose(values)

    def vectors(self, values: tf.Tensor) -> tf.Tensor:
        return tf.expand_dims(values, -1)

    def columns(self, values: tf.Tensor, start: int, stop: int) -> tf.Tensor:
        return values[start:stop]


def compute(
    layout: Layout,
    inputs: Sequence[tf.Tensor],
    dtype: tf.DType,
    arithmetic: tf.DType | None = None,
    is_brief: bool = False,
) -> tf.Tensor:
    """The result of a call, worked out in `arithmetic` and rounded once to `dtype`.

    By default, statistics get float64, which serves any. To look at them would wait for a GPU.
    `is_brief` asks for the form with the fewest operations, which suits small work.
    """
    call, state = layout.unpack(inputs)
    if arithmetic is None:
        is_wide = layout.has_statistics or call.x.dtype == tf.float64
        arithmetic = tf.float64 if is_wide else tf.float32
    is_compiled = internals.is_compiling()
    # Transposing costs more than it saves on small work, and XLA gathers columns well.
    kind = _TensorPrimitives if is_brief or is_compiled else _TransposedPrimitives
    primitives = kind(arithmetic.name, call.x.shape[0], is_compiled, is_brief)
    cast = partial(tf.cast, dtype=arithmetic)
    domain = Intervals(state[0]) if layout.has_domain else layout.basis.intervals
    vectors = [primitives.vectors(cast(each)) for each in state[layout.has_domain :]]
    statistics = (vectors[0], vectors[1]) if vectors else None
    directions = [Direction(primitives.matrix(cast(each.vectors))) for each in call.directions]

    def terms_of(x: tf.Tensor) -> tf.Tensor:
        x, plan = primitives.matrix(x), layout.basis.plan
        return primitives.matrix(
            lowered.expand(primitives, plan, x, statistics, directions, domain)
        )

    if call.by == Operand.COTANGENT:
        return tf.cast(terms_of(cast(call.x)), dtype)
    x = tf.identity(cast(call.x))  # a new tensor, since x may be one of the directions too
    if tf.executing_eagerly():
        with tf.GradientTape() as tape:
            tape.watch(x)
            terms = terms_of(x)
        gradient = tape.gradient(terms, x, cast(call.cotangent), unconnected_gradients="zero")
    else:  # where tapes may be paused, because this is a branch of the kernels' operation
        [gradient] = tf.gradients(
            terms_of(x), x, cast(call.cotangent), unconnected_gradients="zero"
        )
    return tf.cast(gradient, dtype)
