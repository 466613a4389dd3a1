"""Where arrays live. A space allocates arrays of its kind and runs the kernels on them."""

from typing import Any, Protocol

import numpy as np

from polycore.arrays.checks import check_unmasked, not_real
from polycore.kernels.cpu import launch as cpu
from polycore.terms.plan import Plan

Array = Any  # NumPy's, CuPy's or a framework's

_KERNEL_DTYPES = frozenset(map(np.dtype, (np.float64, np.float32, np.float16)))


class Space(Protocol):
    # Up to this many outputs, a fused sweep beats expanding blocks of rows for BLAS.
    most_fused_outputs: int
    # Values in such a block.
    block_size: int
    xp: Any  # the array library, for its matmul

    def empty(self, shape: tuple[int, ...], like: Array) -> Array: ...

    def launch(self, kernel: str, plan: Plan, scaling: Any, *operands: Array) -> Any:
        """Calls a function of `polycore.kernels.cpu.launch`, or its CUDA twin."""


class HostSpace:
    """NumPy arrays. It also accepts what users bring, as the public API's spaces must."""

    most_fused_outputs = 16
    block_size = 2**20
    xp: Any = np

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return self.xp.empty(shape, like.dtype)

    def launch(self, kernel: str, plan: Plan, scaling: Any, *operands: Array) -> Any:
        return getattr(cpu, kernel)(plan, scaling, *operands)

    def floats(self, name: str, value: Any) -> Array:
        """`value` as an aligned float array in native byte order, copied only if it must be."""
        if type(value) is np.ndarray and value.dtype in _KERNEL_DTYPES and value.flags.aligned:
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
            array = (
                np.ma.asarray(value) if isinstance(value, list | tuple) else np.asanyarray(value)
            )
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

    def check_out(self, out: Any, x: Array) -> None:
        if not isinstance(out, self.xp.ndarray) or isinstance(out, np.ma.MaskedArray):
            raise TypeError(
                f"out is a {type(out).__name__}, expected a {self.xp.__name__} array like x"
            )
        if out.dtype != x.dtype:
            raise TypeError(f"out has dtype {out.dtype}, expected {x.dtype}")
        repeats = any(n > 1 and step == 0 for n, step in zip(out.shape, out.strides, strict=True))
        if not getattr(out.flags, "writeable", True) or (repeats and out.size):
            raise ValueError("out is read-only or broadcast, expected a writable array")
        if self.xp.may_share_memory(out, x) and self.xp.shares_memory(out, x):
            raise ValueError("out overlaps x, expected separate memory")


HOST = HostSpace()


def is_on_gpu(value: Any) -> bool:
    return type(value) is not np.ndarray and hasattr(value, "__cuda_array_interface__")


def space_of(x: Any) -> HostSpace:
    if not is_on_gpu(x):
        return HOST
    from polycore.arrays.cupy_space import CupySpace

    return CupySpace()


def float_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """The type that values of `dtype` are expanded to."""
    if dtype.name in ("float16", "bfloat16", "float32"):
        return dtype if dtype.isnative else dtype.newbyteorder()
    if dtype.kind not in "fiub":
        raise not_real(name, dtype)
    return np.dtype(np.float64)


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
