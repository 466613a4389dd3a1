"""Rewriting polynomials one input at a time: in another basis, or as a derivative.

The work follows the number of factors in the terms, however many inputs there are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model import decimals
from polycore.terms.plan import Plan

Term = tuple[tuple[int, int], ...]  # (input, exponent) pairs
Sum = dict[Term, np.ndarray]  # for each term, its coefficient in each of several polynomials
Rule = np.ndarray  # row e: an input's factor e as a sum of new factors 0, 1, ...


def terms_of(plan: Plan) -> list[Term]:
    return list(map(tuple, plan.factor_lists()))


def graded_order(term: Term) -> tuple[int, list[int]]:
    columns = [column for column, exponent in term for _ in range(exponent)]
    return len(columns), columns


def basis_of(n_features: int, terms: Iterable[Term], **options: Any) -> Basis:
    columns = [[column for column, e in term for _ in range(e)] for term in terms]
    return Basis(n_features, terms=columns, **options)


def changed(basis: Basis, **arguments: Any) -> Basis:
    """The basis with some other arguments."""
    return Basis(**basis.arguments() | arguments)


def substitute(polynomial: Sum, rules: dict[int, Rule]) -> Sum:
    """The polynomials with each input's factors replaced by its rule, which keeps their degree."""
    result = dict(polynomial)
    holders: dict[int, list[Term]] = {column: [] for column in rules}
    for term in result:
        for column, _ in term:
            holders[column].append(term)
    known = set(result)
    for column, rule in rules.items():
        rewritten = apply_rule(
            {term: result.pop(term) for term in holders.pop(column)}, column, rule
        )
        for term, coef in rewritten.items():
            result[term] = result[term] + coef if term in result else coef
            if term not in known:
                known.add(term)
                for other, _ in term:
                    holders.get(other, []).append(term)
    return result


def apply_rule(polynomial: Sum, column: int, rule: Rule) -> Sum:
    """One input's rule, on the terms that hold that input. The others are left out."""
    result: Sum = {}
    is_square = rule.shape[0] == rule.shape[1]
    for term, coef in polynomial.items():
        for at, old in ((at, e) for at, (held, e) in enumerate(term) if held == column):
            for exponent, weight in enumerate(rule[old, : old + 1]):
                # A change of basis keeps each term, even where its weight has underflowed to 0.
                if weight or (exponent == old and is_square):
                    new = term[:at] + ((column, exponent),) * (exponent > 0) + term[at + 1 :]
                    result[new] = result[new] + coef * weight if new in result else coef * weight
    return result


def by_input(polynomial: Sum) -> dict[int, Sum]:
    """For each input, the terms that hold it."""
    parts: dict[int, Sum] = defaultdict(dict)
    for term, coef in polynomial.items():
        for column, _ in term:
            parts[column][term] = coef
    return parts


def mapping_of(basis: Basis) -> np.ndarray:
    """The mapping from each input that the terms hold to its first factor: (3, inputs)."""
    ends = np.array(basis.options.domain or ([-1.0] * basis.n_features, [1.0] * basis.n_features))
    return basis.plan.mapping(np.float64, ends)


def change_of_basis(
    basis: Basis, times_x: Callable[[int, np.ndarray], np.ndarray]
) -> dict[int, Rule]:
    """Decimal rules from the basis's factors into new ones, of which the first is 1.

    `times_x(input, sum)` multiplies a sum of that input's new factors by the input.
    """
    plan = basis.plan
    recurrence = decimals.from_floats(plan.recurrence_table(np.float64))
    highest, rules = dict(plan.factors.tolist()), {}
    mapping = decimals.from_floats(mapping_of(basis)).T
    for column, (center, residue, gain) in zip(plan.inputs.tolist(), mapping, strict=True):
        rule = rules[column] = np.full((highest[column] + 1,) * 2, Decimal(0))
        rule[0, 0] = Decimal(1)
        for degree in range(1, len(rule)):
            last = rule[degree - 1]
            rule[degree] = (times_x(column, last) - (center + residue) * last) * gain
            if degree > 1:
                growth, decay, shift = recurrence[degree]
                rule[degree] = growth * rule[degree] + shift * last - decay * rule[degree - 2]
    return rules


def into_powers(basis: Basis) -> dict[int, Rule]:
    """The rules into plain powers of the inputs."""
    # The last entry, which wraps round, is still 0.
    return change_of_basis(basis, lambda _, powers: np.concatenate([powers[-1:], powers[:-1]]))


def slope_rule(is_chebyshev: bool, highest: int) -> Rule:
    """The derivatives of Chebyshev's polynomials, or of powers, in the same family."""
    rule = np.zeros((highest + 1, highest), object)
    for degree in range(1, highest + 1):
        if is_chebyshev:
            lower = np.arange(degree - 1, -1, -2)
            rule[degree, lower] = (degree * (1 + (lower > 0))).tolist()
        else:
            rule[degree, degree - 1] = degree
    return rule
