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
from polycore.kernels.cpu.simd.lanes import fused, infinite_at_zero, lane_sum, larger_size, lesser
from polycore.kernels.cpu.simd.pointers import advance, broadcast, pointer_to, smaller
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import clear, fill_slots, read_inputs, silence_padding
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled
from polycore.kernels.cpu.tiling import RowCost
from polycore.terms.options import Options
from polycore.terms.plan import Plan, make_plan

TILE_ROWS = 16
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
def _sum_terms(slots: Any, x: Any, factors: Any, sums: Any, tables: Tables, share: Any) -> None:
    """Adds `factors.T @ terms` to the first row of `sums[worker]`, in plain float64."""
    k, (start, stop, worker) = factors.shape[1], share
    held = advance(slots, tables.n_slots)
    for row in range(start, stop, TILE_ROWS):
        rows, total = smaller(TILE_ROWS, stop - row), pointer_to(sums[worker], 0, 0)
        fill_slots(slots, x, row, rows, tables)
        read(factors, row, rows, 0, k, held)
        silence_padding(slots, tables.n_slots + k, rows)
        for output in range(k):
            for at in range(tables.outputs_start, tables.end):
                step = tables.steps[at]
                left, right = slots[step.left] * held[output], advance(slots, step.right)
                for i in range(step.length):
                    total[i] = total[i] + lane_sum(left * right[i])
                total = advance(total, step.length)


@compiled
def evaluate_precisely(
    high: Any, directions: Any, operands: Any, tables: Tables, share: Any
) -> None:
    """Writes the values to `out`; or, given y, each lane's `Residuals` to `sums`.

    An empty w stands for ones. With no coefficients it does `_sum_terms`, which only fits of many
    rows need, and which would otherwise cost them a build of its own.
    """
    (x, coef, y, w, out, sums), (start, stop, worker) = operands, share
    if coef.size == 0:
        _sum_terms(high, x, y, sums, tables, share)
        return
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


def term_sums(plan: Plan, mapping: np.ndarray, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """factors.T @ terms in plain float64, for factors (n, k): (k, P)."""
    n_sums, k = factors.shape[1] * plan.n_terms, factors.shape[1]
    operands = x, np.empty((0, 0)), factors, x[:0], np.empty((0, 0))
    sums = _run(plan, mapping, RowCost(k, plan.n_slots + k), operands, (1, n_sums))
    return sums.sum(axis=(0, 1)).reshape(k, -1)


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
    # Copies, since a view would keep the sums of every lane alive.
    return high[0].copy(), low[0].copy(), squares[:k], squares[k:], least[:k], least[k:]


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
    operands = x, np.ascontiguousarray(coef), y, *rest
    return _run(plan, mapping, RowCost(2 * len(coef), held), operands, (TILE_ROWS, n_sums))


def _run(
    plan: Plan, mapping: np.ndarray, cost: RowCost, operands: tuple, shape: tuple[int, int]
) -> np.ndarray:
    """Runs the sweep, and returns each worker's sums, which have this shape."""
    build = Build(_EVALUATE, plan, cost, _FLOAT64, _FLOAT64, TILE_ROWS)
    sums = np.zeros((build.count_workers(operands[0]), *shape))
    build.run(None, (), (*operands, sums), len(sums), np.ascontiguousarray(mapping))
    return sums


def rows_below(values: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The rows of contiguous (n, k) values with one that is not finite, or below its floor."""
    rows = np.empty(len(values), np.intp)
    return rows[: _find_rows_below(values, floors, rows)]


@numba.njit(nogil=True, _nrt=False)  # with nothing to allocate, it builds several times faster
def _find_rows_below(values: np.ndarray, floors: np.ndarray, rows: np.ndarray) -> int:
    count = 0
    for row in range(values.shape[0]):
        is_sound = True
        for at in range(values.shape[1]):
            size = abs(values[row, at])
            is_sound &= (floors[at] <= size) & (size < np.inf)
        if not is_sound:
            rows[count] = row
            count += 1
    return count


disk_cache.enable(_find_rows_below)
