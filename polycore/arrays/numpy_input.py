"""What users bring, as NumPy arrays that the kernels can read."""

from typing import Any

import numpy as np

from polycore.arrays.checks import check_unmasked
from polycore.arrays.dtypes import USUAL_DTYPES, float_dtype, not_real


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
    try:
        # np.ma also finds the masks of rows that come in a list.
        array = np.ma.asarray(value) if isinstance(value, list | tuple) else np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error
    check_unmasked(name, array)
    array = np.asarray(array)
    if array.dtype == object:
        # pandas marks gaps with objects of its own.
        array = _from_objects(
            name, np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array
        )
    return np.require(array, float_dtype(name, array.dtype), "A")


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Mixed DataFrame columns and large Python integers arrive as objects."""
    kinds = set(map(type, array.flat))
    for kind in kinds:
        # NumPy would parse text, and drop imaginary parts.
        if issubclass(kind, str | bytes | complex | np.complexfloating):
            raise not_real(name, f"object, holding {kind.__name__}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        held = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise not_real(name, f"object, holding {held} ({error})") from error
