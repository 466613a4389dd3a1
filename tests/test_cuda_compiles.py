"""The simulator checks no types, so every kernel is also compiled, which needs no GPU."""

from types import SimpleNamespace

import pytest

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
def test_kernel_compiles_to_machine_code(name, variant, build, monkeypatch):
    device = SimpleNamespace(compute_capability=HOPPER)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    kernel = sweeps.over_tiles(getattr(sweeps, name)(build, *variant), None)
    ptx = toolkit.compile_ptx(kernel, launch.parameters(name, build), HOPPER)
    assert "atom." not in ptx, "atomics would make sums differ from run to run"
    assert "ld.local" not in ptx, "a quad left the registers"
    assert toolkit.assemble(ptx, HOPPER).startswith(b"\x7fELF")
