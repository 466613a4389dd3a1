from tests.devices import IS_EMULATED

# These tests install the stand-in driver, so only a run on the emulator may import them.
collect_ignore_glob = [] if IS_EMULATED else ["test_*.py"]
