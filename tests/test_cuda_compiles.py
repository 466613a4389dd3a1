"""The simulator checks no types, so every kernel is also compiled, which needs no GPU."""

import re
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from polycore import Basis
from polycore.kernels.cuda import toolkit
from polycore.kernels.cuda.launch import CudaKernels
from polycore.kernels.interface import Direction, Statistics, Terms

HOPPER = (9, 0)


class CompilingGpu:
    """With an H100's sizes. It compiles what is loaded, and runs nothing."""

    processors, threads, shared_bytes = 132, 256, 227 * 1024

    def __init__(self):
        self.launched = []

    def upload(self, arrays):
        return SimpleNamespace(addresses=(0,) * len(arrays))

    def load(self, kernel, parameters):
        device = SimpleNamespace(compute_capability=HOPPER)
        with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
            ptx = toolkit.compile_ptx(kernel, parameters, HOPPER)
        assert "atom." not in ptx, "atomics would make sums differ from run to run"
        assert "ld.local" not in ptx, "a quad left the registers"
        assert toolkit.assemble(ptx, HOPPER).startswith(b"\x7fELF")
        return ptx

    def launch(self, ptx, grid, threads, shared, stream, words):
        declared = ptx.partition(".entry ")[2].partition(")")[0]
        assert re.findall(r"\.param \.[bu](\d+)", declared) == ["64"] * len(words)
        self.launched.append(ptx)


OWNER = SimpleNamespace(
    allocate=np.empty,
    address=lambda array: 8,
    steps=lambda matrix: [stride // matrix.itemsize for stride in matrix.strides],
    dtype_name=lambda array: array.dtype.name,
    to_host=lambda array: array,
)
OPERATIONS = {
    "expand": lambda kernels, terms, wide, few: kernels.expand(terms, wide(len(terms.x))),
    "pull_back": lambda kernels, terms, wide, few: kernels.pull_back(
        terms, wide(len(terms.x)), terms.x
    ),
    "evaluate_one": lambda kernels, terms, wide, few: kernels.evaluate(terms, wide(1), few(1)),
    "evaluate": lambda kernels, terms, wide, few: kernels.evaluate(terms, wide(3), few(3)),
    "by_x": lambda kernels, terms, wide, few: kernels.evaluate_gradients(
        terms, wide(3), few(3), terms.x, None
    ),
    "by_weights": lambda kernels, terms, wide, few: kernels.evaluate_gradients(
        terms, None, few(3), None, wide(3)
    ),
    "moments": lambda kernels, terms, wide, few: kernels.moments(terms),
}
SHAPES = {"small": (500, 4, 3), "large": (10**6, 4, 3), "overflowing": (7, 20_000, 1)}


def launches(operation, size="small", dtype="f", means=None, directions=0):
    """The PTX of each kernel that a call launches. No page of its arrays is touched."""
    n, d, degree = SHAPES[size]
    plan, gpu = Basis(d, degree).plan, CompilingGpu()
    x, ones = np.empty((n, d), dtype), np.ones(plan.n_terms)
    statistics = None if means is None else Statistics(means * ones, ones, {})
    OPERATIONS[operation](
        CudaKernels(gpu, 0, OWNER),
        Terms(plan, x, statistics, (Direction(x),) * directions),
        lambda rows: np.empty((rows, plan.n_terms), dtype),
        lambda columns: np.empty((n, columns), dtype),
    )
    return gpu.launched


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("size", "dtype", "means", "count"),
    [
        ("small", "f", 1e9, 1),
        ("small", "d", None, 1),
        ("overflowing", "f", None, 1),
        ("large", "f", 0, 2),
    ],
)
def test_kernels_compile_to_machine_code(operation, size, dtype, means, count):
    assert len(launches(operation, size, dtype, means)) == count


@pytest.mark.parametrize("operation", ["expand", "pull_back", "moments"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_compile(operation, dtype):
    assert len(launches(operation, dtype=dtype)) == 1


def test_a_direction_compiles():
    assert len(launches("expand", directions=1)) == 1


def test_a_failure_to_assemble_keeps_the_linkers_log():
    with pytest.raises(RuntimeError, match=r"version 99\.0"):
        toolkit.assemble(".version 99.0\n.target sm_90\n.address_size 64\n", HOPPER)
