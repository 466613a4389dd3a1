"""The simulator checks no types, so every kernel is also compiled, which needs no GPU."""

import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from polycore import Basis
from polycore.arrays.gpu_space import GpuScaling
from polycore.kernels.cuda import launch, sweeps, toolkit
from polycore.kernels.cuda.tiles import Build

HOPPER = (9, 0)
FULL = [("float32", "float32"), ("float32", "float64"), ("float64", "float64")]
HALF = [(stored, dtype) for stored in ("float16", "bfloat16") for dtype in ("float32", "float64")]
KERNELS = [
    ("forward", (), FULL + HALF),
    ("jvp", (), FULL + HALF),
    ("vjp", (False,), FULL + HALF),
    ("vjp", (True,), FULL),
    ("evaluate", (1,), FULL),
    ("evaluate", (4,), FULL),
    ("weight_gradient", (), FULL),
    ("moments", (), [pair for pair in FULL + HALF if pair[1] == "float64"]),
]


def check_machine_code(kernel, parameters):
    device = SimpleNamespace(compute_capability=HOPPER)
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        ptx = toolkit.compile_ptx(kernel, parameters, HOPPER)
    assert "atom." not in ptx, "atomics would make sums differ from run to run"
    assert "ld.local" not in ptx, "a quad left the registers"
    assert toolkit.assemble(ptx, HOPPER).startswith(b"\x7fELF")
    return ptx


@pytest.mark.parametrize(
    ("name", "variant", "build"),
    [
        (name, variant, Build(*pair, is_wide))
        for name, variant, pairs in KERNELS
        for pair in pairs
        for is_wide in ([False, True] if pair == pairs[0] else [False])
    ],
    ids=str,
)
def test_kernel_compiles_to_machine_code(name, variant, build):
    kernel = sweeps.over_tiles(getattr(sweeps, name)(build, *variant), None)
    check_machine_code(kernel, launch.parameters(name, build))


class CompilingGpu:
    """With an H100's sizes. It compiles what is loaded, and runs nothing."""

    processors, threads, shared_bytes = 132, 256, 227 * 1024
    load = staticmethod(check_machine_code)

    def __init__(self):
        self.launches = 0

    def upload(self, arrays):
        return SimpleNamespace(addresses=(0,) * len(arrays))

    def launch(self, ptx, grid, threads, shared, stream, words):
        declared = ptx.partition(".entry ")[2].partition(")")[0]
        assert re.findall(r"\.param \.[bu](\d+)", declared) == ["64"] * len(words)
        self.launches += 1


@pytest.mark.parametrize(
    ("name", "shapes", "options", "launches"),
    [
        ("forward", "x terms", (), 2),
        ("jvp", "x strided terms", (), 2),
        ("vjp", "x terms x", (), 2),
        ("evaluate", "x weights out", (), 2),
        ("evaluate_vjp", "x weights out x", (True,), 4),
    ],
)
def test_the_builds_of_a_large_job_compile_and_take_its_arguments(name, shapes, options, launches):
    n, plan = 10**6, Basis(4, 3).plan
    arrays = {  # no page of these is touched
        "x": np.empty((n, 4), "f"),
        "strided": np.empty((n, 8), "f")[:, ::2],
        "terms": np.empty((n, 34), "f"),
        "weights": np.empty((3, 34), "f"),
        "out": np.empty((n, 3), "f"),
    }
    space = SimpleNamespace(
        gpu=CompilingGpu(),
        stream=0,
        allocate=np.empty,
        address=lambda array: 0,
        describe=lambda matrix: (0, *(stride // 4 for stride in matrix.strides)),
        dtype_name=lambda array: "float32",
    )
    operands = map(arrays.get, shapes.split())
    getattr(launch, name)(space, plan, GpuScaling(0, 0, False), *operands, *options)
    assert space.gpu.launches == launches  # each kernel follows one that tabulates the scaling
