"""Launches keep within each card's limits, and scratch memory within its own."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

from polycore import Basis, Standardizer, operations
from polycore.kernels.cuda import jobs, tiling
from polycore.kernels.interface import MOST_DIRECTIONS, Statistics, Terms
from tests import oracle
from tests.cuda_checks import check_sweeps, on_gpu, typical_statistics
from tests.emulator import libcuda
from tests.emulator.arrays import DeviceArray, using
from tests.emulator.cards import REAL_CARDS
from tests.emulator.interfaces import EmulatedCupy
from tests.emulator.launches import DTYPES, check_launches, launches
from tests.strategies import FAMILIES, bases, sample

MOST_SCRATCH_BYTES = 128 * 2**20  # as the manual says


class CrampedCupy(EmulatedCupy):
    card = "cramped"


class CupyOnH100(EmulatedCupy):
    card = "H100"


# Each card, sweep, dtype, number of directions and kind of kernel is here at least once.
@pytest.mark.parametrize(
    "case",
    [
        ("T4", "expand", "float32", 1, "general"),
        ("T4", "pull_back_weighted", "float64", 2, "specialized"),
        ("A100", "expand", "float64", 6, "specialized in the workspace"),
        ("A100", "moments", "float16", 0, "general"),
        ("RTX 3090", "evaluate_one", "float64", 3, "general"),
        ("L4", "weight_gradient", "float64", 4, "general in the workspace"),
        ("H100", "pull_back", "bfloat16", 0, "specialized"),
        ("RTX 5090", "evaluate_many", "float64", 5, "general"),
    ],
    ids=str,
)
def test_a_cover_of_the_kernels_launches(case):
    check_launches(*case)


@pytest.mark.parametrize("sweep", DTYPES)
def test_quads_stay_in_registers_and_move_as_vectors(sweep):
    (launch,) = launches("H100", sweep, "float64", 0, (500, 4, 3))
    assert "ld.local" not in launch.module.ptx
    assert "st.shared.v2.f64" in launch.module.ptx


def test_the_newest_cards_compiler_gives_the_same_results():
    """From sm_100 on, NVVM is another generation of LLVM."""

    class CupyOn5090(EmulatedCupy):
        card = "RTX 5090"

    x, g, expansion = sample((37, 3)), sample((37, 19)), CupyOn5090(3, degree=3)
    oracle.assert_close(expansion.vjp(x, g), oracle.vjp(x, g, degree=3))


@pytest.mark.parametrize("card", REAL_CARDS)
@pytest.mark.parametrize(("d", "degree"), [(1, 1), (4, 3), (3, 12), (44, 2), (12, 5), (4000, 1)])
def test_every_layout_fits_and_a_large_one_ignores_the_rows(card, d, degree):
    """All limits but that on registers can be checked without compiling."""
    plan = Basis(d, degree).plan
    fewest_large = -(-jobs.LARGE_JOB // plan.n_terms)
    with using(card) as gpu:
        job_of = jobs.recent_jobs(plan, gpu)
    for sweep, directions in itertools.product(DTYPES, range(MOST_DIRECTIONS + 1)):
        outputs = {"expand": 0, "pull_back": 0, "moments": 0, "evaluate_one": 1}.get(sweep, 8)
        for stored in {"float16", "float32", "float64"} & set(DTYPES[sweep]):
            dtypes, keys = jobs.DOUBLE if stored == "float64" else jobs.EITHER, set()
            for rows in (1, fewest_large - 1, fewest_large, 2**42):
                shape = sweep, stored, dtypes, rows, outputs, (1,) * directions, True, True
                job = job_of(jobs.CallShape(*shape))
                keys.add(tuple(launch.key for launch in job.launches))
                for _, layout, _ in job.launches:
                    assert layout.shared_bytes <= REAL_CARDS[card].shared_bytes
                    assert layout.sizes.threads <= tiling.most_threads(sweep)
                    assert 0 < layout.grid[0] < 2**31 and 0 < layout.grid[1] < 2**16
                    assert layout.workspace_bytes <= MOST_SCRATCH_BYTES // 2
            assert len(keys) == (1 if sweep == "moments" else 2)


@settings(max_examples=20)
@given(bases(most_inputs=3, families=FAMILIES))
def test_every_sweep_in_the_workspace(case):
    (d, options), x = case, sample((21, case[0]))
    check_sweeps(CrampedCupy, x, options, *typical_statistics(d, options), True, [1])
    expansion = CrampedCupy(d, **options)
    expansion.update(x)
    oracle.assert_close(expansion.statistics(), oracle.statistics(x, **options))


def test_a_basis_too_wide_for_an_h100s_shared_memory():
    x = sample((9, 8000))
    expansion = CupyOnH100(8000, degree=1)
    expansion.update(x)
    oracle.assert_close(expansion.expand(x), (x - x.mean(0)) / x.std(0))
    oracle.assert_close(expansion.vjp(x, x), x / x.std(0))


def peak_bytes(call):
    """Of a second call, when its tables and kernels are there."""
    with libcuda.holding():
        call()
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("n", "d", "degree"), [(2048, 50, 4), (2000, 120, 2), (40, 1500, 2)])
def test_scratch_memory_is_bounded_and_only_the_moments_reach_the_host(n, d, degree, monkeypatch):
    monkeypatch.setattr(jobs, "LARGE_JOB", np.inf)  # which saves the builds for each basis
    plan, fetched = Basis(d, degree).plan, []
    with on_gpu(CupyOnH100) as (cupy, space):
        ones, g = cupy.asarray(np.ones(plan.n_terms)), cupy.empty((n, 8), "d")
        terms = Terms(plan, cupy.empty((n, d), "d"), Statistics(ones, ones))
        peak = peak_bytes(lambda: operations.evaluate_gradients(space, terms, None, g, for_x=False))
        assert peak <= MOST_SCRATCH_BYTES + 8 * ones.nbytes
        with mock.patch.object(
            DeviceArray, "get", lambda self: fetched.append(self.nbytes) or self
        ):
            peak = peak_bytes(lambda: operations.measure_groups(space, terms))
        assert peak <= MOST_SCRATCH_BYTES + 4 * ones.nbytes
    assert max(fetched) == 3 * ones.nbytes


@pytest.mark.parametrize(("n", "d"), [(101, 230), (5, 730)])
def test_sums_are_right_where_the_scratch_memory_limits_them(n, d):
    """There is room for fewer sets of sums than there are tiles, and at the widest for one."""
    x, g, basis = sample((n, d)), sample((n, 8), seed=1), Basis(d, 2)
    left, right = np.triu_indices(d)
    expected = np.hstack([x, x[:, left] * x[:, right]])
    with on_gpu(CupyOnH100) as (cupy, space):
        terms, cotangent = Terms(basis.plan, cupy.asarray(x)), cupy.asarray(g)
        gradient = operations.evaluate_gradients(space, terms, None, cotangent, for_x=False)[1]
        standardizer = Standardizer(basis).update(terms.x)
    oracle.assert_close(gradient.get(), g.T @ expected)
    oracle.assert_close(standardizer.means, expected.mean(0))
    stds = expected.std(0)
    oracle.assert_close(standardizer.stds, np.where(stds, stds, 1))
