"""The array methods that `Basis` and `Standardizer` share."""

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
from polycore.kernels.interface import Array, Direction, Statistics, Terms
from polycore.statistics.moments import Moments
from polycore.terms.plan import Plan


class Expansion:
    """The methods take anything NumPy converts, or CuPy arrays.

    Results have x's dtype if it is a float type, and float64 otherwise.
    """

    plan: Plan
    statistics: Statistics | None = None

    def _accept(self, x: ArrayLike) -> tuple[Library, Terms]:
        library = library_of(x)
        return library, Terms(self.plan, library.floats("x", x), self.statistics)

    def measure(self, x: ArrayLike) -> Moments:
        """The moments of a batch's raw terms. Not part of the public interface."""
        library, terms = self._accept(x)
        try:
            return measuring.measure(library.space, self.plan, terms.x)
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
        if out is None and type(x) is np.ndarray:  # as below, with fewer calls for a single row
            return operations.expand(HOST, Terms(self.plan, floats("x", x), self.statistics))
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
        space, dtype, points, vectors = _pair(x, "v", v)
        if vectors.shape != points.shape:
            check_points(points.shape, self.plan.n_features)
            check_shape("v", vectors.shape, points.shape)
        along = Terms(self.plan, points, self.statistics, (Direction(vectors),))
        out = operations.expand(space, along)
        return out if out.dtype == dtype else out.astype(dtype)

    def vjp(self, x: ArrayLike, g: ArrayLike) -> Array:
        """The gradient at x of the terms weighted by g: (..., d), (..., P) -> (..., d).

        >>> polycore.Basis(2, 2).vjp([0.0, 3.0], [1.0, 1.0, 1.0, 1.0, 1.0])
        array([4., 7.])
        """
        space, dtype, points, cotangent = _pair(x, "g", g)
        out = operations.pull_back(space, Terms(self.plan, points, self.statistics), cotangent, "g")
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
        (_, space, as_floats), plan = library_of(x), self.plan
        points, given = as_floats("x", x), as_floats("coef", coef)
        if given.ndim not in (1, 2) or len(given) != plan.n_terms:
            raise ValueError(
                f"coef has shape {given.shape}, expected ({plan.n_terms},) or ({plan.n_terms}, k)"
            )
        weights, dtype = given[None] if given.ndim == 1 else given.T, points.dtype
        if dtype != given.dtype or dtype.itemsize == 2:
            wide = np.float64 if 8 in (dtype.itemsize, given.itemsize) else np.float32
            points, weights = points.astype(wide, copy=False), weights.astype(wide, copy=False)
        out = operations.evaluate(space, Terms(plan, points, self.statistics), weights)
        if dtype.itemsize == 2 and dtype == given.dtype:
            out = out.astype(dtype)
        return out[..., 0] if given.ndim == 1 else out


def _pair(x: ArrayLike, name: str, other: ArrayLike) -> tuple[Space, np.dtype, Array, Array]:
    """x's space and dtype; then x and the other array, in one dtype."""
    _, space, as_floats = library_of(x)
    points, array = as_floats("x", x), as_floats(name, other)
    if array.dtype != (dtype := points.dtype):
        if dtype.itemsize == 2:  # rounding the wider array to it would be a second rounding
            points = points.astype(np.float32)
        array = array.astype(points.dtype, copy=False)
    return space, dtype, points, array
