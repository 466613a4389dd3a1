"""The plan in double-double arithmetic: each number is a pair (high, low) of float64, to 32 digits.

The least-squares solver refines its answer with it. Coefficients are (2k, P): the high parts of k
polynomials, then their low parts. The algorithms are Dekker's and Knuth's, as in Hida, Li and
Bailey, "Library for double-double and quad-double arithmetic" (2007).
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from polycore.kernels import disk_cache
from polycore.kernels.cpu.builds import Build, Role, Sweep
from polycore.kernels.cpu.simd.lanes import fused, infinite_at_zero, larger_size, lesser
from polycore.kernels.cpu.simd.pointers import advance, broadcast, smaller
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import clear, read_inputs, silence_padding
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled
from polycore.kernels.cpu.tiling import RowCost
from polycore.terms.options import Options
from polycore.terms.plan import Plan, make_plan

TILE_ROWS = 16
_SCANNED_VALUES = 512
_MOST_SUMS = 2**12  # of targets times terms in one call, so that their lanes stay in the cache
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
        growth, decay = tables.recurrence[step.degree, 0], -tables.recurrence[step.degree, 1]
        shift = tables.recurrence[step.degree, 2]
        for i in range(step.length):
            t, last, before = step.left + i, step.right + i, step.before + i * (step.degree > 2)
            a, b = _multiply((high[t], low[t]), (high[last], low[last]))
            if growth == 2 and decay == -1 and shift == 0:  # Chebyshev's, which round nothing
                a, b = add((a * growth, b * growth), (high[before] * decay, low[before] * decay))
            elif decay != 0:
                older = _multiply((high[before], low[before]), (decay, 0.0))
                older = add(older, _multiply((high[last], low[last]), (shift, 0.0)))
                a, b = add(_multiply((a, b), (growth, 0.0)), older)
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
    high: Any, directions: Any, operands: Any, tables: Tables, share: Any
) -> None:
    """Writes the values to `out`; or, given y, each lane's `Residuals` to `sums`.

    An empty w stands for ones.
    """
    (x, coef, y, w, out, sums), (start, stop, worker) = operands, share
    n_slots, k, n_terms = tables.n_slots, len(coef) // 2, coef.shape[1]
    low = advance(high, n_slots + n_terms)
    terms, terms_low = advance(high, n_slots), advance(low, n_slots)
    values = advance(terms_low, n_terms)
    targets, weight = advance(values, 2 * k), advance(values, 4 * k)
    totals, zero = advance(weight, 1), broadcast(high, 0.0)
    squares, least = advance(totals, 2 * k * n_terms), advance(totals, 2 * k * (n_terms + 1))
    clear(totals, sums.shape[2])
    for i in range(2 * k if y.size else 0):
        least[i] = broadcast(high, np.inf)
    for row in range(start, stop, TILE_ROWS):
        rows = smaller(TILE_ROWS, stop - row)
        _fill(high, low, x, row, rows, tables)
        silence_padding(terms, n_terms, rows)
        silence_padding(terms_low, n_terms, rows)
        for output in range(k):
            total, length = (zero, zero), n_terms
            while length and coef[output, length - 1] == 0:  # as in half of a triangular matrix
                length -= 1
            for i in range(length):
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
        silence_padding(targets, k, rows)
        silence_padding(weight, 1, rows)
        for output in range(k):
            target = targets[output]
            a, b = exact_sum(target, values[output] * -1.0)
            a, b = exact_sum(a, b - values[k + output])
            residual = _multiply((a, b), (weight[0], zero))
            squares[output] = fused(residual[0], a, squares[output])
            squares[k + output] = fused(target * weight[0], target, squares[k + output])
            size = infinite_at_zero(target, larger_size(zero, target))
            least[output] = lesser(least[output], size)
            least[k + output] = lesser(least[k + output], size * weight[0] * size)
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


def values(plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray) -> Pair:
    """`evaluate` in twice the precision of float64: two of (n, k)."""
    out = np.empty((len(x), len(coef)))
    _run_precise(plan, mapping, x, coef, x[:0], x[:0], out)
    return out[:, : len(coef) // 2], out[:, len(coef) // 2 :]


def matmul(left: np.ndarray, right: np.ndarray) -> Pair:
    """The product of two float64 matrices: the right one's columns are polynomials of degree 1."""
    plan = make_plan(Options(len(right), (1, 1), False, False, None, None, None, "power", None))
    identity = np.repeat([[0.0], [0.0], [1.0]], len(right), axis=1)
    return values(plan, identity, left, np.concatenate([right.T, np.zeros(right.T.shape)]))


