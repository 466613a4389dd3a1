"""The plan in double-double arithmetic: each number is a pair (high, low) of float64, to 32 digits.

The least-squares solver refines its answer with it. Coefficients are (2k, P): the high parts of k
polynomials, then their low parts. Values come back the same way, as (n, 2k).
"""

from typing import Any

import numpy as np

from polycore.kernels.cpu.builds import Build, Role, Sweep
from polycore.kernels.cpu.simd.lanes import fused
from polycore.kernels.cpu.simd.pointers import advance, broadcast, smaller
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import clear, compiled, read_inputs, silence_padding
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.tiling import RowCost
from polycore.terms.plan import Plan

TILE_ROWS = 16
Pair = tuple[Any, Any]


@compiled
def exact_sum(a: Any, b: Any) -> Pair:
    """a + b and its rounding error. Like `add`, it also works on NumPy arrays."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@compiled
def add(a: Pair, b: Pair) -> Pair:
    total, error = exact_sum(a[0], b[0])
    return total, error + (a[1] + b[1])


@compiled
def _multiply(a: Pair, b: Pair) -> Pair:
    product = a[0] * b[0]
    return product, fused(a[1], b[0], fused(a[0], b[1], fused(a[0], b[0], product * -1.0)))


@compiled
def _fill(high: Any, low: Any, x: Any, row: int, rows: int, tables: Tables) -> None:
    """The slots, and straight after them the terms."""
    high[0], low[0] = broadcast(high, 1.0), broadcast(high, 0.0)
    slot, mapping = read_inputs(high, x, row, rows, tables), tables.mapping
    for i in range(slot - 1):
        shifted, error = exact_sum(high[1 + i], broadcast(high, -mapping[0, i]))
        high[1 + i], low[1 + i] = _multiply(
            exact_sum(shifted, error - mapping[1, i]), (mapping[2, i], 0.0)
        )
    for at in range(tables.recurrence_start, tables.helpers_start):
        step = tables.steps[at]
        # Exact for plain powers and Chebyshev's, the solver's two families.
        growth, decay = tables.recurrence[step.degree, 0], -tables.recurrence[step.degree, 1]
        for i in range(step.length):
            t, last, before = step.left + i, step.right + i, step.before + i * (step.degree > 2)
            a, b = _multiply((high[t], low[t]), (high[last], low[last]))
            if decay != 0:
                a, b = add((a * growth, b * growth), (high[before] * decay, low[before] * decay))
            high[slot], low[slot] = exact_sum(a, b)
            slot += 1
    for at in range(tables.helpers_start, tables.end):
        step = tables.steps[at]
        left = high[step.left], low[step.left]
        for right in range(step.right, step.right + step.length):
            high[slot], low[slot] = _multiply(left, (high[right], low[right]))
            slot += 1


@compiled
def evaluate_precisely(
    high: Any, directions: None, operands: Any, tables: Tables, share: Any
) -> None:
    """Writes the values to `out`; or, given y, each lane's (w * (y - values)).T @ terms to `sums`.

    An empty w stands for ones.
    """
    (x, coef, y, w, out, sums), (start, stop, worker) = operands, share
    n_slots, k, n_terms = tables.n_slots, len(coef) // 2, coef.shape[1]
    low = advance(high, n_slots + n_terms)
    terms, terms_low = advance(high, n_slots), advance(low, n_slots)
    values = advance(terms_low, n_terms)
    targets, weight = advance(values, 2 * k), advance(values, 4 * k)
    totals, zero = advance(weight, 1), broadcast(high, 0.0)
    clear(totals, sums.shape[2])
    for row in range(start, stop, TILE_ROWS):
        rows = smaller(TILE_ROWS, stop - row)
        _fill(high, low, x, row, rows, tables)
        silence_padding(terms, n_terms, rows)
        silence_padding(terms_low, n_terms, rows)
        for output in range(k):
            total = zero, zero
            for i in range(n_terms):
                term = terms[i], terms_low[i]
                total = add(total, _multiply(term, (coef[output, i], coef[k + output, i])))
            values[output], values[k + output] = exact_sum(total[0], total[1])
        if y.size == 0:
            write(out, row, rows, 0, 2 * k, values)
            continue
        read(y, row, rows, 0, k, targets)
        weight[0] = broadcast(high, 1.0)
        if w.size:
            read(w, row, rows, 0, 1, weight)
        for output in range(k):
            a, b = exact_sum(targets[output], values[output] * -1.0)
            residual = _multiply(exact_sum(a, b - values[k + output]), (weight[0], zero))
            own, own_low = (
                advance(totals, output * n_terms),
                advance(totals, (k + output) * n_terms),
            )
            for i in range(n_terms):
                product = _multiply(residual, (terms[i], terms_low[i]))
                own[i], own_low[i] = add((own[i], own_low[i]), product)
    write(sums[worker], 0, TILE_ROWS, 0, sums.shape[2], totals)


_FLOAT64 = np.dtype(np.float64)
_EVALUATE = Sweep(
    evaluate_precisely, (Role.GIVEN, Role.WEIGHTS, Role.GIVEN, Role.GIVEN, Role.RESULT, Role.SUMS)
)


def precise_values(plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """`evaluate` in twice the precision of float64."""
    out = np.empty((len(x), len(coef)))
    _run_precise(plan, mapping, x, coef, x[:0], x[:0], out)
    return out


def precise_gradient(
    plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray, y: np.ndarray, w: np.ndarray
) -> np.ndarray:
    """Shares of (w * (y - values)).T @ terms, shaped (shares, *coef.shape)."""
    return _run_precise(plan, mapping, x, coef, y, w, np.empty((0, 0))).reshape(-1, *coef.shape)


def _run_precise(
    plan: Plan,
    mapping: np.ndarray,
    x: np.ndarray,
    coef: np.ndarray,
    y: np.ndarray,
    *rest: np.ndarray,
) -> np.ndarray:
    n_sums = coef.size if y.size else 0
    values = 2 * (plan.n_slots + plan.n_terms) + 2 * len(coef) + 1 + n_sums
    cost = RowCost(2 * len(coef), values)
    build = Build(_EVALUATE, plan, cost, _FLOAT64, _FLOAT64, TILE_ROWS)
    build.mapping = np.ascontiguousarray(mapping)
    sums = np.empty((build.count_workers(x), build.rows, n_sums))
    build.run(None, (), (x, np.ascontiguousarray(coef), y, *rest, sums), len(sums))
    return sums
