"""The GPU that tests and scripts run on: a card, or the emulator where POLYCORE_EMULATOR is 1."""

import contextlib
import os

IS_EMULATED = os.environ.get("POLYCORE_EMULATOR") == "1"
DEVICE = "cpu" if IS_EMULATED else "cuda"  # for torch


def using_the_gpu():
    """Enter it before importing CuPy, for which the emulator has a stand-in."""
    if not IS_EMULATED:
        return contextlib.nullcontext()
    from tests.emulator.arrays import tensors_on

    return tensors_on("small")
