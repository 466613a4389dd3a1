"""What is particular to the CUDA kernels, on a GPU or under the simulator."""

import contextlib
import gc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Standardizer, derivatives, operations
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction, Statistics, Terms
from polycore.terms.plan import make_plan
from tests import oracle
from tests.hazards import Hazard
from tests.oracle import assert_close
from tests.strategies import bases, sample

pytestmark = pytest.mark.needs("runs_cuda_kernels")
simulated = pytest.mark.needs("gpu")


@contextlib.contextmanager
def on_gpu(interface):
    """Yields CuPy, or the simulator's stand-in for it, and its space."""
    with interface.mode():
        from polycore.arrays.cupy_space import CupySpace, cupy

        yield cupy, CupySpace()


def check_sweeps(interface, x, options, means, stds, is_constant, orders=(), outputs=2):
    """All five, against the oracle, with statistics that are constants or lie on the GPU."""
    (n, d), dtype = x.shape, x.dtype
    directions = [Direction(sample((n, d), dtype, 1 + at), each) for at, each in enumerate(orders)]
    values = (oracle.along(x, directions, **options) - means * (not orders)) / stds
    axes = [[*directions, (np.tile(unit, (n, 1)), 1)] for unit in np.eye(d)]
    slopes = np.array([oracle.along(x, each, **options) / stds for each in axes])
    g, h = sample(values.shape, dtype), sample((n, outputs), dtype)
    weights, plan = sample((outputs, len(stds)), dtype), Basis(d, **options).plan
    with on_gpu(interface) as (cupy, space):
        vectors = [cupy.asarray(each) for each in (means, stds)]
        statistics = Statistics(means, stds, {}) if is_constant else Statistics(*vectors)
        for by, others, expected in [
            (Operand.COTANGENT, [None, None], values),
            (Operand.COTANGENT, [weights, None], values @ weights.T),
            (Operand.WEIGHTS, [None, h], h.T @ values),
            (Operand.X, [None, g], (slopes * g).sum(-1).T),
            (Operand.X, [weights, h], (slopes * (np.float64(h) @ weights)).sum(-1).T),
        ]:
            operands = [x, *others, *(each.vectors for each in directions)]
            sent = [None if each is None else cupy.asarray(each) for each in operands]
            result = derivatives.run(space, plan, statistics, Call.of(by, orders, sent))
            # In units of the largest, since statistics can make a whole result tiny or huge.
            size = abs(expected).max(initial=0) if abs(np.log10(stds)).max(initial=0) > 9 else 1
            assert_close(result.get() / size, expected / size, dtype)


@pytest.mark.parametrize("count", [1, 2, 3])
@settings(max_examples=6)
@given(
    bases(most_inputs=3),
    st.lists(st.sampled_from([1, 1, 2, 3]), min_size=3, max_size=3),
    st.sampled_from([2, 13]),
    st.sampled_from("fd"),
    st.booleans(),
    st.sampled_from([1, 5]),
)
def test_every_sweep_along_directions(
    interface, count, case, orders, n, dtype, is_constant, outputs
):
    d, options = case
    statistics = oracle.statistics(sample((40, d), seed=9), **options)
    check_sweeps(
        interface, sample((n, d), dtype), options, *statistics, is_constant, orders[:count], outputs
    )


@pytest.mark.parametrize(
    ("d", "options", "orders"),
    [
        (4, {"degree": 4, "family": "legendre", "domain": (-2, 3)}, [1, 2]),
        (3, {"degree": 5, "family": "hermite"}, [1, 1, 1]),
        (2, {"terms": [(0,) * 4 + (1,) * 4, (0,) * 7, (1,)]}, [1] * 6),
        (1, {"degree": 12, "family": "chebyshev", "domain": (-3, 3)}, [9]),
        (3, {"degree": (5, 5), "interaction_only": True}, [2]),  # no terms
    ],
)
def test_directions_through_helpers_and_to_high_orders(interface, d, options, orders):
    statistics = oracle.statistics(sample((40, d), seed=9), **options)
    check_sweeps(interface, sample((3, d), seed=3), options, *statistics, True, orders)


def test_nan_and_infinity_reach_only_the_derivatives_that_hold_them(interface):
    expansion = interface(2, terms=[(0, 0), (0, 0, 1), (1, 1), (1, 1, 1)])
    for bad in (np.inf, np.nan):
        x = np.array([[3, bad]])
        assert_array_equal(expansion.call("laplacian", x), [[2, bad, 2, bad]])
        assert_array_equal(
            expansion.call("hessian", x)[0, :, 0], [[2, 0], [bad, 6], [0, 0], [0, 0]]
        )
        assert_array_equal(expansion.jvp(x, np.array([[1.0, 0]])), [[6, bad, 0, 0]])


# The simulator takes these for a small job, a small one with many terms, and a large one.
JOB_SIZES = pytest.mark.parametrize(("n", "d"), [(5, 2), (3, 6), (31, 2)])


@JOB_SIZES
@pytest.mark.parametrize("scale", [1, 1e20])
def test_statistics_on_the_gpu_get_the_arithmetic_they_need(interface, n, d, scale):
    """Only the last column leaves float32's range, and so only one thread can notice."""
    x = sample((n, d), "f") + 2
    x[:, -1] *= scale
    check_sweeps(interface, x, {"degree": 2}, *oracle.statistics(x, degree=2), False)


@JOB_SIZES
def test_float32_is_kept_where_it_is_enough(interface, n, d):
    x, plan = sample((n, d), "f"), Basis(d, 2).plan
    means, stds = np.full(plan.n_terms, 0.3), np.full(plan.n_terms, 0.7)
    with on_gpu(interface) as (cupy, space):
        statistics = Statistics(cupy.asarray(means), cupy.asarray(stds))
        terms = operations.expand(space, Terms(plan, cupy.asarray(x), statistics)).get()
    raw = oracle.expand(x, degree=2)
    assert_array_equal(terms, (np.float32(raw) - np.float32(0.3)) * (1 / np.float32(0.7)))
    assert (terms != np.float32((raw - means) / stds)).any()


