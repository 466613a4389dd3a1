"""Refusing input that Keras has rounded until the values that matter can no longer be told apart.

Keras narrows without a word. `fit` and `predict` round float arrays to `floatx`, torch and JAX wrap
long integers, and under mixed precision an outer layer rounds its input to 16 bits.
"""

from collections.abc import Container, Iterable

import numpy as np

from polycore.adapters.keras import backends
from polycore.arrays.dtypes import HALVES
from polycore.basis import Basis
from polycore.statistics.moments import Moments
from polycore.statistics.precision import MOST_LOSS
from polycore.terms.domains import is_unresolved

# Files hold a bit for each of these, in this order.
NARROW_TYPES = ("float16", "bfloat16", "float32", "int32", "uint32")
_WIDE_TYPES = {"float32": "float64", "int32": "int64", "uint32": "uint64"}
# Beyond this, rounding a term to float32 moves it by more than 1, the deviation of a constant.
_LARGEST_CONSTANT = 2**24


def _loses(dtype: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each interval, whether one of the narrow types cannot tell its values apart."""
    if dtype in HALVES:
        return is_unresolved(dtype, low, high)
    if dtype == "float32":
        return abs(low / 2 + high / 2) / 2**MOST_LOSS > high / 2 - low / 2
    return np.maximum(-low, high) > np.iinfo(dtype).max


def too_narrow_for_domain(basis: Basis) -> frozenset[str]:
    if basis.intervals is None:
        return frozenset()
    low, high = basis.intervals.ends[:, basis.plan.inputs]
    return frozenset(dtype for dtype in NARROW_TYPES if _loses(dtype, low, high).any())


class DataRange:
    """The interval that each input covers in the batches so far."""

    def __init__(self, n_features: int) -> None:
        self.dtype = "float32"
        self._low, self._high = np.full(n_features, np.inf), np.full(n_features, -np.inf)
        self._is_rounded = np.zeros(n_features, bool)  # whether float32 changes any value

    def add(self, batch: np.ndarray) -> None:
        if not batch.size:
            return
        self.dtype, rows = batch.dtype.name, batch.reshape(-1, batch.shape[-1])
        self._low = np.minimum(self._low, rows.min(axis=0))
        self._high = np.maximum(self._high, rows.max(axis=0))
        with np.errstate(over="ignore"):
            self._is_rounded |= (rows != rows.astype(np.float32, copy=False)).any(axis=0)

    def too_narrow(self, basis: Basis, moments: Moments) -> frozenset[str]:
        """The types that would spoil the terms of this data, which has these moments."""
        low, high, is_rounded = (
            each[basis.plan.inputs] for each in (self._low, self._high, self._is_rounded)
        )
        varies, constants = low < high, moments.means[moments.spreads == 0]
        has_large_constant = (abs(constants) > _LARGEST_CONSTANT).any()
        matters = dict.fromkeys(HALVES, varies & (self.dtype not in HALVES))
        matters["float32"] = is_rounded & (varies | has_large_constant)
        matters |= {dtype: self.dtype == _WIDE_TYPES[dtype] for dtype in ("int32", "uint32")}
        return frozenset(
            dtype for dtype in NARROW_TYPES if (_loses(dtype, low, high) & matters[dtype]).any()
        )


def check_inputs(
    dtypes: Iterable[str], for_domain: Container[str], for_data: Container[str]
) -> None:
    """Raises if the layer's input passes through a type that is too narrow for it."""
    for dtype in dtypes:
        if dtype in for_data:
            lost = "the data that it is adapted to"
        elif dtype in for_domain and _may_be_narrowed(dtype):
            lost = "its domain"
        else:
            continue
        raise ValueError(
            f"the layer's input passes through {dtype}, which cannot tell apart the values in "
            f"{lost}. {_remedy(dtype)}"
        )


def _may_be_narrowed(dtype: str) -> bool:
    """Any outer layer may have rounded floats, but only some backends wrap long integers."""
    return "float" in dtype or backends.delivered_dtype(_WIDE_TYPES[dtype]) == dtype


def _remedy(dtype: str) -> str:
    if dtype in HALVES:
        return (
            "Under mixed precision, every layer or subclassed model around this one rounds its "
            "input: give them autocast=False, and give a layer before this one dtype='float32'"
        )
    return (
        f"Subtract an offset from the data. Or {backends.how_to_keep_64_bits()} before making the "
        f'model, and give keras.Input dtype="{_WIDE_TYPES[dtype]}" and any layer or subclassed '
        "model around this one autocast=False"
    )
