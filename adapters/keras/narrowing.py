"""Refusing data that Keras would spoil by narrowing it to 32 bits before the layer sees it.

`fit` and `predict` round float arrays to `floatx` whatever the `Input`'s dtype, torch and JAX wrap
long integers, and an `Input` is float32 by default. The layer cannot tell afterwards.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from polycore.adapters.keras import backends
from polycore.arrays.dtypes import HALVES
from polycore.basis import Basis
from polycore.kernels.interface import Array
from polycore.statistics.moments import Moments
from polycore.statistics.precision import MOST_LOSS, domain_exceeds_float32

_TOLERANCE = 2.0 ** (MOST_LOSS - 24)  # in deviations of a term
_SHORT_INTEGERS = {"int64": "int32", "uint64": "uint32"}
_WIDER = {"float32": "float64"} | {short: long for long, short in _SHORT_INTEGERS.items()}


class Needs(NamedTuple):
    """The dtype of some data, and those which are too narrow for it."""

    dtype: str = "float32"
    too_narrow: tuple[str, ...] = ()

    def check(self, input_dtype: str) -> None:
        """Raises unless such data gets through Keras, and an input of this dtype, unspoiled."""
        if not self.too_narrow:
            return
        if (delivered := backends.delivered_dtype(self.dtype)) in self.too_narrow:
            cause = f"Keras's fit and predict turn it into {delivered}"
            remedy = f"{backends.KEEP_64_BITS} before making the model, and give"
        elif input_dtype in self.too_narrow:
            cause, remedy = f"the layer's input is {input_dtype}", "give"
        else:
            return
        raise ValueError(
            f"this layer's {self.dtype} data lies too far from 0 for its spread: {cause}, which "
            f"cannot hold it. Subtract an offset from the data; or {remedy} keras.Input "
            f'dtype="{self.dtype}"'
        )


def _needs_of_domain(basis: Basis, dtype: str) -> Needs:
    """For a 64-bit input: whoever declares a narrower one is taken at their word."""
    if dtype == "float64" and domain_exceeds_float32(basis.plan, MOST_LOSS):
        return Needs(dtype, ("float32",))
    if dtype in _SHORT_INTEGERS and basis.options.domain is not None:
        short = _SHORT_INTEGERS[dtype]
        if np.abs(basis.options.domain).max() > np.iinfo(short).max:
            return Needs(dtype, (short,))
    return Needs()


class ModelInputs:
    """The dtypes in which models feed a layer, and what its domain asks of each."""

    def __init__(self) -> None:
        self.dtypes: dict[str, Needs] = {}

    def add(self, basis: Basis, dtype: str) -> None:
        self.dtypes[dtype] = _needs_of_domain(basis, dtype)

    def check(self, dtype: str) -> None:
        declared = dtype
        if dtype not in self.dtypes and backends.widest_float() == "float32":
            declared = _WIDER.get(dtype, dtype)  # the backend has overruled the Input
        if declared in self.dtypes:
            self.dtypes[declared].check(dtype)


def unspoiled(x: np.ndarray, basis: Basis) -> Array:
    """A 64-bit array that is given to the layer itself, in a form that Keras leaves alone."""
    if backends.widest_float() == "float64":
        return ops.convert_to_tensor(x, x.dtype.name)
    if basis.plan.derived(domain_exceeds_float32, MOST_LOSS):
        raise ValueError(
            f"x has dtype {x.dtype}, and float32 would lose its place in a domain so far from 0. "
            f"Subtract an offset from both, or {backends.GET_FLOAT64}"
        )
    return x.astype(np.float32)  # long integers would wrap


def _narrowed(rows: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return rows.astype(dtype).astype(np.float64)


class WorstRows:
    """For each input and each 32-bit dtype, the row seen so far that narrowing moves the most."""

    def __init__(self) -> None:
        self._dtype = "float32"
        self._rows: dict[str, np.ndarray] = {}

    def add(self, batch: np.ndarray) -> None:
        if not batch.size or batch.itemsize < 4 or batch.dtype == np.float32:
            return
        self._dtype, batch = batch.dtype.name, batch.reshape(-1, batch.shape[-1])
        for dtype in {"float32", _SHORT_INTEGERS.get(self._dtype, "float32")}:
            rows = np.concatenate([self._rows.get(dtype, batch[:0]), batch])
            errors = abs(rows - _narrowed(rows, dtype))
            self._rows[dtype] = rows[np.unique(errors.argmax(axis=0)[errors.any(axis=0)])]

    def needs(self, basis: Basis, moments: Moments) -> Needs:
        # A small shift of a constant term is one more constant.
        allowed = np.where(moments.stds == moments.spreads, moments.stds * _TOLERANCE, 1)

        def survives(row: np.ndarray, dtype: str) -> bool:
            exact, narrow = basis.expand(np.array([row, _narrowed(row, dtype)], np.float64))
            return bool((abs(exact - narrow) <= allowed).all())

        spoiling = [
            dtype
            for dtype, rows in sorted(self._rows.items())
            if not all(survives(row, dtype) for row in rows)
        ]
        return Needs(self._dtype, (*spoiling, *HALVES * ("float32" in spoiling)))
