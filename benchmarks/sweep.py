"""Randomly drawn cases, worst first: a search for inputs on which a rival wins."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import polycore
from benchmarks import contests
from benchmarks.tables import header, result_cells, row
from benchmarks.timing import Case, Contest, race

_MOST_BYTES = 1e9
_MOST_GATHERED_BYTES = 3e9  # the gather form holds a copy of the output for each degree
_MOST_HALF_TERMS = 2000  # beyond this, sums overflow float16
_FLOATS = ("float32", "float32", "float64", "float64")


class Operation(NamedTuple):
    contest: Callable[[Case], Contest]
    dtypes: tuple[str, ...] = (*_FLOATS, "float16")
    has_options: bool = True
    most_terms: int = 150_000
    most_bytes: float = _MOST_BYTES


_STEP = partial(contests.keras_call, with_gradient=True)
OPERATIONS = {
    "NumPy `expand`": Operation(contests.numpy_expand_beside_numpy),
    "NumPy `jvp`": Operation(contests.numpy_jvp, _FLOATS),
    "NumPy `vjp`": Operation(partial(contests.numpy_vjp, compile=False), _FLOATS),
    "NumPy `evaluate`": Operation(contests.numpy_evaluate, _FLOATS),
    "NumPy `Standardizer.update`": Operation(contests.numpy_update),
    "torch forward": Operation(contests.torch_forward),
    "torch forward and backward": Operation(contests.torch_step),
    "Keras forward": Operation(contests.keras_call),
    "Keras forward and gradient": Operation(_STEP),
    "scikit-learn `transform`": Operation(contests.sklearn_transform),
    "scikit-learn `transform`, order F": Operation(partial(contests.sklearn_transform, order="F")),
    "scikit-learn `fit`": Operation(contests.sklearn_fit, ("float64",), False, 1000, 2e8),
}


def _log_uniform(random: np.random.Generator, highest: float) -> int:
    return int(math.exp(random.uniform(0, math.log(highest + 1))))


def _draw_options(random: np.random.Generator, inputs: int, degree: int) -> dict[str, Any]:
    columns = (random.integers(inputs, size=1 + random.integers(degree)) for _ in range(200))
    terms = list(dict.fromkeys(tuple(sorted(term.tolist())) for term in columns))
    choices: list[dict[str, Any]] = [
        *[{}] * 4,
        {"include_bias": True},
        {"interaction_only": True},
        {"max_interaction": 1 + int(random.integers(2))},
        {"terms": tuple(terms[: _log_uniform(random, len(terms))])},
        {"family": str(random.choice(["legendre", "chebyshev"])), "domain": (0, 1)},
    ]
    return choices[random.integers(len(choices))]


def _draw(random: np.random.Generator, operation: Operation) -> Case:
    dtype, order = str(random.choice(operation.dtypes)), str(random.choice(["C", "F"]))
    while True:
        inputs, degree = _log_uniform(random, 512), _log_uniform(random, 25)
        extra = _draw_options(random, inputs, degree) if operation.has_options else {}
        case = Case(1, inputs, degree, dtype, order, tuple(extra.items()))
        terms = polycore.Basis(inputs, **case.options).n_terms
        # The oracle lists every term before it drops any.
        listed = polycore.Basis(inputs, degree).n_terms if "max_interaction" in extra else terms
        most = _MOST_HALF_TERMS if dtype == "float16" else operation.most_terms
        if terms <= most and listed <= 10 * operation.most_terms:
            break
    most_bytes = min(operation.most_bytes, _MOST_GATHERED_BYTES / degree)
    width = max(terms, inputs * degree if "terms" in extra else inputs)
    return case._replace(rows=_log_uniform(random, most_bytes / width / np.dtype(dtype).itemsize))


def lines(operations: dict[str, Operation], seed: int, count: int) -> Iterator[str]:
    random, results = np.random.default_rng(seed), []
    for name, operation in itertools.islice(itertools.cycle(operations.items()), count):
        case = _draw(random, operation)
        result = race(operation.contest(case))
        floor = f"{result.ours / result.floor:.2f}×" if result.floor else ""
        results.append((result.ratio, row(name, case, *result_cells(result), floor)))
        print(f"{len(results)}/{count} {results[-1][1]}", file=sys.stderr, flush=True)
    losses = sum(ratio < 1 for ratio, _ in results)
    yield f"\nSeed {seed}: a rival wins {losses} of {count} cases.\n"
    yield from header(
        "Operation", "Case", "polycore", "Fastest rival", "Speed-up", "Over the floor"
    )
    yield from (line for _, line in sorted(results))
