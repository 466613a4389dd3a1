"""What is particular to the CUDA kernels, on a GPU or on the emulator."""

import contextlib
import functools
import gc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Jacobi, Laguerre, Standardizer, operations
from polycore.kernels.interface import Intervals, Statistics, Terms
from polycore.terms.plan import make_plan
from tests import oracle
from tests.cuda_checks import check_sweeps, every_job_large, on_gpu, typical_statistics
from tests.oracle import assert_close
from tests.strategies import FAMILIES, bases, sample

pytestmark = pytest.mark.needs("runs_cuda_kernels")
emulated = pytest.mark.needs("card")


@pytest.mark.parametrize(("count", "dtype"), [(0, "d"), (1, "f"), (2, "d")])
@settings(max_examples=25)
@given(
    bases(most_inputs=3, families=FAMILIES),
    st.lists(st.sampled_from([1, 1, 2, 3]), min_size=2, max_size=2),
    st.sampled_from([2, 13, 70]),
    st.booleans(),
    st.sampled_from([2, 5]),
)
def test_every_sweep_along_directions(
    interface, count, dtype, case, orders, n, is_constant, outputs
):
    d, options = case
    x, statistics = sample((n, d), dtype), typical_statistics(d, options)
    check_sweeps(interface, x, options, *statistics, is_constant, orders[:count], outputs)


@pytest.mark.parametrize(
    ("d", "options", "orders"),
    [
        (4, {"degree": 4, "family": "legendre", "domain": (-2, 3)}, [1, 2]),
        (3, {"degree": 5, "family": Jacobi(2, 0.5)}, [1, 1]),
        (1, {"degree": 12, "family": "chebyshev", "domain": (-3, 3)}, [8, 1]),
        (3, {"degree": (5, 5), "interaction_only": True}, [2]),  # no terms
    ],
)
def test_directions_through_helpers_and_to_high_orders(interface, d, options, orders):
    x, statistics = sample((3, d), seed=3), typical_statistics(d, options)
    check_sweeps(interface, x, options, *statistics, True, orders)


def test_the_most_directions(interface):
    options = {"terms": [(0,) * 4 + (1,) * 4, (0,) * 7, (1,)]}
    x, statistics = sample((3, 2), seed=3), typical_statistics(2, options)
    check_sweeps(interface, x, options, *statistics, True, [1] * 6, outputs=0)


def test_nan_and_infinity_reach_only_the_derivatives_that_hold_them(interface):
    expansion = interface(2, terms=[(0, 0), (0, 0, 1), (1, 1), (1, 1, 1)])
    for bad in (np.inf, np.nan):
        x = np.array([[3, bad]])
        assert_array_equal(expansion.call("laplacian", x), [[2, bad, 2, bad]])
        assert_array_equal(
            expansion.call("hessian", x)[0, :, 0], [[2, 0], [bad, 6], [0, 0], [0, 0]]
        )
        assert_array_equal(expansion.jvp(x, np.array([[1.0, 0]])), [[6, bad, 0, 0]])


@pytest.mark.parametrize("scale", [1, 1e20])
def test_every_sweep_gets_the_arithmetic_that_statistics_on_the_gpu_need(interface, scale):
    x = (sample((21, 2), "f") + 2) * np.float32([1, scale])
    check_sweeps(interface, x, {"degree": 2}, *oracle.statistics(x, degree=2), False)


def test_every_specialized_sweep(interface):
    """With whole tiles and a ragged one, and an input that no term holds."""
    terms = [(0,), (0, 2), (2, 2, 3), (0, 0, 2, 3), (3, 3, 3)]
    options = {"terms": terms, "family": Laguerre(), "domain": ([-2, 0, -3, -4], [2, 1, 5, 3])}
    x = sample((2101, 4))
    with every_job_large():
        check_sweeps(interface, x, options, *typical_statistics(4, options), False)


@pytest.fixture(params=[(5, 2), (3, 91), (1100, 2)], ids=["small", "many terms", "large"])
def shape(request):
    """The rows and inputs of a job of degree 2. Each kind reads the statistics in its own way."""
    with every_job_large() if request.param[0] > 1000 else contextlib.nullcontext():
        yield request.param


@functools.cache
def quadratics(n, d):
    """Points away from 0, and their terms, statistics and Jacobian."""
    x = np.random.default_rng(0).uniform(1, 3, (n, d))
    return (
        x,
        oracle.expand(x, degree=2),
        *oracle.statistics(x, degree=2),
        oracle.jacobian(x, degree=2),
    )


def test_one_term_beyond_float32_is_noticed(interface, shape):
    """Only the last column leaves float32's range, and so only one thread can notice."""
    x, plan = np.float32(quadratics(*shape)[0]), Basis(shape[1], 2).plan
    x[:, -1] *= 1e20
    means, stds = oracle.statistics(x, degree=2)
    with on_gpu(interface) as (cupy, space):
        statistics = Statistics(cupy.asarray(means), cupy.asarray(stds))
        terms = operations.expand(space, Terms(plan, cupy.asarray(x), statistics)).get()
    assert_close(terms, (oracle.expand(x, degree=2) - means) / stds, "f")


def test_float32_is_kept_where_it_is_enough(interface, shape):
    x, plan = sample(shape, "f"), Basis(shape[1], 2).plan
    means, stds = np.full(plan.n_terms, 0.3), np.full(plan.n_terms, 0.7)
    with on_gpu(interface) as (cupy, space):
        statistics = Statistics(cupy.asarray(means), cupy.asarray(stds))
        terms = operations.expand(space, Terms(plan, cupy.asarray(x), statistics)).get()
    raw = oracle.expand(x, degree=2)
    assert_array_equal(terms, (np.float32(raw) - np.float32(0.3)) * (1 / np.float32(0.7)))
    assert (terms != np.float32((raw - means) / stds)).any()


