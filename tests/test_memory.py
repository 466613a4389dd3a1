"""A freed output's memory is reused, but only when nothing can see it, and it is not hoarded."""

import gc
import pickle
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import polycore
from polycore.adapters.sklearn import PolynomialFeatures
from polycore.adapters.torch import PolynomialExpansion
from polycore.arrays import memory
from tests.processes import run_python

MB = 2**20


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    """Buffers last long here, so that a busy machine does not make them expire."""
    memory.release()
    monkeypatch.setattr(memory, "_KEPT_SECONDS", 30)
    yield
    memory.release()


def filled(value, megabytes=36):
    array = memory.empty((megabytes * MB // 4096, 1024), np.float32)
    array.fill(value)
    return array


def system_says(field):
    """In MB, of this process."""
    return (
        int(re.search(rf"{field}: *(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) / 1024
    )


def is_reused(megabytes=36):
    """Fresh pages hold zeros, and malloc takes fresh pages for anything over 32 MB."""
    return bool(memory.empty((megabytes * MB,), np.uint8).any())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (1001, 1051), (3, 7, 100_003)])
def test_it_acts_as_numpy_empty(shape, order):
    array, plain = memory.empty(shape, "f4", order), np.empty(shape, "f4", order)
    assert (type(array), array.dtype, array.strides) == (np.ndarray, plain.dtype, plain.strides)
    assert array.nbytes < memory.LARGE_BYTES or array.ctypes.data % 64 == 0
    array.flags.writeable = False
    array.flags.writeable = True
    array[...] = 3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)), np.full(shape, 3))


def test_too_large_an_output_raises_memory_error():
    with pytest.raises(MemoryError):
        memory.empty((2**30, 2**26), np.float64)


def test_a_buffer_serves_a_similar_size_only():
    filled(1, 60)
    assert [is_reused(megabytes) for megabytes in (36, 90, 60, 51)] == [False, False, True, True]


