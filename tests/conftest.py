import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from tests.devices import IS_EMULATED
from tests.emulator.interfaces import EMULATED_INTERFACES
from tests.interfaces import INTERFACES, NEED_A_GPU

AVAILABLE = EMULATED_INTERFACES if IS_EMULATED else INTERFACES

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would repeat a failed build for minutes
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever modules are loaded, which varies from run to run.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--interfaces", default=",".join(AVAILABLE), help="for the contract suite")


def pytest_generate_tests(metafunc):
    """`interface` is any interface that has what the test `needs`."""
    if "interface" not in metafunc.fixturenames:
        return
    needs = [name for mark in metafunc.definition.iter_markers("needs") for name in mark.args]
    metafunc.parametrize(
        "interface",
        [
            pytest.param(AVAILABLE[name], id=name, marks=[pytest.mark.gpu] * (name in NEED_A_GPU))
            for name in metafunc.config.getoption("interfaces").split(",")
            if all(hasattr(AVAILABLE[name], need) for need in needs)
        ]
        or [pytest.param(None, marks=pytest.mark.no_interface)],
        scope="module",
    )


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.get_closest_marker("no_interface")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.is_available():
            return
        if os.environ.get("POLYCORE_REQUIRE_GPU"):
            pytest.fail("no GPU was found")
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _without_dasks_limit():
    """A Dask cluster leaves it in this process's environment, where it turns new pools off."""
    os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
