"""What TensorFlow is doing at the moment. Every private name of its that we use is here."""

from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context


def is_exporting() -> bool:
    return save_context.in_save_context()


def is_compiling() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)


@cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def leaves_the_host() -> bool:
    """Whether what is being traced may run without this Python process at hand."""
    return _has_accelerator() or is_exporting() or is_compiling()


def forbids_kernels(*tensors: Any) -> bool:
    """Whether a call into Python would fail here, lose a tangent, or pull data off a GPU."""
    if forwardprop_util.pack_tangents(list(tensors)).tangents:
        return True
    if tf.executing_eagerly():
        return _has_accelerator() and not all("CPU" in tensor.device for tensor in tensors)
    return leaves_the_host()
