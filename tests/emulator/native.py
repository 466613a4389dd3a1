"""Compiles C with `cc`, and runs a translated kernel on `runtime.c`."""

import ctypes
import hashlib
import subprocess
import uuid
from array import array
from functools import cache
from itertools import chain
from pathlib import Path

from tests.emulator.ptx import Translation

HERE = Path(__file__).parent
# The last three keep to PTX's rules: integers wrap, sums are not fused, and registers have no type.
_FLAGS = "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"


class KernelFault(Exception):
    """A kernel did something that could give a wrong result on a card."""


def compile_library(source, *flags):
    """The path of a shared library, which later processes find again."""
    inputs = source, (HERE / "runtime.h").read_text(), *_FLAGS, *flags
    path = HERE / "__pycache__" / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        command = ["cc", "-xc", "-", f"-I{HERE}", *_FLAGS, *flags, "-lm", "-o", unfinished]
        subprocess.run(command, input=source.encode(), check=True)
        unfinished.replace(path)
    return str(path)


@cache
def _launcher():
    # The runtime has global state, and `PyDLL` holds the GIL, so launches take turns.
    launch = ctypes.PyDLL(compile_library((HERE / "runtime.c").read_text(), "-O2")).launch
    launch.argtypes = ctypes.c_void_p, *[ctypes.c_uint] * 6, *[ctypes.c_char_p] * 2, ctypes.c_uint
    launch.restype = ctypes.c_char_p
    return launch


@cache
def _compile_kernel(ptx):
    translation = Translation(ptx)
    kernel = ctypes.CDLL(compile_library(translation.source, "-O0")).kernel
    return kernel, translation.n_registers, translation.local_bytes


def run(ptx, grid, threads, shared_bytes, parameters, spans):
    """Runs a launch that may touch only the `spans`, which are pairs of addresses."""
    # Where arrays overlap, the runtime takes the first, which is thus the widest.
    bounds = array("Q", chain(*sorted(spans, key=lambda span: span[0] - span[1]))).tobytes()
    shape = *grid, threads, shared_bytes
    if fault := _launcher()(*_compile_kernel(ptx), *shape, parameters, bounds, len(spans)):
        raise KernelFault(fault.decode())
