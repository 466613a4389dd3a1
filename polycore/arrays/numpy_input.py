"""What users bring, as NumPy arrays that the kernels can read."""

from typing import Any

import numpy as np

from polycore.arrays import tables
from polycore.arrays.dtypes import USUAL_DTYPES, float_dtype
from polycore.arrays.refusals import Origin


def is_on_gpu(value: object) -> bool:
    return type(value) is not np.ndarray and hasattr(value, "__cuda_array_interface__")


def floats(name: str, value: Any) -> np.ndarray:
    """`value` as an aligned float array in native byte order, copied only if it must be."""
    if type(value) is np.ndarray and value.dtype in USUAL_DTYPES and value.flags.aligned:
        return value
    if is_on_gpu(value):
        raise ValueError(f"{name} is on a GPU, but x is on the CPU; expected one device")
    if hasattr(value, "tocsr"):
        raise TypeError(
            f"{name} is sparse, expected a dense array; "
            "polycore.adapters.sklearn.PolynomialFeatures expands sparse input"
        )
    array = tables.read(Origin(name, value), is_row=True).values
    return np.require(array, float_dtype(name, array.dtype), "A")
