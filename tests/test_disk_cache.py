"""The cache of builds saves compilations, and never fails a call or runs the wrong code."""

import itertools
import os
import shutil
import time

import pytest

from polycore.kernels import disk_cache
from tests.processes import ROOT, run_python

# A kernel that is quick to compile, with a helper in the package. It prints "compiled" if it was.
KERNEL = """
import numba, numpy as np
from numba.core import event
from polycore.kernels.cpu.compiled import Kernel
from polycore.terms import families
VALUE = getattr(families, "VALUE", 7)
def fill(operands, worker, workers):
    operands[0][worker] = VALUE
def run(workers=1):
    out = np.zeros(workers, int)
    with event.install_recorder("numba:compile") as recorder:
        Kernel(fill, "fill", (numba.int64[::1],))((out,), workers, 2**30)
    print(*set(out), "compiled" if recorder.buffer else "loaded")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)

    def run(code="kernel.run()", path=ROOT):
        environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(path)}
        return run_python(f"import kernel\n{code}", cwd=tmp_path, **environment).splitlines()

    return run


def test_a_damaged_build_costs_one_compilation(run, tmp_path):
    assert run() == ["7 compiled"]
    code = """
from pathlib import Path
[path] = Path("cache").rglob("*.build")
for damage in (
    lambda whole: b"",
    lambda whole: whole[:-1],
    lambda whole: whole[:500] + bytes(1000) + whole[1500:],  # it would still unpickle
    lambda whole: whole[::-1],
):
    path.write_bytes(damage(path.read_bytes()))
    kernel.run(), kernel.run()
path.unlink(), path.mkdir()
kernel.run()
"""
    assert run(code) == ["7 compiled", "7 loaded"] * 4 + ["7 compiled"]
    assert len(list(tmp_path.rglob("*.build"))) == 1


def test_a_full_disk_leaves_nothing_behind(run, tmp_path):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)); kernel.run(2)"
    assert run(code) == ["7 compiled"]
    assert not list(tmp_path.rglob("*.build"))


def test_an_edit_to_any_source_is_noticed_and_old_builds_go(run, tmp_path):
    package = tmp_path / "copy" / "polycore"
    shutil.copytree(ROOT / "polycore", package, ignore=shutil.ignore_patterns("__pycache__"))

    def edit(source):
        return f"open({str(package / source)!r}, 'a').write('VALUE = 8\\n')\n"

    # This edit comes too late for the process that makes it, as an upgrade might.
    assert run(edit("terms/families.py") + "kernel.run()", package.parent) == ["7 compiled"]
    [old] = tmp_path.rglob("*.build")
    os.utime(old, (time.time() - 2 * 24 * 3600,) * 2)
    for source in ("kernels/cpu/simd/lanes.py", "statistics/moments.py", "../../kernel.py"):
        assert run("kernel.run()\n" + edit(source), package.parent) == ["8 compiled"]
    assert run("kernel.run(), kernel.run()", package.parent) == ["8 compiled", "8 loaded"]
    assert not old.exists()
    assert len(list(tmp_path.rglob("*.build"))) == 3


def test_a_later_process_and_a_new_degree_compile_nothing(tmp_path):
    code = """
        import numpy as np, polycore
        from numba.core import event
        def compiles(degrees):
            with event.install_recorder("numba:compile") as recorder:
                for degree in degrees:
                    polycore.expand(np.ones((50, 2)), degree)
            return bool(recorder.buffer)
        print(compiles([2]), compiles(range(1, 12)))
    """
    printed = [run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert printed == ["True False\n", "False False\n"]


def test_any_result_can_be_kept_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    """This is how CUDA's machine code is kept."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    builds = itertools.count(1)

    def fetch(key):
        return disk_cache.load_or_build("cuda", key, lambda: next(builds))

    assert [fetch("a"), fetch("b"), fetch("a")] == [1, 2, 1]
    for path in tmp_path.rglob("*.build"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [fetch("a"), fetch("a")] == [3, 3]


def test_no_writable_cache_folder():
    run_python(
        """
        from numba.core import caching
        def refuse(self):
            raise PermissionError
        caching._CacheLocator.ensure_cache_path = refuse
        import polycore
        assert polycore.expand([2, 3], 2).tolist() == [2, 3, 4, 6, 9]
        """
    )
