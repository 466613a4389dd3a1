"""The JAX adapter under every transformation, on the kernels and in the lowered form."""

import itertools
from functools import partial
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.experimental.jet import jet
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Laguerre, Polynomial, Standardizer, derivatives, domain_of
from polycore.adapters.jax import BasisArrays, evaluate, expand, kernels
from tests import oracle
from tests.oracle import assert_close
from tests.processes import run_python
from tests.strategies import sample

OPTIONS = {"degree": 4, "include_bias": True, "domain": (-2, 3)}
BASIS = Basis(2, **OPTIONS)
MEANS, STDS = np.float32(sample(15, seed=1)), np.float32(2 + sample(15, seed=2))
X, COEF = np.float32(sample((3, 2))), np.float32(sample((15, 2), seed=3))


def plain(x, coef, statistics=(MEANS, STDS)):
    t = (x - 0.5) / 2.5
    terms = [
        t[..., 0] ** term.count(0) * t[..., 1] ** term.count(1)
        for term in oracle.list_terms(2, **OPTIONS)
    ]
    return (jnp.stack(terms, -1) - statistics[0]) / statistics[1] @ coef


def fused(x, coef, statistics=(MEANS, STDS)):
    return evaluate(x, BASIS, coef, statistics=statistics)


def expanded(x, coef, statistics=(MEANS, STDS)):
    return expand(x, BASIS, statistics=statistics) @ coef


@pytest.fixture
def kernel_calls():
    with mock.patch.object(kernels, "_fill", wraps=kernels._fill) as spy:
        yield spy


@pytest.fixture(params=["kernels", "lowered"])
def route(request, kernel_calls):
    """Work of any size takes this route, and the test must show that it did."""
    is_kernels = request.param == "kernels"
    with mock.patch.object(derivatives, "SMALLEST_KERNEL_JOB", 1 if is_kernels else 2**60):
        yield
    assert kernel_calls.called == is_kernels


def assert_like_plain(transform, *arguments, functions=(fused, expanded)):
    def results(function):
        return jax.tree.leaves(jax.jit(lambda *given: transform(function)(*given))(*arguments))

    expected = results(plain)
    for function in functions:
        for actual, each in zip(results(function), expected, strict=True):
            assert np.abs(each).max() > 0
            assert_close(actual, each, np.float32)


NESTINGS = [
    steps for depth in (1, 2, 3) for steps in itertools.product(("fwd", "rev"), repeat=depth)
]


@pytest.mark.parametrize("steps", NESTINGS, ids="-".join)
def test_every_nesting(route, steps):
    def transform(function):
        # x and coef vary together, so that every mixed derivative takes part.
        def of_both(z):
            return function(X + z[:2], COEF * z[2] + z[0])

        for step in steps:
            of_both = getattr(jax, f"jac{step}")(of_both)
        return of_both

    functions = (fused, expanded) if len(steps) < 3 else (fused,)
    assert_like_plain(transform, np.float32([0.1, -0.2, 0.7]), functions=functions)


def loss_of(function):
    return lambda *arguments: (function(*arguments) ** 2).sum()


def gradients(function):
    return jax.grad(loss_of(function), (0, 1))


def scanned(function):
    def step(coef, x):
        return coef - 0.01 * gradients(function)(x, coef)[1], function(x, coef)

    return lambda x, coef: jax.lax.scan(step, coef, x)[1]


def linearized(function):
    return lambda x, coef: jax.linearize(function, x, coef)[1](x, coef)


