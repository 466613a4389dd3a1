"""`Basis`: a set of polynomial terms, with the options that choose them."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from polycore.arrays.libraries import library_of
from polycore.expansion import Expansion
from polycore.formats import FORMAT, check_format
from polycore.kernels.interface import Array, Intervals
from polycore.terms.domains import check_domain
from polycore.terms.families import Family, as_json
from polycore.terms.options import Options, parse
from polycore.terms.plan import Plan, make_plan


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
        family: "power", "legendre", "chebyshev", "hermite" (the probabilists'), or a
            `Jacobi` or a `Laguerre`.
        domain: `(low, high)`, numbers or one per input, mapped to [-1, 1] first.

    >>> basis = polycore.Basis(3, terms=[(0,), (0, 2), (1, 1, 2)])
    >>> basis.expand([2, 3, 5])
    array([ 2., 10., 45.])
    """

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
        family: Family = "power",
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
        return make_plan(dataclasses.replace(self.options, domain=None))

    @cached_property
    def intervals(self) -> Intervals | None:  # type: ignore[override]
        """The domain as the kernels take it. Not part of the public interface."""
        if self.options.domain is None:
            return None
        ends = np.array(self.options.domain)
        ends.flags.writeable = False
        return Intervals(ends, memo={})

    def with_domain(self, domain: Any) -> "Basis":
        """The same terms on another domain, or on none.

        >>> polycore.Basis(1, 2).with_domain((0, 10)).expand([10.0])
        array([1., 1.])
        """
        bounds = None if domain is None else check_domain(domain, self.n_features)
        basis = object.__new__(Basis)
        vars(basis)["options"] = dataclasses.replace(self.options, domain=bounds)
        return basis

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, less those left at their defaults: `Basis(**arguments)`."""
        fields = {f.name: getattr(self.options, f.name) for f in dataclasses.fields(Options)}
        fields["domain"] = self.domain
        return {
            name: value for name, value in fields.items() if value not in (None, False, "power")
        }

    @cached_property
    def text(self) -> str:
        """The arguments as JSON, by which files name a basis. Not part of the public interface."""
        return json.dumps(self.arguments(), default=as_json)

    @cached_property
    def terms_text(self) -> str:
        """`text`, less the domain. Not part of the public interface."""
        return self.with_domain(None).text

    @staticmethod
    def from_text(text: str) -> "Basis":
        return Basis(**json.loads(text))

    def check_stored(self, text: str) -> None:
        """Raises unless a stored `text` names the same columns, however it spells them."""
        if text == self.text:
            return
        stored = Basis.from_text(text)
        mine, theirs = (
            (each.n_features, each.n_terms, each.options.family, each.options.domain)
            for each in (self, stored)
        )
        if mine != theirs or self.plan.factor_lists() != stored.plan.factor_lists():
            raise ValueError(f"it was saved with {stored}, but this layer has {self}")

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
        arguments = state["arguments"]
        if "domain" in arguments:  # formats 1 and 2 hold tuples, which could be taken for pairs
            arguments["domain"] = np.array(arguments["domain"])
        Basis.__init__(self, **arguments)


def expand(
    x: Any,
    degree: Expansion | int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    **options: Any,
) -> Array:
    """The polynomial terms of x: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype.
        degree: a `Basis` or a `Standardizer`; or a degree, with the other `options` of `Basis`.
        dtype: the result's type for integer input; float64 if None.

    >>> polycore.expand([2, 3, 5], 2)
    array([ 2.,  3.,  5.,  4.,  6., 10.,  9., 15., 25.])
    """
    if dtype is not None and np.dtype(dtype).kind not in "fV":  # NumPy files bfloat16 under V
        raise TypeError(f"dtype is {np.dtype(dtype)}, expected a float type")
    library = library_of(x)
    points = library.floats("x", x)
    if isinstance(degree, Expansion):
        if options:
            raise TypeError(f"a basis has its own options, so give no {', '.join(options)}")
        terms = degree.expand(points)
    elif points.ndim == 0 or points.shape[-1] == 0:
        raise ValueError(f"x has shape {points.shape}, expected (..., d) with at least one feature")
    else:
        terms = Basis(points.shape[-1], degree, **options).expand(points)
    if dtype is not None and library.module.asarray(x).dtype.kind in "biu":
        return terms.astype(dtype, copy=False)
    return terms
