"""The options that choose a basis: checked, in one canonical form, and counted."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, TypeGuard, TypeVar

import numpy as np

from polycore.terms import counting
from polycore.terms.blocks import Block, q_norm_blocks, q_norm_bound
from polycore.terms.domains import Bounds, check_domain
from polycore.terms.families import Family, check_family

MAX_TERMS = 2**26
MAX_DEGREE = 1000

Term = tuple[int, ...]  # its columns in rising order, each as often as its exponent
_Degree = TypeVar("_Degree")


@dataclass(frozen=True)
class Options:
    """The checked arguments of a `Basis`, as plain data. `parse` builds it."""

    n_features: int
    degree: tuple[int, int] | None
    include_bias: bool
    interaction_only: bool
    max_interaction: int | None
    q_norm: float | None  # below 1: a norm of 1 keeps every term, and is stored as None
    terms: tuple[Term, ...] | None
    family: Family
    domain: Bounds | None

    @cached_property
    def highest(self) -> int:
        """The largest total degree asked for."""
        return self.degree[1] if self.degree else max(map(len, self.terms or ()), default=0)

    @property
    def most_inputs(self) -> int:
        """The most distinct inputs that one term may hold."""
        most = min(self.n_features, self.highest, self.max_interaction or self.n_features)
        return min(most, int(q_norm_bound(self.highest, self.q_norm))) if self.q_norm else most

    @property
    def degrees(self) -> range:
        """The degrees above 0 that have terms, for a basis that is chosen by `degree`."""
        assert self.degree is not None
        highest = self.most_inputs if self.interaction_only else self.highest
        return range(max(self.degree[0], 1), highest + 1)

    @property
    def has_patterns(self) -> bool:
        """Whether `q_norm` leaves out terms that `most_inputs` would allow."""
        return self.q_norm is not None and not self.interaction_only and self.most_inputs > 1

    def blocks(self) -> list[Block]:
        """The terms of each of `degrees`."""
        if self.q_norm is None or not self.has_patterns:
            return [Block(degree, min(degree, self.most_inputs)) for degree in self.degrees]
        blocks = q_norm_blocks(self.highest, self.q_norm, self.most_inputs)
        return list(blocks[self.degrees.start - 1 :])

    @cached_property
    def n_terms(self) -> int:
        """The number of terms, without listing them."""
        if self.degree is None:
            return self.include_bias + len(self.terms or ())
        d, lowest, highest = self.n_features, self.degrees.start, self.degrees.stop - 1
        try:
            if self.interaction_only:
                count = counting.count_interactions(d, lowest, highest)
            elif self.has_patterns:
                count = counting.count_blocks(d, self.blocks())
            elif self.most_inputs < min(d, highest):
                count = counting.count_limited(d, lowest, highest, self.most_inputs)
            else:
                count = counting.count_all(d, lowest, highest)
        except OverflowError:
            self._refuse(f"more than 1e{counting.MAX_DIGITS}")
        return self.include_bias + count

    def check_limits(self) -> None:
        """Refuses a basis that is too large to build densely."""
        if self.n_terms > MAX_TERMS or self.highest > MAX_DEGREE:
            digits = math.log10(max(self.n_terms, 1))
            self._refuse(f"{self.n_terms:,}" if digits < 30 else f"about 1e{digits:.0f}")

    def _refuse(self, count: str) -> NoReturn:
        raise ValueError(
            f"{self.n_features:,} inputs at degree {self.highest:,} give {count} terms; the limits "
            f"are {MAX_TERMS:,} dense terms and degree {MAX_DEGREE:,}. Ask for fewer terms (a "
            "lower degree, max_interaction, q_norm, interaction_only or terms), give sparse input "
            "to PolynomialFeatures, or pass x[:, None] if x is a 1-D sample of one input."
        ) from None


def parse(
    n_features: object,
    degree: object,
    include_bias: object,
    interaction_only: object,
    max_interaction: object,
    terms: object,
    family: object,
    domain: object,
    q_norm: object,
) -> Options:
    """Checks what a user passed to `Basis`."""
    n_features = whole_number("n_features", n_features, 1)
    for name, flag in (("include_bias", include_bias), ("interaction_only", interaction_only)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if max_interaction is not None:
        max_interaction = whole_number("max_interaction", max_interaction, 1)
    if (degree is None) == (terms is None):
        raise ValueError(
            f"give either degree or terms, got {'neither' if terms is None else 'both'}"
        )
    if q_norm is not None and terms is not None:
        raise ValueError("q_norm chooses among the terms of a degree; give degree, not terms")
    options = Options(
        n_features,
        None if degree is None else _degree_range(degree),
        bool(include_bias),
        bool(interaction_only),
        max_interaction,
        None if q_norm is None else _q_norm(q_norm),
        None if terms is None else _terms(terms, n_features),
        check_family(family),
        None if domain is None else check_domain(domain, n_features),
    )
    if options.degree == (0, 0) and not include_bias:
        raise ValueError("degree 0 without include_bias has no terms; expected a degree above 0")
    _check_terms_agree(options)
    return options


def whole_number(name: str, value: object, least: int) -> int:
    """The argument `name` as an int, which must be `least` or more."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def degree_unless_terms(degree: _Degree, terms: object) -> _Degree | None:
    """The degree of an adapter whose default is 2: `terms` stands in for that default."""
    return None if terms is not None and not is_sequence(degree) and degree == 2 else degree


def is_sequence(value: object) -> TypeGuard[Iterable[object]]:
    """Whether an argument lists values, as a tuple or an array does and text does not."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)


def _degree_range(degree: object) -> tuple[int, int]:
    if not is_sequence(degree):
        highest = whole_number("degree", degree, 0)
        return min(1, highest), highest
    pair = list(degree)
    if len(pair) != 2:
        raise ValueError(f"degree must be an int or tuple (min_degree, max_degree), got {degree!r}")
    lowest, highest = (whole_number("each of degree=(min_degree, max_degree)", e, 0) for e in pair)
    if lowest > highest:
        raise ValueError(f"degree=(min_degree, max_degree) must not descend, got {degree!r}")
    # The constant term is include_bias's to give, so 0 and 1 start the same basis.
    return max(lowest, min(1, highest)), highest


def _q_norm(q_norm: object) -> float | None:
    if isinstance(q_norm, bool) or not isinstance(q_norm, numbers.Real):
        raise TypeError(f"q_norm must be a number, got {q_norm!r}")
    if not 0 < float(q_norm) <= 1:
        raise ValueError(f"q_norm must be above 0 and at most 1, got {q_norm}")
    return float(q_norm) if float(q_norm) < 1 else None


def _terms(terms: object, n_features: int) -> tuple[Term, ...]:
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
