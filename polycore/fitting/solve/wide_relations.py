"""The relations among terms on a sample of rows, in as many digits as those rows call for.

A relation holds if moving each input of each row by no more than its radius could make it exact.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import partial

import numpy as np

from polycore.fitting import limits
from polycore.fitting.model import decimals
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.relations import Relations, assemble
from polycore.fitting.solve.rounding import Columns
from polycore.terms.plan import Plan

_SPARE_DIGITS = 25  # between the arithmetic's precision and what counts as exactly 0
_MOST_REWEIGHTINGS = 4


class _Terms:
    """Plain powers at some rows, and how each input's rounding can change them."""

    def __init__(self, plan: Plan, columns: Columns, x: np.ndarray, digits: int) -> None:
        self._plan, self.zero = plan, Decimal(10) ** (_SPARE_DIGITS - digits)
        origin, scale = map(decimals.from_floats, (columns.origin, columns.scale))
        self._t = (decimals.from_floats(columns.cleaned(x)) - origin) / scale
        self._radii = decimals.from_floats(columns.mapped(x)[1] * ~columns.is_fill(x))
        for column, inputs, slopes, offset in columns.links:
            self._t[:, column] = Decimal(offset) + self._t[:, inputs] @ decimals.from_floats(slopes)
        self.values = decimals.expand(plan, self._t) * Decimal(1)
        self._changes: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def changes(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each input: the terms that hold it, and how far its radius moves them."""
        if not self._changes:
            terms, factors = self._plan.term_factors()
            for column in self._plan.inputs:
                held, t = terms[self._plan.factors[factors, 0] == column], self._t.copy()
                t[:, column] += self._radii[:, column]
                self._changes.append(
                    (held, (decimals.expand(self._plan, t) - self.values)[:, held])
                )
        return self._changes

    def slack(self, relation: np.ndarray, is_rounded: bool = True) -> np.ndarray:
        """By row: how far from 0 a relation, a coefficient for each term, may come out."""
        slack = self.zero * (1 + abs(self.values).max(axis=1)) * abs(relation).max()
        for held, change in self.changes if is_rounded else ():
            used = relation[held] != 0
            slack = slack + abs(change[:, used] @ relation[held[used]])
        return slack


def wide_relations(n_rows: int, frame: Frame, columns: Columns, x: np.ndarray) -> Relations:
    """Gram-Schmidt, a term at a time."""
    plan, free = frame.basis.plan, frame.free
    sizes = abs(columns.cleaned(x))[:, frame.varies]
    decades = np.log10(np.where(sizes > 0, sizes, np.nan))
    span = np.nan_to_num(np.fmax.reduce(decades) - np.fmin.reduce(decades)).max(initial=0)
    digits = int(plan.options.highest * (span + 17)) + 3 * _SPARE_DIGITS
    spent = 0.0

    def spend(products: float) -> None:
        nonlocal spent
        spent += limits.wide_cost(products, digits)
        limits.check_wide_cost(spent, plan.n_terms)

    spend(2 * len(x) * len(free) * min(len(x), len(free)))
    with decimals.precision(digits):
        terms = _Terms(plan, columns, x, digits)
        kept, exact, rounded = _eliminate(terms, free, spend)
        relations, blocks = exact | rounded, []
        for degree in np.unique(frame.degrees[free]):
            block = free[frame.degrees[free] == degree]
            own = [term for term in block if term in kept]
            rows = [
                [-relations[j][i] if j in relations else Decimal(int(i == j)) for j in block]
                for i in own
            ]
            blocks.append(
                (degree, block, _orthonormal(np.array(rows, object).reshape(-1, len(block))))
            )
        checks = [(relation, True) for relation in rounded.values()]
        if exact:  # a random sum of them fails wherever one does
            shares = decimals.from_floats(1 + np.random.default_rng(0).random(len(exact)))
            units = np.array([relation / abs(relation).max() for relation in exact.values()])
            checks.append((shares @ units, False))
        vanishing = [(each / abs(each).max()).astype(float)[:, None] for each in relations.values()]
    spend(n_rows * plan.n_terms * (3 * len(checks) + bool(rounded) * len(plan.inputs)))
    breaks = partial(_breaks, frame, columns, checks, digits)
    return assemble(frame, blocks, breaks, lambda: vanishing)


def _eliminate(
    terms: _Terms, free: np.ndarray, spend: Callable[[float], None]
) -> tuple[list[int], dict[int, np.ndarray], dict[int, np.ndarray]]:
    """The terms that are kept, and the relations of the others to them: exact, and rounded."""
    n_terms = terms.values.shape[1]
    weights = 1 / abs(terms.values).max(axis=1, initial=terms.zero)
    rest, combinations = terms.values * weights[:, None], np.eye(n_terms, dtype=object) * Decimal(1)
    blurs = np.full(n_terms, terms.zero * len(rest))
    for held, change in terms.changes:
        blurs[held] += abs(change).T @ weights
    kept: list[int] = []
    exact, rounded = {}, {}
    for at, term in enumerate(free.tolist()):
        residual, relation = rest[:, term], combinations[:, term]
        size = _norm(residual)
        if len(kept) == len(rest) or size <= terms.zero * abs(relation).max():
            exact[term] = relation
        elif (
            size <= 2 * abs(relation) @ blurs
            and (found := _rounded_relation(terms, kept, term, relation, weights, spend))
            is not None
        ):
            rounded[term] = found
        else:
            kept.append(term)
            later = free[at + 1 :]
            parts = residual @ rest[:, later] / size**2
            rest[:, later] -= np.outer(residual, parts)
            combinations[np.ix_(np.array(kept), later)] -= np.outer(relation[kept], parts)
    return kept, exact, rounded


def _rounded_relation(
    terms: _Terms,
    kept: list[int],
    term: int,
    relation: np.ndarray,
    weights: np.ndarray,
    spend: Callable[[float], None],
) -> np.ndarray | None:
    """A relation that holds in every row, sought by weighing each row by its slack."""
    for _ in range(_MOST_REWEIGHTINGS):
        misses, slack = terms.values @ relation, terms.slack(relation)
        if (abs(misses) <= slack).all():
            return relation
        if _norm(misses * weights) > 2 * _norm(slack * weights):
            return None
        spend(2 * len(slack) * len(kept) ** 2)
        weights = 1 / slack
        rest = terms.values[:, [*kept, term]] * weights[:, None]
        combinations = _orthogonalize(rest.T)[1]
        relation = 0 * relation
        relation[[*kept, term]] = combinations[-1]
    return None


def _orthogonalize(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal rows, and each as a combination of the given ones."""
    both = np.hstack([rows, np.eye(len(rows), dtype=object) * Decimal(1)])
    rest, combinations = np.split(both, [rows.shape[1]], axis=1)
    for at in range(len(rows) - 1):
        both[at + 1 :] -= np.outer(rest[at + 1 :] @ rest[at] / (rest[at] @ rest[at]), both[at])
    return rest, combinations


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    """Float columns that span these rows."""
    return (
        np.array([row / _norm(row) for row in _orthogonalize(rows)[0]], float).reshape(rows.shape).T
    )


def _norm(vector: np.ndarray) -> Decimal:
    return Decimal(vector @ vector).sqrt()


def _breaks(
    frame: Frame,
    columns: Columns,
    checks: list[tuple[np.ndarray, bool]],
    digits: int,
    x: np.ndarray,
) -> np.ndarray:
    is_broken = np.zeros(len(x), bool)
    with decimals.precision(digits):
        terms = _Terms(frame.basis.plan, columns, x, digits)
        for relation, is_rounded in checks:
            slack = terms.slack(relation, is_rounded) * (4 if is_rounded else 1000)
            is_broken |= abs(terms.values @ relation) > slack
    return is_broken
