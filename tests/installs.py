"""Slow checks in new environments, for `make test-installs`."""

import re
import shutil
import tomllib

import pytest

from tests.environments import build_wheel, new_environment
from tests.processes import ROOT, run_python
from tests.test_manual import blocks

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
README = blocks(ROOT / "README.md")
COMPILES_CUDA = """
import cupy, types
from polycore.kernels.cuda import arguments, launch, scaling, toolkit
import numba.cuda.dispatcher
numba.cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
ptx = toolkit.compile_ptx(scaling.tabulate, (0, arguments.BUFFER_TYPES), (9, 0))
assert toolkit.assemble(ptx, (9, 0))
"""
USES = {
    "torch": README[0],
    "keras": README[1],
    "jax": blocks(ROOT / "docs" / "jax.md")[0],
    "sklearn": README[3],
    "dask": blocks(ROOT / "docs" / "dask.md")[0] + "main()",
    "cu12": COMPILES_CUDA,
    "cu13": COMPILES_CUDA,
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # some take gigabytes


def lowest(requirements):
    return [re.sub(">=", "==", each) for each in requirements if ">=" in each]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_each_extra_alone(extra, source, wheel, folder):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    pins = ["torch==2.13.0"] * (extra == "torch")
    python = new_environment(folder / "environment", f"{PROJECT['name']}[{extra}] @ {url}", *pins)
    run_python(USES[extra], python=python, cwd=folder)


@pytest.mark.parametrize(
    ("python", "pins"),
    [
        ("python3.13", []),
        (
            "python3.11",
            lowest(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["sklearn"]),
        ),
    ],
    ids=["newest", "lowest"],
)
def test_the_core_on_other_versions(python, pins, wheel, folder):
    needs = f"{wheel}[sklearn]", "pytest", "hypothesis", "pandas", "ml_dtypes", *pins
    own = new_environment(folder / "environment", *needs, python=python)
    names = "basis", "contract", "cpu_kernels", "regressor"
    run_tests(own, folder, names, "--interfaces=numpy,sklearn")


def test_the_lowest_torch(wheel, folder):
    pins = lowest(PROJECT["optional-dependencies"]["torch"])
    needs = wheel, "pytest", "hypothesis", "onnxruntime", "onnxscript", *pins
    own = new_environment(folder / "environment", *needs)
    run_tests(own, folder, ("contract", "torch_modes"), "--interfaces=torch,torch-lowered")


def test_the_lowest_jax(wheel, folder):
    pins = lowest(PROJECT["optional-dependencies"]["jax"])
    own = new_environment(folder / "environment", wheel, "pytest", "hypothesis", *pins)
    run_tests(own, folder, ("contract", "jax"), "--interfaces=jax,jax-kernels")


def run_tests(python, folder, names, *options):
    shutil.copytree(ROOT / "tests", folder / "tests")
    files = [f"tests/test_{name}.py" for name in names]
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    run_python(code, "-q", *files, *options, python=python, cwd=folder)
