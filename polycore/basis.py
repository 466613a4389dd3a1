"""`Basis`: a set of polynomial terms, and everything that can be computed from it."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polycore import operations
from polycore.arrays.checks import check_points, check_shape
from polycore.arrays.spaces import Array, HostSpace, space_of
from polycore.formats import FORMAT, check_format
from polycore.statistics.moments import Moments, measure
from polycore.statistics.scaling import Scaling
from polycore.terms import naming
from polycore.terms.options import Options, parse
from polycore.terms.plan import Plan, make_plan


class Expansion:
    """The array methods that `Basis` and `Standardizer` share.

    They take anything NumPy converts, or CuPy arrays. Results have x's dtype if it is a float
    type, and float64 otherwise.
    """

    plan: Plan
    scaling: Scaling | None = None

    def _accept(self, x: Any) -> tuple[HostSpace, Plan, Array]:
        space, plan = space_of(x), self.plan
        x = space.floats("x", x)
        check_points(x.shape, plan.n_features)
        return space, plan, x

    def measure(self, x: Any) -> Moments:
        """The moments of a batch's raw terms. Not part of the public interface."""
        return measure(*self._accept(x))

    def expand(self, x: Any, out: Array | None = None) -> Array:
        """The terms of x: (..., d) -> (..., P).

        `out`, in any memory order, must have the result's shape and dtype and not overlap x.

        >>> polycore.Basis(2, 2).expand([2.0, 3.0])
        array([2., 3., 4., 6., 9.])
        """
        space, plan, x = self._accept(x)
        if out is None:
            return operations.expand(space, plan, self.scaling, x)
        space.check_out(out, x)
        check_shape("out", out.shape, (*x.shape[:-1], plan.n_terms))
        if (out.ndim <= 2 or out.flags.c_contiguous) and getattr(out.flags, "aligned", True):
            operations.expand_into(space, plan, self.scaling, x, out)
        else:
            out[...] = operations.expand(space, plan, self.scaling, x)
        return out

    def jvp(self, x: Any, v: Any) -> Array:
        """The derivative of the terms at x along v: (..., d), (..., d) -> (..., P).

        >>> polycore.Basis(2, 2).jvp([2.0, 3.0], [1.0, 0.0])
        array([1., 0., 4., 3., 0.])
        """
        return self._with_direction(operations.jvp, x, "v", v, self.plan.n_features)

    def vjp(self, x: Any, g: Any) -> Array:
        """The gradient at x of the terms weighted by g: (..., d), (..., P) -> (..., d).

        >>> polycore.Basis(2, 2).vjp([0.0, 3.0], [1.0, 1.0, 1.0, 1.0, 1.0])
        array([4., 7.])
        """
        return self._with_direction(operations.vjp, x, "g", g, self.plan.n_terms)

    def _with_direction(
        self, operation: Any, x: Any, name: str, direction: Any, width: int
    ) -> Array:
        space, plan, x = self._accept(x)
        direction = space.floats(name, direction)
        check_shape(name, direction.shape, (*x.shape[:-1], width))
        # Rounding a wider direction to half precision would be a second rounding.
        wide = x if x.itemsize > 2 or direction.dtype == x.dtype else x.astype(np.float32)
        direction = direction.astype(wide.dtype, copy=False)
        result = operation(space, plan, self.scaling, wide, direction)
        return result.astype(x.dtype, copy=False)

    def jacobian(self, x: Any) -> Array:
        """Every term's derivative by every input: (..., d) -> (..., P, d).

        >>> polycore.Basis(1, 3).jacobian([2.0]).tolist()
        [[1.0], [4.0], [12.0]]
        """
        space, plan, x = self._accept(x)
        return operations.jacobian(space, plan, self.scaling, x)

    def evaluate(self, x: Any, coef: Any) -> Array:
        """`expand(x) @ coef` without holding the terms: coef (P,) -> (...), (P, k) -> (..., k).

        The result has the wider of the two dtypes.

        >>> polycore.Basis(2, 2).evaluate([[2.0, 3.0]], [1, 0, 0, 0, 2])
        array([20.])
        """
        space, plan, x = self._accept(x)
        coef = space.floats("coef", coef)
        if coef.ndim not in (1, 2) or len(coef) != plan.n_terms:
            raise ValueError(
                f"coef has shape {coef.shape}, expected ({plan.n_terms},) or ({plan.n_terms}, k)"
            )
        dtype = np.float64 if 8 in (x.itemsize, coef.itemsize) else np.float32
        weights = (coef[None] if coef.ndim == 1 else coef.T).astype(dtype, copy=False)
        out = operations.evaluate(space, plan, self.scaling, x.astype(dtype, copy=False), weights)
        if x.dtype == coef.dtype:
            out = out.astype(x.dtype, copy=False)
        return out[..., 0] if coef.ndim == 1 else out


