import gc

from tests.devices import IS_EMULATED

# These tests install the stand-in driver, so only a run on the emulator may import them.
collect_ignore_glob = [] if IS_EMULATED else ["test_*.py"]

if IS_EMULATED:
    gc.set_threshold(100_000)  # collecting Numba's many small objects is over a tenth of a build
