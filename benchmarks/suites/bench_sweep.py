"""Randomly drawn cases: a search for inputs on which a rival wins."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import polycore
from benchmarks.cases import Case
from benchmarks.suites import bench_keras, bench_numpy, bench_sklearn, bench_torch
from benchmarks.tables import Sweep
from benchmarks.timing import Contest

_MOST_BYTES = 2.5e8
_MOST_GATHERED_BYTES = 1e9  # the gather form holds a copy of the output for each degree
_MOST_HALF_TERMS = 2000  # beyond this, sums overflow float16
_FLOATS = ("float32", "float32", "float64", "float64")


class Operation(NamedTuple):
    contest: Callable[[Case], Contest]
    dtypes: tuple[str, ...] = (*_FLOATS, "float16")
    has_options: bool = True
    most_terms: int = 150_000
    most_bytes: float = _MOST_BYTES


_IN_A_GRAPH = partial(bench_keras.keras_call, xla=(False,))
OPERATIONS = {
    "NumPy `expand`": Operation(partial(bench_numpy.numpy_expand, with_jax=False)),
    "NumPy `jvp`": Operation(bench_numpy.numpy_jvp, _FLOATS),
    "NumPy `vjp`": Operation(partial(bench_numpy.numpy_vjp, compile=False), _FLOATS),
    "NumPy `evaluate`": Operation(bench_numpy.numpy_evaluate, _FLOATS),
    "NumPy `Standardizer.update`": Operation(bench_numpy.numpy_update),
    "torch forward": Operation(bench_torch.torch_forward),
    "torch forward and backward": Operation(bench_torch.torch_step),
    "Keras forward": Operation(_IN_A_GRAPH),
    "Keras forward and gradient": Operation(partial(_IN_A_GRAPH, with_gradient=True)),
    "scikit-learn `transform`": Operation(bench_sklearn.sklearn_transform),
    "scikit-learn `transform`, order F": Operation(bench_sklearn.in_order_f),
    "scikit-learn `fit`": Operation(bench_sklearn.sklearn_fit, ("float64",), False, 1000, 1e8),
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


def draw(operations: dict[str, Operation], seed: int, count: int) -> Iterator[tuple[str, Contest]]:
    random = np.random.default_rng(seed)
    for name, operation in itertools.islice(itertools.cycle(operations.items()), count):
        case = _draw(random, operation)
        print(name, case, file=sys.stderr, flush=True)
        yield f"{name} at {case}", operation.contest(case)


TITLE = "Random cases"
TABLES = [Sweep("Random cases", partial(draw, OPERATIONS))]
