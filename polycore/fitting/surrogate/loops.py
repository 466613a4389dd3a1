"""The search's compiled loops. Terms are rows of factors, as `factors` explains.

Terms are found through a hash table with linear probing. A term's key is the sum of its factors'
random codes, as in Zobrist hashing, so a neighbour's key takes one addition.
"""

from collections.abc import Callable

import numba
import numpy as np
from numba.extending import register_jitable

from polycore.kernels.cpu.compiled import Kernel

Arrays = tuple[np.ndarray, ...]

# A term's strength is the logarithm of 1 plus its squared t statistic.
_SURE = 8.0  # beyond this strength, a parent says no more about its children
_GRANDPARENT = 0.8  # of a parent's strength: even and odd functions skip every other degree
_NO_CHANCE = 20.0  # a squared t statistic that noise reaches in one candidate of 100,000
# The chosen terms must leave this share of a column's square, or what is left is mostly rounding.
_INDEPENDENT = 1e-8


def run(loop: Callable[[Arrays, int, int], None], *operands: np.ndarray) -> None:
    """Runs one of the loops below on C-contiguous, writable arrays."""
    for operand in operands:
        assert operand.flags.c_contiguous
    if loop not in _kernels:
        _kernels[loop] = Kernel(loop, loop.__name__, tuple(map(numba.typeof, operands)))
    _kernels[loop](operands, 1, 0)


_kernels: dict[Callable[[Arrays, int, int], None], Kernel] = {}


@register_jitable
def _product(values: np.ndarray, factors: np.ndarray, first: np.ndarray, out: np.ndarray) -> None:
    row = values[factors[0]]
    for i in range(len(out)):
        out[i] = first[i] * row[i]
    for place in range(1, len(factors)):
        if not factors[place]:
            break
        row = values[factors[place]]
        for i in range(len(out)):
            out[i] *= row[i]


def multiply(operands: Arrays, worker: int, workers: int) -> None:
    """out = each term's values, times `scales`."""
    values, terms, scales, out = operands
    for term in range(len(terms)):
        _product(values, terms[term], scales, out[term])


@register_jitable(fastmath={"reassoc", "contract"})
def _squared_cosine(a: np.ndarray, b: np.ndarray, c: np.ndarray, residuals: np.ndarray) -> float:
    dot = square = 0.0
    for i in range(len(residuals)):
        value = a[i] * b[i] * c[i]
        dot += value * residuals[i]
        square += value * value
    return dot * dot / square if square > 0 else 0.0


def correlate(operands: Arrays, worker: int, workers: int) -> None:
    """out = how much of the residuals' sum of squares each term would explain alone."""
    values, terms, scales, residuals, out = operands
    rest, width = np.empty(len(residuals)), terms.shape[1]
    for term in range(len(terms)):
        first, second = terms[term, 0], terms[term, 1] if width > 1 else 0
        if width > 2 and terms[term, 2]:
            _product(values, terms[term, 2:], scales, rest)
            out[term] = _squared_cosine(values[first], values[second], rest, residuals)
        else:
            out[term] = _squared_cosine(values[first], values[second], scales, residuals)


@register_jitable
def _bucket_of(key: np.uint64, keys: np.ndarray, buckets: np.ndarray) -> np.int64:
    """The bucket that holds this key's term, or else the empty one (-1) where it belongs."""
    mask = len(buckets) - 1
    bucket = np.int64(key) & mask
    while buckets[bucket] >= 0 and keys[buckets[bucket]] != key:
        bucket = (bucket + 1) & mask
    return bucket


