"""The calls to the CUDA driver, against a stand-in for it, and toolchains that do not work."""

import ctypes
import warnings
from array import array
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from polycore.adapters.torch import cuda as torch_cuda
from polycore.kernels.cuda import driver
from tests.processes import run_python
from tests.test_cuda_compiles import current_gpu

ON_FIRST_GPU = SimpleNamespace(device=torch.device("cuda", 0))


@pytest.fixture
def api(monkeypatch):
    """Every call succeeds, on a GPU whose attributes are `api.attributes`."""
    api = mock.MagicMock(attributes=[9, 0, 132, 2**16])
    for name in dir(driver.driver):
        if name.startswith("cu") and name[2].isupper():
            getattr(api, name).return_value = 0, 4096
    api.cuDeviceGetAttribute.side_effect = lambda *_: (0, api.attributes.pop(0))
    monkeypatch.setattr(driver, "driver", api)
    monkeypatch.setattr(driver, "open_gpu", driver.Gpu)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch_cuda, "_current_stream", lambda index: 0)
    torch_cuda._working_gpu.cache_clear()
    yield api
    torch_cuda._working_gpu.cache_clear()


def test_an_upload_aligns_its_arrays_and_is_freed_with_its_last_user(api):
    arrays = {"a": np.arange(5, dtype="u4"), "none": np.empty(0), "b": np.arange(3.0)}
    upload = driver.Gpu(0).upload(arrays)
    assert upload.addresses == {"a": 4096, "none": 4128, "b": 4128}
    blob = api.cuMemcpyHtoDAsync.call_args.args[1]
    assert (blob[:20], blob[32:56]) == (arrays["a"].tobytes(), arrays["b"].tobytes())
    assert not api.cuMemFree.called
    del upload
    api.cuMemFree.assert_called_once_with(4096)


def test_a_launch_hands_over_its_words(api):
    def launch(*arguments):
        _, words, _, size, end = (ctypes.c_int64 * 5).from_address(arguments[-1])
        return 0, seen.extend(
            [ctypes.string_at(words, ctypes.c_int64.from_address(size).value), end]
        )

    api.cuLaunchKernel.side_effect, seen, words = launch, [], array("q", [7, -8, 9])
    driver.Gpu(0).launch("kernel", (2, 3), 256, 64, 5, words)
    assert seen == [words.tobytes(), 0]
    assert api.cuLaunchKernel.call_args.args[:9] == ("kernel", 2, 3, 1, 256, 1, 1, 64, 5)


def test_torch_uses_a_toolchain_that_works(api):
    with current_gpu((9, 0)), warnings.catch_warnings(action="error"):
        assert isinstance(torch_cuda.cuda_space(ON_FIRST_GPU), torch_cuda.CudaSpace)
    assert api.cuModuleLoadData.call_args.args[0].startswith(b"\x7fELF")


def test_torch_says_once_why_it_cannot_use_a_card_that_is_too_old(api):
    api.attributes[0] = 3
    with current_gpu((3, 0)), pytest.warns(UserWarning, match=r"failed with: .*3\.?0") as caught:
        assert [torch_cuda.cuda_space(ON_FIRST_GPU) for _ in range(2)] == [None, None]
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