@pytest.mark.parametrize("size", [1e-155, 1e150])
def test_deviations_at_the_ends_of_float64(interface, shape, size):
    x, terms, means, stds, jacobian = quadratics(*shape)
    expansion, g = interface(shape[1], degree=2), np.full(terms.shape, 100.0)
    expansion.update(x * size)
    assert_allclose(expansion.expand(x * size), (terms - means) / stds, atol=1e-10)
    slopes = jacobian / stds[:, None]
    assert_allclose(expansion.jvp(x * size, x * size), (slopes * x[:, None]).sum(2), 1e-10)
    assert_allclose(expansion.vjp(x * size, g) * size, 100 * slopes.sum(1), 1e-10)


@emulated
def test_a_captured_graph_outlives_an_update_and_its_basis(interface, shape):
    x, terms, means, stds, jacobian = quadratics(*shape)
    with on_gpu(interface) as (cupy, _):
        from tests.emulator.arrays import capturing

        points, cotangent = cupy.asarray(x), cupy.asarray(np.ones(terms.shape))
        standardizer = Standardizer(Basis(shape[1], 2)).update(points)
        with capturing() as replay:
            values, gradient = standardizer.expand(points), standardizer.vjp(points, cotangent)
        standardizer.update(points + 1)
        del standardizer
        make_plan.cache_clear()
        gc.collect()
        replay()
    assert_close(values.get(), (terms - means) / stds)
    assert_close(gradient.get(), (jacobian / stds[:, None]).sum(1))


@emulated
@pytest.mark.parametrize("jobs", [contextlib.nullcontext, every_job_large])
def test_a_captured_graph_follows_a_domain_written_later(interface, jobs):
    """The last domain's center is no float32, and its width is below float32's spacing there."""
    options, g = {"degree": 2, "family": Jacobi(1, 0)}, sample((9, 5), "f")
    with jobs(), on_gpu(interface) as (cupy, _):
        from tests.emulator.arrays import capturing

        x, ends = cupy.empty((9, 2), "f"), cupy.empty((2, 2), "d")
        terms = Terms(Basis(2, **options).plan, x, domain=Intervals(ends))
        with capturing() as replay, on_gpu(interface) as (_, space):
            values = operations.expand(space, terms)
            gradient = operations.pull_back(space, terms, cupy.asarray(g))
        for domain in ([-1, -1], [1, 1]), ([280, -5], [320, 0]), ([1.7e9, 0], [1.7e9 + 2, 1]):
            ends[...] = domain
            x[...] = np.random.default_rng(0).uniform(*domain, (9, 2))
            replay()
            assert_close(values.get(), oracle.expand(x.get(), domain=domain, **options), "f")
            assert_close(gradient.get(), oracle.vjp(x.get(), g, domain=domain, **options), "f")


@pytest.mark.parametrize(
    ("n", "d", "degree"), [(9001, 2, 2), (9, 40, 2), (6, 2, 25), (70, 6, 5), (2, 70, 1)]
)
def test_many_tiles_panels_and_stages(interface, n, d, degree):
    expansion, x = interface(d, degree=degree), sample((n, d)) / 1.2
    terms = oracle.expand(x, degree=degree)
    g = sample(terms.shape, seed=1)
    assert_close(expansion.expand(x), terms)
    assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=degree))
    assert_array_equal(expansion.vjp(x, g), expansion.vjp(x, g))
    expansion.update(x)
    assert_close(expansion.statistics(), oracle.statistics(x, degree=degree))


@pytest.mark.parametrize("n", [13, 2100])
@pytest.mark.parametrize("outputs", [(), (3,), (7,), (20,)])
def test_evaluate_and_jacobian(interface, n, outputs):
    """With the most rows, so few threads share a group that their sums need no tree."""
    expansion, x, coef = interface(2, degree=2), sample((n, 2)), sample((5, *outputs))
    assert_close(expansion.call("evaluate", x, coef), oracle.expand(x, degree=2) @ coef)
    assert_close(expansion.call("jacobian", x), oracle.jacobian(x, degree=2))


@pytest.mark.parametrize("outputs", [1, 8])
def test_gradients_of_evaluate(interface, outputs):
    x = sample((527, 4))
    check_sweeps(interface, x, {"degree": 3}, *oracle.statistics(x, degree=3), True, (), outputs)


@emulated
@pytest.mark.parametrize(("start", "stride"), [(0, 12), (4, 16)])
def test_misaligned_arrays_are_refused(interface, start, stride):
    x, expansion = np.ndarray((5, 1), "d", np.zeros(99), start, (stride, 8)), interface(1, degree=1)
    for arguments in [("expand", x), ("update", x.view(np.int64)), ("vjp", np.ones((5, 1)), x)]:
        with pytest.raises(ValueError, match="expected multiples of its item size, 8"):
            expansion.call(*arguments)
    assert_array_equal(expansion.expand(np.ndarray((1, 1), "d", np.ones(9), 0, (12, 4))), [[1]])


@emulated
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_rounds_to_nearest_even(interface, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        expected = np.hstack([wide, wide * wide]).astype(dtype)
        actual = interface(1, degree=2).expand(x)
        assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))
