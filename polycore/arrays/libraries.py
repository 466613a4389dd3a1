"""The array libraries that `Basis` takes: NumPy, and CuPy for whatever is on a GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from polycore.arrays import numpy_input
from polycore.arrays.spaces import HOST, Space
from polycore.kernels.interface import Array


class Library(NamedTuple):
    module: ModuleType
    space: Space
    floats: Callable[[str, object], Array]  # a named input as an array that the kernels can read


_NUMPY = Library(np, HOST, numpy_input.floats)


def library_of(x: object) -> Library:
    if type(x) is np.ndarray or not numpy_input.is_on_gpu(x):
        return _NUMPY
    from polycore.arrays import cupy_space  # CuPy is optional, and slow to import

    return Library(cupy_space.cupy, cupy_space.CupySpace(), cupy_space.floats)
