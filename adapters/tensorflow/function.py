"""`expand`: checking its arguments, and flattening its leading axes."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from polycore.adapters.tensorflow import routing
from polycore.adapters.tensorflow.layout import Layout
from polycore.adapters.tensorflow.statistics import accept_statistics, statistics_of
from polycore.arrays import tables
from polycore.arrays.checks import check_points
from polycore.arrays.refusals import Origin
from polycore.basis import Basis
from polycore.standardizer import Standardizer, basis_of
from polycore.terms.domains import check_resolved


@tf.autograph.experimental.do_not_convert
def expand(
    x: tf.Tensor | ArrayLike,
    basis: Basis | Standardizer,
    *,
    statistics: Sequence[tf.Tensor | tf.Variable | np.ndarray] | None = None,
    dtype: tf.DType | str | None = None,
    lowered: bool = False,
) -> tf.Tensor:
    """The terms of x, differentiable to any order: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype.
        basis: the terms, or a `Standardizer` for its standardized terms.
        statistics: `(means, stds)`, two float64 (P,) arrays or variables, to standardize a `Basis`
            by. They are not differentiated.
        dtype: the result's type for integer and boolean input; float32 if None.
        lowered: use only TensorFlow's own operations. That is chosen for you under XLA, at export
            and on a GPU; force it for a `tf.function` that is traced first and compiled, saved or
            converted later.

    >>> expand([2.0, 3.0], polycore.Basis(2, 2)).numpy()
    array([2., 3., 4., 6., 9.], dtype=float32)
    """
    if isinstance(basis, Standardizer):
        if statistics is not None:
            raise ValueError("a Standardizer has statistics of its own; pass its basis with others")
        statistics = statistics_of(basis)
    basis, result = basis_of(basis), tf.as_dtype(dtype or tf.float32)
    if not result.is_floating:
        raise TypeError(f"dtype is {result.name}, expected a float type")
    x = _accept(x, basis.n_features)
    if basis.intervals is not None:
        check_resolved(x.dtype.name, basis.intervals.ends, basis.plan.inputs)
    return _expand(x, basis, None, statistics, x.dtype if x.dtype.is_floating else result, lowered)


@tf.autograph.experimental.do_not_convert
def expand_by_weights(
    x: tf.Tensor,
    basis: Basis,
    domain: tf.Variable,
    statistics: Sequence[tf.Variable],
    dtype: str,
    lowered: bool,
) -> tf.Tensor:
    """The terms as `dtype`, for a Keras layer, which holds the domain in pieces and checks it."""
    x, pieces = _accept(x, basis.n_features), tf.convert_to_tensor(domain)
    return _expand(x, basis, pieces, statistics, tf.as_dtype(dtype), lowered)


def _expand(
    x: tf.Tensor,
    basis: Basis,
    domain: tf.Tensor | None,
    statistics: Sequence[object] | None,
    dtype: tf.DType,
    lowered: bool,
) -> tf.Tensor:
    state = [] if domain is None else [domain]
    if statistics is not None:
        state += map(tf.stop_gradient, accept_statistics(statistics, basis.n_terms))
    layout = Layout(basis, domain is not None, statistics is not None)
    rows = _as_rows(x, basis.n_features)
    terms = routing.compute(layout, rows, state, dtype, lowered)
    return terms if rows is x else _with_leading_axes(terms, x)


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
