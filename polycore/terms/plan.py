"""The plan: index tables that say how every term is made. Every back end runs the same one.

A row of x is worked out in numbered *slots*, filled in this order:

1. slot 0 holds 1;
2. the family's polynomial of degree 1 in each input that some term uses;
3. the family's polynomials of degree 2 and up in each input (with 2, the *factors*);
4. *helpers*: products of factors that longer terms end in.

Each helper and each output is `slots[left] * slots[right]`: the factor of its first input times
the rest of the term. Neighbours mostly share `left` and have consecutive `right`, so the tables
hold *runs*, and stay tiny beside even one row of output.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from polycore.terms import domains, families
from polycore.terms.blocks import Block
from polycore.terms.options import MAX_TERMS, Options

ONE = 0
_MAX_SLOTS = 4 * MAX_TERMS

_Derived = TypeVar("_Derived")
_Factors = tuple[tuple[int, int], ...]  # a term as (input, exponent) pairs


@dataclass(frozen=True, eq=False)
class Plan:
    """A basis as int64 tables. A run fills `length` consecutive slots or output columns."""

    options: Options  # without a domain, which is an operand of each call
    factors: np.ndarray  # (input, exponent) of slots 1, 2, ..., by exponent and then input
    stages: tuple[np.ndarray, ...]  # helper runs; each stage needs only earlier ones
    outputs: np.ndarray  # runs (left, right, length)
    # What `derived` has built. A call on one row saves a tenth by keeping its own entries here.
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def n_features(self) -> int:
        return self.options.n_features

    @cached_property
    def n_terms(self) -> int:
        return self.options.n_terms

    @cached_property
    def inputs(self) -> np.ndarray:
        """The columns of x that fill slots 1, 2, ..."""
        return self.factors[self.factors[:, 1] == 1, 0]

    @property
    def helpers(self) -> np.ndarray:
        """The runs of all stages, in order."""
        return np.concatenate([np.empty((0, 3), np.int64), *self.stages])

    @cached_property
    def n_slots(self) -> int:
        return 1 + len(self.factors) + int(self.helpers[:, 2].sum())

    @property
    def constant_columns(self) -> np.ndarray:
        """The output column of the bias, if there is one."""
        is_constant = (self.outputs[:, 0] == ONE) & (self.outputs[:, 1] == ONE)
        return starts(self.outputs[:, 2])[is_constant]

    def recurrence_steps(self) -> np.ndarray:
        """For each factor of degree 2 and up: the slots of t, f[e-1] and f[e-2], then e."""
        keys = self.factors[:, 1] * self.n_features + self.factors[:, 0]
        column, degree = self.factors[self.factors[:, 1] > 1].T

        def slot(exponent: np.ndarray | int) -> np.ndarray:
            found = 1 + np.searchsorted(keys, exponent * self.n_features + column)
            return np.where(exponent == 0, ONE, found)

        return np.column_stack([slot(1), slot(degree - 1), slot(degree - 2), degree])

    def recurrence_table(self, dtype: DTypeLike) -> np.ndarray:
        """Rows of (growth, decay, shift) by degree; see `polycore.terms.families`."""
        highest = int(self.factors[:, 1].max(initial=1))
        return families.recurrence_table(self.options.family, highest, dtype)

    def mapping(self, dtype: DTypeLike, ends: np.ndarray | None = None) -> np.ndarray:
        """`polycore.terms.domains.mapping` over `inputs`, for a domain's (2, d) lows and highs.

        It has no columns if there is no domain and the family's first polynomial is x itself.
        """
        family = self.options.family
        if ends is None:
            if isinstance(family, str):
                return np.empty((3, 0), dtype)
            ends = domains.unit(self.n_features)
        low, high = ends if len(self.inputs) == self.n_features else ends[:, self.inputs]
        return domains.mapping(low, high, dtype, family)

    @cached_property
    def fingerprint(self) -> str:
        """16 hexadecimal digits that identify the terms and the family, however they were chosen.

        Checkpoints hold it, so it must never change. A term is hashed as the sum of its exponents,
        each times a fixed 64-bit number for its input.
        """
        numbers = np.cumprod(np.full(self.n_features, 0x9E3779B97F4A7C15, np.uint64))
        inputs, exponents = self.factors.T
        slots = np.insert(numbers[inputs] * exponents.astype(np.uint64), ONE, 0)
        for left, right in map(unroll, self.stages):
            slots = np.concatenate([slots, slots[left] + slots[right]])
        left, right = unroll(self.outputs)
        heading = f"{self.n_features} {families.as_json(self.options.family)}"
        digest = hashlib.blake2b(heading.encode(), digest_size=8)
        digest.update((slots[left] + slots[right]).astype("<u8").data)
        return digest.hexdigest()

    def term_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Every term's factors, as arrays (output column, row of `factors`).

        A column's factors come in rising order of input.
        """
        own = np.arange(1 + len(self.factors))
        helper_left, helper_right = unroll(self.helpers)
        lefts = np.concatenate([own, helper_left])
        rights = np.concatenate([np.full_like(own, ONE), helper_right])
        column, (left, right) = np.arange(self.n_terms), unroll(self.outputs)
        found = [np.empty((2, 0), np.int64)]
        while column.size:
            found.append(np.stack([column, left - 1])[:, left != ONE])
            column, right = column[right != ONE], right[right != ONE]
            left, right = lefts[right], rights[right]
        columns, rows = np.concatenate(found, axis=1)
        return columns, rows

    def factor_lists(self) -> list[list[tuple[int, int]]]:
        """Every term as (input, exponent) pairs."""
        factors = [(column, exponent) for column, exponent in self.factors.tolist()]
        terms: list[list[tuple[int, int]]] = [[] for _ in range(self.n_terms)]
        for column, row in zip(*(part.tolist() for part in self.term_factors()), strict=True):
            terms[column].append(factors[row])
        return terms

    def derived(self, build: Callable[..., _Derived], *arguments: Hashable) -> _Derived:
        """`build(plan, *arguments)`, kept as long as the plan: a back end's own tables."""
        key = build, arguments
        try:
            return self.memo[key]
        except KeyError:
            return self.memo.setdefault(key, build(self, *arguments))


