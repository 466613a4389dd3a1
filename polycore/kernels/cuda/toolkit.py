"""The one file that imports Numba's CUDA target: types, and compiling a kernel to PTX."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock


@contextmanager
def _with_row_stack() -> Iterator[None]:
    """numba-cuda 0.30 refers to `np.row_stack` while it loads, and NumPy 2.5 removed it."""
    with global_compiler_lock:
        is_missing = "row_stack" not in vars(np)
        vars(np).setdefault("row_stack", np.vstack)
        try:
            yield
        finally:
            if is_missing:
                del vars(np)["row_stack"]


with _with_row_stack():
    from numba import cuda

# Of a type: a dtype's name for a pointer to it, any int for int64, or a tuple of descriptions.
Description: TypeAlias = "str | int | tuple[Description, ...]"
device_function = cuda.jit(device=True, forceinline=True)


def _numba_type(description: Description) -> types.Type:
    if isinstance(description, int):
        return types.int64
    if isinstance(description, str):
        return types.CPointer(getattr(types, description))
    members = [_numba_type(member) for member in description]
    return types.BaseTuple.from_types(members, type(description))


def compile_ptx(
    kernel: Callable[..., None], parameters: Description, capability: tuple[int, int]
) -> str:
    signature = tuple(_numba_type(parameters))
    with _with_row_stack():
        return cuda.compile_ptx(kernel, signature, cc=capability)[0]
