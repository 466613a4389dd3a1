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


def current_gpu(capability):
    """Numba compiles device functions for it."""
    device = SimpleNamespace(compute_capability=capability)
    return mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device)


class CompilingGpu:
    """With an H100's sizes. It compiles what is loaded, and runs nothing."""

    processors, threads, shared_bytes = 132, 256, 227 * 1024

    def __init__(self, capability):
        self.capability, self.launched = capability, []

    def upload(self, arrays):
        return SimpleNamespace(addresses=dict.fromkeys(arrays, 0))

    def keep_if_captured(self, stream, *owners):
        pass

    def load(self, kernel, parameters):
        with current_gpu(self.capability):
            ptx = toolkit.compile_ptx(kernel, parameters, self.capability)
        assert "atom." not in ptx, "atomics would make sums differ from run to run"
        assert "ld.local" not in ptx, "a quad left the registers"
        assert toolkit.assemble(ptx, self.capability).startswith(b"\x7fELF")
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


def launches(operation, size="small", dtype="f", directions=0, capability=HOPPER):
    """The PTX of each kernel that a call launches. No page of its arrays is touched."""
    n, d, degree = SHAPES[size]
    plan, gpu = Basis(d, degree).plan, CompilingGpu(capability)
    x, ones = np.empty((n, d), dtype), np.ones(plan.n_terms)
    OPERATIONS[operation](
        CudaKernels(gpu, 0, OWNER),
        Terms(plan, x, Statistics(ones, ones), (Direction(x),) * directions),
        lambda rows: np.empty((rows, plan.n_terms), dtype),
        lambda columns: np.empty((n, columns), dtype),
    )
    return gpu.launched


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_small_job_is_one_kernel_for_either_arithmetic(operation):
    (ptx,) = launches(operation)
    assert "st.shared.v2.f64" in ptx
    assert ("st.shared.v4.f32" in ptx) == (operation != "moments")


@pytest.mark.parametrize("operation", [each for each in OPERATIONS if each != "moments"])
def test_a_large_job_keeps_float64_out_of_its_float32_kernel(operation):
    _tabulate, single, double = launches(operation, "large")
    assert ".f64" not in single
    assert "mul.f64" in double


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_workspace_compiles(operation):
    _tabulate, ptx = launches(operation, "overflowing", "d")
    assert "st.shared" not in ptx


@pytest.mark.parametrize("operation", ["expand", "pull_back", "moments"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_compile(operation, dtype):
    assert launches(operation, dtype=dtype)


@pytest.mark.parametrize(
    ("operation", "size", "dtype", "directions", "capability"),
    [
        ("expand", "small", "f", 1, (7, 5)),
        ("expand", "large", "f", 6, (12, 0)),
        ("pull_back", "small", "d", 6, (7, 5)),
        ("pull_back", "large", "f", 1, (12, 0)),
        ("pull_back", "overflowing", "d", 2, (8, 0)),
        ("evaluate_one", "large", "f", 2, (8, 6)),
        ("evaluate", "small", "f", 3, (8, 9)),
        ("by_x", "large", "d", 2, (9, 0)),
        ("by_weights", "small", "f", 1, (10, 0)),
    ],
    ids=str,
)
def test_directions_compile_for_every_generation(operation, size, dtype, directions, capability):
    assert launches(operation, size, dtype, directions, capability)


def test_a_failure_to_assemble_keeps_the_linkers_log():
    with pytest.raises(RuntimeError, match=r"version 99\.0"):
        toolkit.assemble(".version 99.0\n.target sm_90\n.address_size 64\n", HOPPER)
