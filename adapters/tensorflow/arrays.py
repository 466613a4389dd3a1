"""Running a kernel on tensors, eagerly or as a node of a graph, with no copy of the result."""

import math
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from polycore.statistics.scaling import Watch

from polycore.arrays.checks import check_points, check_shape
from polycore.arrays.spaces import Array, HostSpace
from polycore.terms.plan import Plan

_ALIGNMENT = 64  # TensorFlow copies, or refuses, any other memory
_from_dlpack = tf.experimental.dlpack.from_dlpack


class _AlignedSpace(HostSpace):
    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        memory = np.empty(math.prod(shape) * like.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, like.dtype, memory, -memory.ctypes.data % _ALIGNMENT)


_SPACE = _AlignedSpace()


def _watch(plan: Plan) -> Watch:
    return Watch()


def _on_arrays(operation: Any, plan: Plan, count: int, *arrays: np.ndarray) -> np.ndarray:
    """The first `count` arrays are operands; any others are the means and the stds."""
    x = arrays[0]
    # A graph may have left sizes open, and the kernels check nothing.
    check_points(x.shape, plan.n_features)
    if count == 2:
        check_shape("the gradient", arrays[1].shape, (*x.shape[:-1], plan.n_terms))
    scaling = plan.derived(_watch).current(*arrays[count:]) if arrays[count:] else None
    return operation(_SPACE, plan, scaling, *arrays[:count])


def run_kernel(operation: Any, plan: Plan, operands: list[Any], statistics: tuple[Any, ...]) -> Any:
    """`operation` is one of `polycore.operations`. A graph's result has no static shape yet."""
    call, tensors = partial(_on_arrays, operation, plan, len(operands)), [*operands, *statistics]
    if not tf.executing_eagerly():
        return tf.numpy_function(call, tensors, operands[0].dtype, stateful=False, name="polycore")
    result = call(*map(np.asarray, tensors))
    if not result.size:
        return tf.constant(result)
    if result.dtype.name == "bfloat16":  # which NumPy cannot export
        return tf.bitcast(_from_dlpack(result.view(np.int16).__dlpack__()), tf.bfloat16)
    return _from_dlpack(result.__dlpack__())