class Basis(Expansion):
    """The P polynomial terms of d inputs. Immutable, hashable and picklable.

    Terms come by degree, then as `itertools.combinations_with_replacement` lists them.

    Args:
        n_features: the number of inputs, d.
        degree: the highest degree, or an inclusive `(lowest, highest)` pair.
        include_bias: start with a column of ones.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term; 1 gives pure powers.
        q_norm: in (0, 1]. It keeps the terms with `sum(exponent**q) <= degree**q`.
        terms: in place of `degree`, the terms wanted, in order, each a tuple of columns.
        family: "power", "legendre", "chebyshev" or "hermite" (the probabilists').
        domain: `(low, high)`, numbers or one per input, mapped to [-1, 1] first.

    >>> basis = polycore.Basis(3, terms=[(0,), (0, 2), (1, 1, 2)])
    >>> basis.expand([2, 3, 5])
    array([ 2., 10., 45.])
    """

    options: Options

    def __init__(
        self,
        n_features: int,
        degree: int | Sequence[int] | None = None,
        *,
        include_bias: bool = False,
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Iterable[Iterable[int]] | None = None,
        family: str = "power",
        domain: Any = None,
    ) -> None:
        vars(self)["options"] = parse(
            n_features,
            degree,
            include_bias,
            interaction_only,
            max_interaction,
            terms,
            family,
            domain,
            q_norm,
        )

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        """The index tables that the kernels run. Not part of the public interface."""
        return make_plan(self.options)

    @property
    def n_features(self) -> int:
        """The number of inputs, d."""
        return self.options.n_features

    @property
    def n_terms(self) -> int:
        """The number of terms, P: exact and instant up to 4,000 digits, and refused beyond."""
        return self.options.n_terms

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

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, less those left at their defaults: `Basis(**arguments)`."""
        fields = {f.name: getattr(self.options, f.name) for f in dataclasses.fields(Options)}
        return {
            name: value for name, value in fields.items() if value not in (None, False, "power")
        }

    def __repr__(self) -> str:
        return f"Basis({', '.join(f'{k}={v!r}' for k, v in self.arguments().items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and self.options == other.options

    def __hash__(self) -> int:
        return hash(self.options)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Basis is immutable, so {name} cannot be set; make a new one")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a Basis is immutable, so {name} cannot be deleted")

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "arguments": self.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"], "Basis")
        Basis.__init__(self, **state["arguments"])


def expand(x: Any, degree: int | Sequence[int] | None = None, **options: Any) -> Array:
    """The polynomial terms of x: (..., d) -> (..., P). The options are those of `Basis`.

    >>> polycore.expand([2, 3, 5], 2)
    array([ 2.,  3.,  5.,  4.,  6., 10.,  9., 15., 25.])
    """
    x = space_of(x).floats("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {x.shape}, expected (..., d) with at least one feature")
    return Basis(x.shape[-1], degree, **options).expand(x)
