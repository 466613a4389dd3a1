"""`Basis`: a set of polynomial terms, with the options that choose them."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polycore.arrays.libraries import library_of
from polycore.expansion import Expansion
from polycore.formats import FORMAT, check_format
from polycore.kernels.interface import Array
from polycore.terms import naming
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

    @cached_property
    def text(self) -> str:
        """The arguments as JSON, by which files name a basis. Not part of the public interface."""
        return json.dumps(self.arguments())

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
        Basis.__init__(self, **state["arguments"])


def expand(x: Any, degree: int | Sequence[int] | None = None, **options: Any) -> Array:
    """The polynomial terms of x: (..., d) -> (..., P). The options are those of `Basis`.

    >>> polycore.expand([2, 3, 5], 2)
    array([ 2.,  3.,  5.,  4.,  6., 10.,  9., 15., 25.])
    """
    x = library_of(x).floats("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {x.shape}, expected (..., d) with at least one feature")
    return Basis(x.shape[-1], degree, **options).expand(x)
