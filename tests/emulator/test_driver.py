"""Contexts and memory in the CUDA driver, and toolchains that do not work."""

import ctypes
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as bindings

from polycore import expand
from polycore.adapters.torch import cuda as torch_cuda
from polycore.kernels.cuda import assembler
from polycore.kernels.cuda.driver import Upload
from tests.emulator.arrays import cupy, using
from tests.emulator.cards import CARDS
from tests.processes import run_python


def test_an_upload_aligns_its_arrays():
    arrays = {"a": np.arange(5, dtype="u4"), "none": np.empty(0), "b": np.arange(3.0)}
    with using("small") as gpu:
        upload = Upload(gpu, arrays)
    for name, address in upload.addresses.items():
        assert address % 16 == 0
        assert ctypes.string_at(address, arrays[name].nbytes) == arrays[name].tobytes()


@pytest.mark.parametrize("context", [0, 0x101], ids=["no context", "another card's context"])
def test_a_call_leaves_its_threads_context_as_it_was(context):
    def call():
        bindings.cuCtxSetCurrent(context)
        terms = expand(cupy.asarray([2.0, 3.0]), 2).tolist()
        return terms, int(bindings.cuCtxGetCurrent()[1])

    with using("small"), ThreadPoolExecutor() as pool:
        assert pool.submit(call).result() == ([2, 3, 4, 6, 9], context)


@pytest.fixture
def space_on(monkeypatch):
    """What the torch adapter makes of a tensor on a card."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch_cuda, "_current_stream", lambda index: 0)
    torch_cuda._working_gpu.cache_clear()
    yield lambda card: torch_cuda.cuda_space(
        SimpleNamespace(device=torch.device("cuda", list(CARDS).index(card)))
    )
    torch_cuda._working_gpu.cache_clear()


def test_torch_uses_a_toolchain_that_works(space_on):
    with warnings.catch_warnings(action="error"):
        assert isinstance(space_on("H100"), torch_cuda.CudaSpace)


def test_torch_says_once_why_it_cannot_use_a_card_that_is_too_old(space_on):
    with pytest.warns(UserWarning, match=r"failed with: .*3\.?0") as caught:
        assert [space_on("too old"), space_on("too old")] == [None, None]
    assert len(caught) == 1


def test_torch_names_the_extra_that_suits_its_build():
    printed = run_python(
        """
        import sys, types, warnings, torch
        sys.modules["numba_cuda"], torch.version.cuda = None, "12.8"
        from polycore.adapters.torch.cuda import cuda_space
        warnings.showwarning = lambda message, *_: print(message)
        assert cuda_space(types.SimpleNamespace(device=torch.device("cuda", 0))) is None
        """
    )
    assert 'pip install "polycore-features[cu12]"' in printed
    assert "cu13" not in printed


def test_a_failure_to_assemble_keeps_the_linkers_log():
    with pytest.raises(RuntimeError, match=r"version 99\.0"):
        assembler.assemble(".version 99.0\n.target sm_90\n.address_size 64\n", (9, 0))
