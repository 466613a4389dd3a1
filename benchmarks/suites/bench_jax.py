"""The JAX adapter on the CPU, and the core's second derivatives beside JAX's."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import rivals
from benchmarks.cases import USUAL, Case, doubles, large
from benchmarks.contests import basis_of, first_gradient, first_terms, jitted
from benchmarks.tables import Race
from benchmarks.timing import CHECKED_ROWS, Call, Contest
from tests import oracle


def with_gradients(function: Any, g: np.ndarray, *arguments: np.ndarray) -> Call:
    """The value and every gradient are computed; that by x is returned."""
    import jax

    def both(g: Any, *arguments: Any) -> Any:
        value, pull_back = jax.vjp(function, *arguments)
        return *pull_back(g), value

    compiled, given = jax.jit(both), [jax.numpy.asarray(array) for array in (g, *arguments)]
    return lambda: compiled(*given)[0].block_until_ready()


def forward(case: Case, lowered: bool = False) -> Contest:
    from polycore.adapters.jax import expand

    x, ours = case.points(), partial(expand, basis=basis_of(case), lowered=lowered)
    calls = {name: jitted(form, x) for name, form in rivals.jax_forms(case).items()}
    return Contest(jitted(ours, x), calls, first_terms(case, x))


def step(case: Case, lowered: bool = False) -> Contest:
    from polycore.adapters.jax import expand

    x, g = case.points(), case.random(len(case.terms), 1)
    ours = partial(expand, basis=basis_of(case), lowered=lowered)
    calls = {name: with_gradients(form, g, x) for name, form in rivals.jax_forms(case).items()}
    return Contest(with_gradients(ours, g, x), calls, first_gradient(case, x, g))


def weighted_step(case: Case) -> Contest:
    from polycore.adapters.jax import evaluate

    x, g, basis = case.points(), case.random(1, 1), basis_of(case)
    coef = case._replace(rows=basis.n_terms).random(1, 2)
    calls = {
        name: with_gradients(lambda x, coef, form=form: form(x) @ coef, g, x, coef)
        for name, form in rivals.jax_forms(case).items()
    }
    ours = with_gradients(lambda x, coef: evaluate(x, basis, coef), g, x, coef)
    return Contest(ours, calls, first_gradient(case, x, g[:1] @ coef.T))


def second_derivatives(case: Case, method: str) -> Contest:
    """Forward over forward mode, the fastest for many outputs."""
    import jax
    import jax.numpy as jnp

    def hessian(form: Any, x: Any) -> Any:
        return jax.vmap(jax.jacfwd(jax.jacfwd(form)))(x)

    def laplacian(form: Any, x: Any) -> Any:
        def twice_along(unit: Any) -> Any:
            v = jnp.broadcast_to(unit, x.shape)
            return jax.jvp(lambda x: jax.jvp(form, (x,), (v,))[1], (x,), (v,))[1]

        return jax.vmap(twice_along)(jnp.eye(case.inputs, dtype=x.dtype)).sum(0)

    x, derive = case.points(), {"hessian": hessian, "laplacian": laplacian}[method]
    calls = {name: jitted(partial(derive, f), x) for name, f in rivals.jax_forms(case).items()}
    expected = getattr(oracle, method)(x[:CHECKED_ROWS], **case.options)
    return Contest(partial(getattr(basis_of(case), method), x), calls, expected)


SMALL = [Case(32, 4, 3), Case(500, 4, 3), Case(64, 10, 2)]

TITLE = "JAX"
TABLES = [
    Race(
        "Forward and backward, large",
        step,
        [*USUAL, large(3, 7)],
        5,
        bar="JAX forward + backward",
    ),
    Race("Forward and backward, small", step, SMALL, 1 / 1.05),
    Race("Forward, large", forward, USUAL, 1),
    Race("`evaluate` with both gradients, large", weighted_step, USUAL[:2], 5),
    Race(
        "`Basis.hessian` beside `jax.jit`",
        partial(second_derivatives, method="hessian"),
        doubles((20_000, 1, 8), (20_000, 2, 6), (20_000, 4, 3), (2000, 8, 2)),
        5,
    ),
    Race(
        "`Basis.laplacian` beside `jax.jit`",
        partial(second_derivatives, method="laplacian"),
        doubles((20_000, 1, 8), (20_000, 2, 6), (20_000, 4, 3), (20_000, 16, 2)),
        5,
    ),
]
