"""`Polynomial` and `evaluate`, beside Horner's scheme as other compilers build it."""

import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numba
import numpy as np

import polycore
from benchmarks.cases import Case, doubles
from benchmarks.contests import basis_of, jitted
from benchmarks.tables import Figures, Race
from benchmarks.timing import CHECKED_ROWS, Call, Contest, race
from tests import oracle

ROWS = 20_000
SHAPES = doubles(*[(ROWS, *each) for each in [(1, 20), (2, 9), (4, 6), (5, 3), (8, 4), (9, 2)]])
POINTS = doubles((1, 2, 9), (1, 4, 6), (1, 9, 2))


def polynomial_of(case: Case) -> polycore.Polynomial:
    coef = np.random.default_rng(1).normal(size=len(case.terms))
    return polycore.Polynomial(basis_of(case), coef.astype(case.dtype))


def horner(case: Case, inputs: list[Any]) -> Any:
    """The polynomial of a case, nested, in whatever arithmetic the inputs have."""
    coef = dict(zip(case.terms, polynomial_of(case).coef.tolist(), strict=True))

    def nested(term: tuple[int, ...]) -> Any:
        later = range(term[-1] if term else 0, case.inputs) if len(term) < case.degree else ()
        return sum((inputs[j] * nested((*term, j)) for j in later), coef.get(term, 0.0))

    return nested(())


@cache
def heyoka_functions(case: Case, order: int) -> dict[str, Any]:
    """Each gives every distinct derivative up to the order, shaped (derivatives, rows)."""
    import heyoka

    heyoka.set_nthreads(1)
    inputs = [heyoka.expression(f"x{j}") for j in range(case.inputs)]
    results = [horner(case, inputs)]
    if order:
        tensors = heyoka.diff_tensors(results, diff_args=inputs, diff_order=order)
        results = [tensors[at][1] for at in range(len(tensors))]
    build = partial(heyoka.cfunc, results, vars=inputs, fast_math=True)
    return {"heyoka": build(force_avx512=True)}


def on_one_thread(call: Call) -> Call:
    def limited() -> Any:
        with polycore.thread_limit(1):
            return call()

    return limited


def check_derivatives(case: Case, x: np.ndarray, ours: Any, theirs: np.ndarray) -> None:
    """Both against the oracle. `theirs` has the layout of `heyoka_functions`."""
    coef, (i, j) = polynomial_of(case).coef, np.triu_indices(case.inputs)
    distinct = []
    for order, result in enumerate(ours):
        terms = (oracle.expand, oracle.jacobian, oracle.hessian)[order](x, **case.options)
        wanted = np.tensordot(terms, coef, (1, 0))
        np.testing.assert_allclose(result[: len(x)], wanted, atol=1e-9)
        distinct.append(wanted[:, i, j] if order == 2 else wanted)
    np.testing.assert_allclose(theirs.T[: len(x)], np.column_stack(distinct), atol=1e-9)


def on_rows(case: Case, order: int) -> Contest:
    """Each rival gets the rows in the layout that it prefers: an input after another."""
    import jax

    jax.config.update("jax_enable_x64", True)
    p, x = polynomial_of(case), case.points()
    columns = np.ascontiguousarray(x.T)
    calls: dict[str, Call] = {
        name: partial(function, columns)
        for name, function in heyoka_functions(case._replace(rows=1), order).items()
    }
    if order == 0:  # with derivatives it is over ten times slower, and compiles for minutes
        calls["jax.jit"] = jitted(lambda x: horner(case, list(x))[None], columns)
    for call in calls.values():
        check_derivatives(case, x[:CHECKED_ROWS], p.derivatives(x, order), np.asarray(call()))
    return Contest(on_one_thread(partial(p.derivatives, x, order)), calls, None)


def evaluate(case: Case) -> Contest:
    contest, x = on_rows(case, 0), case.points()
    p = polynomial_of(case)
    np.testing.assert_allclose(p.basis.evaluate(x, p.coef), p(x), atol=1e-9)
    contest.ours = on_one_thread(partial(p.basis.evaluate, x, p.coef))
    return contest


def at_point(case: Case, order: int) -> Contest:
    p, x = polynomial_of(case), case.points()
    calls = {name: partial(f, x[0]) for name, f in heyoka_functions(case, order).items()}
    for call in calls.values():
        check_derivatives(
            case, x, [each[None] for each in p.derivatives(x[0], order)], call()[:, None]
        )
    return Contest(
        partial(p.derivatives, x[0], order) if order else partial(p, x[0]), calls, None, pause=0
    )


