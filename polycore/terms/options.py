"""The options that choose a basis: checked, in one canonical form, and counted."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polycore.terms.families import FAMILIES

MAX_TERMS = 2**26
MAX_DEGREE = 1000

Term = tuple[int, ...]
Bounds = tuple[float, ...]


@dataclass(frozen=True)
class Options:
    """Plain data; build it with `parse`."""

    n_features: int
    degree: tuple[int, int] | None
    include_bias: bool
    interaction_only: bool
    max_interaction: int | None
    terms: tuple[Term, ...] | None
    family: str
    domain: tuple[Bounds, Bounds] | None

    @cached_property
    def highest(self) -> int:
        """The largest total degree asked for."""
        return self.degree[1] if self.degree else max(map(len, self.terms or ()), default=0)

    @property
    def most_inputs(self) -> int:
        """The most distinct inputs that one term may hold."""
        return min(self.n_features, self.highest, self.max_interaction or self.n_features)

    @cached_property
    def n_terms(self) -> int:
        if self.degree is None:
            return self.include_bias + len(self.terms or ())
        d, below, highest = self.n_features, max(self.degree[0] - 1, 0), self.highest
        sizes = range(1, self.most_inputs + 1)
        if self.interaction_only:
            count = sum(math.comb(d, size) for size in sizes[below:])
        elif self.max_interaction is None:
            count = math.comb(d + highest, d) - math.comb(d + below, d)
        else:
            count = sum(
                math.comb(d, size) * (math.comb(highest, size) - math.comb(below, size))
                for size in sizes
            )
        return self.include_bias + count

    def check_limits(self) -> None:
        """Refuse a basis that is too large to build densely."""
        if self.n_terms <= MAX_TERMS and self.highest <= MAX_DEGREE:
            return
        digits = math.log10(max(self.n_terms, 1))
        count = f"{self.n_terms:,}" if digits < 30 else f"about 1e{digits:.0f}"
        raise ValueError(
            f"{self.n_features:,} inputs at degree {self.highest:,} give {count} terms; the limits "
            f"are {MAX_TERMS:,} dense terms and degree {MAX_DEGREE:,}. Ask for fewer terms (a "
            "lower degree, max_interaction, interaction_only or terms), give sparse input to "
            "PolynomialFeatures, or pass x[:, None] if x is a 1-D sample of one input."
        )


def parse(
    n_features: Any,
    degree: Any,
    include_bias: Any,
    interaction_only: Any,
    max_interaction: Any,
    terms: Any,
    family: Any,
    domain: Any,
) -> Options:
    """Check what a user passed to `Basis`."""
    n_features = whole_number("n_features", n_features, 1)
    for name, flag in (("include_bias", include_bias), ("interaction_only", interaction_only)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if max_interaction is not None:
        max_interaction = whole_number("max_interaction", max_interaction, 1)
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(map(repr, FAMILIES))}, got {family!r}")
    if (degree is None) == (terms is None):
        raise ValueError(
            f"give either degree or terms, got {'neither' if terms is None else 'both'}"
        )
    options = Options(
        n_features,
        None if degree is None else _degree_range(degree),
        bool(include_bias),
        bool(interaction_only),
        max_interaction,
        None if terms is None else _terms(terms, n_features),
        str(family),
        None if domain is None else _domain(domain, n_features),
    )
    if options.degree == (0, 0) and not include_bias:
        raise ValueError("degree 0 without include_bias has no terms; expected a degree above 0")
    _check_terms_agree(options)
    return options


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def degree_unless_terms(degree: Any, terms: Any) -> Any:
    """For adapters whose degree defaults to 2: `terms` stands in for that default."""
    return None if terms is not None and np.ndim(degree) == 0 and degree == 2 else degree


def is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)


def _degree_range(degree: Any) -> tuple[int, int]:
    if not is_sequence(degree):
        highest = whole_number("degree", degree, 0)
        return min(1, highest), highest
    pair = list(degree)
    if len(pair) != 2:
        raise ValueError(f"degree must be an int or tuple (min_degree, max_degree), got {degree!r}")
    pair = [whole_number("each of degree=(min_degree, max_degree)", bound, 0) for bound in pair]
    if pair[0] > pair[1]:
        raise ValueError(f"degree=(min_degree, max_degree) must not descend, got {degree!r}")
    # The constant term is include_bias's to give, so 0 and 1 start the same basis.
    return max(pair[0], min(1, pair[1])), pair[1]


def _terms(terms: Any, n_features: int) -> tuple[Term, ...]:
    expected = "terms must be a list of tuples of columns, such as [(0,), (0, 1)]"
    if not is_sequence(terms):
        raise TypeError(f"{expected}, got {terms!r}")
    seen: dict[Term, None] = {}
    for term in terms:
        if not is_sequence(term):
            raise TypeError(f"{expected}, got the term {term!r}")
        columns = tuple(sorted(whole_number("a column in terms", column, 0) for column in term))
        if columns and columns[-1] >= n_features:
            raise ValueError(
                f"terms has the unknown column {columns[-1]} in {term!r}; "
                f"expected 0 to {n_features - 1}"
            )
        if columns in seen:
            raise ValueError(f"terms has the duplicate term {term!r}; expected each term once")
        seen[columns] = None
    if not seen:
        raise ValueError(f"{expected}, got an empty one")
    return tuple(seen)


def _check_terms_agree(options: Options) -> None:
    for term in options.terms or ():
        distinct = len(set(term))
        if not term and options.include_bias:
            conflict = "duplicates the column of include_bias=True"
        elif options.interaction_only and distinct < len(term):
            conflict = "repeats an input, which contradicts interaction_only=True"
        elif distinct > options.most_inputs:
            conflict = f"contradicts max_interaction={options.max_interaction}"
        else:
            continue
        raise ValueError(f"terms has {term}, which {conflict}")


def _domain(domain: Any, n_features: int) -> tuple[Bounds, Bounds]:
    try:
        low, high = (np.broadcast_to(np.asarray(end, float), n_features) for end in domain)
    except (TypeError, ValueError):
        raise ValueError(
            f"domain must be (low, high), each a number or {n_features} numbers, got {domain!r}"
        ) from None
    bad = np.flatnonzero(~(np.isfinite(low) & np.isfinite(high) & (low < high)))
    if bad.size:
        raise ValueError(
            f"domain is empty or not finite for input {bad[0]}: got "
            f"({low[bad[0]]}, {high[bad[0]]}), expected finite low < high"
        )
    return tuple(low.tolist()), tuple(high.tolist())
