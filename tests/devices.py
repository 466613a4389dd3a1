"""The GPU that scripts run on: a card, or the simulator where NUMBA_ENABLE_CUDASIM is 1."""

import contextlib
import os

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
DEVICE = "cpu" if IS_SIMULATED else "cuda"  # for torch


def using_the_gpu():
    """Enter it before importing CuPy, for which the simulator has a stand-in."""
    if not IS_SIMULATED:
        return contextlib.nullcontext()
    from tests.simulator import tensors_on

    return tensors_on((3, 8192))
