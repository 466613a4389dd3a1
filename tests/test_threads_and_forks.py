"""Being a good guest, in real threads and processes."""

import sys
from pathlib import Path

import pytest

from tests.processes import run_python

WORK = """
import numpy as np, polycore
basis, x = polycore.Basis(4, 3), np.random.default_rng(0).random((200_000, 4))
def work(_=None):
    return basis.expand(x).sum(), polycore.Standardizer(basis).update(x).stds.tobytes()
"""


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_python_threads_get_the_same_bits(layer):
    run_python(
        WORK
        + f"""
import numba
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    assert len(set(pool.map(work, range(24)))) == 1
assert numba.threading_layer() == "{layer}"
""",
        NUMBA_THREADING_LAYER=layer,
        NUMBA_NUM_THREADS="3",
    )


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_every_thread_computes_as_the_caller_does(layer):
    """XLA's threads flush subnormal numbers to zero, and a new thread inherits that setting."""
    run_python(
        """
        import numpy as np, polycore, time, torch
        x = np.full((20_000, 10), 1e-13, "f4")
        for is_flushed in (True, False, True):
            torch.set_flush_denormal(is_flushed)
            for _ in range(6):
                cubes = polycore.expand(x, 3)[:, -1].view("i4")
                assert ((cubes == 0) == is_flushed).all()
                time.sleep(0.1)
        """,
        NUMBA_THREADING_LAYER=layer,
        NUMBA_NUM_THREADS="3",
    )


def test_numbas_pool_is_never_started_on_macos():
    code = """
import numba, pytest, sys
basis.expand(x[:5])
sys.platform = "darwin"
assert np.array_equal(basis.expand(x)[-5:], basis.expand(x[-5:]))
pytest.raises(ValueError, numba.threading_layer)
"""
    run_python(WORK + code, NUMBA_NUM_THREADS="3")


def test_a_thread_limit_holds_for_the_threads_that_wake():
    run_python(
        WORK
        + """
import numba, psutil
numba.set_num_threads(8)
basis.expand(x[:50])  # loading a kernel imports libraries that have threads
before = psutil.Process().num_threads()
with polycore.thread_limit(2):
    basis.evaluate(x, np.ones(basis.n_terms))
assert (psutil.Process().num_threads() - before, numba.get_num_threads()) == (1, 8)
""",
        NUMBA_NUM_THREADS="8",
    )


def test_forked_children_after_a_parallel_kernel():
    run_python(
        WORK
        + """
import multiprocessing
expected = work()[0]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert [total for total, _ in pool.map_async(work, range(4)).get(100)] == [expected] * 4
"""
    )


@pytest.mark.parametrize("parent_imports_polycore", [True, False])
def test_data_loader_workers_after_torch_used_openmp(parent_imports_polycore):
    run_python(
        f"""
        import torch
        def collate(_):
            import polycore
            from polycore.adapters.torch import PolynomialExpansion
            x = torch.full((200_000, 4), 2.0)
            return PolynomialExpansion(4, 3)(x), polycore.expand(x.numpy(), 3)[-1, -1]
        torch.ones(10**7).sin().sum()
        if {parent_imports_polycore}:
            collate(None)
        loader = torch.utils.data.DataLoader(
            range(2), collate_fn=collate, num_workers=1, timeout=100, multiprocessing_context="fork"
        )
        assert [(terms[-1, -1], last) for terms, last in loader] == [(8, 8)] * 2
        """
    )


def test_no_other_library_is_disturbed():
    run_python(
        """
        import multiprocessing, random, warnings
        import numba, numpy as np, torch
        torch.set_num_threads(1)
        def state():
            seeds = random.getstate(), str(np.random.get_state())
            return torch.get_num_threads(), warnings.filters[:], seeds
        before = state()
        import polycore
        polycore.expand(np.ones((200_000, 4)), 3)
        assert state() == before
        multiprocessing.set_start_method("spawn")
        """
    )


def test_import_loads_no_framework():
    run_python(
        WORK
        + """
import sys
work()
frameworks = {"torch", "tensorflow", "keras", "sklearn", "dask", "cuda", "numba.cuda"}
assert not frameworks & set(sys.modules)
"""
    )


@pytest.mark.parametrize(
    "later",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()",
        "atexit.register(call)",
    ],
    ids=["thread", "atexit"],
)
@pytest.mark.parametrize(
    ("early", "layer"), [("import polycore", "omp"), ("", "omp"), ("import polycore", "workqueue")]
)
def test_a_first_call_after_the_main_script_has_ended(early, layer, later):
    code = f"""
        import atexit, os, threading
        os.dup2(1, 2)
        {early}
        def call():
            import numpy as np, polycore
            print(polycore.expand(np.full((200_000, 4), 2.0), 3)[:, -1].sum())
        {later}
    """
    assert run_python(code, NUMBA_THREADING_LAYER=layer) == "1600000.0\n"


FORK = """
import os, signal, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, of any fork beside a thread
def in_fork(action):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize(
    ("slow_step", "call"),
    [
        ("polycore.statistics.moments.merge", "standardizer.update(x[:50])"),
        ("polycore.kernels.disk_cache._Files.load", "basis.expand(x[:50].astype('f4'))"),
        ("polycore.terms.options.Options.n_terms.func", "polycore.Basis(7, 2).n_terms"),
        ("numba.get_num_threads", "basis.expand(x)"),
    ],
    ids=["update", "compile", "cached property", "pool start"],
)
def test_a_fork_while_another_thread_is_in_the_middle_of_a_call(slow_step, call):
    run_python(
        WORK
        + FORK
        + f"""
import numba
standardizer = polycore.Standardizer(basis).update(x[:50])
step, has_begun = {slow_step}, threading.Event()
def slowly(*arguments):
    has_begun.set()
    time.sleep(0.3)
    return step(*arguments)
{slow_step} = slowly
threading.Thread(target=lambda: {call}).start()
assert has_begun.wait(60)
in_fork(lambda: {call})
"""
    )


def test_forks_under_tbb_are_quiet_whichever_threads_compute_and_fork():
    code = """
import numba
from concurrent.futures import ThreadPoolExecutor
from numba.np.ufunc import tbbpool  # so it is what Numba would choose
os.dup2(1, 2)
def check():
    assert basis.expand(x).sum() == expected
with polycore.thread_limit(1):
    expected = basis.expand(x).sum()
with ThreadPoolExecutor(1) as other:
    for step in (check, lambda: in_fork(check)) * 2:
        other.submit(step).result()
        step()
print(sum(thread.name == "polycore" for thread in threading.enumerate()))
"""
    libraries = str(Path(sys.prefix, "lib"))  # where pip puts TBB
    assert run_python(WORK + FORK + code, LD_LIBRARY_PATH=libraries, NUMBA_NUM_THREADS="3") == "2\n"


def test_ctrl_c_stops_an_update_that_would_take_hours_and_changes_nothing():
    run_python(
        WORK
        + """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
standardizer = polycore.Standardizer(basis).update(x)
before = standardizer.count, standardizer.means.tobytes()
try:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    standardizer.update(np.broadcast_to(x[0], (10**13, 4)))
except KeyboardInterrupt:
    pass
assert (standardizer.count, standardizer.means.tobytes()) == before
assert standardizer.update(x).count == 2 * len(x)
"""
    )
