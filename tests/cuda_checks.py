"""Checks of the CUDA kernels that tests on a card and on the emulator share."""

import contextlib
from unittest import mock

import numpy as np

from polycore import Basis, derivatives
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction, Intervals, Statistics
from polycore.terms.plan import make_plan
from tests import oracle
from tests.strategies import sample


@contextlib.contextmanager
def on_gpu(interface):
    """Yields CuPy, or the emulator's stand-in for it, and its space."""
    with interface.mode():
        from polycore.arrays.cupy_space import CupySpace, cupy

        yield cupy, CupySpace()


@contextlib.contextmanager
def every_job_large():
    """New bases within get their specialized kernels for few rows, which the oracle can check."""
    make_plan.cache_clear()  # since a plan keeps its jobs
    try:
        with mock.patch("polycore.kernels.cuda.jobs.LARGE_JOB", 1):
            yield
    finally:
        make_plan.cache_clear()


def check_sweeps(interface, x, options, means, stds, is_constant, orders=(), outputs=2):
    """Checks five sweeps, or with no `outputs` the two that take no weights.

    The statistics and the domain are constants, or lie on the GPU.
    """
    (n, d), dtype = x.shape, x.dtype
    directions = [Direction(sample((n, d), dtype, 1 + at), each) for at, each in enumerate(orders)]
    values = (oracle.along(x, directions, **options) - means * (not orders)) / stds
    axes = [[*directions, (np.tile(unit, (n, 1)), 1)] for unit in np.eye(d)]
    slopes = np.array([oracle.along(x, each, **options) / stds for each in axes])
    g, h = sample(values.shape, dtype), sample((n, outputs), dtype)
    weights, basis = sample((outputs, len(stds)), dtype), Basis(d, **options)
    plan, statistics, domain = basis.with_domain(None).plan, Statistics(means, stds, {}), None
    with on_gpu(interface) as (cupy, space):
        if not is_constant:
            statistics = Statistics(cupy.asarray(means), cupy.asarray(stds))
        if basis.domain is not None:
            domain = basis.intervals if is_constant else Intervals(cupy.asarray(basis.domain))
        cases = [
            (Operand.COTANGENT, [None, None], values),
            (Operand.X, [None, g], (slopes * g).sum(-1).T),
            (Operand.COTANGENT, [weights, None], values @ weights.T),
            (Operand.WEIGHTS, [None, h], h.T @ values),
            (Operand.X, [weights, h], (slopes * (np.float64(h) @ weights)).sum(-1).T),
        ]
        for by, others, expected in cases if outputs else cases[:2]:
            operands = [x, *others, *(each.vectors for each in directions)]
            sent = [None if each is None else cupy.asarray(each) for each in operands]
            result = derivatives.run(space, plan, statistics, Call.of(by, orders, sent), domain)
            # In units of the largest, since statistics can make a whole result tiny or huge.
            size = abs(expected).max(initial=0) if abs(np.log10(stds)).max(initial=0) > 9 else 1
            oracle.assert_close(result.get() / size, expected / size, dtype)


def typical_statistics(d, options):
    return oracle.statistics(sample((40, d), seed=9), **options)
