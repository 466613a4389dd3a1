"""Kernels for CSR rows with sorted, distinct columns. Their work follows the non-zeros.

Operands start with the input's (starts, columns, values) and then the output's.
"""

import numpy as np
from numba.extending import register_jitable

from polycore.kernels.cpu.subroutines import compiled

u64 = np.uint64


@compiled
def _choose(n: int, k: int) -> int:
    """A binomial coefficient, with no overflow on the way to one that fits."""
    if k > n:
        return 0
    if k == 2 and n < 2**31:  # the usual cases, with no division by a variable
        return n * (n - 1) // 2
    if k == 3 and n < 2**20:
        return n * (n - 1) * (n - 2) // 6
    result = 1
    for step in range(1, min(k, n - k) + 1):
        factor = n - step + 1
        result = factor if step == 1 else result // step * factor + result % step * factor // step
    return result


@compiled
def _count(inputs: int, degree: int, most: int, is_distinct: bool) -> int:
    """The terms of one degree over so many inputs, with at most `most` of them in a term."""
    if is_distinct:
        return _choose(inputs, degree)
    if most >= degree:
        return _choose(inputs + degree - 1, degree)
    total = 0
    for size in range(1, most + 1):
        total += _choose(inputs, size) * _choose(degree - 1, size - 1)
    return total


@register_jitable
def _rows_of(starts: np.ndarray, worker: int, workers: int) -> tuple[int, int]:
    """A share of the rows with about its share of the entries."""
    size = starts[-1] // workers + 1
    rows = starts[:-1]
    return np.searchsorted(rows, size * worker), np.searchsorted(rows, size * (worker + 1))


def graded(operands: tuple[np.ndarray, ...], worker: int, workers: int) -> None:
    """Walks the sorted tuples of a row's non-zeros, degree by degree.

    A term's column is found from the end of its degree's block: at each place in its tuple, the
    terms that go on with a later input come after it. `ends[k]` is the last column of degree k.
    """
    starts, columns, values, out_starts, out_columns, out_values, ends, options = operands
    d, lowest, most, has_bias, is_distinct = (
        options[0],
        options[1],
        options[2],
        options[3],
        options[4] > 0,
    )
    highest = len(ends) - 1
    # For each place: the chosen non-zero; then, before that choice, the column so far, the new
    # inputs still allowed, and the product so far.
    chosen, column = np.empty(highest + 1, np.int64), np.empty(highest + 1, np.int64)
    allowed, product = np.empty(highest + 1, np.int64), np.empty(highest + 1, values.dtype)
    first_row, last_row = _rows_of(out_starts, worker, workers)
    for row in range(first_row, last_row):
        first, stop, at = starts[row], starts[row + 1], np.int64(out_starts[row])
        if has_bias:
            out_columns[at], out_values[at] = 0, 1
            at += 1
        for degree in range(lowest, highest + 1 if stop > first else 0):
            # Place 0 stands before the tuple, on an input before the row's first.
            place, chosen[0], chosen[1] = 1, first - 1, first
            column[1], allowed[1], product[1] = ends[degree], most, 1
            while place > 0:
                entry, left = chosen[place], degree - place + 1
                end = stop - is_distinct * (left - 1) if allowed[place] else chosen[place - 1] + 1
                if left == 1:  # the last place is one run
                    base, factor = (
                        column[place] - (d - 1 if allowed[place] else columns[entry]),
                        product[place],
                    )
                    for i in range(end - entry):
                        out_columns[u64(at + i)] = base + columns[u64(entry + i)]
                        out_values[u64(at + i)] = factor * values[u64(entry + i)]
                    at += end - entry
                if left == 1 or entry >= end:
                    place -= 1
                    chosen[place] += 1
                    continue
                after = _count(d - 1 - columns[entry], left, allowed[place], is_distinct)
                column[place + 1], product[place + 1] = (
                    column[place] - after,
                    product[place] * values[entry],
                )
                allowed[place + 1] = allowed[place] - (entry > chosen[place - 1])
                place += 1
                chosen[place] = entry + is_distinct


