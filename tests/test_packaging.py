"""Installed outside the checkout, with only its own dependencies beside it."""

import pytest

from tests.environments import build_wheel, new_environment
from tests.processes import ROOT, run_python
from tests.test_manual import blocks


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_alone(source, tmp_path):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    python = new_environment(tmp_path / "environment", requirement)
    run_python(blocks(ROOT / "README.md")[2], python=python, cwd=tmp_path, PYTHONPATH="")
    printed = run_python(
        """
        import importlib, pathlib, polycore
        folder = pathlib.Path(polycore.__file__).parent
        print(sum(1 for _ in folder.rglob("*.py")), (folder / "py.typed").exists())
        for name in "torch keras tensorflow jax sklearn dask".split():
            try:
                importlib.import_module(f"polycore.adapters.{name}")
            except ImportError as error:
                print(str(error).rpartition("polycore-features")[2][:-2])
        """,
        python=python,
        cwd=tmp_path,
        PYTHONPATH="",
    )
    modules = {
        path.resolve() for name in ("polycore", "adapters") for path in (ROOT / name).rglob("*.py")
    }
    extras = ["[torch]", "[keras]", "[keras]", "[jax]", "[sklearn]", "[dask]"]
    assert printed.split() == [str(len(modules)), "True", *extras]
