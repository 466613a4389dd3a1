"""The emulator finds each kind of fault that it claims to, and passes the same code without it."""

import dataclasses
import re
from array import array

import numpy as np
import pytest
from cuda.bindings import driver as bindings

from polycore import Basis
from polycore.kernels.cuda import assembler
from polycore.kernels.cuda.driver import Upload
from tests import oracle
from tests.emulator import libcuda, memory
from tests.emulator.arrays import capturing, cupy, using
from tests.emulator.native import KernelFault
from tests.strategies import sample

# In a body, %r1 is the thread and %r2 the block, and %p1 says whether the thread is the first.
# %rd1 points at an array, and %rd2 and %r3 at this thread's word of it and of shared memory.
KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry seeded(.param .u64 data)
{{
    .local .align 4 .b8 own[4];
    .reg .pred %p<3>;
    .reg .b32 %r<5>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [data];
    mov.u32 %r1, %tid.x;
    mov.u32 %r2, %ctaid.x;
    setp.eq.u32 %p1, %r1, 0;
    mad.wide.u32 %rd2, %r1, 4, %rd1;
    mov.u32 %r3, tile;
    mad.lo.u32 %r3, %r1, 4, %r3;
    {}
    ret;
}}
"""
WRITE_SHARED, BARRIER = "st.shared.u32 [%r3], %r1;", "bar.sync 0;"
READ_FIRST = "ld.shared.u32 %r4, [tile];"
READ_OWN, WRITE_OWN = "ld.global.u32 %r4, [%rd2];", "st.global.u32 [%rd2], %r4;"
SOUND = WRITE_SHARED + BARRIER + READ_FIRST + BARRIER + WRITE_SHARED + WRITE_OWN


@pytest.fixture
def gpu():
    with using("small") as gpu:
        yield gpu


def load(gpu, body):
    return gpu.load("seeded", assembler.assemble(KERNEL.format(body.replace(";", ";\n")), (9, 0)))


def launch(gpu, function, grid=(1, 1), threads=2, shared=8, words=None):
    """Returns the array, which has a word for each of two threads."""
    data = cupy.empty(2, "i")
    gpu.launch(function, grid, threads, shared, 0, array("q", words or [data.data.ptr]))
    return data.tolist()


def test_a_sound_kernel_passes(gpu):
    assert launch(gpu, load(gpu, SOUND)) == [0, 0]


@pytest.mark.parametrize(
    ("body", "blocks", "fault"),
    [
        (WRITE_SHARED + READ_FIRST, 1, "race with a write"),
        ("ld.global.u32 %r4, [%rd1+4];" + WRITE_OWN, 1, "race with a read"),
        (WRITE_OWN, 2, "race between blocks"),
        (READ_OWN + "setp.eq.u32 %p2, %r2, 1; @%p2 " + WRITE_OWN, 2, "race between blocks"),
        (READ_FIRST, 1, "read before it is written"),
        ("setp.eq.u32 %p2, %r2, 0; @%p2 " + WRITE_SHARED + BARRIER + READ_FIRST, 2, "before it is"),
        ("@%p1 " + BARRIER, 1, "different barriers"),
        (f"@%p1 {BARRIER} @!%p1 {BARRIER}", 1, "different barriers"),
        ("st.shared.u32 [%r3+4], %r1;", 1, "outside shared memory"),
        ("ld.global.u32 %r4, [%rd2+4];", 1, "outside every array"),
        ("ld.global.u32 %r4, [%rd2+-4];", 1, "outside every array"),
        ("st.local.u32 [own+4], %r1;", 1, "outside local memory"),
        ("ld.global.u32 %r4, [%rd1+2];", 1, "misaligned"),
        ("@!%p1 st.shared.v2.u32 [%r3], {%r1, %r1};", 1, "misaligned"),
        ("popc.b32 %r4, %r1;", 1, "unknown PTX"),
    ],
)
def test_a_fault_in_a_kernel_is_found(gpu, body, blocks, fault):
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        launch(gpu, load(gpu, body), (blocks, 1))
    assert fault in str(libcuda.faults.pop())


def test_freed_memory_is_out_of_bounds(gpu):
    upload, function = Upload(gpu, {"data": np.zeros(2, "i")}), load(gpu, READ_OWN)
    words = [upload.addresses["data"]]
    launch(gpu, function, words=words)
    del upload
    Upload(gpu, {"other": np.zeros(1)})  # which frees the first
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        launch(gpu, function, words=words)
    assert "outside every array" in str(libcuda.faults.pop())


@pytest.mark.parametrize(
    "wrong",
    [
        {"grid": (0, 1)},
        {"grid": (1, 2**16)},
        {"threads": 1025},
        {"shared": 227 * 1024 + 1},
        {"words": [0, 0]},
    ],
    ids=str,
)
def test_a_launch_beyond_a_limit_is_refused(gpu, wrong):
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        launch(gpu, load(gpu, SOUND), **wrong)


def test_large_shared_memory_must_be_asked_for(gpu, monkeypatch):
    assert launch(gpu, load(gpu, SOUND), shared=2**16) == [0, 0]
    monkeypatch.setattr(bindings, "cuFuncSetAttribute", lambda *_: (0,))
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        launch(gpu, load(gpu, SOUND), shared=2**16)


def test_another_cards_code_and_context_are_refused(gpu):
    with using("T4") as other, pytest.raises(RuntimeError, match="NO_BINARY_FOR_GPU"):
        load(other, SOUND)
    with using("H100") as other, pytest.raises(RuntimeError, match="INVALID_HANDLE"):
        launch(other, load(gpu, SOUND))


def test_an_allocation_during_a_capture_is_refused(gpu):
    with capturing(), gpu.setting_up():
        assert not bindings.cuMemAlloc(8)[0]
        bindings.cuThreadExchangeStreamCaptureMode(bindings.CUstreamCaptureMode(0))
        assert "CAPTURE_UNSUPPORTED" in bindings.cuMemAlloc(8)[0].name


def test_each_barrier_and_byte_of_a_real_kernel_is_missed(gpu):
    """Many tiles to a block, so that the barrier before a tile's first write is needed too."""
    x = cupy.asarray(sample((2000, 4)))
    with libcuda.holding() as held:
        out = Basis(4, 3).expand(x)
    sound = held[0]._replace(grid=(2, 1))
    sound.run()
    oracle.assert_close(out.get(), oracle.expand(x, degree=3))
    ptx = sound.module.ptx
    barriers = list(re.finditer(r"\bbar(rier)?\.sync\s+0;", ptx))
    assert len(barriers) >= 3
    for found in barriers[:3]:
        module = dataclasses.replace(sound.module, ptx=ptx[: found.start()] + ptx[found.end() :])
        with pytest.raises(KernelFault, match=r"race|before it is written"):
            sound._replace(module=module).run()
    with pytest.raises(KernelFault, match="outside shared memory"):
        sound._replace(shared_bytes=sound.shared_bytes - 8 * 32).run()
    memory.lend(out.ctypes.data, out.ctypes.data, out.ctypes.data + out.nbytes - 1)
    with pytest.raises(KernelFault, match="outside every array"):
        sound.run()


def test_a_wide_derivative_needs_its_cap_on_registers():
    """Over 1,024 terms take 512 threads, which leaves each fewer registers than it would like."""
    x, basis = sample((9, 44)), Basis(44, 2)
    with using("H100") as gpu:
        points = cupy.asarray(x)
        with libcuda.holding() as held:
            out = basis.jvp(points, points)
        (capped,) = held
        capped.run()
        oracle.assert_close(out.get(), oracle.jvp(x, x, degree=2))
        uncapped = gpu.load(capped.module.entry.name, assembler.assemble(capped.module.ptx, (9, 0)))
        with pytest.raises(RuntimeError, match="LAUNCH_OUT_OF_RESOURCES"):
            gpu.launch(uncapped, *capped[1:4], 0, array("q", capped.parameters))