@JOB_SIZES
@pytest.mark.parametrize("size", [1e-155, 1e150])
def test_deviations_at_the_ends_of_float64(interface, n, d, size):
    x, g = sample((n, d)) + 2, np.full((n, d * (d + 3) // 2), 100.0)
    means, stds = oracle.statistics(x, degree=2)
    expansion = interface(d, degree=2)
    expansion.update(x * size)
    terms = (oracle.expand(x, degree=2) - means) / stds
    assert_allclose(expansion.expand(x * size), terms, atol=1e-10)
    assert_allclose(expansion.jvp(x * size, x * size), oracle.jvp(x, x, degree=2) / stds, 1e-10)
    assert_allclose(expansion.vjp(x * size, g) * size, oracle.vjp(x, g / stds, degree=2), 1e-10)


@simulated
@JOB_SIZES
def test_a_captured_graph_outlives_an_update_and_its_basis(interface, n, d):
    x, g = sample((n, d)), sample((n, d * (d + 3) // 2))
    with on_gpu(interface) as (cupy, _):
        from tests.simulator import capturing

        points, cotangent = cupy.asarray(x), cupy.asarray(g)
        standardizer = Standardizer(Basis(d, 2)).update(points)
        with capturing() as replay:
            terms, gradient = standardizer.expand(points), standardizer.vjp(points, cotangent)
        standardizer.update(points + 1)
        del standardizer
        make_plan.cache_clear()
        gc.collect()
        replay()
    means, stds = oracle.statistics(x, degree=2)
    assert_close(terms.get(), (oracle.expand(x, degree=2) - means) / stds)
    assert_close(gradient.get(), oracle.vjp(x, g / stds, degree=2))


@pytest.mark.parametrize(
    ("n", "d", "degree"), [(37, 2, 2), (3, 24, 2), (6, 2, 25), (5, 5, 4), (2, 90, 1)]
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


@pytest.mark.parametrize("outputs", [(), (3,), (7,), (20,)])
def test_evaluate_and_jacobian(interface, outputs):
    expansion, x, coef = interface(3, degree=3), sample((13, 3)), sample((19, *outputs))
    assert_close(expansion.call("evaluate", x, coef), oracle.expand(x, degree=3) @ coef)
    assert_close(expansion.call("jacobian", x), oracle.jacobian(x, degree=3))


@pytest.mark.parametrize("outputs", [1, 8])
def test_gradients_of_evaluate(interface, outputs):
    x = sample((27, 4))
    check_sweeps(interface, x, {"degree": 3}, *oracle.statistics(x, degree=3), True, (), outputs)


@simulated
def test_evaluate_with_two_threads_to_a_group(interface, monkeypatch):
    """Only then does no barrier of the tree part one round of outputs from the next."""
    x, coef = sample((4, 2)), sample((5, 7))
    monkeypatch.setattr(interface, "gpu", (2, interface.gpu[1]))
    assert_close(
        interface(2, degree=2).call("evaluate", x, coef), oracle.expand(x, degree=2) @ coef
    )


@simulated
def test_new_strides_need_no_new_build(interface):
    with interface.mode():
        from polycore.kernels.cuda import builds, jobs

    expansion, counts = interface(3, degree=2), set()
    for length in (2, 3, 4):
        x, g = sample((18, length, 3))[:, -1], sample((18, 9, length))[..., 0]
        assert g.size >= jobs.SPECIALIZED_WORK
        assert_close(expansion.expand(x), oracle.expand(x, degree=2))
        assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=2))
        counts.add(builds.load.cache_info().currsize)
    assert len(counts) == 1


@simulated
@pytest.mark.parametrize(("start", "stride"), [(0, 12), (4, 16)])
def test_misaligned_arrays_are_refused(interface, start, stride):
    x, expansion = np.ndarray((5, 1), "d", np.zeros(99), start, (stride, 8)), interface(1, degree=1)
    for arguments in [("expand", x), ("update", x.view(np.int64)), ("vjp", np.ones((5, 1)), x)]:
        with pytest.raises(ValueError, match="expected multiples of its item size, 8"):
            expansion.call(*arguments)
    assert_array_equal(expansion.expand(np.ndarray((1, 1), "d", np.ones(9), 0, (12, 4))), [[1]])


@simulated
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_round_to_nearest_even(interface, dtype):
    special = np.array([np.inf, -np.inf, np.nan, 0, 255.9, 256, 2**-12, 2**-24], dtype)
    x = np.concatenate([np.arange(0, 2**16, 97, np.uint16).view(dtype), special])[:, None]
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        expected = np.hstack([wide, wide * wide]).astype(dtype)
        actual = interface(1, degree=2).expand(x)
        assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@simulated
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda cuda, memory, thread: memory.__setitem__(0, thread), "race"),
        (lambda cuda, memory, thread: memory[thread], "before it is written"),
        (lambda cuda, memory, thread: memory[4], "outside"),
        (lambda cuda, memory, thread: thread and cuda.syncthreads(), "different barriers"),
    ],
)
def test_the_simulator_reports_hazards(interface, body, message):
    with interface.mode():
        from polycore.kernels.cuda import tiles

    def kernel():
        body(tiles.cuda, tiles.cuda.shared.array(0, "float32", 16), tiles.cuda.threadIdx.x)

    with pytest.raises(Hazard, match=message), interface.mode() as gpu:
        gpu.launch((kernel, ()), (1, 1), 3, 16, 0, ())