def beside_plain_powers(case: Case) -> Contest:
    x, p, plain = case.points(), polynomial_of(case), polynomial_of(case._replace(extra=()))
    expected = oracle.expand(x[:CHECKED_ROWS], **case.options) @ p.coef
    rivals = {"plain powers": on_one_thread(partial(plain, x))}
    return Contest(on_one_thread(partial(p, x)), rivals, expected, unchecked=("plain powers",))


def on_all_threads(case: Case) -> Contest:
    x, p = case.points(), polynomial_of(case)
    expected = oracle.expand(x[:CHECKED_ROWS], **case.options) @ p.coef
    return Contest(partial(p, x), {"one thread": on_one_thread(partial(p, x))}, expected)


@numba.njit
def _walk(p: polycore.Polynomial, x: np.ndarray, steps: int) -> float:
    """Each point depends on the last value, so that no two calls overlap or share a vector."""
    point, value = x.copy(), 0.0
    for _ in range(steps):
        value = p(point)
        for j in range(len(x)):
            point[j] = x[j] + 1e-200 * value
    return value


def from_compiled_code() -> Iterator[list[Any]]:
    case, steps = Case(1, 3, 8, "float64", extra=(("include_bias", True),)), 20_000
    p, x = polynomial_of(case), case.points()[0]
    np.testing.assert_allclose(_walk(p, x, 2), oracle.expand(x, **case.options) @ p.coef)
    times = race(Contest(partial(_walk, p, x, steps), {"Python": partial(p, x)}, None, pause=0))
    seconds = times.ours / steps
    yield [len(case.terms), seconds * 1e6, times.rivals["Python"] * 1e6, seconds <= 1e-7]


def building() -> Iterator[list[Any]]:
    polycore.Polynomial(polycore.Basis(1, 1), [1])([1.0])  # loads what all builds share
    for inputs, degree, orders in [
        (3, 10, "02"),
        (7, 4, "0"),
        (9, 3, "02"),
        (4, 10, "02"),
        (5, 9, "0"),
    ]:
        for order in map(int, orders):
            p = polynomial_of(case := Case(1, inputs, degree, "float64"))
            start = time.perf_counter()
            p.derivatives(case.points(), order)
            seconds, terms = time.perf_counter() - start, len(case.terms)
            yield [inputs, terms, order, seconds, seconds <= (0.3 if terms <= 300 else 1)]


def _families(*shapes: tuple[int, int]) -> list[Case]:
    return [
        Case(ROWS, *shape, "float64", extra=(("family", family), ("domain", (0, 1))))
        for shape in shapes
        for family in ("legendre", "chebyshev")
    ]


TITLE = "Polynomials with coefficients"
TABLES = [
    Race(
        "`evaluate`, one thread",
        evaluate,
        SHAPES,
        1 / 1.1,
        bar="Values of a polynomial",
        note="The rivals get x with each input's values together, and polycore gets rows. "
        "JAX may use every core.",
    ),
    Race("`Polynomial`: values, one thread", partial(on_rows, order=0), SHAPES, 1 / 1.1),
    Race("With the gradient", partial(on_rows, order=1), SHAPES, 2, bar="With its gradient"),
    Race("With the Hessian too", partial(on_rows, order=2), SHAPES, 2, bar="With its Hessian"),
    Race("One point", partial(at_point, order=0), POINTS, 1),
    Race("One point, with the gradient", partial(at_point, order=1), POINTS, 1),
    Race("One point, with the Hessian too", partial(at_point, order=2), POINTS, 1),
    Race("Orthogonal families", beside_plain_powers, _families((3, 7), (4, 6), (8, 4)), 1 / 1.5),
    Race("All threads", on_all_threads, doubles((400_000, 4, 6), (200_000, 8, 4)), 1.7),
    Figures(
        "One point from `numba.njit`",
        {"Terms": "", "A call": "{:.3f} µs", "From Python": "{:.2f} µs", "Target": ""},
        from_compiled_code,
        "The target is 0.1 µs.",
    ),
    Figures(
        "Building",
        {
            "Inputs": "",
            "Terms": "",
            "Order of the derivatives": "",
            "Time": "seconds",
            "Target": "",
        },
        building,
        "The targets are 0.3 s up to 300 terms, and 1 s at the limit.",
    ),
]
