"""What differs between Keras's backends: whose adapter expands, and how far 64 bits reach."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from polycore.arrays.dtypes import operand_dtype
from polycore.basis import Basis
from polycore.kernels.interface import Array

BACKEND = keras.backend.backend()


def expand(
    x: Array,
    basis: Basis,
    domain: Array,
    statistics: tuple[Array, Array],
    dtype: str,
    lowered: bool,
) -> Array:
    """The standardized terms of a backend's tensor, as `dtype`. The domain comes in pieces."""
    if BACKEND == "tensorflow":
        from polycore.adapters.tensorflow import function

        return function.expand_by_weights(x, basis, domain, statistics, dtype, lowered)
    if BACKEND == "jax":
        from polycore.adapters.jax import functions

        return functions.expand_by_weights(x, basis, domain, statistics, dtype, lowered)
    if BACKEND != "torch":
        raise ValueError(f"Keras runs on {BACKEND}, expected tensorflow, torch or jax")
    import torch

    from polycore.adapters.torch import expand as expand_tensor

    if x.is_floating_point():
        x = x.to(getattr(torch, operand_dtype("x", dtype_of(x), dtype)))
    ends, result = domain.sum(0), getattr(torch, dtype)
    terms = expand_tensor(
        x, basis, statistics=statistics, domain=ends, dtype=result, lowered=lowered
    )
    return terms.to(result)


def is_traced(value: object) -> bool:
    """Whether it stands for values that a compiled function will be given later."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.is_symbolic_tensor(value)
    if BACKEND == "jax":
        import jax

        return isinstance(value, jax.core.Tracer)
    return False  # torch compiles again when something that it read from the layer has changed


def count_writes(weight: keras.Variable) -> int | None:
    """How often torch has written to a weight in place, where that can be told."""
    if BACKEND != "torch":
        return None
    import torch

    if torch.compiler.is_compiling():
        return None
    value = weight.value
    is_stored = type(value) is torch.nn.Parameter and not (value.is_meta or value.is_inference())
    return value._version if is_stored else None  # the only private name that this adapter uses


def checkpointed(save: Callable[[], str], restore: Callable[[str], None]) -> object:
    """An attribute that `tf.train.Checkpoint` saves, and restores before any variable."""
    if BACKEND != "tensorflow":
        return None
    import tensorflow as tf

    class CheckpointedText(tf.train.experimental.PythonState):
        serialize, deserialize = staticmethod(save), staticmethod(restore)

    return CheckpointedText()


def dtype_of(x: Array) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def widest_float() -> str:
    if BACKEND == "jax":
        import jax

        return jax.dtypes.canonicalize_dtype(np.float64).name
    if BACKEND == "torch":
        import torch

        # Keras may build on the meta device, which hides the one that the weights will be on.
        if torch.backends.mps.is_available() and ops.zeros(()).device.type in ("mps", "meta"):
            return "float32"
    return "float64"


def delivered_dtype(dtype: str) -> str:
    """The dtype in which `fit` and `predict` hand an array of `dtype` to a model."""
    dtype = keras.config.floatx() if keras.backend.is_float_dtype(dtype) else dtype
    return dtype_of(ops.convert_to_tensor(np.zeros(0, dtype)))


def how_to_get_float64() -> str:
    return "set JAX_ENABLE_X64=1" if BACKEND == "jax" else "set KERAS_TORCH_DEVICE=cpu"


def how_to_keep_64_bits() -> str:
    """What makes `fit` and `predict` leave 64-bit arrays as they are."""
    steps = [how_to_get_float64()] if widest_float() == "float32" else []
    steps.append('call keras.config.set_floatx("float64")')
    # Older releases of Keras have no such mode, and keep 64 bits on torch without it.
    if BACKEND == "torch" and hasattr(keras.config, "set_x64_mode"):
        steps.append('call keras.config.set_x64_mode("explicit_x64")')
    return " and ".join(steps)


def to_numpy(value: Array) -> np.ndarray:
    is_keras = ops.is_tensor(value) or isinstance(value, keras.Variable)
    return ops.convert_to_numpy(value) if is_keras else value
