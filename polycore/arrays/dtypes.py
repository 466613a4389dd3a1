"""The float type that input takes on its way to the kernels. Types go by NumPy's names for them."""

import numpy as np

HALVES = ("float16", "bfloat16")
USUAL_DTYPES = frozenset(map(np.dtype, (np.float64, np.float32, np.float16)))
_FLOATS = (*HALVES, "float32", "float64")
_EXACT_IN_FLOAT32 = ("bool", "int8", "uint8", "int16", "uint16", "float8", "float4")


def not_real(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, expected real numbers: float, integer or boolean")


def float_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """Returns the float type in which a NumPy array is expanded, which its terms have too."""
    if dtype.name in _FLOATS:
        return dtype if dtype.isnative else dtype.newbyteorder()
    if dtype.kind not in "fiub":
        raise not_real(name, dtype)
    return np.dtype(np.float64)


def operand_dtype(name: str, given: str, result: str, is_weighted: bool = False) -> str:
    """The type that a framework's tensor is expanded in, before one rounding to `result`.

    Long integers go as float64: rounding them first would lose what standardizing them, or mapping
    their domain, keeps. Only the terms themselves are read and written as halves.
    """
    if given == result in HALVES and not is_weighted:
        return given
    if given in (*HALVES, "float32") or given.startswith(_EXACT_IN_FLOAT32):
        return "float64" if result == "float64" else "float32"
    if given.startswith(("float64", "int", "uint")):
        return "float64"
    raise not_real(name, given)