HOLDERS = {
    "slice": lambda array: array[5:, ::2].T,
    "other dtype": lambda array: array.view(np.int8)[1:].view(np.float32),
    "base": lambda array: array.base.view(np.float32),
    "memoryview": memoryview,
    "pickle buffer": pickle.PickleBuffer,
    "tensor": lambda array: torch.from_numpy(array)[3:].detach(),
    "storage": lambda array: torch.empty(0).set_(torch.from_numpy(array).untyped_storage()),
    "DLPack": torch.from_dlpack,
    "DLPack and back": lambda array: np.from_dlpack(torch.from_dlpack(array)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_nothing_is_reused_while_it_can_be_seen(hold):
    holder = hold(filled(1))
    assert not is_reused()
    other = filled(2)
    assert (np.asarray(holder) == 1).all()
    del holder
    assert is_reused()
    assert other.min() == 2


@pytest.mark.parametrize("name", ["NumPy", "order C", "order F", "torch"])
def test_outputs_come_from_the_pool(name):
    x = np.full((280_000, 4), 2, np.float32)
    expand = {
        "NumPy": polycore.Basis(4, 3).expand,
        "order C": PolynomialFeatures(3).fit(x).transform,
        "order F": PolynomialFeatures(3, order="F").fit(x).transform,
        "torch": lambda x: PolynomialExpansion(4, 3)(torch.from_numpy(x)),
    }[name]
    last_terms = expand(x)[:, -1]
    expand(x + 1)
    assert (np.asarray(last_terms) == 8).all()
    assert is_reused()


def test_a_tensor_saved_for_backward_keeps_its_values():
    layer, x = PolynomialExpansion(4, 3), torch.full((80_000, 4), 2.0)
    weight = torch.ones(34, requires_grad=True)
    loss = (layer(x) @ weight).mean()  # only the graph holds the terms
    layer(x + 1)
    loss.backward()
    assert weight.grad[-1].item() == pytest.approx(8, rel=1e-3)


def test_a_capsule_that_nobody_has_opened_holds_its_memory():
    capsule = filled(1).__dlpack__()
    filled(2)
    assert (torch.from_dlpack(capsule) == 1).all()


def test_an_object_that_reads_its_array_while_being_collected():
    seen = []

    class Cycle:
        def __del__(self):
            filled(2)
            seen.append(self.array.max())

    array, cycle = filled(1), Cycle()
    cycle.array, cycle.itself = array, cycle
    del array, cycle
    gc.collect()
    assert seen == [1]


def test_threads_never_share_a_buffer():
    """Each is also freed by another thread than the one that asked for it."""
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            for value, array in enumerate(pool.map(filled, range(6), [5] * 6)):
                assert array.min() == array.max() == value


def test_a_fork_shares_nothing_and_keeps_its_own_pool():
    run_python(
        """
        import os, numpy as np
        from polycore.arrays import memory
        memory._KEPT_SECONDS = 30
        def filled(value):
            array = memory.empty((2**23,), "f4")
            was, array[:] = array[0], value
            return array, was
        (mine, _), (yours, _) = filled(1), filled(2)
        filled(3)
        (from_parent, to_child), child = os.pipe(), os.fork()
        if not child:
            os.read(from_parent, 1)
            del yours
            os._exit([(mine == 1).all(), filled(5)[1], filled(6)[1]] != [True, 0, 5])
        del mine
        assert filled(4)[1] in (1, 3)
        os.write(to_child, b"x")
        assert os.waitpid(child, 0)[1] == 0 and (yours == 2).all()
        """
    )


def what_is_kept_is_bounded_and_soon_goes():
    before, held = system_says("Rss"), filled(1, 50)
    arrays = [filled(1, 60) for _ in range(6)] + [filled(1, 258)]
    del arrays
    assert system_says("Rss") - before < 256 + 10
    for _ in range(40):  # calls of another size go on
        filled(1, 8), time.sleep(0.05)
    assert system_says("Rss") - before < 50 + 30
    time.sleep(2)
    del held
    assert system_says("Rss") - before < 15


def test_by_the_systems_count():
    """In a new process, where no other test's memory comes or goes."""
    run_python(f"from {__name__} import what_is_kept_is_bounded_and_soon_goes as check; check()")


def test_kept_memory_gives_way_to_a_larger_output():
    run_python(
        """
        import resource, psutil
        from polycore.arrays import memory
        memory.empty((200 * 2**20,), "u1")
        room = psutil.Process().memory_info().vms + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        memory.empty((250 * 2**20,), "u1")
        """
    )


LOOPS = {
    "NumPy": """
def step(): basis.expand(x) @ np.ones(basis.n_terms, "f4")
""",
    "torch": """
import torch
from polycore.adapters.torch import PolynomialExpansion
model = torch.nn.Sequential(PolynomialExpansion(4, 3), torch.nn.Linear(basis.n_terms, 1))
def step(): model(torch.from_numpy(x)).sum().backward()
""",
    "TensorFlow": """
import tensorflow as tf
from polycore.adapters.tensorflow import expand
def step(): tf.reduce_sum(expand(tf.constant(x), basis))
""",
}
UNTIL_STOPPED = """
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
step()
for _ in range(30):
    try:
        print("running", flush=True)
        end = time.monotonic() + 20
        while time.monotonic() < end:
            step()
        sys.stdout.write("lost ")
    except (KeyboardInterrupt, SystemExit):
        pass
print("running", flush=True)
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_no_signal_is_lost_in_a_loop_that_frees_large_outputs(loop):
    start = """
import signal, sys, time, numpy as np, polycore
basis, x = polycore.Basis(4, 3), np.ones((100_000, 4), "f4")
"""
    command = [sys.executable, "-c", start + LOOPS[loop] + UNTIL_STOPPED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            for turn in range(30):
                assert child.stdout.readline() == "running\n"
                time.sleep(0.01 + turn / 3000)
                child.send_signal(signal.SIGINT if turn % 2 else signal.SIGTERM)
            assert child.stdout.readline() == "running\n"
        finally:
            child.kill()


def test_dask_workers_with_a_memory_limit_keep_nothing():
    """A worker frees arrays to get under its limit, and is killed if that does not help."""
    code = """
        import psutil
        from distributed import Client
        def growth():
            from polycore.arrays import memory
            memory._KEPT_SECONDS = 30
            before = psutil.Process().memory_info().rss
            for megabytes in (40, 60, 90):
                memory.empty((megabytes * 2**20,), "u1").fill(1)
            return (psutil.Process().memory_info().rss - before) // 2**20
        options = {"memory_limit": "400MB", "host": "127.0.0.1", "dashboard_address": None}
        here = growth()
        with Client(n_workers=1, **options) as client:
            print(here, client.submit(growth).result())
    """
    here, on_the_worker = map(int, run_python(code).split())
    assert here > 180
    assert on_the_worker < 10