def insert(operands: Arrays, worker: int, workers: int) -> None:
    """Appends those products that are new and allowed. There must be room for all of them.

    A product's factors may share an input, and a negative one divides. `prices` of the exponents
    must sum to at most 1, and `limits` are the count of terms so far and the highest degree.
    """
    products, terms, keys, buckets, codes, top_exponents, prices, limits = operands
    d, width = len(top_exponents), terms.shape[1]
    inputs, exponents = np.empty((2, products.shape[1]), np.int64)
    for product in products:
        size = 0
        for factor in product:
            if factor:
                exponent, column = divmod(np.uint32(abs(factor)), np.uint32(d))
                place = 0
                while place < size and inputs[place] != column:
                    place += 1
                if place == size:
                    inputs[place], exponents[place], size = column, 0, size + 1
                exponents[place] += np.int64(exponent) if factor > 0 else -np.int64(exponent)
        count, used, degree, price, key, is_allowed = limits[0], 0, 0, 0.0, np.uint64(0), True
        terms[count] = 0
        for place in range(size):
            e = exponents[place]
            if e < 0 or e > top_exponents[inputs[place]] or (e > 0 and used == width):
                is_allowed = False
            elif e > 0:
                terms[count, used] = e * d + inputs[place]
                key += codes[terms[count, used]]
                used, degree, price = used + 1, degree + e, price + prices[e]
        if is_allowed and degree <= limits[1] and price <= 1:
            bucket = _bucket_of(key, keys, buckets)
            if buckets[bucket] < 0:
                buckets[bucket], keys[count], limits[0] = count, key, count + 1


def weigh_neighbours(operands: Arrays, worker: int, workers: int) -> None:
    """For each term: the mean strength of its parents, and the sum of its factors' `costs`."""
    terms, keys, buckets, codes, strengths, costs, support, cost = operands
    d = costs.shape[1]
    flat_costs = costs.reshape(-1)
    for term in range(len(support)):
        total, size, cost[term] = 0.0, 0, 0.0
        for factor in terms[term]:
            if not factor:
                break
            others = keys[term] - codes[factor]
            parent = buckets[_bucket_of(others + codes[factor - d], keys, buckets)]
            strength = strengths[parent] if parent >= 0 else 0.0
            if factor >= 2 * d and strength < _SURE:
                parent = buckets[_bucket_of(others + codes[factor - 2 * d], keys, buckets)]
                strength = max(strength, _GRANDPARENT * strengths[parent] if parent >= 0 else 0.0)
            total, size = total + min(strength, _SURE), size + 1
            cost[term] += flat_costs[factor]
        support[term] = total / max(size, 1)


def pick(operands: Arrays, worker: int, workers: int) -> None:
    """Forward selection within a shortlist, by a pivoted Cholesky factorization.

    `gram` and `dots` are those of the columns with the chosen terms projected out; `squares` are
    from before that. A column's score is its squared t statistic, less its penalty.
    `state` is the residual sum of squares, its degrees of freedom, and the sum at which to stop.
    It fills `picks` from the front, and `inverse` with the inverse of their triangular factor.
    """
    gram, dots, squares, penalties, state, picks, inverse = operands
    total, freedom, floor = state
    factor, left = np.zeros((len(picks), len(dots))), np.diag(gram).copy()
    least = -np.inf
    for step in range(len(picks)):
        best, best_score = -1, least
        for j in range(len(dots)):
            if left[j] > _INDEPENDENT * squares[j]:
                squared_t = dots[j] ** 2 / left[j] * (freedom - step) / total
                score = squared_t - penalties[j]
                if score > best_score:
                    best, best_score = j, score
        if best < 0:
            return
        if step == 0 and best_score > _NO_CHANCE:
            # A strong term changes the residuals, so far weaker ones wait for a new shortlist.
            least = min(best_score / 3, _NO_CHANCE)
        root, row = np.sqrt(left[best]), factor[step]
        row[:] = gram[best]
        inverse[step, step] = 1 / root
        for before in range(step):
            overlap = factor[before, best]
            for j in range(len(row)):
                row[j] -= overlap * factor[before, j]
            for j in range(before + 1):
                inverse[j, step] -= inverse[j, before] * overlap / root
        along = dots[best] / root
        for j in range(len(row)):
            row[j] /= root
            left[j] -= row[j] ** 2
            dots[j] -= row[j] * along
        picks[step], left[best], total = best, 0, total - along**2
        if total <= floor:
            return
