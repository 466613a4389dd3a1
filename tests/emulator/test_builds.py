"""What costs a build, and what does not."""

import numpy as np
import torch

from polycore import Basis
from polycore.adapters.torch import PolynomialLinear
from polycore.kernels.cuda import assembler, loading
from tests import oracle
from tests.emulator import libcuda
from tests.emulator.arrays import cupy, tensors_on, using
from tests.processes import run_python
from tests.strategies import sample


def training_step():
    with tensors_on("small"):
        torch.manual_seed(0)
        layer, x = PolynomialLinear(3, 2, 3), torch.rand(50, 3, requires_grad=True)
        layer.update_standardization(x)
        (layer(x).square().sum() + layer.laplacian(x).sum()).backward()
    return x.grad.tolist(), layer.weight.grad.tolist()


def test_a_second_process_does_not_even_import_the_compiler():
    expected = training_step()
    code = """
        import sys
        from tests.emulator.test_builds import training_step
        print(training_step(), "numba.cuda" in sys.modules)
    """
    assert run_python(code) == f"{expected} False\n"


def test_another_card_or_toolkit_gets_its_own_machine_code(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assemble, assembled = assembler.assemble, []
    monkeypatch.setattr(assembler, "assemble", lambda *a: assembled.append(a[1]) or assemble(*a))
    for version, card in [(1, "T4"), (1, "T4"), (1, "L4"), (2, "T4"), (1, "T4")]:
        monkeypatch.setattr(assembler, "toolkit_versions", lambda version=version: version)
        loading.load_prepare.cache_clear()
        with using(card) as gpu:
            loading.load_prepare(gpu)
    assert assembled == [(7, 5), (8, 9), (7, 5)]


def test_after_a_large_batch_no_number_of_rows_and_no_strides_cost_a_build():
    """The batches are truly large, so the launches are not run."""
    basis = Basis(40, 2)
    with using("A100"), libcuda.holding() as held:
        for n, length in [(20_000, 2), (8, 2), (33_333, 3), (1, 4), (5000, 2)]:
            x, out = np.empty((n, length, 40))[:, 0], np.empty((n, basis.n_terms))
            basis.expand(cupy.asarray(x), out=cupy.asarray(out))
            if n == 20_000:
                loaded = len(libcuda.modules)
    assert len(libcuda.modules) == loaded
    assert len({id(each.module) for each in held}) == 2


def test_a_large_job_at_its_true_size():
    basis, x = Basis(10, 3, family="legendre", domain=(-2, 3)), sample((58_901, 10), "f")
    with using("H100"):
        terms = basis.expand(cupy.asarray(x)).get()
    assert terms.size >= 2**24
    expected = oracle.expand(x[::100], degree=3, family="legendre", domain=(-2, 3))
    oracle.assert_close(terms[::100], expected, "f")
    assert np.isfinite(terms).all()
