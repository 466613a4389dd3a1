"""`Polynomial`: a basis with its coefficients. Pickles name this module, so it stays here."""

import copy
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from polycore import partials
from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.kernels.cpu.horner.scheme import Request
from polycore.kernels.interface import Array
from polycore.polynomial import jit, rounding, text
from polycore.polynomial.evaluator import Evaluator
from polycore.standardizer import Standardizer, basis_of
from polycore.terms.options import whole_number

_VALUE, _JACOBIAN, _HESSIAN = Request((0,)), Request((1,)), Request((2,))
_up_to = lru_cache(typed=True)(Request.up_to)


class Polynomial:
    """`basis.expand(x) @ coef + intercept`, compiled for its own terms. Immutable and picklable.

    x is (..., d), so a 1-D x is one point. It may be anything that NumPy converts, or a CuPy array.
    Results have the wider of x's and `coef`'s dtypes. Within `numba.njit` code, the polynomial and
    its derivatives take one point and give float64.

    Args:
        basis: a `Basis`, or a `Standardizer`, whose present statistics are copied.
        coef: (P,) for one output, or (P, k) for k outputs.
        intercept: a number, or one for each output.
        x_range: (2, d), the lowest and highest x of the data that it was fitted to, if known.
        y_range: likewise (2,) or (2, k) for its outputs. Only `astype` uses the two ranges.

    >>> p = polycore.Polynomial(polycore.Basis(2, 2), [1, 0, 0, 3, 0], intercept=5)
    >>> p.equation()
    'y = 5 + x0 + 3 x0 x1'
    >>> p([[2.0, 3.0], [0.0, 0.0]])
    array([25.,  5.])
    """

    coef: np.ndarray
    intercept: np.ndarray
    x_range: np.ndarray | None
    y_range: np.ndarray | None
    _basis: Basis | Standardizer
    _evaluator: Evaluator

    def __init__(
        self,
        basis: Basis | Standardizer,
        coef: ArrayLike,
        intercept: ArrayLike = 0,
        *,
        x_range: ArrayLike | None = None,
        y_range: ArrayLike | None = None,
    ) -> None:
        n_terms, coef = basis_of(basis).n_terms, floats("coef", coef)
        if coef.ndim not in (1, 2) or len(coef) != n_terms or 0 in coef.shape[1:]:
            raise ValueError(
                f"coef has shape {coef.shape}, expected ({n_terms},) or ({n_terms}, k)"
            )
        dtype, outputs = np.float64 if coef.itemsize == 8 else np.float32, coef.shape[1:]
        basis = copy.copy(basis) if isinstance(basis, Standardizer) else basis
        vars(self).update(
            _basis=basis,
            coef=_frozen("coef", coef, coef.shape, dtype),
            intercept=_frozen("intercept", intercept, outputs, dtype),
            x_range=_checked_range("x_range", x_range, (basis.n_features,)),
            y_range=_checked_range("y_range", y_range, outputs),
        )
        vars(self)["_evaluator"] = Evaluator(basis, self.coef, self.intercept)

    @property
    def basis(self) -> Basis | Standardizer:
        """The terms. A `Standardizer` is a copy, so updating it leaves the polynomial alone."""
        return copy.copy(self._basis) if isinstance(self._basis, Standardizer) else self._basis

    def __call__(self, x: ArrayLike) -> Array:
        """The values: (..., d) -> (...), or (..., k)."""
        return self._evaluator.results(x, _VALUE)[0]

    def jacobian(self, x: ArrayLike) -> Array:
        """The derivative by each input: (..., d) -> (..., d), or (..., k, d).

        >>> polycore.Polynomial(polycore.Basis(2, 2), [1, 0, 0, 3, 0]).jacobian([2.0, 3.0])
        array([10.,  6.])
        """
        return self._evaluator.results(x, _JACOBIAN)[0]

    def hessian(self, x: ArrayLike) -> Array:
        """The second derivatives: (..., d) -> (..., d, d), or (..., k, d, d).

        >>> polycore.Polynomial(polycore.Basis(2, 2), [1, 0, 0, 3, 0]).hessian([2, 3]).tolist()
        [[0.0, 3.0], [3.0, 0.0]]
        """
        return self._evaluator.results(x, _HESSIAN)[0]

    def laplacian(self, x: ArrayLike) -> Array:
        """The trace of the Hessian: (..., d) -> (...), or (..., k).

        >>> polycore.Polynomial(polycore.Basis(2, 2), [0, 0, 1, 0, 2]).laplacian([[2.0, 3.0]])
        array([6.])
        """
        return self._evaluator.results(x, self._laplacian)[0]

    @cached_property
    def _laplacian(self) -> Request:
        return Request.laplacian(self._basis.n_features)

    def derivative(self, x: ArrayLike, by: Iterable[int]) -> Array:
        """One partial derivative: (..., d) -> (...), or (..., k).

        `by` is written like a term: (0, 0, 2) is twice by x0 and once by x2. It may be of any
        order, in up to six distinct inputs.

        >>> polycore.Polynomial(polycore.Basis(1, 3), [0, 0, 1]).derivative([[2.0]], (0, 0))
        array([12.])
        """
        orders = Counter(partials.parse_by(by, self._basis.n_features))
        return self._evaluator.results(x, Request(partials=(tuple(orders.elements()),)))[0]

    def derivatives(self, x: ArrayLike, order: int = 1) -> tuple[Array, ...]:
        """The values and the Jacobian, and for order 2 the Hessian, from one pass.

        >>> p = polycore.Polynomial(polycore.Basis(1, 3), [0, 0, 1])
        >>> print(*(each.item() for each in p.derivatives([2.0], 2)))
        8.0 12.0 12.0
        """
        return self._evaluator.results(x, _up_to(order))

    def astype(self, dtype: DTypeLike) -> "Polynomial":
        """The same polynomial with float32 or float64 coefficients.

        It raises `ValueError` if float32 would lose more than a few roundings of the largest value,
        because the terms cancel or because x would not keep its place in its range. That is judged
        on `x_range`, or else on the domain or where the statistics were measured. If none of them
        is known, only the sizes of the coefficients can be checked.

        >>> polycore.Polynomial(polycore.Basis(1, 2), [1, 2]).astype("float32").coef
        array([1., 2.], dtype=float32)
        """
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"dtype is {np.dtype(dtype)}, expected float32 or float64")
        if self.coef.dtype == dtype:
            return self
        if np.dtype(dtype) == np.float32:
            rounding.check_float32(**self._arguments())
        ranges = {"x_range": self.x_range, "y_range": self.y_range}
        return Polynomial(self._basis, self.coef.astype(dtype), self.intercept, **ranges)

    def equation(self, digits: int = 6, names: Iterable[object] | None = None) -> str:
        """The polynomial as text, in its own terms, with a line for each output.

        If the basis has a domain, further lines say how the inputs are mapped.

        Args:
            digits: significant digits of the coefficients.
            names: of the d inputs; x0, x1, ... by default.

        >>> p = polycore.Polynomial(polycore.Basis(1, 2, domain=(0, 10)), [2, -1])
        >>> print(p.equation(names=["depth"]))
        y = 2 t0 - t0^2
        t0 = (depth - 5) / 5
        """
        digits = whole_number("digits", digits, 1)
        return text.equation(self._basis, self.coef, self.intercept, digits, names)

    @cached_property
    def _numba_type_(self) -> jit.PolynomialType:
        """Numba looks for this name."""
        return jit.type_of(self._evaluator)

    @cached_property
    def _numba_table(self) -> np.ndarray:
        return self._evaluator.table()[1]

    def _arguments(self) -> dict[str, Any]:
        arrays = "coef", "intercept", "x_range", "y_range"
        return {"basis": self._basis} | {name: getattr(self, name) for name in arrays}

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        statistics = self._basis.statistics or ()
        arrays = self.coef, self.intercept, *statistics[:2]
        return basis_of(self._basis), self.coef.shape, *((each + 0.0).tobytes() for each in arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<Polynomial of {self._basis!r}, coef {self.coef.shape} {self.coef.dtype}>"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Polynomial is immutable, so {name} cannot be set; make a new one")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a Polynomial is immutable, so {name} cannot be deleted")

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "arguments": self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"], "Polynomial")
        Polynomial.__init__(self, **state["arguments"])


def _frozen(name: str, given: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A finite, read-only copy. A single number stands for all."""
    array = floats(name, given)
    if array.shape not in (shape, (), (1,)):
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    frozen = np.empty(shape, dtype)
    with np.errstate(over="ignore"):
        frozen[...] = array
    if not (is_finite := np.isfinite(frozen)).all():
        raise ValueError(f"{name} holds {frozen[~is_finite][0]}, expected finite values")
    frozen.flags.writeable = False
    return frozen


def _checked_range(name: str, ends: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if ends is None:
        return None
    low, high = frozen = _frozen(name, ends, (2, *shape), np.float64)
    if (low > high).any():
        raise ValueError(f"{name} has a low above its high, expected (lows, highs)")
    return frozen
