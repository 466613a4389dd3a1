"""The expansion and its gradient, each by a kernel or by the lowered form as the context allows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from polycore.statistics.scaling import Scaling

from polycore import lowered, operations
from polycore.adapters.tensorflow import context
from polycore.adapters.tensorflow.arrays import run_kernel
from polycore.arrays.checks import check_points, check_unmasked, not_real
from polycore.basis import Basis
from polycore.terms.plan import Plan

# In a graph, a call into Python costs as much as this many terms of the lowered form.
SMALLEST_KERNEL_JOB = 2**13
# TFLite has no float64, so an export keeps float32 until it would lose ten of its 24 bits.
_LARGEST_EXPORTED_OFFSET = 1024


def _concatenate(parts: list[tf.Tensor]) -> tf.Tensor:
    if context.is_compiling():
        # Up to 16 parts, the gradient is a slice, whose own gradient XLA cannot differentiate.
        parts = parts + [tf.stop_gradient(parts[0])[..., :0]] * (17 - len(parts))
    return tf.concat(parts, -1)


_PRIMITIVES = lowered.Primitives(
    take=partial(tf.gather, axis=-1),
    concatenate=_concatenate,
    ones_like=lambda values: tf.ones_like(tf.stop_gradient(values)),
    # Nested forward accumulators get later products wrong after one of a tensor with itself.
    alias=tf.identity,
)


@tf.autograph.experimental.do_not_convert
def expand(x: Any, basis: Basis, *, statistics: Any = None, lowered: bool = False) -> tf.Tensor:
    """The terms of x, differentiable to any order: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype; integers and booleans give float32.
        basis: the terms.
        statistics: `(means, stds)`, two (P,) arrays or variables, to standardize by. They are not
            differentiated.
        lowered: use only TensorFlow's own operations. That is chosen for you under XLA, at export
            and on a GPU; force it for a `tf.function` that is traced first and compiled or
            converted later.

    >>> expand(tf.constant([2.0, 3.0]), polycore.Basis(2, 2)).numpy()
    array([2., 3., 4., 6., 9.], dtype=float32)
    """
    if not isinstance(basis, Basis):
        raise TypeError(f"basis is a {type(basis).__name__}, expected a polycore.Basis")
    x = _accept(x, basis.n_features)
    dtype = x.dtype if x.dtype.is_floating else tf.float32
    job = _Job(basis.plan, _accept_statistics(statistics, basis.n_terms), statistics, lowered)
    if dtype.size < 2 or not x.dtype.is_floating:
        # Rounding large integers to float32 first would lose what standardizing them keeps.
        # Outside an export, the statistics may yet change.
        is_wide = job.needs_float64() if context.is_exporting() else statistics is not None
        x = tf.cast(x, tf.float64 if x.dtype.is_integer and is_wide else tf.float32)
    return tf.cast(job.lower(x) if lowered or job.must_lower(x) else job.forward(x), dtype)


def _accept(x: Any, n_features: int) -> tf.Tensor:
    if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a dense tensor")
    if isinstance(x, np.ndarray):
        check_unmasked("x", x)
    x = tf.convert_to_tensor(x)
    if not (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool):
        raise not_real("x", x.dtype.name)
    if x.shape.rank is None:
        raise ValueError("x has an unknown rank, expected a known one; use tf.ensure_shape")
    if x.shape.rank and x.shape[-1] is None:
        x = tf.ensure_shape(x, [*x.shape[:-1], n_features])
    check_points(x.shape, n_features)
    return x


def _as_tensors(statistics: Any) -> tuple[tf.Tensor, ...]:
    return tuple(tf.convert_to_tensor(each, dtype_hint=tf.float64) for each in statistics)


def _accept_statistics(statistics: Any, n_terms: int) -> tuple[tf.Tensor, ...]:
    if statistics is None:
        return ()
    tensors = _as_tensors(statistics)
    if [(each.shape, each.dtype) for each in tensors] != [((n_terms,), tf.float64)] * 2:
        raise ValueError(f"statistics must be (means, stds), both float64 with shape ({n_terms},)")
    return tensors


class _Job(NamedTuple):
    plan: Plan
    statistics: tuple[Any, ...]  # as tensors, or empty
    given_statistics: Any
    is_forced: bool  # to be lowered

    def must_lower(self, x: tf.Tensor, *others: tf.Tensor) -> bool:
        if context.forbids_kernels(x, *others):
            return True
        if tf.executing_eagerly() or not x.shape.is_fully_defined():
            return False
        return math.prod(x.shape[:-1]) * self.plan.n_terms < SMALLEST_KERNEL_JOB

    def lower(self, x: tf.Tensor) -> tf.Tensor:
        dtype = tf.float64 if x.dtype == tf.float64 or self.needs_float64() else tf.float32
        steps, tables = self.plan.derived(lowered.make_recipe, dtype.name)
        statistics: Any = [tf.stop_gradient(tf.cast(each, dtype)) for each in self.statistics]
        terms = lowered.expand(
            _PRIMITIVES, steps, tables.__getitem__, tf.cast(x, dtype), statistics or None
        )
        return tf.cast(terms, x.dtype)

    def needs_float64(self) -> bool:
        if not self.statistics:
            return False
        if not (self.is_forced or context.leaves_the_host()):
            return True  # cheap here, and right whatever the statistics become
        with tf.init_scope():
            if not tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, self.given_statistics)):
                return True
            scaling = Scaling(*(each.numpy() for each in _as_tensors(self.given_statistics)))
        if context.is_exporting():
            return scaling.worst_offset > _LARGEST_EXPORTED_OFFSET
        return scaling.needs_float64

    def lower_vjp(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        return _pull_back(self.lower, [x], g)[0]

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def terms(x: tf.Tensor) -> Any:
            out = self._run(operations.expand, self.lower, self.plan.n_terms, x)
            return out, lambda g: self._in_this_graph()._backward(
                tf.identity(x), tf.convert_to_tensor(g)
            )

        return terms(x)

    def _in_this_graph(self) -> "_Job":
        """A gradient may be built in another graph than its tensors; `identity` brings them in."""
        return self._replace(statistics=tuple(map(tf.identity, self.statistics)))

    def _backward(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        if self.must_lower(x, g):
            return self.lower_vjp(x, g)

        @tf.custom_gradient
        def gradient(x: tf.Tensor, g: tf.Tensor) -> Any:
            out = self._run(operations.vjp, self.lower_vjp, self.plan.n_features, x, g)
            return out, lambda upstream: _pull_back(self.lower_vjp, [x, g], upstream)

        return gradient(x, g)

    def _run(self, operation: Any, lower: Any, width: int, *operands: tf.Tensor) -> tf.Tensor:
        x = operands[0]
        kernel = partial(run_kernel, operation, self.plan, list(operands), self.statistics)
        if tf.executing_eagerly():
            return kernel()
        if x.shape.is_fully_defined():
            out = kernel()
        else:
            fewest = SMALLEST_KERNEL_JOB * self.plan.n_features // max(self.plan.n_terms, 1)
            is_small = tf.size(x, tf.int64) < fewest
            out = tf.cond(is_small, lambda: lower(*operands), kernel)
        out.set_shape([*x.shape[:-1], width])
        return out


def _pull_back(function: Callable[..., tf.Tensor], inputs: list[tf.Tensor], upstream: Any) -> Any:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        inputs = [tf.identity(each) for each in inputs]
        tape.watch(inputs)
        out = function(*inputs)
    # TensorFlow pauses every tape while it builds the JVP of a graph, which would give zeros.
    differentiate = tape.gradient if tf.executing_eagerly() else tf.gradients
    found = differentiate(out, inputs, upstream, unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in found]
