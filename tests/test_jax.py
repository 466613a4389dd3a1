"""The JAX adapter under every transformation, on the kernels and in the lowered form."""

import itertools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Standardizer
from polycore.adapters.jax import buffers, evaluate, expand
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
    with mock.patch.object(buffers, "_on_buffers", wraps=buffers._on_buffers) as spy:
        yield spy


@pytest.fixture(params=["kernels", "lowered"])
def route(request, kernel_calls):
    """Work of any size takes this route, and the test must show that it did."""
    is_kernels = request.param == "kernels"
    with mock.patch.object(buffers, "SMALLEST_KERNEL_JOB", 1 if is_kernels else 2**60):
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
    x = np.float32(sample((buffers.SMALLEST_KERNEL_JOB // 10, 2)))
    assert_close(gradients(fused)(x, COEF)[0], gradients(plain)(x, COEF)[0], np.float32)
    assert kernel_calls.call_count == 3
    with jax.disable_jit():
        assert_close(fused(X, COEF), plain(X, COEF), np.float32)


def test_only_large_work_runs_kernels(kernel_calls):
    by_row = jax.jit(jax.vmap(lambda x: expand(x, BASIS)))
    by_row(sample((100, 2))).block_until_ready()
    assert not kernel_calls.called
    x = sample((buffers.SMALLEST_KERNEL_JOB // 10, 2))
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

        buffers.SMALLEST_KERNEL_JOB = 1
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
    with jax.enable_x64(True):
        assert_allclose(expand(x, standardizer), [[-1] * 3, [1] * 3], atol=1e-6)


@pytest.mark.parametrize("width", [3700, 2])
def test_a_domain_far_from_zero(route, width):
    basis = Basis(1, 1, domain=(1.7e9, 1.7e9 + width))
    assert_close(jax.jit(lambda x: expand(x, basis))(np.float32([1.7e9])), [-1], np.float32)
    for x in (np.float64([1.7e9]), jnp.int32([1.7e9])):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            expand(x, basis)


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
    assert expand(half, basis, dtype="float32").tolist() == [300, 90000]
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
