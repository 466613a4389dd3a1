"""Every private name of TensorFlow's that this adapter uses.

None can give a wrong value by ceasing to work. A kernel that is taken into XLA raises an error,
one that is taken into an export is refused, one that is vectorized runs in a loop, and an operation
that is not recorded has no gradient.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context


def is_exporting() -> bool:
    return not tf.executing_eagerly() and save_context.in_save_context()


def is_compiling() -> bool:
    """Whether the graph that is being traced is for XLA."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)


def is_vectorizing() -> bool:
    """Whether `vectorized_map`, or a tape's Jacobian, is tracing the body of its loop."""
    return not tf.executing_eagerly() and "loop_body" in tf.get_current_name_scope()


def is_recording() -> bool:
    """Whether a tape or a forward accumulator is active."""
    return record.could_possibly_record()


def as_one_operation(
    compute: Callable[[], tf.Tensor],
    operands: Sequence[tf.Tensor],
    backward: Callable[[tf.Tensor], list[tf.Tensor]],
    forward: Callable[..., list[tf.Tensor]],
) -> tf.Tensor:
    """Returns `compute()`, which tapes and forward accumulators differentiate by these two rules.

    `tf.custom_gradient` takes no forward rule, and in a graph it gives accumulators zeros.

    In a graph, `compute` must derive the result from the operands in a single node. Tapes never see
    the tensors that it makes, and `vectorized_map` would reuse one between two nodes as a constant.
    """
    if not is_recording():
        return compute()
    with record.stop_recording():
        result = compute()
    record.record_operation("polycore", [result], operands, backward, forward)
    return result


def saving_blocker(reason: str) -> Callable[[], None]:
    """Returns a call that makes `tf.saved_model.save` refuse the functions now being traced."""
    graphs, graph = [], tf.compat.v1.get_default_graph()
    while isinstance(graph, FuncGraph):
        graphs.append(graph)
        graph = graph.outer_graph

    def block() -> None:
        for each in graphs:
            each.mark_as_unsaveable(reason)

    return block
