"""Randomly drawn cases, worst first: a search for inputs on which a rival wins."""

import math
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import polycore
from benchmarks import contests
from benchmarks.tables import header, result_cells, row
from benchmarks.timing import Case, race

# Each is raced against the rivals in its own framework.
OPERATIONS = {
    "NumPy `expand`": contests.numpy_expand_beside_sklearn,
    "NumPy `Standardizer.update`": contests.numpy_update,
    "torch forward": contests.torch_forward,
    "torch forward and backward": contests.torch_step,
    "Keras forward": contests.keras_call,
    "Keras forward and gradient": partial(contests.keras_call, with_gradient=True),
    "scikit-learn `transform`": contests.sklearn_transform,
    "scikit-learn `transform`, order F": partial(contests.sklearn_transform, order="F"),
}
_MOST_TERMS, _MOST_BYTES = 150_000, 1e9
_MOST_GATHERED_BYTES = 3e9  # the gather form holds a copy of the output for each degree


def _log_uniform(random: np.random.Generator, highest: float) -> int:
    return int(math.exp(random.uniform(0, math.log(highest + 1))))


def _draw(random: np.random.Generator) -> Case:
    while True:
        inputs, degree = _log_uniform(random, 512), _log_uniform(random, 25)
        extra = [(), (), (("interaction_only", True),), (("include_bias", True),)][
            random.integers(4)
        ]
        terms = polycore.Basis(inputs, degree, **dict(extra)).n_terms  # type: ignore[arg-type]
        if terms <= _MOST_TERMS:
            break
    dtype, order = random.choice(["float32", "float64"]), random.choice(["C", "F"])
    most_rows = min(_MOST_BYTES, _MOST_GATHERED_BYTES / degree) / terms / np.dtype(dtype).itemsize
    return Case(_log_uniform(random, most_rows), inputs, degree, str(dtype), str(order), extra)


def lines(seed: int, count: int) -> Iterator[str]:
    random, names, results = np.random.default_rng(seed), list(OPERATIONS), []
    for draw in range(count):
        name, case = names[draw % len(names)], _draw(random)
        print(f"{draw + 1}/{count} {name} {case}", file=sys.stderr, flush=True)
        results.append((name, case, race(OPERATIONS[name](case))))
    results.sort(key=lambda entry: entry[2].ratio)
    losses = sum(result.ratio < 1 for _, _, result in results)
    yield f"\nSeed {seed}: a rival wins {losses} of {count} cases.\n"
    yield from header(
        "Operation", "Case", "polycore", "Fastest rival", "Speed-up", "Over the floor"
    )
    for name, case, result in results:
        yield row(
            name,
            case,
            *result_cells(result),
            f"{result.ours / result.floor:.2f}×" if result.floor else "",
        )
