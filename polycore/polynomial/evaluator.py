"""Runs a polynomial: by its compiled routines, or by the sweeps if it is large or on a GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polycore import partials
from polycore.arrays.checks import check_points
from polycore.arrays.libraries import Library, library_of
from polycore.arrays.spaces import HOST
from polycore.expansion import Expansion
from polycore.kernels.cpu.horner.launch import Routine, routine_for
from polycore.kernels.cpu.horner.scheme import Layout, Request
from polycore.kernels.cpu.horner.table import make_table
from polycore.kernels.interface import Array
from polycore.operations import rows

_FLOAT64 = np.dtype(np.float64)
# A polynomial holds on to so many routines, of which each partial derivative has its own.
_HELD_ROUTINES = 32


class _Ready(NamedTuple):
    routine: Routine | None
    table: np.ndarray
    shapes: list[tuple[int, ...]]  # of a point's results


class Evaluator:
    """Everything here is made on first use. Two threads may both make it, with the same outcome."""

    def __init__(self, basis: Expansion, coef: np.ndarray, intercept: np.ndarray) -> None:
        self.basis, self.outputs = basis, coef.shape[1:]
        self._point, self._n_outputs = (basis.n_features,), math.prod(self.outputs)
        self._weights, self._intercept = np.atleast_2d(coef.T), intercept.reshape(-1)
        self._tables: dict[np.dtype, tuple[Layout, np.ndarray]] = {}
        self._ready: dict[tuple[Request, np.dtype], _Ready] = {}
        self._at_point: dict[tuple[Request, np.dtype], Callable[[np.ndarray], tuple]] = {}

    def table(self, dtype: np.dtype = _FLOAT64) -> tuple[Layout, np.ndarray]:
        if dtype not in self._tables:
            terms, weights = self.basis.terms_at(None), self._weights.astype(dtype)
            self._tables[dtype] = make_table(terms, weights, self._intercept)
        return self._tables[dtype]

    def results(self, x: Array, request: Request) -> tuple[Array, ...]:
        is_point = type(x) is np.ndarray and x.shape == self._point
        if is_point and (at_point := self._at_point.get((request, x.dtype))):
            return at_point(x)
        library = library_of(x)
        points = self.basis._points(library, x)
        check_points(points.shape, self.basis.n_features)
        dtype = _FLOAT64 if points.itemsize == 8 else self._weights.dtype
        points, leading = points.astype(dtype, copy=False), points.shape[:-1]
        if library.space is not HOST:
            return self._by_sweeps(library, points, request)
        routine, table, shapes = self._ready.get((request, dtype)) or self._prepare(request, dtype)
        if routine is None:
            return self._by_sweeps(library, points, request)
        results = [HOST.empty(leading + shape, points) for shape in shapes]
        routine.run(table, self._n_outputs, [rows(points)], results)
        return tuple([each if each.ndim else each[()] for each in results])

    def _prepare(self, request: Request, dtype: np.dtype) -> _Ready:
        (layout, table), plan = self.table(dtype), self.basis.plan
        shapes = [self.outputs + (plan.n_features,) * order for order in request.orders]
        if len(self._ready) >= _HELD_ROUTINES:
            self._ready, self._at_point = {}, {}
        if routine := routine_for(plan, layout, request, dtype):
            at_point = routine.for_points(table, self._n_outputs, shapes, dtype)
            self._at_point[request, dtype] = at_point
        return self._ready.setdefault((request, dtype), _Ready(routine, table, shapes))

    def _by_sweeps(self, library: Library, points: Array, request: Request) -> tuple[Array, ...]:
        weights = library.module.asarray(self._weights.astype(points.dtype))
        results = partials.of_sums(library.space, self.basis.terms_at(points), weights, request)
        if request.orders[0] == 0 and request.partials == ((),):
            results[0] += library.module.asarray(self._intercept)
        shapes = [self.outputs + points.shape[-1:] * order for order in request.orders]
        return tuple(
            each.reshape(points.shape[:-1] + shape)[()]
            for each, shape in zip(results, shapes, strict=True)
        )