class Residuals(NamedTuple):
    """Sums over rows, for each target."""

    gradient: Pair  # (w * residuals).T @ terms
    squares: np.ndarray  # weighted, of the residuals
    target_squares: np.ndarray
    smallest: np.ndarray  # of the sizes of the targets that are not 0
    smallest_weighted: np.ndarray  # of their weighted squares

    def merge(self, other: "Residuals") -> "Residuals":
        with np.errstate(all="ignore"):
            sums, least = map(np.add, self[1:3], other[1:3]), map(np.minimum, self[3:], other[3:])
            return Residuals._make([add(self.gradient, other.gradient), *sums, *least])


def residuals(
    plan: Plan,
    mapping: np.ndarray,
    coef: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    w: np.ndarray | None,
) -> Residuals:
    """How the polynomials miss y, (n, k), under the weights w, (n, 1)."""
    parts, step = [], _MOST_SUMS // plan.n_terms + 1
    for start in range(0, y.shape[1], step):
        own = coef.reshape(2, -1, plan.n_terms)[:, start : start + step].reshape(-1, plan.n_terms)
        operands = y[:, start : start + step], x[:0] if w is None else w, np.empty((0, 0))
        parts.append(_over_lanes(_run_precise(plan, mapping, x, own, *operands), plan.n_terms))
    high, low, *others = map(np.concatenate, zip(*parts, strict=True))
    return Residuals((high, low), *others)


def _over_lanes(sums: np.ndarray, n_terms: int) -> tuple[np.ndarray, ...]:
    """The fields of `Residuals`, from those of every worker's lanes."""
    lanes, k = sums.reshape(-1, sums.shape[2]), sums.shape[2] // (2 * n_terms + 4)
    high, low = lanes[:, : -4 * k].reshape(-1, 2, k, n_terms).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        while half := len(high) // 2:
            ends = high[-half:], low[-half:]
            high, low = high[:-half], low[:-half]
            high[:half], low[:half] = add((high[:half], low[:half]), ends)
        squares, least = lanes[:, -4 * k : -2 * k].sum(axis=0), lanes[:, -2 * k :].min(axis=0)
    return high[0], low[0], squares[:k], squares[k:], least[:k], least[k:]


def _run_precise(
    plan: Plan,
    mapping: np.ndarray,
    x: np.ndarray,
    coef: np.ndarray,
    y: np.ndarray,
    *rest: np.ndarray,
) -> np.ndarray:
    n_sums = coef.size + 2 * len(coef) if y.size else 0
    held = 2 * (plan.n_slots + plan.n_terms) + 2 * len(coef) + 1 + n_sums
    cost = RowCost(2 * len(coef), held)
    build = Build(_EVALUATE, plan, cost, _FLOAT64, _FLOAT64, TILE_ROWS)
    sums = np.empty((build.count_workers(x), build.rows, n_sums))
    operands = x, np.ascontiguousarray(coef), y, *rest, sums
    build.run(None, (), operands, len(sums), np.ascontiguousarray(mapping))
    return sums


@numba.njit(nogil=True)
def rows_below(values: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The rows of contiguous (n, k) values with one that is not finite, or below its floor."""
    (n_rows, k), flat = values.shape, values.reshape(-1)
    step = min(_SCANNED_VALUES // k, n_rows) + 1
    least, rows, count = np.empty(step * k), np.empty(n_rows, np.intp), 0
    for at in range(len(least)):
        least[at] = floors[at % k]
    for start in range(0, n_rows, step):
        stop, passed = min(start + step, n_rows), 0
        block = flat[start * k : stop * k]
        for at in range(len(block)):  # this loop vectorizes, and nearly always settles it
            passed += (abs(block[at]) >= least[at]) & (abs(block[at]) < np.inf)
        for row in range(start, stop if passed < len(block) else start):
            for target in range(k):
                if not floors[target] <= abs(values[row, target]) < np.inf:
                    rows[count] = row
                    count += 1
                    break
    return rows[:count]


disk_cache.enable(rows_below)