@compiled
def _block_size(orderings: np.ndarray, block: int, inputs: int) -> int:
    """The terms of a block over so many inputs."""
    total = 0
    for size in range(orderings.shape[1]):
        if orderings[block, size]:
            total += orderings[block, size] * _choose(inputs, size)
    return total


def blocks(operands: tuple[np.ndarray, ...], worker: int, workers: int) -> None:
    """Walks the blocks of a q-norm, a factor at a time; see `polycore.terms.blocks`.

    Block 0 ends a term, and the next ones are the degrees. `rests` has rows (exponent, block),
    those of block b from `first_rests[b]` on. Columns are counted back from the end of a block.
    """
    starts, columns, values, out_starts, out_columns, out_values = operands[:6]
    first_rests, rests, orderings, settings = operands[6:]
    d, n_degrees, has_bias, depth = settings[0], settings[1], settings[2], orderings.shape[1]
    # For each factor: its block and that block's end, its non-zero, its row of `rests`, the first
    # column of the terms that go on that way, and the product of the factors before it.
    block, end, chosen = (
        np.empty(depth, np.int64),
        np.empty(depth, np.int64),
        np.empty(depth, np.int64),
    )
    step, column = np.empty(depth, np.int64), np.empty(depth, np.int64)
    product = np.ones(depth, values.dtype)
    first_row, last_row = _rows_of(out_starts, worker, workers)
    for row in range(first_row, last_row):
        first, stop, at = starts[row], starts[row + 1], np.int64(out_starts[row])
        if has_bias:
            out_columns[at], out_values[at] = 0, 1
            at += 1
        end[0] = has_bias
        for top in range(1, n_degrees + 1):
            place, block[0], chosen[0], step[0] = 0, top, first, first_rests[top]
            end[0] += _block_size(orderings, top, d)
            while place >= 0:
                own, entry = block[place], chosen[place]
                if entry == stop:
                    place -= 1
                    continue
                later = d - 1 - columns[entry]
                if step[place] == first_rests[own]:
                    column[place] = end[place] - _block_size(orderings, own, later + 1)
                exponent, rest = rests[step[place], 0], rests[step[place], 1]
                value = product[place]
                for _ in range(exponent):
                    value *= values[entry]
                column[place] += _block_size(orderings, rest, later)
                step[place] += 1
                if step[place] == first_rests[own + 1]:
                    chosen[place], step[place] = entry + 1, first_rests[own]
                if rest == 0:
                    out_columns[at], out_values[at] = column[place] - 1, value
                    at += 1
                else:
                    place += 1
                    block[place], end[place], product[place] = rest, column[place - 1], value
                    chosen[place], step[place] = entry + 1, first_rests[rest]


def listed(operands: tuple[np.ndarray, ...], worker: int, workers: int) -> None:
    """Listed terms, found through their first input. With no output yet, it counts each row's.

    `leads` has the terms' first inputs in rising order, with -1 for the constant; `places` their
    output columns; and `inputs` all their inputs, padded with -1.
    """
    starts, columns, values, out_starts, out_columns, out_values, leads, places, inputs = operands
    first_row, last_row = _rows_of(starts, worker, workers)
    for row in range(first_row, last_row):
        first, stop, found = starts[row], starts[row + 1], 0
        for entry in range(first - 1, stop):
            lead = columns[entry] if entry >= first else -1
            term = np.searchsorted(leads, lead)
            while term < len(leads) and leads[term] == lead:
                value, is_present = values.dtype.type(1), True
                for wanted in inputs[term]:
                    if wanted >= 0 and is_present:
                        match = first + np.searchsorted(columns[first:stop], wanted)
                        is_present = match < stop and columns[match] == wanted
                        value *= values[min(match, stop - 1)]
                if is_present and len(out_values):
                    at = out_starts[row] + found
                    out_columns[at], out_values[at] = places[term], value
                found, term = found + is_present, term + 1
        if not len(out_values):
            out_starts[row + 1] = found
