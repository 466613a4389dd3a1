"""Running the CPU's kernels on tensors, eagerly or as a node of a graph, with no copy."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from polycore import derivatives
from polycore.adapters.tensorflow import internals
from polycore.adapters.tensorflow.layout import Layout
from polycore.arrays import memory
from polycore.arrays.spaces import HostSpace
from polycore.kernels.interface import Intervals, Statistics
from polycore.terms.pieces import joined

_from_dlpack = tf.experimental.dlpack.from_dlpack
_UNSAVEABLE = (
    "It was traced before saving began, so it calls polycore's kernels, which another process "
    "would lack. Save the tf.function itself, with an input_signature, or pass lowered=True."
)


class _AlignedSpace(HostSpace):
    """TensorFlow copies, or refuses, an array that does not start on a cache line."""

    def empty(self, shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
        size = math.prod(shape) * like.itemsize
        if size >= memory.LARGE_BYTES:
            return super().empty(shape, like)
        padded = np.empty(size + memory.ALIGNMENT, np.uint8)
        return np.ndarray(shape, like.dtype, padded, -padded.ctypes.data % memory.ALIGNMENT)


_SPACE = _AlignedSpace()


def _on_arrays(layout: Layout, *arrays: np.ndarray) -> np.ndarray:
    call, state = layout.unpack(arrays)
    domain = Intervals(joined(state[0])) if layout.has_domain else layout.basis.intervals
    statistics = Statistics(*state[-2:]) if layout.has_statistics else None
    return derivatives.run(_SPACE, layout.basis.plan, statistics, call, domain)


def run_eagerly(layout: Layout, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    result = _on_arrays(layout, *map(np.asarray, inputs))
    if not result.size:
        return tf.constant(result)
    if inputs[0].dtype == tf.bfloat16:  # NumPy cannot export this type by DLPack
        return tf.bitcast(_from_dlpack(result.view(np.int16).__dlpack__()), tf.bfloat16)
    return _from_dlpack(result.__dlpack__())


def add_node(layout: Layout, tensors: Sequence[tf.Tensor], gradient_name: str) -> tf.Tensor:
    """Adds a call of the kernels to the graph, with the gradient registered by this name."""
    internals.saving_blocker(_UNSAVEABLE)()
    x, graph = tensors[0], tf.compat.v1.get_default_graph()
    with graph.gradient_override_map({"PyFuncStateless": gradient_name}):
        on_arrays = partial(_on_arrays, layout)
        result = tf.numpy_function(on_arrays, tensors, x.dtype, stateful=False, name="polycore")
    result.set_shape([x.shape[0], layout.width])
    return result
