"""The Keras layer on JAX, without x64."""

from typing import Any

from benchmarks import rivals
from benchmarks.cases import USUAL, Case
from benchmarks.contests import first_gradient
from benchmarks.suites.bench_keras import BATCHES, STANDARDIZES, fit_contest, use_backend
from benchmarks.tables import Race
from benchmarks.timing import Call, Contest


def step(case: Case) -> Contest:
    """The layer's weights are arguments of the program, as they are in `fit`."""
    use_backend("jax")
    import jax

    from polycore.adapters.keras import PolynomialExpansion

    x, g = case.points(), case.random(len(case.terms), 1)

    def call(form: Any, *weights: Any) -> Call:
        def both(g: Any, x: Any, *weights: Any) -> Any:
            terms, pull_back = jax.vjp(lambda x: form(x, *weights), x)
            return *pull_back(g), terms

        compiled, given = jax.jit(both), [*map(jax.numpy.asarray, (g, x)), *weights]
        return lambda: compiled(*given)[0].block_until_ready()

    calls = {name: call(form) for name, form in rivals.jax_forms(case, x64=False).items()}
    layer = PolynomialExpansion(**case.options)
    layer.build(x.shape)
    ours = call(
        lambda x, *weights: layer.stateless_call([], weights, x)[0],
        *(each.value for each in layer.weights),
    )
    return Contest(ours, calls, first_gradient(case, x, g))


def fit(case: Case) -> Contest:
    use_backend("jax")
    return fit_contest(case, rivals.jax_forms(case, x64=False))


TITLE = "Keras on JAX"
TABLES = [
    Race("Forward and backward, large", step, USUAL, 5),
    Race("Forward and backward, small", step, BATCHES, 1 / 1.05, note=STANDARDIZES),
    Race("`model.fit`, 200 batches", fit, BATCHES[:1], 1 / 1.05),
]
