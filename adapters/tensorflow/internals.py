"""What TensorFlow does not offer in public. Every private name of its that we use is here."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context


def is_exporting() -> bool:
    return not tf.executing_eagerly() and save_context.in_save_context()


def is_compiling() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)


@cache
def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def present_values(values: Sequence[object]) -> list[np.ndarray]:
    """What these variables or arrays hold now, as float64, even while a graph is being built."""
    with tf.init_scope(), context.eager_mode():
        return [tf.convert_to_tensor(each, tf.float64).numpy() for each in values]


def as_one_operation(
    compute: Callable[[], tf.Tensor],
    operands: Sequence[tf.Tensor],
    backward: Callable[[tf.Tensor], list[tf.Tensor]],
    forward: Callable[..., list[tf.Tensor]],
) -> tf.Tensor:
    """`compute()`, which tapes and forward accumulators differentiate by these two rules alone.

    `tf.custom_gradient` takes no forward rule, and in a graph it gives accumulators zeros.
    """
    if not record.could_possibly_record():
        return compute()
    with record.stop_recording():
        result = compute()
    record.record_operation("polycore", [result], operands, backward, forward)
    return result


def _functions_being_traced() -> Iterator[FuncGraph]:
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, FuncGraph):
        yield graph
        graph = graph.outer_graph


class _Condition:
    def __init__(self, holds: Callable[[], bool], earlier: object) -> None:
        self._holds, self._earlier = holds, earlier

    def __bool__(self) -> bool:
        return bool(self._earlier) and self._holds()


def refuse_saving(reason: str, unless: Callable[[], bool] | None = None) -> None:
    """Makes `tf.saved_model.save` refuse the functions being traced. It asks `unless` each time."""
    for graph in _functions_being_traced():
        earlier = graph._saveable
        graph.mark_as_unsaveable(reason)
        if unless is not None:
            graph._saveable = _Condition(unless, earlier)
