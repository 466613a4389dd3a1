"""The plan in double-double arithmetic: each number is a pair (high, low) of float64, to 32 digits.

The least-squares solver refines its answer with it. Coefficients are (2k, P): the high parts of k
polynomials, then their low parts. Values come back the same way, as (n, 2k).
"""

from typing import Any

from polycore.kernels.cpu.program import Tables
from polycore.kernels.cpu.simd.lanes import fused
from polycore.kernels.cpu.simd.pointers import advance, smaller, spread
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.sweeps import clear, compiled, read_inputs, silence_padding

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
    high[0], low[0] = spread(high, 1.0), spread(high, 0.0)
    slot, mapping = read_inputs(high, x, row, rows, tables), tables.mapping
    for i in range(slot - 1):
        shifted, error = exact_sum(high[1 + i], spread(high, -mapping[0, i]))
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
def evaluate(high: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    """Writes the values to `out`; or, given y, each lane's (w * (y - values)).T @ terms to `sums`.

    An empty w stands for ones.
    """
    x, coef, y, w, out, sums = operands
    n_slots, k, n_terms = tables.n_slots, len(coef) // 2, coef.shape[1]
    low = advance(high, n_slots + n_terms)
    terms, terms_low = advance(high, n_slots), advance(low, n_slots)
    values = advance(terms_low, n_terms)
    targets, weight = advance(values, 2 * k), advance(values, 4 * k)
    totals, zero = advance(weight, 1), spread(high, 0.0)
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
        weight[0] = spread(high, 1.0)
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
                share = _multiply(residual, (terms[i], terms_low[i]))
                own[i], own_low[i] = add((own[i], own_low[i]), share)
    write(sums[worker], 0, TILE_ROWS, 0, sums.shape[2], totals)
