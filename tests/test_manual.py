"""Every code block, docstring example and example script runs, and the site builds."""

import doctest
import importlib
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT, run_python

BLOCK = re.compile(r"(<!-- needs a GPU -->\n)?```python\n(.*?)```", re.DOTALL)


def blocks(page, on_gpu=False):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for marker, code in found if bool(marker) == on_gpu]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("\n".join(found), id=page.name, marks=[pytest.mark.gpu] * on_gpu)
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
        for on_gpu in (False, True)
        if (found := blocks(page, on_gpu))
    ],
)
def test_code_blocks(code, tmp_path):
    (script := tmp_path / "page.py").write_text(code, encoding="utf-8")
    run_python(script, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


def _number_after(text, printed):
    return float(re.search(re.escape(text) + r"\s*([\d.]+)", printed)[1])


EXAMPLES = {
    "diabetes": lambda out: _number_after("order 2", out) < 0.9 * _number_after("mean gives", out),
    "emulator": lambda out: 3 * _number_after("order 5", out) < _number_after("the layer", out),
    "kan": lambda out: 2 * _number_after("KAN: test error", out) < float(out.split()[-1]),
    "posterior": lambda out: (
        _number_after("emulator's error", out) < 1e-4
        and abs(_number_after("length", out) - 1.03) < 0.02
    ),
    "poisson": lambda out: float(out.rpartition("error:")[2]) < 1e-9,
    "parabola": lambda out: (
        _number_after("linear: test accuracy", out) < 85
        and _number_after("layer: test accuracy", out) > 97
    ),
    "overfitting": lambda out: "degree 8, and the search picks 1\n" in out and "3.4429" in out,
    "sensitivity": lambda out: (
        _number_after("new runs", out) < 0.5 and 0.8 < _number_after("radius", out) < 0.85
    ),
    "lorenz": lambda out: out.count(": 7 terms") == 2 and "dy/dt = 28 x - " in out,
    "crosses": lambda out: _number_after("crosses: test accuracy", out) == 100,
}


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda path: path.stem
)
def test_examples(script, tmp_path):
    assert EXAMPLES[script.stem](run_python(script, cwd=tmp_path, MPLBACKEND="agg"))


@pytest.mark.parametrize(
    "path",
    [
        path
        for path in sorted(ROOT.glob("[ap]*/**/*.py"))
        if ">>>" in path.read_text(encoding="utf-8")
    ],
    ids=lambda path: path.stem,
)
def test_docstring_examples(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("polycore.")
    imports = {"polycore": "polycore", "np": "numpy", "torch": "torch"}
    names = {alias: importlib.import_module(module) for alias, module in imports.items()}
    result = doctest.testmod(importlib.import_module(f"polycore.{name}"), extraglobs=names)
    assert result.attempted
    assert not result.failed


def test_the_site_builds(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    assert "update_standardization" in (tmp_path / "api" / "index.html").read_text(encoding="utf-8")
