"""What differs between Keras's backends: whose adapter expands, and how far 64 bits reach."""

import keras
import numpy as np
from keras import ops

from polycore.arrays.dtypes import operand_dtype
from polycore.basis import Basis
from polycore.kernels.interface import Array

_BACKEND = keras.backend.backend()
_SET_FLOATX = 'call keras.config.set_floatx("float64")'
# How to have `fit` and `predict` keep 64-bit arrays.
KEEP_64_BITS = {
    "torch": f'{_SET_FLOATX} and keras.config.set_x64_mode("explicit_x64")',
    "jax": f"set JAX_ENABLE_X64=1 and {_SET_FLOATX}",
}.get(_BACKEND, _SET_FLOATX)
# How to get float64 weights where `widest_float` is float32.
GET_FLOAT64 = "set JAX_ENABLE_X64=1" if _BACKEND == "jax" else "set KERAS_TORCH_DEVICE=cpu"


def expand(
    x: Array, basis: Basis, statistics: tuple[Array, Array], dtype: str, lowered: bool
) -> Array:
    """The standardized terms of a backend's tensor, as `dtype`."""
    if _BACKEND == "tensorflow":
        from polycore.adapters import tensorflow

        return tensorflow.expand(x, basis, statistics=statistics, dtype=dtype, lowered=lowered)
    if _BACKEND == "jax":
        from polycore.adapters import jax

        return jax.expand(x, basis, statistics=statistics, dtype=dtype, lowered=lowered)
    if _BACKEND != "torch":
        raise ValueError(f"Keras runs on {_BACKEND}, expected tensorflow, torch or jax")
    import torch

    from polycore.adapters.torch import expand as expand_tensor

    if x.is_floating_point():
        x = x.to(getattr(torch, operand_dtype("x", dtype_of(x), dtype)))
    result = getattr(torch, dtype)
    return expand_tensor(x, basis, statistics=statistics, dtype=result).to(result)


def dtype_of(x: Array) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def widest_float() -> str:
    if _BACKEND == "jax":
        import jax

        return jax.dtypes.canonicalize_dtype(np.float64).name
    if _BACKEND == "torch":
        import torch

        # Keras may build on the meta device, which hides the one that the weights will be on.
        if torch.backends.mps.is_available() and ops.zeros(()).device.type in ("mps", "meta"):
            return "float32"
    return "float64"


def delivered_dtype(dtype: str) -> str:
    """The dtype in which `fit` and `predict` hand an array of `dtype` to a model."""
    dtype = keras.config.floatx() if keras.backend.is_float_dtype(dtype) else dtype
    return dtype_of(ops.convert_to_tensor(np.zeros(0, dtype)))


def to_numpy(value: Array) -> np.ndarray:
    is_keras = ops.is_tensor(value) or isinstance(value, keras.Variable)
    return ops.convert_to_numpy(value) if is_keras else value
