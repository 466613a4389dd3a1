"""Rewriting polynomials one input at a time: in another basis, or as a derivative.

The work follows the number of factors in the terms, however many inputs there are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal

import numpy as np
from scipy import special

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


def basis_of(n_features: int, terms: Iterable[Term], **options: object) -> Basis:
    columns = [[column for column, e in term for _ in range(e)] for term in terms]
    return Basis(n_features, terms=columns, **options)  # type: ignore[arg-type]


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
    for term, coef in polynomial.items():
        for at, (held, old) in enumerate(term):
            for exponent, weight in enumerate(rule[old, : old + 1] if held == column else ()):
                if weight or exponent == old < rule.shape[1] == len(rule):
                    new = term[:at] + ((column, exponent),) * (exponent > 0) + term[at + 1 :]
                    result[new] = result[new] + coef * weight if new in result else coef * weight
    return result


def shifted(polynomial: Sum, shifts: np.ndarray) -> Sum:
    """Float polynomials in plain powers of x + shifts, as those of x."""
    factors = {factor for term in polynomial for factor in term}
    exponents = np.arange(max((exponent for _, exponent in factors), default=0) + 1)
    ways = special.comb(exponents[:, None], exponents)
    drops = np.tril(exponents[:, None] - exponents)
    return substitute(polynomial, {j: ways * shifts[j] ** drops for j in dict(sorted(factors))})


def by_input(polynomial: Sum) -> dict[int, Sum]:
    """For each input, the terms that hold it."""
    parts: dict[int, Sum] = defaultdict(dict)
    for term, coef in polynomial.items():
        for column, _ in term:
            parts[column][term] = coef
    return parts


def mapping_of(plan: Plan) -> np.ndarray:
    """The plan's mapping of its inputs, which is the identity where it has no domain."""
    if plan.options.domain is None:
        return np.repeat([[0.0], [0.0], [1.0]], len(plan.inputs), axis=1)
    return plan.mapping(np.float64)


def change_of_basis(
    plan: Plan, times_x: Callable[[int, np.ndarray], np.ndarray]
) -> dict[int, Rule]:
    """Decimal rules from the plan's factors into new ones, of which the first is 1.

    `times_x(input, sum)` multiplies a sum of that input's new factors by the input.
    """
    recurrence = decimals.from_floats(plan.recurrence(np.float64))
    highest, rules = dict(plan.factors.tolist()), {}
    mapping = decimals.from_floats(mapping_of(plan)).T
    for column, (center, residue, gain) in zip(plan.inputs.tolist(), mapping, strict=True):
        rule = rules[column] = np.full((highest[column] + 1,) * 2, Decimal(0))
        rule[0, 0] = Decimal(1)
        for degree in range(1, len(rule)):
            last = rule[degree - 1]
            rule[degree] = (times_x(column, last) - (center + residue) * last) * gain
            if degree > 1:
                growth, decay = recurrence[degree]
                rule[degree] = growth * rule[degree] - decay * rule[degree - 2]
    return rules


def into_powers(plan: Plan) -> dict[int, Rule]:
    """The rules into plain powers of the inputs."""
    # The last entry, which wraps round, is still 0.
    return change_of_basis(plan, lambda _, powers: np.concatenate([powers[-1:], powers[:-1]]))


def slope_rule(family: str, highest: int, gain: Decimal) -> Rule:
    """The derivatives of a family's polynomials of `gain * x`, in the same family."""
    rule = np.zeros((highest + 1, highest), object)
    for degree in range(1, highest + 1):
        lower = np.arange(degree - 1, -1, -2)
        if family == "chebyshev":
            rule[degree, lower] = (degree * (1 + (lower > 0))).tolist()
        elif family == "legendre":
            rule[degree, lower] = (2 * lower + 1).tolist()
        else:
            rule[degree, degree - 1] = degree
    return rule * gain
