"""The properties and array methods that `Basis` and `Standardizer` share."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from polycore import measuring, operations, partials
from polycore.arrays import tables
from polycore.arrays.checks import check_out, check_points, check_shape
from polycore.arrays.libraries import Library, library_of
from polycore.arrays.numpy_input import floats
from polycore.arrays.refusals import Origin
from polycore.arrays.spaces import HOST, Space
from polycore.kernels.interface import Array, Direction, Intervals, Statistics, Terms
from polycore.statistics.moments import Moments
from polycore.terms import naming
from polycore.terms.domains import check_resolved
from polycore.terms.families import Family
from polycore.terms.options import Options
from polycore.terms.plan import Plan


class Expansion:
    """The methods take anything NumPy converts, or CuPy arrays.

    Results have x's dtype if it is a float type, and float64 otherwise.
    """

    options: Options
    plan: Plan
    intervals: Intervals | None
    statistics: Statistics | None = None

    @property
    def n_features(self) -> int:
        """The number of inputs, d."""
        return self.options.n_features

    @property
    def n_terms(self) -> int:
        """The number of terms, P: exact and instant up to 4,000 digits, and refused beyond."""
        return self.options.n_terms

    @property
    def family(self) -> Family:
        """The family of the polynomials in each input."""
        return self.options.family

    @property
    def domain(self) -> tuple[list[float], list[float]] | None:
        """`(low, high)`, each with d numbers; or None."""
        bounds = self.options.domain
        return None if bounds is None else (list(bounds.low), list(bounds.high))

    @property
    def powers(self) -> np.ndarray:
        """The exponent of every input in every term: (P, d).

        >>> polycore.Basis(2, (2, 2)).powers.tolist()
        [[2, 0], [1, 1], [0, 2]]
        """
        plan = self.plan
        powers = np.zeros((plan.n_terms, plan.n_features), np.int64)
        columns, rows = plan.term_factors()
        powers[columns, plan.factors[rows, 0]] = plan.factors[rows, 1]
        return powers

    def names(self, names: Iterable[object] | None = None) -> list[str]:
        """A distinct name for each term, from the d names of the inputs (x0, x1, ... by default).

        >>> polycore.Basis(2, 2).names(["a", "b"])
        ['a', 'b', 'a^2', 'a b', 'b^2']
        """
        inputs = naming.input_names(names, self.n_features)
        return naming.term_names(self.plan.factor_lists(), inputs, self.options.family)

    def terms_at(self, x: Array, directions: tuple[Direction, ...] = ()) -> Terms:
        """What the operations take, for an array of floats. Not part of the public interface."""
        return Terms(self.plan, x, self.statistics, directions, self.intervals)

    def _points(self, library: Library, x: ArrayLike) -> Array:
        points = library.floats("x", x)
        if points.itemsize == 2 and self.intervals is not None:
            check_resolved(points.dtype.name, self.intervals.ends, self.plan.inputs)
        return points

    def _accept(self, x: ArrayLike) -> tuple[Library, Terms]:
        library = library_of(x)
        return library, self.terms_at(self._points(library, x))

    def measure(self, x: ArrayLike) -> Moments:
        """The moments of a batch's raw terms. Not part of the public interface."""
        library, terms = self._accept(x)
        try:
            return measuring.measure(library.space, self.plan, terms.x, self.intervals)
        except ValueError:
            if isinstance(terms.x, np.ndarray) and terms.x.shape[-1:] == (self.plan.n_features,):
                source = x if terms.x.ndim == 2 else None
                tables.check_finite(operations.rows(terms.x), Origin("x", source))
            raise

    def expand(self, x: ArrayLike, out: Array | None = None) -> Array:
        """The terms of x: (..., d) -> (..., P).

        `out`, in any memory order, must have the result's shape and dtype and not overlap x.

        >>> polycore.Basis(2, 2).expand([2.0, 3.0])
        array([2., 3., 4., 6., 9.])
        """
        if out is None and type(x) is np.ndarray and x.itemsize > 2:
            # As below, with fewer calls, which are most of the time for a single row.
            terms = Terms(self.plan, floats("x", x), self.statistics, (), self.intervals)
            return operations.expand(HOST, terms)
        library, terms = self._accept(x)
        if out is None:
            return operations.expand(library.space, terms)
        check_points(terms.x.shape, self.plan.n_features)
        check_out(library.module, out, terms.x)
        check_shape("out", out.shape, (*terms.x.shape[:-1], self.plan.n_terms))
        if (out.ndim <= 2 or out.flags.c_contiguous) and library.floats("out", out) is out:
            return operations.expand(library.space, terms, out)
        out[...] = operations.expand(library.space, terms)
        return out

    def jvp(self, x: ArrayLike, v: ArrayLike) -> Array:
        """The derivative of the terms at x along v: (..., d), (..., d) -> (..., P).

        >>> polycore.Basis(2, 2).jvp([2.0, 3.0], [1.0, 0.0])
        array([1., 0., 4., 3., 0.])
        """
        space, dtype, points, vectors = self._pair(x, "v", v)
        if vectors.shape != points.shape:
            check_points(points.shape, self.plan.n_features)
            check_shape("v", vectors.shape, points.shape)
        out = operations.expand(space, self.terms_at(points, (Direction(vectors),)))
        return out if out.dtype == dtype else out.astype(dtype)

    def vjp(self, x: ArrayLike, g: ArrayLike) -> Array:
        """The gradient at x of the terms weighted by g: (..., d), (..., P) -> (..., d).

        >>> polycore.Basis(2, 2).vjp([0.0, 3.0], [1.0, 1.0, 1.0, 1.0, 1.0])
        array([4., 7.])
        """
        space, dtype, points, cotangent = self._pair(x, "g", g)
        out = operations.pull_back(space, self.terms_at(points), cotangent, "g")
        return out if out.dtype == dtype else out.astype(dtype)

    def derivative(self, x: ArrayLike, by: Iterable[int]) -> Array:
        """One partial derivative of every term: (..., d) -> (..., P).

        `by` is written like a term: (0, 0, 2) is twice by x0 and once by x2. It may be of any
        order, in up to six distinct inputs.

        >>> polycore.Basis(1, 3).derivative([2.0], (0, 0))
        array([ 0.,  2., 12.])
        """
        library, terms = self._accept(x)
        orders = partials.parse_by(by, self.plan.n_features)
        return partials.derivative(library.space, terms, orders)

    def jacobian(self, x: ArrayLike) -> Array:
        """Every term's derivative by every input: (..., d) -> (..., P, d).

        >>> polycore.Basis(1, 3).jacobian([2.0]).tolist()
        [[1.0], [4.0], [12.0]]
        """
        library, terms = self._accept(x)
        return partials.all_of_order(library.space, terms, 1)

    def hessian(self, x: ArrayLike) -> Array:
        """Every term's second derivatives: (..., d) -> (..., P, d, d).

        >>> polycore.Basis(2, terms=[(0, 0, 1)]).hessian([2.0, 3.0]).tolist()
        [[[6.0, 4.0], [4.0, 0.0]]]
        """
        library, terms = self._accept(x)
        return partials.all_of_order(library.space, terms, 2)

    def laplacian(self, x: ArrayLike) -> Array:
        """The trace of every term's Hessian, at the cost of one `jvp`: (..., d) -> (..., P).

        >>> polycore.Basis(2, 2).laplacian([2.0, 3.0])
        array([0., 0., 2., 0., 2.])
        """
        library, terms = self._accept(x)
        return partials.laplacian(library.space, terms)

    def evaluate(self, x: ArrayLike, coef: ArrayLike) -> Array:
        """`expand(x) @ coef` without holding the terms: coef (P,) -> (...), (P, k) -> (..., k).

        The result has the wider of the two dtypes.

        >>> polycore.Basis(2, 2).evaluate([[2.0, 3.0]], [1, 0, 0, 0, 2])
        array([20.])
        """
        library, plan = library_of(x), self.plan
        points, given = self._points(library, x), library.floats("coef", coef)
        if given.ndim not in (1, 2) or len(given) != plan.n_terms:
            raise ValueError(
                f"coef has shape {given.shape}, expected ({plan.n_terms},) or ({plan.n_terms}, k)"
            )
        weights, dtype = given[None] if given.ndim == 1 else given.T, points.dtype
        if dtype != given.dtype or dtype.itemsize == 2:
            wide = np.float64 if 8 in (dtype.itemsize, given.itemsize) else np.float32
            points, weights = points.astype(wide, copy=False), weights.astype(wide, copy=False)
        out = operations.evaluate(library.space, self.terms_at(points), weights)
        if dtype.itemsize == 2 and dtype == given.dtype:
            out = out.astype(dtype)
        return out[..., 0] if given.ndim == 1 else out

    def _pair(
        self, x: ArrayLike, name: str, other: ArrayLike
    ) -> tuple[Space, np.dtype, Array, Array]:
        """x's space and dtype; then x and the other array, in one dtype."""
        library = library_of(x)
        points, array = self._points(library, x), library.floats(name, other)
        if array.dtype != (dtype := points.dtype):
            if dtype.itemsize == 2:  # rounding the wider array to it would be a second rounding
                points = points.astype(np.float32)
            array = array.astype(points.dtype, copy=False)
        return library.space, dtype, points, array
