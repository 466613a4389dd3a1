"""`expand`: checking its arguments, and choosing its float types."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from polycore.adapters.tensorflow import internals, native, operation
from polycore.adapters.tensorflow.layout import Layout
from polycore.arrays import tables
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import operand_dtype
from polycore.arrays.refusals import Origin
from polycore.basis import Basis
from polycore.statistics.precision import EXPORTED_LOSS, domain_exceeds_float32, exceeds_float32

_OUTDATED = (
    "It was saved before in float32, and the statistics of its polynomial terms now need float64. "
    "Make a new tf.function, and save that."
)


@tf.autograph.experimental.do_not_convert
def expand(
    x: tf.Tensor | ArrayLike,
    basis: Basis,
    *,
    statistics: Sequence[tf.Tensor | tf.Variable | np.ndarray] | None = None,
    dtype: tf.DType | str | None = None,
    lowered: bool = False,
) -> tf.Tensor:
    """The terms of x, differentiable to any order: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype; integers and booleans give float32.
        basis: the terms.
        statistics: `(means, stds)`, two float64 (P,) arrays or variables, to standardize by. They
            are not differentiated.
        dtype: another float type for the result.
        lowered: use only TensorFlow's own operations. That is chosen for you under XLA, at export
            and on a GPU; force it for a `tf.function` that is traced first and compiled, saved or
            converted later.

    >>> expand([2.0, 3.0], polycore.Basis(2, 2)).numpy()
    array([2., 3., 4., 6., 9.], dtype=float32)
    """
    if not isinstance(basis, Basis):
        raise TypeError(f"basis is a {type(basis).__name__}, expected a polycore.Basis")
    x = _accept(x, basis.n_features)
    result = tf.as_dtype(dtype or (x.dtype if x.dtype.is_floating else tf.float32))
    if not result.is_floating:
        raise TypeError(f"dtype is {result.name}, expected a float type")
    operand = tf.as_dtype(operand_dtype("x", x.dtype.name, result.name))
    given = () if statistics is None else tuple(statistics)
    vectors = [] if statistics is None else _accept_statistics(given, basis.n_terms)
    layout, rows = Layout(basis.plan, bool(vectors), lowered), _as_rows(x, basis.n_features)
    if internals.is_exporting() or (lowered and not vectors):
        is_wide = _snapshot_needs_float64(basis, x.dtype, given) or result == tf.float64
        inputs = [rows, *map(tf.stop_gradient, vectors)]
        terms = native.compute(layout, inputs, tf.float64 if is_wide else tf.float32, result)
    else:
        terms = _cast(operation.apply(layout, [_cast(rows, operand), *vectors]), result)
    return terms if rows is x else _with_leading_axes(terms, x)


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _accept(x: tf.Tensor | ArrayLike, n_features: int) -> tf.Tensor:
    if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a dense tensor")
    if hasattr(x, "__array__") and not tf.is_tensor(x):
        x = tables.read(Origin("x", x), is_row=True).values
    tensor = tf.convert_to_tensor(x)
    shape = tensor.shape
    if shape.rank == 0 or (shape.rank and shape[-1] is not None):
        check_points(shape, n_features)
    return tensor


def _as_rows(x: tf.Tensor, n_features: int) -> tf.Tensor:
    """(..., d) as (n, d). Where a graph has left d open, another width fails when it runs."""
    if x.shape.rank == 2 and x.shape[1] is not None:
        return x
    if x.shape.rank and x.shape[-1] is not None:
        return tf.reshape(x, [-1, n_features])
    return tf.reshape(x, [tf.reduce_prod(tf.shape(x, tf.int64)[:-1]), n_features])


def _with_leading_axes(terms: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    width = terms.shape[1]
    if x.shape.is_fully_defined():
        return tf.reshape(terms, [*x.shape[:-1], width])
    terms = tf.reshape(terms, tf.concat([tf.shape(x)[:-1], [width]], 0))
    if x.shape.rank:
        terms.set_shape([*x.shape[:-1], width])
    return terms


def _accept_statistics(statistics: Sequence[object], n_terms: int) -> list[tf.Tensor]:
    tensors = [tf.convert_to_tensor(each, dtype_hint=tf.float64) for each in statistics]
    if [(each.shape, each.dtype) for each in tensors] != [((n_terms,), tf.float64)] * 2:
        raise ValueError(f"statistics must be (means, stds), both float64 with shape ({n_terms},)")
    return tensors


def _snapshot_needs_float64(basis: Basis, given: tf.DType, statistics: Sequence[object]) -> bool:
    """For a graph that cannot choose as it runs, since its runtime may have no float64."""
    if given == tf.float64 or any(map(tf.is_symbolic_tensor, statistics)):
        return True
    if given.is_integer and domain_exceeds_float32(basis.plan, EXPORTED_LOSS):
        return True
    if not statistics:
        return False

    def is_float32_enough() -> bool:
        means, stds = internals.present_values(statistics)
        return not exceeds_float32(means, stds, EXPORTED_LOSS).any()

    if not is_float32_enough():
        return True
    # TensorFlow keeps this trace for the next time that the same function is saved.
    internals.refuse_saving(_OUTDATED, unless=is_float32_enough)
    return False