def starts(lengths: np.ndarray) -> np.ndarray:
    """Where each of these consecutive runs begins."""
    return np.cumsum(lengths) - lengths


def unroll(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `left` and `right` slot of each single product in `runs`."""
    left, right, length = runs.T
    first = np.repeat(right - starts(length), length)
    return np.repeat(left, length), first + np.arange(len(first))


def join_runs(runs: np.ndarray, strides: ArrayLike) -> np.ndarray:
    """Joins neighbouring runs. The last column is the length; the others advance by `strides`."""
    runs = runs[runs[:, -1] > 0]
    is_first = np.ones(len(runs), bool)
    ends = runs[:, :-1] + runs[:, -1:] * np.asarray(strides)
    is_first[1:] = (runs[1:, :-1] != ends[:-1]).any(axis=1)
    joined = runs[is_first]
    joined[:, -1] = np.add.reduceat(runs[:, -1], np.flatnonzero(is_first))
    return joined


class _Tables(NamedTuple):
    """A plan's tables, before neighbouring runs are joined."""

    factors: np.ndarray
    stages: list[list[np.ndarray]]
    outputs: list[np.ndarray]


@lru_cache(maxsize=128)
def make_plan(options: Options) -> Plan:
    """The plan of a basis. Its size and cost follow the terms that are kept."""
    options.check_limits()
    factors, stages, outputs = _graded(options) if options.terms is None else _chosen(options)
    bias = np.array([[ONE, ONE, options.include_bias]])
    return Plan(
        options,
        factors,
        tuple(join_runs(np.concatenate(stage), (0, 1)) for stage in stages),
        join_runs(np.concatenate([bias, *outputs]), (0, 1)),
    )


def _graded(options: Options) -> _Tables:
    """The terms in a range of degrees, block by block.

    Within a block the terms without inputs 0..j form a suffix. So for each input j and exponent e,
    one run multiplies that factor by a suffix of a smaller block.
    """
    d, wanted = options.n_features, options.blocks()
    top_exponent = min(options.highest, 1) if options.interaction_only else options.highest

    # A helper block is only reached behind earlier factors, so it leaves out the first inputs.
    first_input: dict[Block, int] = {}
    reached, depth = set(wanted), 0
    while reached := {
        rest
        for block in reached
        if block.most_inputs > 2
        for rest in block.rests(options.interaction_only).values()
        if rest.most_inputs > 1
    }:
        depth += 1
        reached -= first_input.keys()
        first_input.update(dict.fromkeys(reached, depth))

    # suffixes[block][j] is the slot of the block's first term without inputs below j.
    columns = np.arange(d + 1)
    suffixes = {Block(e, 1): 1 + (e - 1) * d + columns for e in range(1, top_exponent + 1)}

    def runs_of(block: Block, first: int) -> np.ndarray:
        """The block's runs from the input `first` on, shaped (first input, exponent, 3)."""
        if block.most_inputs == 1:
            return np.array([[[ONE, suffixes[block][0], d]]])
        parts = block.rests(options.interaction_only)
        runs = np.empty((d - first, len(parts), 3), np.int64)
        for run, (exponent, rest) in zip(runs.swapaxes(0, 1), parts.items(), strict=True):
            factor = suffixes[Block(exponent, 1)][first:-1]
            if rest.degree == 0:
                run[:, 0], run[:, 1], run[:, 2] = ONE, factor, 1
            else:
                right = suffixes[rest][first + 1 :]
                run[:, 0], run[:, 1], run[:, 2] = factor, right, right[-1] - right
        return runs

    n_slots = 1 + d * top_exponent
    stages: dict[int, list[np.ndarray]] = {}
    for block in sorted(
        first_input, key=lambda b: (b.most_inputs, b.degree, sorted(b.patterns or ()))
    ):
        runs = runs_of(block, first_input[block])
        sizes = np.zeros(d + 1, np.int64)
        sizes[first_input[block] + 1 :] = runs[..., 2].sum(axis=1)
        suffixes[block] = n_slots + np.cumsum(sizes)
        n_slots = int(suffixes[block][-1])
        if n_slots > _MAX_SLOTS:
            raise ValueError(
                f"degree {options.degree} over {d:,} inputs needs more than {_MAX_SLOTS:,} "
                "intermediate products for each row. Ask for fewer terms."
            )
        stages.setdefault(block.most_inputs, []).append(runs.reshape(-1, 3))

    exponent, column = np.divmod(np.arange(d * top_exponent), d)
    outputs = [runs_of(block, 0).reshape(-1, 3) for block in wanted]
    return _Tables(np.column_stack([column, exponent + 1]), list(stages.values()), outputs)


def _chosen(options: Options) -> _Tables:
    """Listed terms: only their own factors, and one helper for each distinct ending."""
    terms: list[_Factors] = [tuple(Counter(term).items()) for term in options.terms or ()]
    top = dict(sorted(factor for term in terms for factor in term))
    factors = sorted(
        ((column, e) for column, highest in top.items() for e in range(1, highest + 1)),
        key=lambda factor: factor[::-1],
    )
    endings = {term[cut:] for term in terms for cut in range(1, len(term) - 1)}
    helpers = sorted(endings, key=lambda ending: (len(ending), ending))
    contents: list[_Factors] = [(), *((factor,) for factor in factors), *helpers]
    slots = {content: slot for slot, content in enumerate(contents)}

    def runs_of(products: list[_Factors]) -> list[np.ndarray]:
        halves = [(term[:1], term[1:]) if len(term) > 1 else ((), term) for term in products]
        return [np.array([(slots[left], slots[right], 1) for left, right in halves])]

    stages: dict[int, list[_Factors]] = {}
    for helper in helpers:
        stages.setdefault(len(helper), []).append(helper)
    table = np.array(factors, np.int64).reshape(-1, 2)
    return _Tables(table, [runs_of(stage) for stage in stages.values()], runs_of(terms))