TRANSFORMS = {
    "grad of vmap": lambda f: gradients(jax.vmap(f, (0, None))),
    "gradients by sample": lambda f: jax.vmap(gradients(f), (0, None)),
    "vmap over a last axis": lambda f: lambda x, c: jax.vmap(f, (1, None), 1)(x.T, c),
    "an ensemble": lambda f: gradients(jax.vmap(f, (None, 1))),
    "an ensemble by row": lambda f: gradients(jax.vmap(jax.vmap(f, (None, 1)), (0, None))),
    "hessians by row": lambda f: gradients(jax.vmap(jax.hessian(f), (0, None))),
    "scan": lambda f: gradients(scanned(f)),
    "checkpoint": lambda f: gradients(jax.checkpoint(jax.jacrev(jax.checkpoint(f)))),
    "linearize": lambda f: gradients(linearized(f)),
    "inner jit": lambda f: gradients(jax.jit(jax.jacfwd(jax.jit(f)))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(route, name):
    assert_like_plain(TRANSFORMS[name], X, COEF)


def test_traced_and_batched_statistics(route):
    statistics = np.stack([MEANS, -MEANS]), np.stack([STDS, 2 * STDS])
    assert_like_plain(lambda f: gradients(jax.vmap(f, (None, None, 0))), X, COEF, statistics)


def test_statistics_are_not_differentiated():
    assert_array_equal(jax.grad(loss_of(fused), 2)(X, COEF, (MEANS, STDS)), np.zeros((2, 15)))


def test_more_directions_than_the_kernels_take(route):
    def derivative(x):
        return expand(x[None], Basis(1, (9, 9)))[0]

    found = []
    for _ in range(8):
        derivative = partial(lambda f, x: jax.jvp(f, (x,), (1.0,))[1], derivative)
        found.append(derivative)
    assert jax.jit(lambda x: (found[0](x), found[6](x)))(1.0) == (9, 181440)


def test_without_jit(kernel_calls):
    x = np.float32(sample((derivatives.SMALLEST_KERNEL_JOB // 10, 2)))
    assert_close(gradients(fused)(x, COEF)[0], gradients(plain)(x, COEF)[0], np.float32)
    assert kernel_calls.call_count == 3
    with jax.disable_jit():
        assert_close(fused(X, COEF), plain(X, COEF), np.float32)


def test_only_large_work_runs_kernels(kernel_calls):
    by_row = jax.jit(jax.vmap(lambda x: expand(x, BASIS)))
    by_row(sample((100, 2))).block_until_ready()
    assert not kernel_calls.called
    x = sample((derivatives.SMALLEST_KERNEL_JOB // 10, 2))
    assert_close(expand(x, BASIS, lowered=True), oracle.expand(x, **OPTIONS), np.float32)
    assert not kernel_calls.called
    assert_close(by_row(x), oracle.expand(x, **OPTIONS), np.float32)
    assert kernel_calls.call_count == 1


def test_the_kernels_never_hold_the_terms_of_evaluate():
    basis, x = Basis(10, 3), jax.ShapeDtypeStruct((10**5, 10), np.float32)
    step = jax.jit(gradients(jax.vmap(lambda x, coef: evaluate(x, basis, coef), (0, None))))
    memory = step.lower(x, np.ones(285, np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**5 * 285 * 4 / 20


@pytest.mark.parametrize("rows", ["n", "200000"])
def test_export_holds_no_kernel(rows):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 2"), np.float32)
    export = jax.export.export(jax.jit(gradients(fused)), platforms=("cpu", "cuda", "tpu"))
    exported, x = export(shape, COEF), np.tile(X[:2], (100000, 1))
    assert "custom_call @xla" not in exported.mlir_module()
    assert_close(exported.call(x, COEF)[0], gradients(plain)(x, COEF)[0], np.float32)


def test_sharding():
    run_python(
        """
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        from jax.sharding import AxisType
        from tests.test_jax import *

        derivatives.SMALLEST_KERNEL_JOB = 1
        x = np.float32(sample((8, 2)))
        expected = gradients(plain)(x, COEF)

        def runs_kernels(function, x):
            step = jax.jit(gradients(function)).lower(x, COEF).compile()
            for actual, each in zip(step(x, COEF), expected):
                assert_close(actual, each, np.float32)
            assert "all-gather" not in step.as_text()
            return "callback" in step.as_text()

        rows = jax.P("rows")
        for kind in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
                sharded = jax.device_put(x, rows)
                for function in (fused, expanded, jax.vmap(fused, (0, None))):
                    assert not runs_kernels(function, sharded)
                    by_shard = jax.shard_map(function, in_specs=(rows, jax.P()), out_specs=rows)
                    assert runs_kernels(by_shard, sharded)
                assert expand(sharded, BASIS).sharding.spec[0] == "rows"
        mapped = jax.pmap(fused, in_axes=(0, None))(x.reshape(2, 4, 2), COEF)
        assert_close(np.reshape(mapped, (8, 2)), plain(x, COEF), np.float32)
        """
    )


def test_a_jitted_function_follows_its_standardizer():
    standardizer = Standardizer(Basis(1, 1))
    closed = jax.jit(lambda x: expand(x, standardizer))
    static = partial(jax.jit(expand, static_argnums=1), basis=standardizer)
    for batch, expected in [([], 3), ([0, 2], 2), ([-5, -1], 3)]:
        standardizer.update(np.reshape(batch, (-1, 1)), reset=True)
        assert closed(np.float32([3])) == static(np.float32([3])) == expected


def test_a_standardizer_is_followed_when_it_is_evaluated_at_compile_time():
    standardizer = Standardizer(Basis(1, 1)).update([[0], [2]])

    @jax.jit
    def scaled(weight):
        with jax.ensure_compile_time_eval():
            terms = expand(np.float32([3]), standardizer)
        return terms * weight

    assert scaled(1) == 2
    standardizer.update([[-5], [-1]], reset=True)
    assert scaled(1) == 3


def test_an_update_clears_no_cache_unless_the_standardizer_was_compiled_in():
    standardizer = Standardizer(BASIS).update(X)
    with mock.patch("jax.clear_caches") as clear:
        jax.grad(lambda x: expand(x, standardizer).sum())(X)
        jax.jit(expanded)(X, COEF, (standardizer.means, standardizer.stds))
        standardizer.update(X)
    assert not clear.called


def test_traced_statistics_choose_their_arithmetic_in_each_call(route):
    basis = Basis(1, 6)
    with jax.enable_x64(True):
        standardized = jax.jit(lambda x, statistics: expand(x, basis, statistics=statistics))
        for values in ([1, 2, 4], [1e5, 1e7, 1e9], [10000, 10001, 10003]):
            x = np.float32(values)[:, None]
            means, stds = oracle.statistics(x, degree=6)
            terms = standardized(x, (means, stds))
            assert terms.dtype == np.float32
            assert_close(terms, (oracle.expand(x, degree=6) - means) / stds, np.float32)


@pytest.mark.parametrize("values", [[1e13, 2e13], [1.7e9, 1.7e9 + 1], [1e-20, 2e-20]])
def test_statistics_beyond_float32_are_refused_without_x64(values):
    x = np.float64(values)[:, None]
    standardizer = Standardizer(Basis(1, 3)).update(x)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda x: expand(x, standardizer))(x)
    traced = jax.jit(lambda x, statistics: expand(x, standardizer.basis, statistics=statistics))
    with np.errstate(over="ignore"), pytest.raises(RuntimeError, match="jax_enable_x64"):
        traced(x, (standardizer.means, standardizer.stds)).block_until_ready()
    arrays = BasisArrays(standardizer)
    with pytest.raises(RuntimeError, match="jax_enable_x64"):
        jax.jit(expand)(x, arrays).block_until_ready()
    # Where the program cannot call Python, it cannot raise.
    assert np.isnan(jax.jit(partial(expand, lowered=True))(x, arrays)).all()
    with jax.enable_x64(True):
        assert_allclose(jax.jit(expand)(x, arrays), [[-1] * 3, [1] * 3], atol=1e-6)
        assert_allclose(expand(x, standardizer), [[-1] * 3, [1] * 3], atol=1e-6)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_domain_keeps_the_digits_that_float32_lacks(route, is_traced):
    options = {"degree": 2, "domain": (2000.1, 2000.3), "family": Laguerre(0.5)}
    basis, x = Basis(1, **options), np.float32([[2000.125], [2000.25]])
    call = jax.jit(expand, static_argnums=() if is_traced else 1)
    terms = call(x, BasisArrays(basis) if is_traced else basis)
    assert_allclose(terms, oracle.expand(x, **options), atol=1e-6)


@pytest.mark.parametrize(
    ("domain", "dtype", "message"),
    [
        ((1.7e9, 1.7e9 + 3700), np.float64, "jax_enable_x64"),
        ((1.7e9, 1.7e9 + 3700), np.int32, "jax_enable_x64"),
        ((2000, 2025), jnp.bfloat16, "bfloat16, which cannot tell apart"),
    ],
)
def test_input_that_cannot_resolve_the_domain_is_refused(domain, dtype, message):
    basis, x = Basis(1, 1, domain=domain), np.array(domain[:1], dtype)
    for call in (expand, jax.jit(expand, static_argnums=1), partial(evaluate, coef=[1.0])):
        with pytest.raises(ValueError, match=message):
            call(x, basis)
    with pytest.raises(RuntimeError, match=message):
        jax.jit(expand)(x, BasisArrays(basis)).block_until_ready()


@pytest.mark.parametrize("lowered", [False, True])
def test_jet(lowered):
    def series(function):
        return jax.tree.leaves(jet(function, (X, COEF), ((X, X / 2, X), (COEF, 0 * COEF, COEF))))

    ours = partial(evaluate, lowered=lowered)
    for function in (
        lambda x, coef: ours(x, BASIS, coef, statistics=(MEANS, STDS)),
        jax.jit(lambda x, coef: expand(x, BASIS, statistics=(MEANS, STDS), lowered=lowered) @ coef),
    ):
        for actual, expected in zip(series(function), series(plain), strict=True):
            assert_close(actual, expected, np.float32)


def test_lowered_is_only_jaxs_own_operations():
    assert "polycore" not in str(jax.make_jaxpr(partial(expand, basis=BASIS, lowered=True))(X))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_halves_are_rounded_once(route, dtype):
    def terms_and_gradient(x):
        terms, pull_back = jax.vjp(lambda x: expand(x, BASIS), x)
        return terms, pull_back(jnp.ones_like(terms))[0]

    x, compiled = jnp.asarray(X, dtype), jax.jit(terms_and_gradient)
    for half, single in zip(compiled(x), compiled(x.astype(np.float32)), strict=True):
        assert half.dtype == dtype
        assert_array_equal(half, single.astype(dtype))


def test_result_types():
    basis, half = Basis(1, 2), jnp.float16([300])
    assert expand(np.int64([2**40]), basis).tolist() == [2**40, 2**80]
    assert expand(jnp.array([True]), basis).dtype == np.float32
    assert expand(half, basis, dtype="float32").dtype == np.float16
    for integers in ([3], np.int64([3]), jnp.int32([3])):
        assert expand(integers, basis, dtype="float16").dtype == np.float16
    assert evaluate(half, basis, jnp.float16([0, 0.5])).dtype == np.float16
    assert evaluate(half, basis, jnp.ones(2)).tolist() == 90300
    assert evaluate(np.ones((0, 1)), basis, np.ones((2, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: expand(X, 2), TypeError, "expected a polycore.Basis"),
        (lambda: expand(X, BASIS, dtype=int), TypeError, "expected a float type"),
        (lambda: expand(np.ma.masked_equal(X, X[0, 0]), BASIS), ValueError, "masked"),
        (lambda: expand(jax.random.split(jax.random.key(0)), BASIS), TypeError, "key"),
        (lambda: evaluate(X, BASIS), TypeError, "coef is missing"),
        (lambda: evaluate(X, Polynomial(BASIS, COEF), COEF), TypeError, "give neither"),
        (lambda: evaluate(X, BASIS, COEF.T), ValueError, r"coef has shape \(2, 15\)"),
        (lambda: fused(X, COEF, (MEANS, STDS[1:])), ValueError, r"stds has shape \(14,\)"),
        (lambda: fused(X, COEF, (MEANS, 0 * STDS)), ValueError, "deviation 0"),
        (lambda: expand(X, Standardizer(BASIS), statistics=(MEANS, STDS)), ValueError, "its own"),
        (lambda: jax.linear_transpose(partial(fused, coef=COEF), X)(X), TypeError, "not linear"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


READINGS = sample((200, 2)) * [20, 1000] + [300.1, 101_000.1]


def standardizer_of(x, family="legendre"):
    return Standardizer(Basis(2, 3, family=family, domain=domain_of(x))).update(x)


def test_each_member_of_an_ensemble_has_its_own_domain_and_statistics(route):
    members, x = [standardizer_of(READINGS[at::3]) for at in range(3)], np.float32(READINGS)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(BasisArrays, members))
    terms = jax.jit(jax.vmap(expand, (None, 0)))(x, stacked)
    assert_close(terms, [member.expand(x) for member in members], np.float32)


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_a_polynomial(route, outputs):
    coef, intercept, x = sample((9, *outputs)), sample(outputs, seed=1), np.float32(READINGS)
    options = {"degree": 3, "family": "legendre", "domain": domain_of(READINGS)}
    means, stds = oracle.statistics(READINGS, **options)
    p = Polynomial(standardizer_of(READINGS), coef, intercept)
    expected = (oracle.expand(x, **options) - means) / stds @ coef + intercept
    assert_close(jax.jit(evaluate, static_argnums=1)(x, p), expected, np.float32)
    slopes = jax.jit(jax.vmap(jax.jacrev(lambda row: evaluate(row, p))))(x)
    exact = np.einsum("npd,p...->n...d", oracle.jacobian(x, **options) / stds[:, None], coef)
    assert_close(slopes, exact, np.float32)
    with jax.enable_x64(True):
        assert_close(evaluate(x, p), expected)


def test_a_polynomial_whose_terms_cancel_in_float32_is_refused():
    parabola = Polynomial(Basis(1, 2), [-4024.0, 1.0], 2012.0**2, x_range=[[2000], [2025]])
    with pytest.raises(ValueError, match="float32"):
        evaluate([2015.0], parabola)
    with jax.enable_x64(True):
        assert evaluate([2015.0], parabola) == 9


class EquinoxModel(eqx.Module):
    terms: BasisArrays
    coef: jax.Array

    def __init__(self, basis):
        self.terms, self.coef = BasisArrays(basis), jnp.zeros(basis.n_terms)

    def __call__(self, x):
        return evaluate(x, self.terms, self.coef)

    def trained(self, optimizer, loss):
        floats = eqx.filter(self, eqx.is_inexact_array)
        updates, _ = optimizer.update(eqx.filter_grad(loss)(self), optimizer.init(floats), floats)
        return eqx.apply_updates(self, updates)

    def state(self):
        return self

    def holding(self, state):
        return state


class FlaxModel(nnx.Module):
    def __init__(self, basis):
        self.terms = nnx.Variable(BasisArrays(basis))
        self.coef = nnx.Param(jnp.zeros(basis.n_terms))

    def __call__(self, x):
        return evaluate(x, self.terms.get_value(), self.coef[...])

    def trained(self, optimizer, loss):
        nnx.Optimizer(self, optimizer, wrt=nnx.Param).update(self, nnx.grad(loss)(self))
        return self

    def state(self):
        return nnx.state(self)

    def holding(self, state):
        nnx.update(self, state)
        return self


@pytest.mark.parametrize("kind", [EquinoxModel, FlaxModel])
def test_a_models_domain_and_statistics_survive_training_and_orbax(kind, tmp_path):
    standardizer, x = standardizer_of(READINGS), np.float32(READINGS)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    model = kind(standardizer).trained(optimizer, lambda model: model(x) @ x[:, 0] ** 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", model.state())

    def restored(basis):
        new = kind(basis)
        return new.holding(checkpointer.restore(tmp_path / "model", new.state()))

    for basis in (standardizer_of(READINGS[:9]), Basis(2, 3, family="legendre")):
        new = restored(basis)
        terms = new.terms if kind is EquinoxModel else new.terms.get_value()
        assert terms.basis == standardizer.basis
        assert_array_equal([terms.means, terms.stds], [standardizer.means, standardizer.stds])
        expected = standardizer.evaluate(x, np.asarray(model.coef[...]))
        assert np.abs(expected).max() > 0.1
        for call in (kind.__call__, jax.jit(kind.__call__)):
            assert_close(call(new, x), expected, np.float32)
    with pytest.raises(ValueError, match="terms_"):
        restored(standardizer_of(READINGS, "chebyshev"))


def test_leaves_of_other_terms_are_refused_where_they_come_by_position(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", EquinoxModel(standardizer_of(READINGS)))
    model = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", EquinoxModel(Basis(2, 3)))
    with pytest.raises(ValueError, match="other terms"):
        model(READINGS)
    with pytest.raises(RuntimeError, match="other terms"):
        jax.jit(EquinoxModel.__call__)(model, READINGS).block_until_ready()
