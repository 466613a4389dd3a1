"""Expanding CSR input without a plan, whose tables would grow with the terms."""

import dataclasses
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import numba
import numpy as np

from polycore.kernels.cpu import csr_kernels as kernels
from polycore.kernels.cpu import threads
from polycore.kernels.cpu.compiled import Kernel, Share
from polycore.terms.blocks import Block
from polycore.terms.options import Options

_COST = 4  # a sparse value takes about as long to make as so many dense ones


class Csr(NamedTuple):
    """A CSR matrix as SciPy's `data`, `indices` and `indptr`."""

    values: np.ndarray
    columns: np.ndarray
    starts: np.ndarray


def check_stays_sparse(options: Options) -> None:
    if options.family != "power" or options.domain is not None:
        cause = "a domain" if options.family == "power" else f"family={options.family!r}"
        raise ValueError(
            f"{cause} maps zeros to non-zeros, so sparse input would give a dense result; "
            "use plain powers, or pass X.toarray()"
        )


def check_indexable(options: Options) -> None:
    if options.n_terms > np.iinfo(np.int64).max:
        raise ValueError(
            f"{options.n_features:,} inputs at degree {options.highest:,} give more terms than "
            "int64 can index; lower the degree, or set interaction_only, max_interaction or terms"
        )


def is_tidy(x: Csr) -> bool:
    """Whether each row's columns are sorted and distinct, and no zero is stored."""
    rises = np.ones(len(x.columns) + 1, bool)
    np.greater(x.columns[1:], x.columns[:-1], out=rises[1:-1])
    rises[x.starts] = True
    return bool(len(x.values) == x.starts[-1] and rises.all() and x.values.all())


def expand(options: Options, x: Csr) -> Csr:
    """Expands x, which is tidy, finite, and float32 or float64. Listed terms come out unsorted."""
    check_stays_sparse(options)
    check_indexable(options)
    given = x.starts.astype(np.int64), x.columns.astype(np.int64), np.ascontiguousarray(x.values)
    if options.terms is None and options.has_patterns:
        kernel, tables, counts = kernels.blocks, _block_tables(options), _graded_counts(options, x)
    elif options.terms is None:
        kernel, tables, counts = kernels.graded, _graded_tables(options), _graded_counts(options, x)
    else:
        kernel, tables, counts = kernels.listed, _listed_tables(options), np.zeros_like(given[0])
        _run(
            kernel,
            (*given, counts, given[1][:0].copy(), given[2][:0].copy(), *tables),
            len(x.values),
        )
    total = int(counts.sum())
    index = np.int32 if max(total, options.n_terms) <= np.iinfo(np.int32).max else np.int64
    out = Csr(np.empty(total, x.values.dtype), np.empty(total, index), counts.cumsum(dtype=index))
    if total:
        _run(kernel, (*given, *out[::-1], *tables), total)
    return out


def _graded_counts(options: Options, x: Csr) -> np.ndarray:
    """Returns 0 and then each row's number of terms, which is that of its non-zeros alone."""
    lengths = np.diff(x.starts)
    rows_with = np.bincount(lengths, minlength=1)
    present = np.flatnonzero(rows_with).tolist()
    sizes = [_count_terms(options, length) for length in present]
    total = sum(size * int(rows_with[length]) for size, length in zip(sizes, present, strict=True))
    if total > 2**56:  # its size in bytes would come near the end of int64
        raise MemoryError(f"the result would hold {total:,} non-zeros")
    by_length = np.zeros(len(rows_with), np.int64)
    by_length[present] = sizes
    return np.concatenate([[0], by_length[lengths]])


@lru_cache(maxsize=1024)
def _count_terms(options: Options, inputs: int) -> int:
    return dataclasses.replace(options, n_features=inputs).n_terms


@lru_cache(maxsize=32)
def _graded_tables(options: Options) -> tuple[np.ndarray, ...]:
    if options.q_norm:  # without patterns, it only limits the inputs of a term
        options = dataclasses.replace(options, q_norm=None, max_interaction=options.most_inputs)
    assert options.degree is not None
    lowest = max(options.degree[0], 1)
    highest = options.most_inputs if options.interaction_only else options.highest
    ends = np.zeros(highest + 1, np.int64)
    for degree in range(lowest, highest + 1):
        ends[degree] = dataclasses.replace(options, degree=(lowest, degree)).n_terms - 1
    most = options.max_interaction or highest
    flags = options.include_bias, options.interaction_only
    return ends, np.array([options.n_features, lowest, min(most, highest), *flags], np.int64)


@lru_cache(maxsize=32)
def _block_tables(options: Options) -> tuple[np.ndarray, ...]:
    wanted = options.blocks()
    found = [Block(0, 0), *wanted]
    numbers = {block: number for number, block in enumerate(found)}
    first_rests, rests = [0, 0], []
    for block in islice(found, 1, None):  # which grows as it is read
        for exponent, rest in block.rests().items():
            if rest not in numbers:
                numbers[rest] = len(found)
                found.append(rest)
            rests.append((exponent, numbers[rest]))
        first_rests.append(len(rests))
    sizes = range(options.most_inputs + 1)
    orderings = [[counts[size] for size in sizes] for counts in map(Block.orderings, found)]
    settings = [options.n_features, len(wanted), options.include_bias]
    return tuple(np.array(table, np.int64) for table in (first_rests, rests, orderings, settings))


@lru_cache(maxsize=32)
def _listed_tables(options: Options) -> tuple[np.ndarray, ...]:
    terms = [*[()] * options.include_bias, *(options.terms or ())]
    inputs = np.full((len(terms), max(options.highest, 1)), -1, np.int64)
    for row, term in zip(inputs, terms, strict=True):
        row[: len(term)] = term
    places = np.argsort(inputs[:, 0], kind="stable")
    return inputs[places, 0], places, inputs[places]


def _run(kernel: Share, operands: tuple[np.ndarray, ...], work: int) -> None:
    kinds = tuple((operand.dtype, operand.ndim) for operand in operands)
    _compile(kernel, kinds)(operands, threads.count_workers(_COST * work), _COST * work)


@cache
def _compile(kernel: Share, kinds: tuple[tuple[np.dtype, int], ...]) -> Kernel:
    arrays = (numba.types.Array(numba.from_dtype(dtype), ndim, "C") for dtype, ndim in kinds)
    return Kernel(kernel, f"{kernel.__name__}_{kinds[4][0]}_{kinds[5][0]}", tuple(arrays))
